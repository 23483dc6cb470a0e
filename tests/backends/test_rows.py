"""Packing rows into a message and summing those that come back, on every backend that is present."""

import pytest
import torch

from ringattn_nn.backends.contract import RowGroups, accumulator_dtype
from tests.support.backends import EVERY_BACKEND, target_of
from tests.support.cases import STRIDES, restride


@pytest.fixture(params=EVERY_BACKEND, scope="module")
def target(request):
    return target_of(request.param)


def draw(target, dtype, *shape):
    return torch.randn(shape).to(target.device, dtype)


@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.parametrize(("heads", "dims"), [(1, (8, 8)), (3, (192, 128)), (8, (128, 128)), (5, (512,))])
@pytest.mark.parametrize("count", [0, 1, 301])
def test_gather_rows(target, strides, heads, dims, count):
    rows = torch.randint(3 * 50, (count,), dtype=torch.int32).to(target.device)
    for dtype in {*target.dtypes, torch.float32}:
        parts = [restride(draw(target, dtype, 3, 50, heads, dim), strides) for dim in dims]
        found = target.backend.gather_rows(parts, rows)
        assert found.is_contiguous() and torch.equal(found, torch.cat(parts, 3).flatten(0, 1)[rows].flatten())


@pytest.mark.parametrize(("heads", "dims"), [(1, (8, 8)), (3, (192, 128)), (8, (128, 128))])
@pytest.mark.parametrize("count", [1, 301])
def test_add_rows_rounds_once(target, heads, dims, count):
    rows = torch.randint(2 * 50, (count,))
    targets, sizes = rows.unique(return_counts=True)
    arrays = targets, torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]), rows.argsort()
    groups = RowGroups(*(array.to(target.device, torch.int32) for array in arrays))
    for dtype in target.dtypes:
        wide = accumulator_dtype(dtype)
        for of_sums, of_terms in {(dtype, dtype), (wide, dtype), (dtype, wide), (wide, wide)}:
            dk, dv = (draw(target, of_sums, 2, 50, heads, dim) for dim in dims)
            terms = draw(target, of_terms, 1, count, heads, sum(dims))
            before = torch.cat([dk, dv], 3).flatten(0, 1).double()
            expected = before.index_add(0, rows.to(target.device), terms[0].double())
            target.backend.add_rows(dk, dv, terms.flatten(), groups)
            found = torch.cat([dk, dv], 3).flatten(0, 1).double()
            torch.testing.assert_close(found, expected, rtol=torch.finfo(of_sums).eps / 2, atol=1e-5)
