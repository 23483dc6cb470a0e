"""The kernel contract for general masks, on every backend that takes them."""

from dataclasses import dataclass
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

import ringattn_nn as ra
from ringattn_nn.attention.remainder import dlse_with_remainder, keeps_remainder, round_off
from ringattn_nn.backends import indexed
from ringattn_nn.backends.adapters import adapted
from ringattn_nn.backends.contract import Block, Intervals, ScoreParams
from ringattn_nn.backends.tile_mask import EMPTY, FULL, TILE, TileMask
from ringattn_nn.bench.meters import peak_bytes
from tests.support.backends import EVERY_BACKEND, target_of
from tests.support.cases import Case, assert_exact
from tests.support.masks import dense_of_tiles
from tests.support.strategies import HEAD_DIMS, examples, lengths

GENERAL = {"softcap": 20.0, "alibi": True, "dropout": 0.25, "sinks": True}


@pytest.fixture(params=[name for name, backend in EVERY_BACKEND.items() if backend.takes_tile_masks], scope="module")
def target(request):
    return target_of(request.param)


@dataclass(frozen=True)
class TiledCase(Case):
    """Each tile is empty, full, noise, sparse noise or a triangle. Some rows and tiles of rows see nothing."""

    kinds: tuple = (0, 0, 1, 1, 2, 3, 4)
    shared: bool = False

    def visible(self):
        generator = torch.Generator().manual_seed(self.seed)
        grid = 1 if self.shared else self.batch, -(-self.queries // TILE), -(-self.key_count // TILE)
        kind = torch.tensor(self.kinds)[torch.randint(len(self.kinds), grid, generator=generator)]
        noise = torch.rand((*grid, TILE, TILE), generator=generator)
        tiles = noise < torch.tensor([0, 1, 0.5, 0.005, 0])[kind][..., None, None]
        tiles[kind == 4] = torch.ones(TILE, TILE, dtype=torch.bool).tril(-40)
        return tiles.transpose(2, 3).flatten(3).flatten(1, 2)[:, : self.queries, : self.key_count]


def tile_mask_of(visible, device="cpu"):
    _, rows, columns = visible.shape
    tiles = pad(visible, (0, -columns % TILE, 0, -rows % TILE)).unfold(1, TILE, TILE).unfold(2, TILE, TILE)
    pairs = tiles.sum((3, 4))
    partial = (pairs > 0) & (pairs < TILE * TILE)
    grid = torch.where(partial, partial.flatten().cumsum(0).view_as(partial) - 1, torch.where(pairs > 0, FULL, EMPTY))
    bits = (tiles[partial].unflatten(2, (-1, 32)).long() << torch.arange(32)).sum(-1).int()
    return TileMask.from_grid(rows, columns, grid.to(device), bits.to(device))


def both_passes(case, backend, device, cuts=(), deterministic=False, inputs=None):
    """The keys come in one block, or cut into several."""
    inputs, visible = inputs or case.inputs(device), case.visible()
    q, k, v, dout, dlse, slopes, sinks = map(inputs.get, ("q", "k", "v", "dout", "dlse", "alibi_slopes", "sinks"))
    torch.manual_seed(case.seed)
    seed = torch.randint(1 << 62, (1,), device=device) if case.dropout else None
    scale, backend = case.scale or case.head_dim**-0.5, adapted(backend, case.head_dim, v.shape[3])
    scores = ScoreParams(scale, case.heads // case.key_heads, 0, case.softcap, case.dropout, seed, slopes, sinks)
    positions = torch.arange(case.key_count - case.queries, case.key_count, dtype=torch.int32, device=device)
    blocks, result = [], None
    for begin, end in pairwise(sorted({0, *cuts, case.key_count})):
        tiles, of_keys = tile_mask_of(visible[..., begin:end], device), torch.arange(begin, end).to(positions)
        block = Block(Intervals.everything(case.queries, end - begin), positions, of_keys, bool(begin), tiles=tiles)
        blocks.append((k[:, begin:end], v[:, begin:end], block._replace(only=not cuts)))
        final = end == case.key_count and not keeps_remainder(q, v, case.scale, case.dropout)
        result = backend.forward(q, *blocks[-1], scores, result, final)
    out, remainder = round_off(result.out, case.dtype)
    dlse = dlse_with_remainder(dlse, remainder, dout)
    gradients, parts = backend.backward(q, result._replace(out=out), dout, dlse, scores, deterministic), []
    for number, (keys, values, block) in enumerate(blocks):
        adds = number % 2 == 1
        fill, dtype = (0.0, torch.float32) if adds else (torch.nan, case.dtype)
        parts.append([torch.full(x.shape, fill, dtype=dtype, device=device) for x in (keys, values)])
        gradients.add_block(keys, values, block, *parts[-1], adds)
    dk, dv = (torch.cat(pieces, 1).to(case.dtype) for pieces in zip(*parts, strict=True))
    results = {"out": out, "lse": result.lse, "dk": dk, "dv": dv}
    if case.sinks:
        results["dsinks"] = -((sinks[:, None] - result.lse).exp() * gradients.delta).sum((0, 2))
    return results | {"dq": gradients.finish()}


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 300, 700), (3, 512, 129)])
def test_the_transpose_is_the_tile_mask_of_the_transpose(shape):
    visible = TiledCase(shape[1], shape[2], shape[0]).visible()
    found, expected = tile_mask_of(visible).transposed, tile_mask_of(visible.mT)
    assert torch.equal(found.starts, expected.starts) and torch.equal(dense_of_tiles(found), visible.mT)


@examples(12)
@given(data=st.data())
def test_any_tile_mask_matches_the_oracle(target, data):
    longest = 300 if target.device.type == "cpu" else 1100
    head_dims = st.sampled_from([size for size in (64, 128, *HEAD_DIMS) if target.takes(target.dtypes[0], size)])
    key_heads = data.draw(st.integers(1, 2))
    case = TiledCase(
        data.draw(lengths(longest) | st.just(longest)),
        data.draw(lengths(longest) | st.just(longest)),
        batch=data.draw(st.integers(1, 2)),
        heads=key_heads * data.draw(st.integers(1, 3)),
        key_heads=key_heads,
        head_dim=data.draw(head_dims),
        value_dim=data.draw(st.none() | head_dims),
        dtype=data.draw(st.sampled_from([dtype for dtype in target.dtypes if dtype != torch.float64])),
        lse_gradient=data.draw(st.booleans()),
        shared=data.draw(st.booleans()),
        seed=data.draw(st.integers(0, 2**16)),
        **data.draw(st.sampled_from([{}, {"sinks": True}, GENERAL])),
    )
    cuts = data.draw(st.lists(st.integers(0, case.keys), max_size=2))
    assert_exact(case, both_passes(case, *target, cuts, data.draw(st.booleans())))


@pytest.mark.parametrize("kinds", [(0,), (1,), (0, 0, 0, 1, 3)], ids=["empty", "full", "mostly empty"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_tiles_that_see_nothing_and_everything(target, kinds, deterministic):
    length = 256 if target.device.type == "cpu" else 2048
    case = TiledCase(length, length, batch=2, heads=2, key_heads=1, dtype=target.dtypes[0], kinds=kinds)
    assert_exact(case, both_passes(case, *target, (), deterministic))


def test_deterministic_gradients_repeat_bit_for_bit(target):
    length = 300 if target.device.type == "cpu" else 3000
    case = TiledCase(length, length, heads=2, key_heads=1, dtype=target.dtypes[0])
    first, second = (both_passes(case, *target, deterministic=True) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_indices_take_memory_in_proportion_to_the_tokens(monkeypatch):
    monkeypatch.setattr(indexed, "KEYS_AT_ONCE", 512)

    def peak(tokens):
        q, indices = torch.ones(1, tokens, 1, 8, requires_grad=True), torch.randint(tokens, (1, tokens, 4))
        return peak_bytes(lambda: ra.attention(q, q, q, indices=indices).sum().backward(), q.device)

    small, middle, large = map(peak, (1024, 2048, 4096))
    assert 0 < large - middle <= 2.2 * (middle - small)


def test_huge_values_that_nothing_sees_reach_no_token(target):
    case = TiledCase(200, 300, heads=2, key_heads=1, dtype=target.dtypes[0], kinds=(3,))
    inputs, visible = case.inputs(target.device), case.visible().to(target.device)
    for names, unseen in ((("q", "dout"), ~visible.any(2)), (("k", "v"), ~visible.any(1))):
        for name in names:
            inputs[name][unseen] = inputs[name][unseen].sign() * torch.finfo(case.dtype).max
    assert_exact(case, both_passes(case, *target, inputs=inputs))
