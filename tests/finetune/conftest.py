import importlib.util

import pytest

from tests.support.ranks import RankPool

if importlib.util.find_spec("transformers") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="package")
def one_rank():
    """For what does not depend on the sharding. Every rank of a run costs as much as the first."""
    with RankPool(1) as pool:
        yield pool
