import contextlib
import gc
import os

import pytest

from tests.support.ranks import RankPool

# Ranks outnumber cores here. Woken at once, gloo's thread would spin on a lock that the thread it displaced holds.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # or else each garbage collection, which Trainer asks for, walks all that the tests import


@pytest.fixture(scope="session")
def ranks():
    """Four gloo ranks, started once."""
    with RankPool(4) as pool:
        yield pool


@pytest.fixture(scope="session")
def pair():
    """Two gloo ranks, for what four would only do twice."""
    with RankPool(2) as pool:
        yield pool
