import pytest

from tests.support.ranks import RankPool


@pytest.fixture(scope="package")
def pair():
    """Two gloo ranks."""
    with RankPool(2) as pool:
        yield pool
