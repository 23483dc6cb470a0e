"""Indexed attention: as a tile mask where the chosen keys lie densely, and else by gathering them."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.backends.abi import MAX_TOKENS
from ringattn_nn.backends.adapters import BackendAdapter
from ringattn_nn.backends.contract import Backend, BackwardPass, Block, Intervals, OutAndLse, ScoreParams
from ringattn_nn.backends.self_check import why_wrong
from ringattn_nn.backends.tile_mask import EMPTY, TILE, TILE_WORDS, WORD_BITS, TileMask, count_tiles
from ringattn_nn.backends.tiled import TorchBackend
from ringattn_nn.backends.triton.backend import TritonBackend
from ringattn_nn.backends.triton.tiles import GATHER_ROWS

# A longer block runs in pieces, which keeps the bits at 4 KiB a query however many keys there are.
KEYS_AT_ONCE = 1 << 15
# Gathering one key for a query's heads takes as long as this many pairs of a head and a key do in a tile.
GATHER_COST = 128


def as_int32(indices: Tensor) -> Tensor:
    """A contiguous copy. A position that no key has stays one."""
    wide = indices if indices.dtype == torch.int32 else indices.long()
    return wide.clamp(-1, MAX_TOKENS).int().contiguous()


def indexed(
    backend: Backend, q: Tensor, value_dim: int, blocks: Sequence[Block], scores: ScoreParams, deterministic: bool
) -> Indexed:
    """The faster way for a call that has these blocks."""
    triton, width = TritonBackend(), max(q.shape[3], value_dim)
    if (
        backend.name not in ("hopper", "triton")
        or triton.why_unsuited(q.device, q.dtype, width)
        or triton.why_unavailable()
    ):
        return Indexed(backend, None)
    assert scores.indices is not None
    pairs = sum(_typical_keys(block.keys_of_query) for block in blocks) * min(scores.group, GATHER_ROWS)
    gathers = pairs > GATHER_COST * scores.indices.shape[2] and not deterministic
    way = _Gathered if gathers and triton.can_gather(q.device, q.dtype, width) else Indexed
    if triton.has_run_on(q.device) or _passes_first_use_check(way, q.device, q.dtype, width):
        return way(backend, _kernels())
    return Indexed(backend, None)


def _kernels() -> ModuleType:
    return importlib.import_module("ringattn_nn.backends.triton.indexed_passes")


@functools.cache  # so that it warns once
def _passes_first_use_check(way: type[Indexed], device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    plain = TorchBackend()
    if reason := why_wrong(way(plain, _kernels()), device, dtype, head_dim, Indexed(plain, None)):
        warnings.warn(
            f"ringattn_nn reads `indices` on {device} with torch's operators, which is slower: "
            f"its Triton kernel for them failed the first-use check, as {reason}.",
            stacklevel=2,
        )
    return reason is None


def _typical_keys(intervals: Intervals) -> int:
    if intervals.table is not None:
        return intervals.typical_size or intervals.columns
    lo, hi = (min(max(intervals.rows // 2 + shift, 0), intervals.columns) for shift in intervals.band)
    return hi - lo


class Indexed(BackendAdapter):
    """Each query sees only those keys of a block that `ScoreParams.indices` names. `inner` gets them as tile masks.

    `kernels` is `triton.indexed_passes`, or None to use torch's operators.
    """

    def __init__(self, inner: Backend, kernels: ModuleType | None) -> None:
        super().__init__(inner)
        self._kernels = kernels

    def ordered(self, indices: Tensor) -> Tensor:
        """The result of `as_int32`, as the passes need it. Only the kernel that sets bits takes any order."""
        return indices if self._kernels else indices.sort(2).values

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
    ) -> OutAndLse:
        for keys, piece in self.pieces(block, scores):
            is_last = keys.stop == k.shape[1]
            so_far = self.inner.forward(q, k[:, keys], v[:, keys], piece, scores, so_far, final and is_last)
        assert so_far is not None
        return so_far

    def backward(
        self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, deterministic: bool
    ) -> BackwardPass:
        return _IndexedBackward(self, self.inner.backward(q, result, dout, dlse, scores, deterministic), scores)

    def slots(self, block: Block, scores: ScoreParams) -> Tensor:
        """Where in the block each index lies; -1 if it is not there, or if the plan's masks hide it."""
        assert scores.indices is not None
        slots = (self._kernels.find_slots if self._kernels else _find_slots)(scores.indices, block)
        return slots if block.tiles is None else slots.masked_fill_(~block.tiles.shows(slots.clamp(min=0)), -1)

    def pieces(self, block: Block, scores: ScoreParams) -> Iterator[tuple[slice, Block]]:
        assert block.key_positions is not None
        slots, queries, count = self.slots(block, scores), block.keys_of_query.rows, block.keys_of_query.columns
        for first in range(0, count, KEYS_AT_ONCE):
            keys = slice(first, min(first + KEYS_AT_ONCE, count))
            bits = (self._kernels.bits_of if self._kernels else _bits_of)(slots, keys)
            # Every tile has its own pattern, so the host never waits to learn how many there are.
            grid = torch.where(bits.flatten(1).any(1), torch.arange(len(bits), device=bits.device), EMPTY)
            grid = grid.view(len(slots), count_tiles(queries), -1)
            piece = block._replace(
                keys_of_query=Intervals.everything(queries, keys.stop - first),
                key_positions=block.key_positions[..., keys].contiguous(),
                only=block.only and count <= KEYS_AT_ONCE,
                tiles=TileMask.from_grid(queries, keys.stop - first, grid, bits),
            )
            yield keys, piece


class _IndexedBackward(BackwardPass):
    def __init__(self, backend: Indexed, inner: BackwardPass, scores: ScoreParams) -> None:
        self._backend, self._inner, self._scores = backend, inner, scores

    @property
    def delta(self) -> Tensor:  # type: ignore[override]
        return self._inner.delta

    def add_block(self, k: Tensor, v: Tensor, block: Block, dk: Tensor, dv: Tensor, accumulate: bool = False) -> None:
        for keys, piece in self._backend.pieces(block, self._scores):
            views = dk[:, keys], dv[:, keys]
            dense = views[0].contiguous(), views[1].contiguous()
            self._inner.add_block(k[:, keys], v[:, keys], piece, *dense, accumulate)
            for view, written in zip(views, dense, strict=True):
                if written is not view:
                    view.copy_(written)

    def finish(self) -> Tensor:
        return self._inner.finish()


class _Gathered(Indexed):
    """Each query reads its own keys, so the time does not grow with the others. dk and dv are atomic sums."""

    _kernels: ModuleType

    def ordered(self, indices: Tensor) -> Tensor:
        return indices.sort(2).values

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
    ) -> OutAndLse:
        return self._kernels.forward(q, k, v, self.slots(block, scores), block, scores, so_far, final)

    def backward(
        self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, deterministic: bool
    ) -> BackwardPass:
        return self._kernels.GatherBackward(q, result, dout, dlse, scores, lambda block: self.slots(block, scores))


def _find_slots(indices: Tensor, block: Block) -> Tensor:
    """As the kernel of that name, for sorted indices."""
    assert block.key_positions is not None
    positions, flat = block.key_positions.expand(len(indices), -1).contiguous(), indices.flatten(1)
    slots = torch.searchsorted(positions, flat).clamp_(max=positions.shape[1] - 1)
    seen, slots = (positions.gather(1, slots) == flat).view_as(indices), slots.int().view_as(indices)
    lo, hi = block.keys_of_query.bounds(indices.device)[..., None]
    seen &= (lo <= slots) & (slots < hi) & (indices != pad(indices, (1, 0), value=-1)[..., :-1])
    return slots.masked_fill_(~seen, -1)


def _bits_of(slots: Tensor, keys: slice) -> Tensor:
    """Likewise. No slot repeats, so a sum sets the bits."""
    (batch, queries, _), count, slots = slots.shape, keys.stop - keys.start, slots - keys.start
    seen, key_tiles = (slots >= 0) & (slots < count), count_tiles(count)
    words = slots.new_zeros((batch, count_tiles(queries) * TILE, key_tiles * TILE_WORDS))
    words[:, :queries].scatter_add_(2, (slots.clamp(0, count - 1) // WORD_BITS).long(), seen.int() << slots % WORD_BITS)
    return words.view(-1, TILE, key_tiles, TILE_WORDS).transpose(1, 2).reshape(-1, TILE, TILE_WORDS).contiguous()
