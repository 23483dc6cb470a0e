"""Any mask, as the kernels take it: for each tile of rows, the tiles of columns that it sees."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.modes import unobserved

TILE, WORD_BITS = 128, 32
TILE_WORDS = TILE // WORD_BITS
FULL, EMPTY = -1, -2  # as patterns
_Derived = TypeVar("_Derived")


@dataclass(frozen=True, eq=False)
class TileMask:
    """Rows are queries and columns keys, or in `transposed` the reverse. All tensors are contiguous int32.

    Row tile t of batch row b has the entries from `starts[b, t]` to `starts[b, t + 1]`, by rising column tile. It may
    have none. Bits beyond the last row or column are 0, so a tile that reaches there is never full.
    """

    rows: int
    columns: int
    starts: Tensor  # `[batch or 1, row tiles + 1]`
    tiles: Tensor  # `[entries]`: the column tile. Entries from `starts[-1, -1]` on are unused
    patterns: Tensor  # `[entries]`: FULL, or an index into `bits`
    bits: Tensor  # `[patterns, TILE, TILE_WORDS]`: a row sees column c if bit c % 32 of its word c // 32 is set
    _derived: dict[object, Any] = field(default_factory=dict, repr=False)

    @staticmethod
    def from_grid(rows: int, columns: int, grid: Tensor, bits: Tensor) -> TileMask:
        """`grid` is `[batch or 1, row tiles, column tiles]`: each tile's pattern, or EMPTY."""
        seen = grid != EMPTY
        ends = seen.sum(2).flatten().cumsum(0)
        entries = seen.flatten().argsort(descending=True, stable=True)  # `nonzero` would make the host wait
        tiles, patterns = (entries % grid.shape[2]).int(), grid.flatten()[entries].clamp_(min=FULL).int()
        return TileMask(rows, columns, _by_batch_row(pad(ends, (1, 0)), grid.shape[1]), tiles, patterns, bits)

    def shows(self, columns: Tensor) -> Tensor:
        """Whether each row sees each of its `[batch, rows, n]` columns."""
        row = torch.arange(self.rows, device=columns.device)[:, None]
        pattern = (
            self.derived(_grid)[:, row[:, 0] // TILE].expand(len(columns), -1, -1).gather(2, columns.long() // TILE)
        )
        if not len(self.bits):
            return pattern == FULL
        word = self.bits[pattern.clamp(min=0), row % TILE, columns % TILE // WORD_BITS]
        return (pattern == FULL) | ((pattern != EMPTY) & (word >> columns % WORD_BITS & 1).bool())

    def derived(self, make: Callable[[TileMask], _Derived]) -> _Derived:
        """`make(self)`, computed once. For whatever else a backend wants to know of a mask."""
        if make not in self._derived:
            with torch.inference_mode(False):
                self._derived[make] = unobserved(make)(self)
        return self._derived[make]

    @property
    def transposed(self) -> TileMask:
        """The rows that see each column. Its patterns have the same numbers."""
        return self.derived(_transpose)

    @property
    def abi_fields(self) -> tuple[int, ...]:
        """As the C ABI's `ra_tile_mask`."""
        pointers = (tensor.data_ptr() for tensor in (self.starts, self.tiles, self.patterns, self.bits))
        return *pointers, self.starts.shape[1] if len(self.starts) > 1 else 0


def count_tiles(tokens: int) -> int:
    return -(-tokens // TILE)


def unpack_bits(words: Tensor) -> Tensor:
    """From `[..., words]` to bool `[..., words * 32]`."""
    return (words[..., None] >> torch.arange(WORD_BITS, dtype=torch.int32, device=words.device) & 1).flatten(-2).bool()


def _by_batch_row(starts: Tensor, row_tiles: int) -> Tensor:
    return starts.unfold(0, row_tiles + 1, row_tiles).int().contiguous()


def row_tile_of_entries(mask: TileMask) -> Tensor:
    """Counted through all batch rows. An unused entry gets the number after the last."""
    entries = torch.arange(len(mask.tiles), dtype=torch.int32, device=mask.tiles.device)
    return torch.searchsorted(mask.starts[:, 1:].flatten().contiguous(), entries, right=True)


def _grid(mask: TileMask) -> Tensor:
    """As `from_grid` takes it."""
    grid = mask.tiles.new_full((len(mask.starts) * count_tiles(mask.rows) + 1, count_tiles(mask.columns)), EMPTY)
    grid[row_tile_of_entries(mask), mask.tiles] = mask.patterns
    return grid[:-1].unflatten(0, (len(mask.starts), -1))


def _transpose(mask: TileMask) -> TileMask:
    """The host never waits for the device here."""
    batch, row_tiles, column_tiles = len(mask.starts), count_tiles(mask.rows), count_tiles(mask.columns)
    source = row_tile_of_entries(mask)
    target = (source // row_tiles * column_tiles + mask.tiles).clamp_(max=batch * column_tiles)
    target, order = target.sort(stable=True)
    starts = torch.searchsorted(target, torch.arange(batch * column_tiles + 1, device=target.device))
    tiles, bits = (source % row_tiles).int()[order], _transpose_bits(mask.bits)
    return TileMask(mask.columns, mask.rows, _by_batch_row(starts, column_tiles), tiles, mask.patterns[order], bits)


def _transpose_bits(bits: Tensor) -> Tensor:
    """Swap the squares of 32 x 32 bits, and then within each square ever smaller ones, as in Hacker's Delight, 7-3."""
    squares = bits.view(-1, TILE_WORDS, WORD_BITS, TILE_WORDS).transpose(1, 3)
    squares = squares.clone(memory_format=torch.contiguous_format)
    for width, low_halves in ((16, 0x0000FFFF), (8, 0x00FF00FF), (4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555)):
        upper, lower = squares.view(-1, 2, width, TILE_WORDS).unbind(1)
        differs = (upper >> width).bitwise_xor_(lower).bitwise_and_(low_halves)
        lower ^= differs
        upper ^= differs << width
    return squares.view(-1, TILE, TILE_WORDS)
