"""The "torch" backend: the kernel contract in plain PyTorch, tile by tile, for any device and dtype."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.backends import dropout
from ringattn_nn.backends.contract import (
    Backend,
    BackwardPass,
    Block,
    Intervals,
    OutAndLse,
    ScoreParams,
    accumulator_dtype,
    nothing_seen,
)
from ringattn_nn.backends.tile_mask import FULL, TILE, TileMask, unpack_bits

QUERY_TILE, KEY_TILE = 256, 512


class _Tile(NamedTuple):
    """Some queries against some keys. Tensors are `[batch, heads, rows, columns]`, in the accumulator's dtype."""

    queries: slice
    keys: slice
    q: Tensor
    k: Tensor
    v: Tensor
    hidden: Tensor
    scores: Tensor  # -inf where hidden
    slope_of_score: Tensor | float  # d score / d (q.k)
    dropout_factor: Tensor | float


def _heads_first(tensor: Tensor, tokens: slice) -> Tensor:
    return tensor[:, tokens].transpose(1, 2).to(accumulator_dtype(tensor.dtype))


def _hidden_by_intervals(intervals: Intervals, device: torch.device) -> Iterator[tuple[slice, slice, Tensor]]:
    """Queries and keys of which some may see each other, and the pairs that do not: `[batch or 1, queries, keys]`."""
    lo, hi = intervals.bounds(device)
    host_lo, host_hi = intervals.bounds(torch.device("cpu")).cpu()
    for first in range(0, intervals.rows, QUERY_TILE):
        rows = slice(first, min(first + QUERY_TILE, intervals.rows))
        begin, end = int(host_lo[:, first].min()), int(host_hi[:, rows.stop - 1].max())
        for first_key in range(begin, end, KEY_TILE):
            key = torch.arange(first_key, last := min(first_key + KEY_TILE, end), device=device)
            yield rows, slice(first_key, last), (key < lo[:, rows, None]) | (key >= hi[:, rows, None])


def _hidden_by_tiles(mask: TileMask) -> Iterator[tuple[slice, slice, Tensor]]:
    """Likewise."""
    tiles, patterns = mask.tiles.tolist(), mask.patterns.tolist()
    seen: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for batch_row, starts in enumerate(mask.starts.tolist()):
        for row_tile, (begin, end) in enumerate(pairwise(starts)):
            for entry in range(begin, end):
                seen[row_tile * TILE, tiles[entry] * TILE][batch_row] = patterns[entry]
    for (row, column), by_batch_row in sorted(seen.items()):
        hidden = mask.bits.new_ones((len(mask.starts), TILE, TILE), dtype=torch.bool)
        for batch_row, pattern in by_batch_row.items():
            hidden[batch_row] = False if pattern == FULL else ~unpack_bits(mask.bits[pattern])
        within = hidden[:, : mask.rows - row, : mask.columns - column]
        yield slice(row, row + TILE), slice(column, column + TILE), within


def _tiles(q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams) -> Iterator[_Tile]:
    """The tiles in which some query may see some key."""
    batch, _, heads, _ = q.shape
    key_head = (torch.arange(heads, device=q.device) + scores.first_head % scores.group) // scores.group
    masks = _hidden_by_tiles(block.tiles) if block.tiles else _hidden_by_intervals(block.keys_of_query, q.device)
    for rows, columns, hidden in masks:
        q_tile = _heads_first(q, rows)
        k_tile, v_tile = _heads_first(k, columns)[:, key_head], _heads_first(v, columns)[:, key_head]
        score = q_tile @ k_tile.mT * scores.scale
        slope: Tensor | float = scores.scale
        factor: Tensor | float = 1.0
        if scores.softcap is not None:
            squashed = torch.tanh(score / scores.softcap)
            score, slope = squashed * scores.softcap, (1 - squashed * squashed) * scores.scale
        if block.query_positions is not None and block.key_positions is not None:
            query_at, key_at = block.query_positions[rows], block.key_positions[..., None, None, columns]
            if scores.slopes is not None:
                score = score - scores.slopes[..., None, None] * (query_at[:, None] - key_at).abs()
            if scores.seed is not None:
                global_heads = range(scores.first_head, scores.first_head + heads)
                kept = dropout.kept(scores.seed, scores.dropout, batch, global_heads, query_at, key_at)
                factor = kept.to(score.dtype) / (1 - scores.dropout)
        score = score.masked_fill_(hidden[:, None], -torch.inf)
        yield _Tile(rows, columns, q_tile, k_tile, v_tile, hidden[:, None], score, slope, factor)


def _no_autocast(device: torch.device) -> AbstractContextManager[object]:
    available = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if available else nullcontext()


class TorchBackend(Backend):
    name = "torch"
    takes_tile_masks = True

    def takes_value_dim(self, head_dim: int, value_dim: int) -> bool:
        return True

    def why_unavailable(self) -> None:
        return None

    def why_unsuited(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
        return None

    def describe(self) -> str:
        return f"any device, PyTorch {torch.__version__}"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
    ) -> OutAndLse:
        out, lse = so_far or nothing_seen(q, scores.sinks, accumulator_dtype(q.dtype), v.shape[3])
        with _no_autocast(q.device):
            for tile in _tiles(q, k, v, block, scores):
                out_rows, lse_rows = out[:, tile.queries].transpose(1, 2), lse[:, :, tile.queries, None]
                row_max = torch.maximum(lse_rows, tile.scores.amax(-1, keepdim=True))
                row_max.masked_fill_(row_max == -torch.inf, 0)
                weights, earlier = (tile.scores - row_max).exp_(), (lse_rows - row_max).exp_()
                total = weights.sum(-1, keepdim=True) + earlier
                lse_rows.copy_(row_max + total.log())
                # The largest term is exactly 1, so the clamp only spares rows that have seen nothing from 0 / 0.
                out_rows.mul_(earlier).add_(weights.mul_(tile.dropout_factor) @ tile.v).div_(total.clamp_(min=1))
        return OutAndLse(out.to(q.dtype) if final else out, lse)

    def backward(
        self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, deterministic: bool
    ) -> BackwardPass:
        return _TiledBackward(q, result, dout, dlse, scores)


class _TiledBackward(BackwardPass):
    def __init__(self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams) -> None:
        everything = slice(None)
        delta = (_heads_first(result.out, everything) * _heads_first(dout, everything)).sum(-1)
        self.delta = delta if dlse is None else delta - dlse
        self._q, self._lse, self._dout, self._scores = q, result.lse, dout, scores
        self._dq = q.new_zeros(q.shape, dtype=accumulator_dtype(q.dtype))

    def add_block(self, k: Tensor, v: Tensor, block: Block, dk: Tensor, dv: Tensor, accumulate: bool = False) -> None:
        dk_sum, dv_sum = (dk, dv) if accumulate else (self._dq.new_zeros(k.shape), self._dq.new_zeros(v.shape))
        with _no_autocast(k.device):
            for tile in _tiles(self._q, k, v, block, self._scores):
                dout = _heads_first(self._dout, tile.queries)
                weights = (tile.scores - self._lse[:, :, tile.queries, None]).exp_().masked_fill_(tile.hidden, 0)
                dweights = (dout @ tile.v.mT).mul_(tile.dropout_factor).sub_(self.delta[:, :, tile.queries, None])
                dproducts = dweights.mul_(weights).mul_(tile.slope_of_score).masked_fill_(tile.hidden, 0)
                self._dq[:, tile.queries] += (dproducts @ tile.k).transpose(1, 2)
                dk_sum[:, tile.keys] += self._per_key_head(dproducts.mT @ tile.q)
                dv_sum[:, tile.keys] += self._per_key_head(weights.mul_(tile.dropout_factor).mT @ dout)
        if not accumulate:
            dk.copy_(dk_sum)
            dv.copy_(dv_sum)

    def _per_key_head(self, per_head: Tensor) -> Tensor:
        """Sum `[batch, heads, keys, dim]` over each group of heads, to `[batch, keys, key_heads, dim]`."""
        group = self._scores.group
        before = self._scores.first_head % group
        whole_groups = pad(per_head, (0, 0, 0, 0, before, -(before + per_head.shape[1]) % group))
        return whole_groups.unflatten(1, (-1, group)).sum(2).transpose(1, 2)

    def finish(self) -> Tensor:
        return self._dq.to(self._q.dtype)
