"""What a job would cost each rank, counted and not timed."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.plan.cost import count_tiles, critical_path
from ringattn_nn.plan.layouts import TILE, deal
from ringattn_nn.plan.schedule import steps_needed

FP32_BYTES = 4


class Shape(NamedTuple):
    """The busiest rank's attention, after any Ulysses exchange."""

    batch: int
    heads: int
    key_heads: int
    head_dim: int
    element_bytes: int


class Estimate(NamedTuple):
    steps: int
    cost: float  # the critical path in tiles, over perfectly shared useful work
    balance: float  # the mean rank's tiles over the critical path
    bytes_sent: int  # forward plus backward
    peak_bytes: int  # in the backward pass, with the inputs, the output and their gradients


def estimate(bounds: Tensor, layout: str, ring: int, ulysses: int, shape: Shape) -> Estimate:
    """`bounds` comes from `key_bounds`, for all slots."""
    block = bounds.shape[-1] // ring
    positions = deal(layout, ring, block)
    tiles, steps = count_tiles(bounds, positions, positions), steps_needed(bounds, positions, positions)
    path, useful = critical_path(tiles), int((bounds[1] - bounds[0]).sum()) / TILE**2 / ring

    queries, keys = (shape.batch * block * heads * shape.head_dim for heads in (shape.heads, 2 * shape.key_heads))
    tensors = (2 * queries + keys) * shape.element_bytes  # q, the output, k and v
    # Backward, the first visitor is still here and the last is the rank's own; gradients move at every step.
    sent = (steps - 1 + max(steps - 2, 0)) * keys * shape.element_bytes + (steps - 1) * keys * FP32_BYTES
    sent += 2 * tensors * (ulysses - 1) // ulysses
    # Throughout: those, dout and the running dq, and under Ulysses the rank's own shards and their gradients too.
    peak = tensors * (3 if ulysses > 1 else 1) + queries * (shape.element_bytes + FP32_BYTES)
    at_the_end = (queries + keys * min(steps, 2)) * shape.element_bytes  # dq, dk, dv and the last visitor
    in_the_ring = min(steps - 1, 3) * keys * shape.element_bytes + 3 * keys * FP32_BYTES if steps > 1 else 0
    peak += max(in_the_ring, at_the_end)
    return Estimate(steps, path / useful, int(tiles.sum()) / ring / path, sent, peak)


def tile_owners(bounds: Tensor, layout: str, ring: int, seq_len: int, pixels: int) -> Tensor:
    """A sample of the first row's score matrix: the ring rank that computes each pair, or -1 where it is masked."""
    positions = deal(layout, ring, bounds.shape[-1] // ring)
    owner = positions.flatten().argsort() // positions.shape[1]
    sample = torch.linspace(0, seq_len - 1, min(pixels, seq_len), dtype=torch.float64).long()
    lo, hi = bounds[:, 0, sample, None]
    return torch.where((lo <= sample) & (sample < hi), owner[sample, None], -1)
