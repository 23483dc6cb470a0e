"""Slopes and key positions that differ from one batch row to the next."""

import pytest
import torch

from ringattn_nn.backends.contract import Block, Intervals, ScoreParams
from tests.support.backends import EVERY_BACKEND, target_of


def both_passes(backend, q, k, v, dout, block, scores):
    result = backend.forward(q, k, v, block, scores, None, True)
    gradients = backend.backward(q, result, dout, None, scores, True)
    dk, dv = torch.empty_like(k), torch.empty_like(v)
    gradients.add_block(k, v, block, dk, dv)
    return *result, gradients.finish(), dk, dv


@pytest.mark.parametrize("name", EVERY_BACKEND)
@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_each_row_gets_what_it_would_if_all_rows_shared_its_values(name, queries, dropout):
    backend, device = target = target_of(name)
    torch.manual_seed(0)
    batch, keys, heads = 3, 150, 4
    q, dout = torch.randn(2, batch, queries, heads, 64).to(device, target.dtypes[0])
    k, v = torch.randn(2, batch, keys, 2, 64).to(q)
    slopes = torch.rand(batch, heads, device=device) / 8
    positions = torch.randint(1, 4, (batch, keys), device=device).cumsum(1).int()
    query_positions = torch.arange(queries, dtype=torch.int32, device=device) + 100
    everything = Intervals(queries, keys, band=(-queries, keys))

    def run(slopes, positions):
        scores = ScoreParams(0.125, 2, dropout=dropout, seed=torch.tensor([7], device=device), slopes=slopes)
        return both_passes(backend, q, k, v, dout, Block(everything, query_positions, positions), scores)

    together = run(slopes, positions)
    for row in range(batch):
        for found, expected in zip(together, run(slopes[row].clone(), positions[row].clone()), strict=True):
            torch.testing.assert_close(found[row], expected[row])
            assert not torch.equal(found[row - 1], expected[row - 1])
