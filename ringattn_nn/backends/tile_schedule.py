"""The order in which the Hopper kernels work through a tile mask. The host never waits for the device here."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.backends.tile_mask import TileMask, row_tile_of_entries

# Lists whose lengths differ by less keep their order, since neighbours read the same data from L2.
_CLASSES_PER_DOUBLING = 4


class TileSchedule(NamedTuple):
    """The C ABI's `ra_tile_schedule`. All tensors are contiguous int32."""

    # `[batch or 1, row tiles, 4]`, the longest first: a row tile, its first entry, the end of its entries, and its lead
    lists: Tensor
    tiles: Tensor
    patterns: Tensor
    turns: Tensor | None
    pattern_count: int

    @property
    def abi_fields(self) -> tuple[int, ...]:
        """As the structure's fields."""
        pointers = self.lists.data_ptr(), self.tiles.data_ptr(), self.patterns.data_ptr()
        return *pointers, 0 if self.turns is None else self.turns.data_ptr(), len(self.tiles), self.pattern_count


def forward_schedule(mask: TileMask) -> TileSchedule:
    """For each tile of queries, the key tiles in the mask's own order."""
    return TileSchedule(_lists(mask, torch.zeros_like(mask.starts)), mask.tiles, mask.patterns, None, len(mask.bits))


def backward_schedule(mask: TileMask) -> TileSchedule:
    """For each tile of keys, the query tiles in an order that keeps q, dout and dq in L2.

    The kernel walks a list from its end, where the query tiles that see the most keys are. So lists that contain one
    another, as under causal masks, block diffusion and trees, all begin with the same steps. A list's lead is how many
    query tiles would come before its first step in a list of all. The kernel aligns the lists of a window by that.
    """
    by_keys = mask.transposed
    places = mask.starts.diff().argsort(stable=True).argsort()
    batch_row, key_tile = _owners(by_keys)
    key_tiles, query_tiles = by_keys.starts.shape[1] - 1, places.shape[1]
    place = _look_up(places, batch_row, by_keys.tiles)
    order = ((batch_row * key_tiles + key_tile) * query_tiles + place).argsort()
    last_places = torch.cat([place.new_zeros(1), place[order]])[by_keys.starts[:, 1:]]
    lists = _lists(by_keys, (query_tiles - 1 - last_places).int())
    return TileSchedule(lists, by_keys.tiles[order], by_keys.patterns[order], None, len(mask.bits))


def deterministic_schedule(mask: TileMask) -> TileSchedule:
    """`backward_schedule` with each entry's turn: key tiles add to a tile of dq in the order of their lists."""
    schedule = mask.derived(backward_schedule)
    batch_row, key_tile = _owners(mask.transposed)
    place = _look_up(schedule.lists[..., 0].argsort(), batch_row, key_tile)
    query_tiles, key_tiles = mask.starts.shape[1] - 1, schedule.lists.shape[1]
    by_queries = ((batch_row * query_tiles + schedule.tiles) * key_tiles + place).argsort().argsort()
    return schedule._replace(turns=(by_queries - _look_up(mask.starts, batch_row, schedule.tiles)).int())


def _lists(mask: TileMask, leads: Tensor) -> Tensor:
    lengths = mask.starts.diff()
    order = (lengths.log2() * _CLASSES_PER_DOUBLING).floor().argsort(descending=True, stable=True)
    columns = (column.gather(1, order) for column in (mask.starts, mask.starts[:, 1:], leads))
    return torch.stack([order.int(), *columns], 2)


def _owners(mask: TileMask) -> tuple[Tensor, Tensor]:
    """Each entry's batch row and row tile. An unused entry gets the batch row after the last."""
    owner, row_tiles = row_tile_of_entries(mask), mask.starts.shape[1] - 1
    return owner // row_tiles, owner % row_tiles


def _look_up(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Unused entries may point anywhere."""
    return table[rows.clamp(max=len(table) - 1), columns.clamp(0, table.shape[1] - 1)]
