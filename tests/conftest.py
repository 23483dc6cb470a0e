import contextlib
import gc
import math
import os

import pytest

from tests.support.ranks import RankPool, collect_garbage_rarely

# Ranks outnumber cores here. Woken at once, gloo's thread would spin on a lock that the thread it displaced holds.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
collect_garbage_rarely()


def pytest_collection_finish():
    collect_garbage_rarely()


def pytest_unconfigure():
    gc.unfreeze()  # or else Triton reports its objects as leaks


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


@pytest.fixture(scope="session")
def pool_for(ranks, pair):
    """The smaller pool that holds a group of these degrees."""
    return lambda degrees: pair if math.prod(degrees) <= pair.size else ranks
