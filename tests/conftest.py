import pytest

from tests.support.ranks import RankPool


@pytest.fixture(scope="session")
def ranks():
    """Four gloo ranks, started once."""
    with RankPool(4) as pool:
        yield pool
