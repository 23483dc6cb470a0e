"""Indexed attention on any backend that takes tile masks: the indices become bits, on the device."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.backends.abi import MAX_TOKENS
from ringattn_nn.backends.adapters import Adapter
from ringattn_nn.backends.contract import BackwardPass, Block, Intervals, OutAndLse, ScoreParams
from ringattn_nn.backends.tile_mask import EMPTY, TILE, TILE_WORDS, WORD_BITS, TileMask, count_tiles

# A longer block runs in pieces, which keeps the bits at 4 KiB a query however many keys there are.
KEYS_AT_ONCE = 1 << 15


def distinct(indices: Tensor) -> Tensor:
    """As int32, with -1 in the place of repeats. A position that no key has stays one."""
    if indices.dtype != torch.int32:
        indices = indices.long().clamp(-1, MAX_TOKENS).int()
    ordered = indices.sort(2).values
    repeats = ordered == pad(ordered, (1, 0), value=-1)[..., :-1]
    return ordered.masked_fill_(repeats, -1).contiguous()


class Indexed(Adapter):
    """Each query sees only those keys of a block that `ScoreParams.indices` names."""

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
    ) -> OutAndLse:
        for keys, piece in _pieces(block, scores):
            is_last = keys.stop == k.shape[1]
            so_far = self.inner.forward(q, k[:, keys], v[:, keys], piece, scores, so_far, final and is_last)
        assert so_far is not None
        return so_far

    def backward(
        self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, deterministic: bool
    ) -> BackwardPass:
        return _IndexedBackward(self.inner.backward(q, result, dout, dlse, scores, deterministic), scores)


class _IndexedBackward(BackwardPass):
    def __init__(self, inner: BackwardPass, scores: ScoreParams) -> None:
        self._inner, self._scores = inner, scores

    @property
    def delta(self) -> Tensor:  # type: ignore[override]
        return self._inner.delta

    def add_block(self, k: Tensor, v: Tensor, block: Block, dk: Tensor, dv: Tensor, accumulate: bool = False) -> None:
        for keys, piece in _pieces(block, self._scores):
            views = dk[:, keys], dv[:, keys]
            dense = views[0].contiguous(), views[1].contiguous()
            self._inner.add_block(k[:, keys], v[:, keys], piece, *dense, accumulate)
            for view, written in zip(views, dense, strict=True):
                if written is not view:
                    view.copy_(written)

    def finish(self) -> Tensor:
        return self._inner.finish()


def _pieces(block: Block, scores: ScoreParams) -> Iterator[tuple[slice, Block]]:
    assert scores.indices is not None and block.key_positions is not None
    slots, queries, count = _seen_slots(scores.indices, block), block.keys_of_query.rows, block.keys_of_query.columns
    for first in range(0, count, KEYS_AT_ONCE):
        keys = slice(first, min(first + KEYS_AT_ONCE, count))
        piece = block._replace(
            keys_of_query=Intervals.everything(queries, keys.stop - first),
            key_positions=block.key_positions[..., keys].contiguous(),
            only=block.only and count <= KEYS_AT_ONCE,
            tiles=_tile_mask(slots - first if first else slots, keys.stop - first),
        )
        yield keys, piece


def _seen_slots(indices: Tensor, block: Block) -> Tensor:
    """Where in the block each index lies; -1 if it is not there, or if the plan's masks hide it."""
    assert block.key_positions is not None
    positions, flat = block.key_positions.expand(len(indices), -1).contiguous(), indices.flatten(1)
    slots = torch.searchsorted(positions, flat).clamp_(max=positions.shape[1] - 1)
    seen, slots = (positions.gather(1, slots) == flat).view_as(indices), slots.int().view_as(indices)
    lo, hi = block.keys_of_query.bounds(indices.device)[..., None]
    seen &= (lo <= slots) & (slots < hi)
    if block.tiles is not None:
        seen &= block.tiles.shows(slots)
    return slots.masked_fill_(~seen, -1)


def _tile_mask(slots: Tensor, keys: int) -> TileMask:
    """Every tile has its own pattern, so the host never waits to learn how many there are."""
    (batch, queries, _), device = slots.shape, slots.device
    query_tiles, key_tiles = count_tiles(queries), count_tiles(keys)
    seen = (slots >= 0) & (slots < keys)
    words = slots.new_zeros((batch, query_tiles * TILE, key_tiles * TILE_WORDS))
    # No slot repeats, so a sum sets the bits.
    words[:, :queries].scatter_add_(2, (slots.clamp(0, keys - 1) // WORD_BITS).long(), seen.int() << slots % WORD_BITS)
    bits = words.view(-1, TILE, key_tiles, TILE_WORDS).transpose(1, 2).reshape(-1, TILE, TILE_WORDS).contiguous()
    grid = torch.where(bits.flatten(1).any(1), torch.arange(len(bits), device=device), EMPTY)
    return TileMask.from_grid(queries, keys, grid.view(batch, query_tiles, key_tiles), bits)
