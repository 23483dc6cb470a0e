"""Any mask as ranges of keys for each query. Ranges stay ranges when masks intersect and when keys are picked out."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringattn_nn.plan.layouts import TILE, Integers, ranges
from ringattn_nn.plan.limits import MAX_TOKENS


class KeyRanges:
    """A mask that gives each query some ranges of keys. Its size and its planning are linear in the tokens.

    Args:
        ranges: integers `[batch or 1, queries, n, 2]`. Query i sees key j if `begin <= j < end` for one of its n pairs
            `(begin, end)`. They may come in any order, overlap, be empty, or reach beyond the sequence.

    Example:
        >>> i = torch.arange(seq_len)
        >>> first_four, window = torch.stack([0 * i, 0 * i + 4], -1), torch.stack([i - 1023, i + 1], -1)
        >>> mask = KeyRanges(torch.stack([first_four, window], 1)[None])
    """

    def __init__(self, ranges: Tensor) -> None:
        if not isinstance(ranges, Tensor):
            raise TypeError(f"KeyRanges got a {type(ranges).__name__}; it takes a [batch or 1, queries, n, 2] tensor")
        if ranges.is_floating_point() or ranges.is_complex() or ranges.dtype == torch.bool:
            raise TypeError(f"KeyRanges got dtype {ranges.dtype}; its ranges must be integers")
        if ranges.dim() != 4 or ranges.shape[3] != 2:
            raise ValueError(f"KeyRanges got shape {list(ranges.shape)}; it must be [batch or 1, queries, n, 2]")
        self.ranges = ranges

    def __repr__(self) -> str:
        return f"KeyRanges(shape={list(self.ranges.shape)})"


class Detail(NamedTuple):
    """Bits that hide some keys within the ranges, for a mask such as a dilated one, whose own ranges are too many."""

    grid: NDArray[np.int32]  # `[rows, query tiles, key tiles]`: an index into `bits`
    bits: NDArray[np.uint8]  # `[patterns, TILE, TILE / 8]`. Pattern 0 hides nothing

    def shows(self, row: int, queries: Integers, keys: Integers) -> NDArray[np.bool_]:
        """`[queries, keys]`. Positions past the end give anything."""
        grid = self.grid[row % len(self.grid)]
        query_tiles, key_tiles = np.minimum(queries // TILE, len(grid) - 1), np.minimum(keys // TILE, grid.shape[1] - 1)
        tiles, tile_of_key = np.unique(key_tiles, return_inverse=True)
        packed = self.bits[grid[query_tiles[:, None], tiles], queries[:, None] % TILE].reshape(len(queries), -1)
        return np.unpackbits(packed, 1, bitorder="little").view(bool).take(tile_of_key * TILE + keys % TILE, 1)


@dataclass(frozen=True, eq=False)
class RangeMask:
    """Query i of row b has the ranges from `offsets[b * queries + i]` to the next offset: rising and disjoint."""

    rows: int
    queries: int
    keys: int | None  # None suits any number
    offsets: NDArray[np.int64]
    lo: NDArray[np.int32]
    hi: NDArray[np.int32]
    detail: Detail | None = None

    @staticmethod
    def of(mask: KeyRanges) -> RangeMask:
        rows, queries, count, _ = mask.ranges.shape
        bounds = mask.ranges.detach().cpu().numpy().reshape(rows * queries, count, 2)
        lo, hi = np.empty((2, rows * queries, count), np.int32)
        for column, side in enumerate((lo, hi)):
            np.clip(bounds[..., column], np.int64(0), np.int64(MAX_TOKENS), out=side, casting="unsafe")
        is_empty = lo >= hi
        for side in (lo, hi):
            side[is_empty] = 0
            unsorted = (side[:, 1:] < side[:, :-1]).any(1)  # seldom any, and a short sort is slow
            side[unsorted] = np.sort(side[unsorted], 1)
        opens, closes = _components(lo, hi)
        return RangeMask(rows, queries, None, np.append(0, opens.sum(1).cumsum()), lo[opens], hi[closes])

    @property
    def hint(self) -> RangeMask:
        """What tokens are placed by."""
        return self

    def for_call(self, batch: int, keys: int) -> RangeMask:
        if self.rows not in (1, batch):
            raise ValueError(f"mask has {self.rows} rows, but q has {batch}; it must have as many, or 1")
        if self.keys not in (None, keys):
            raise ValueError(f"mask covers {self.keys} keys, but the whole sequence of k has {keys}")
        return self

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for array in (self.offsets, self.lo, self.hi, *(self.detail or ())):
            digest.update(np.ascontiguousarray(array).data)
        return f"{[self.rows, self.queries]} with checksum {digest.hexdigest()[:12]}"

    def within(self, lo: Integers, hi: Integers) -> RangeMask:
        """Cut each query's ranges to its interval in `[rows, queries]` bounds. Some may become empty."""
        copies = len(lo) // self.rows
        if copies == 1 and not lo.any() and hi.min(initial=MAX_TOKENS) >= self.hi.max(initial=0):
            return self
        counts = np.tile(np.diff(self.offsets), copies)
        least, most = (bound.ravel().repeat(counts) for bound in (lo, hi))
        begin, end = (np.tile(side, copies) for side in (self.lo, self.hi))
        for side in (begin, end):
            np.minimum(np.maximum(side, least, out=side), most, out=side)
        return replace(self, rows=len(lo), offsets=np.append(0, counts.cumsum()), lo=begin, hi=end)

    def count_pairs(self) -> Integers:
        """Of each query, in all rows."""
        before = np.append(0, (self.hi - self.lo).cumsum(dtype=np.int64))
        return np.diff(before[self.offsets]).reshape(self.rows, self.queries).sum(0)

    def hull(self) -> tuple[Integers, Integers]:
        """Each query's first key and the end of its last, in any row."""
        seen = self.lo < self.hi
        first = self._reduce(np.minimum, np.where(seen, self.lo, MAX_TOKENS), MAX_TOKENS)
        return first.min(0), self._reduce(np.maximum, self.hi * seen, 0).max(0)

    def of_queries(self, row: int, positions: Integers) -> tuple[Integers, Integers, Integers]:
        """The ranges that are not empty: for each, its query's index in `positions`, and its bounds."""
        index, counts = self._of_runs(row, positions, positions + 1)
        lo, hi = self.lo[index], self.hi[index]
        seen = lo < hi
        return np.arange(len(positions), dtype=np.int32).repeat(counts)[seen], lo[seen], hi[seen]

    def unions(self, row: int, starts: Integers, lengths: Integers, owners: Integers) -> tuple[Integers, ...]:
        """The keys that each owner's runs of queries see, as sorted disjoint ranges: their owners and bounds."""
        index, counts = self._of_runs(row, starts, starts + lengths)
        lo, hi, stride = self.lo[index], self.hi[index], MAX_TOKENS + 1
        seen = lo < hi
        shift = (owners * stride).repeat(counts)[seen]
        lo, hi = np.sort(lo[seen] + shift), np.sort(hi[seen] + shift)
        opens, closes = _components(lo, hi)
        return *np.divmod(lo[opens], stride), hi[closes] % stride

    def _of_runs(self, row: int, starts: Integers, ends: Integers) -> tuple[Integers, Integers]:
        """The numbers of the ranges of these runs of queries, and how many each run has. Filler has none."""
        begin, end = (self.offsets[row * self.queries + np.minimum(bound, self.queries)] for bound in (starts, ends))
        return ranges(begin, end - begin), end - begin

    def _reduce(self, function: np.ufunc, of_ranges: Integers, if_none: int) -> Integers:
        reduced, has_ranges = np.full(self.rows * self.queries, if_none, np.int32), np.diff(self.offsets) > 0
        reduced[has_ranges] = function.reduceat(of_ranges, self.offsets[:-1][has_ranges], dtype=np.int32)
        return reduced.reshape(self.rows, self.queries)


def _components(lo: Integers, hi: Integers) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which bounds open and close the union of ranges along the last axis. Each side is sorted by itself.

    Then there is a gap just where a range begins after as many have ended as had begun. Empty ranges are (0, 0).
    """
    opens, closes = hi > 0, hi > 0
    gap = lo[..., 1:] > hi[..., :-1]
    opens[..., 1:] &= gap | (hi[..., :-1] == 0)
    closes[..., :-1] &= gap
    return opens, closes
