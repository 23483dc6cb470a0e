"""From the ranges of a rank's queries to the tiles of one step, without forming queries x keys."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringattn_nn.plan.key_ranges import Detail, RangeMask
from ringattn_nn.plan.layouts import TILE, Integers

FULL, WORD_BITS = -1, 32
_WORDS, _ALL_BITS = TILE // WORD_BITS, 2.0**WORD_BITS - 1
_TILES_AT_ONCE = 1 << 16


class Tiles(NamedTuple):
    """The arrays of a `backends.tile_mask.TileMask`."""

    starts: Integers
    tiles: Integers
    patterns: Integers
    bits: NDArray[np.int32]


class QueryRanges:
    """The mask of the queries at `positions`."""

    def __init__(self, mask: RangeMask, positions: Integers) -> None:
        self._positions, self._detail = positions, mask.detail
        self._by_row = [mask.of_queries(row, positions) for row in range(mask.rows)]

    def tiles_over(self, key_positions: Integers) -> Tiles | None:
        """For a block with these sorted `[rows or 1, keys]` positions. None if no query sees any of them."""
        query_tiles, key_tiles = -(-len(self._positions) // TILE), -(-key_positions.shape[1] // TILE)
        if not key_tiles:
            return None
        height, counts, tiles, patterns, bits, earlier = max(_TILES_AT_ONCE // key_tiles, 1), [], [], [], [], 0
        for row, (query, lo, hi) in enumerate(self._by_row):
            keys = key_positions[row % len(key_positions)]
            near = ((lo <= keys[-1]) & (hi > keys[0])).nonzero()[0]
            bounds = keys.searchsorted(np.stack([lo[near], hi[near]])).T
            seen = bounds[:, 0] < bounds[:, 1]
            query, bounds = query[near[seen]], bounds[seen]
            for first in range(0, query_tiles, height):
                count = min(height, query_tiles - first)
                strip = slice(*query.searchsorted([first * TILE, (first + count) * TILE]))
                occupied, partial, words = _strip(query[strip] - first * TILE, bounds[strip], count, key_tiles)
                if self._detail is not None:
                    queries = self._positions[first * TILE : (first + count) * TILE]
                    words, partial = _with_detail(self._detail, row, queries, keys, occupied, partial, words), occupied
                is_partial = partial[occupied]
                counts.append(occupied.sum(1))
                tiles.append(occupied.nonzero()[1].astype(np.int32))
                patterns.append(np.where(is_partial, earlier + is_partial.cumsum() - 1, FULL).astype(np.int32))
                bits.append(words)
                earlier += len(words)
        ends = np.append(0, np.concatenate(counts).cumsum())
        if not ends[-1]:
            return None
        starts = ends[np.arange(len(self._by_row))[:, None] * query_tiles + np.arange(query_tiles + 1)]
        return Tiles(starts, np.concatenate(tiles), np.concatenate(patterns), np.concatenate(bits).view(np.int32))


def _strip(
    query: Integers, bounds: Integers, query_tiles: int, key_tiles: int
) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.uint32]]:
    """Which tiles are occupied, which of them are partial, and their bits. `bounds` is `[ranges, 2]`, rising.

    A range is "every key from its begin on" minus "every key from its end on", so both are running sums over bounds.
    """
    query, key, sign = query.repeat(2).astype(np.int64), bounds.ravel(), np.tile([1.0, -1.0], len(bounds))
    width = key_tiles + 2
    tile = query // TILE * width + key // TILE
    pairs = _steps(tile, sign * (TILE - key % TILE), sign * TILE, query_tiles * width).reshape(-1, width).cumsum(1)
    occupied, partial = pairs > 0, (pairs > 0) & (pairs < TILE * TILE)
    query_tile, key_tile = partial.nonzero()
    pattern = np.where(partial.ravel(), partial.ravel().cumsum() - 1, -1)[tile]
    inside = pattern >= 0
    word = ((pattern * TILE + query % TILE) * (_WORDS + 1) + key % TILE // WORD_BITS)[inside]
    from_key_on = (sign * (_ALL_BITS + 1 - (1 << key % WORD_BITS)))[inside]
    steps = _steps(word, from_key_on, sign[inside] * _ALL_BITS, len(key_tile) * TILE * (_WORDS + 1))
    steps = steps.reshape(-1, TILE, _WORDS + 1)[..., :_WORDS]
    # A row enters a tile inside a range if an odd number of bounds come before.
    corners = (query_tile[:, None] * TILE + np.arange(TILE)) * (width * TILE) + key_tile[:, None] * TILE
    steps[..., 0] += (query * (width * TILE) + key).searchsorted(corners) % 2 * _ALL_BITS
    return occupied[:, :key_tiles], partial[:, :key_tiles], steps.cumsum(2).astype(np.uint32)


def _steps(cell: Integers, here: NDArray[np.float64], later: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    """Differences whose running sum gives each `cell` `here`, and the cells after it `later`. Exact below 2^53."""
    return (np.bincount(cell, here, size) + np.bincount(cell + 1, later - here, size)).astype(np.float64, copy=False)


def _with_detail(
    detail: Detail,
    row: int,
    queries: Integers,
    keys: Integers,
    occupied: NDArray[np.bool_],
    partial: NDArray[np.bool_],
    words: NDArray[np.uint32],
) -> NDArray[np.uint32]:
    """The bits of every occupied tile of a strip."""
    bits = np.full((occupied.sum(), TILE, _WORDS), _ALL_BITS, np.uint32)
    bits[partial[occupied]] = words
    queries, keys = (np.pad(x, (0, -len(x) % TILE), "edge").reshape(-1, TILE) for x in (queries, keys))
    for of_tile, its_tiles, its_bits in zip(queries, occupied, np.split(bits, occupied.sum(1).cumsum()), strict=False):
        if len(its_bits):
            shown = np.packbits(detail.shows(row, of_tile, keys[its_tiles].ravel()), 1, bitorder="little")
            its_bits &= shown.view(np.uint32).reshape(TILE, -1, _WORDS).swapaxes(0, 1)
    return bits
