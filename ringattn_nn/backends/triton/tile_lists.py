"""A tile mask in the order in which the Triton kernels work on it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.backends.tile_mask import FULL, TileMask, row_tile_of_entries

TABLE_FIELDS = 4


class TileLists(NamedTuple):
    """Each row tile's partial entries come before its full ones, so that the tiles with no mask are one run."""

    # `[batch or 1, row tiles, TABLE_FIELDS]`. At t: row tile t's first entry, first full entry and end, and then
    # which row tile is t-th by its number of entries, longest first.
    table: Tensor
    tiles: Tensor
    patterns: Tensor


def tile_lists(mask: TileMask) -> TileLists:
    """For `TileMask.derived`. The host never waits for the device here."""
    begins, ends, device = mask.starts[:, :-1], mask.starts[:, 1:], mask.starts.device
    runs, order = (2 * row_tile_of_entries(mask).int() + (mask.patterns == FULL)).sort(stable=True)
    full_runs = torch.arange(1, 2 * ends.numel(), 2, dtype=torch.int32, device=device).view(ends.shape)
    first_full = torch.searchsorted(runs, full_runs, out_int32=True)
    longest_first = (begins - ends).argsort(dim=1, stable=True).int()
    return TileLists(torch.stack([begins, first_full, ends, longest_first], 2), mask.tiles[order], mask.patterns[order])
