"""Counting the tiles that a layout makes each rank compute."""

from __future__ import annotations

import torch
from torch import Tensor

from ringattn_nn.plan.layouts import LAYOUTS, TILE, deal


def count_tiles(bounds: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """`[steps, ranks]`: the tiles per head that each rank visits at each ring step.

    `bounds` comes from `key_bounds`, and the positions from `deal`. At step t, rank r holds the keys of rank r - t.
    """
    ranks, slots = query_positions.shape
    first = torch.arange(0, slots, TILE, device="cpu")
    last = (first + TILE - 1).clamp(max=slots - 1)
    edges = torch.stack([bounds[0][:, query_positions[:, first]], bounds[1][:, query_positions[:, last]]])
    rank = torch.arange(ranks, device="cpu")
    tiles = torch.empty((ranks, ranks), dtype=torch.int64, device="cpu")
    for source in range(ranks):  # one at a time, so that memory does not grow with ranks x tokens
        lo, hi = torch.searchsorted(key_positions[source], edges)
        visited = torch.where(hi > lo, (hi + TILE - 1) // TILE - lo // TILE, 0)
        tiles[(rank - source) % ranks, rank] = visited.sum((0, 2))
    return tiles


def critical_path(tiles: Tensor) -> int:
    """Ranks move in step, so a pass takes as long as the slowest rank of each step."""
    return int(tiles.amax(1).sum())


def cheapest_layout(bounds: Tensor, ranks: int) -> str:
    """The shortest critical path; among equals, the one whose ring stops first."""

    def cost(layout: str) -> tuple[int, int]:
        positions = deal(layout, ranks, bounds.shape[-1] // ranks)
        tiles = count_tiles(bounds, positions, positions)
        return critical_path(tiles), max(tiles.any(1).nonzero()[:, 0].tolist(), default=0)

    return min(LAYOUTS, key=cost)
