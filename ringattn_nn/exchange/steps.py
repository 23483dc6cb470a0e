"""A schedule on the device: the blocks that the kernels take, and the rows that each message carries."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn_nn.backends.contract import Block, Intervals, RowGroups
from ringattn_nn.backends.tile_mask import TILE, TileMask
from ringattn_nn.plan import schedule
from ringattn_nn.plan.layouts import Integers
from ringattn_nn.plan.masks import SequenceMasks, WindowSize, key_bounds
from ringattn_nn.plan.tiles import Tiles


class DeviceTransfer(NamedTuple):
    """See `plan.schedule.Transfer`."""

    send_rows: Tensor
    send_counts: list[int]
    receive_counts: list[int]
    block_rows: Tensor
    # The inverse of `block_rows`; None if rows arrive in order. A slot that nothing fills names the row after the last.
    arrivals: Tensor | None
    returning: RowGroups  # where the gradients of the sent rows belong


class DeviceStep(NamedTuple):
    """See `plan.schedule.Step`."""

    keys: int
    block: Block | None  # None where this rank has no work
    transfer: DeviceTransfer | None = None
    pairs: int | None = None  # of queries and keys that the kernel computes in a row of the batch, if the host knows


class DeviceSchedule(NamedTuple):
    """See `plan.schedule.Schedule`."""

    steps: tuple[DeviceStep, ...]
    relayed: bool = False
    key_order: Tensor | None = None
    padded_queries: Tensor | None = None


def single_step(
    window: WindowSize, queries: SequenceMasks, keys: SequenceMasks | None, device: torch.device, with_positions: bool
) -> DeviceSchedule:
    """For a rank that holds all tokens, with no interior padding. The host never waits for `device`."""
    key_count = (keys or queries).length
    if not queries.length or not key_count:
        return DeviceSchedule((DeviceStep(key_count, None),))
    offset = key_count - queries.length
    if queries.rows is None and (keys is None or keys.rows is None):
        intervals = Intervals(queries.length, key_count, band=(offset - window.left, offset + window.right + 1))
    else:
        table = key_bounds(window, queries, keys, queries.length, device)
        intervals = Intervals(queries.length, key_count, table.contiguous())
    block = Block(intervals)
    if with_positions:
        of_queries, of_keys = (torch.arange(i, key_count, dtype=torch.int32, device=device) for i in (offset, 0))
        block = Block(intervals, of_queries, of_keys)
    return DeviceSchedule((DeviceStep(key_count, block),))


def upload(
    plan: schedule.Schedule, queries: int, query_positions: Integers | None, batch: int, device: torch.device
) -> DeviceSchedule:
    """`query_positions` are in the keys' coordinates."""
    indices = [[] if step.transfer is None else _indices(step.transfer, batch * step.keys) for step in plan.steps]
    arrays = [query_positions, plan.key_order]
    for step, of_transfer in zip(plan.steps, indices, strict=True):
        arrays += [*(step.table if isinstance(step.table, Tiles) else [step.table]), step.key_positions, *of_transfer]
    tensors = _in_one_copy([array for array in arrays if array is not None], device)
    intervals: dict[int, tuple[Intervals, int]] = {}  # with pairs. Steps with one table share its transpose too

    def on_device(array: Integers | None) -> Tensor | None:
        return None if array is None else tensors[id(array)]

    def convert(step: schedule.Step, of_transfer: list[Integers]) -> DeviceStep:
        block = transfer = pairs = None
        positions = on_device(query_positions), on_device(step.key_positions)
        if isinstance(table := step.table, Tiles):
            starts, columns, patterns, bits = (tensors[id(array)] for array in table)
            tiles = TileMask(queries, step.keys, starts, columns, patterns, bits)
            block = Block(Intervals.everything(queries, step.keys), *positions, tiles=tiles)
            pairs = len(columns) * TILE**2 // len(starts)
        elif table is not None:
            if id(table) not in intervals:
                sizes = table[1] - table[0]
                typical = (total := int(sizes.sum())) // int(np.count_nonzero(sizes))
                bounds = Intervals(queries, step.keys, on_device(table), typical_size=typical)
                intervals[id(table)] = bounds, total // len(sizes)
            bounds, pairs = intervals[id(table)]
            block = Block(bounds, *positions)
        if step.transfer is not None:
            _, sent, received, order = step.transfer
            rows, block_rows, arrivals, *groups = (tensors[id(array)] for array in of_transfer)
            transfer = DeviceTransfer(
                rows, sent, received, block_rows, None if order is None else arrivals, RowGroups(*groups)
            )
        return DeviceStep(step.keys, block, transfer, pairs)

    padded = (
        None if plan.padded_queries is None else torch.from_numpy(plan.padded_queries).to(device, non_blocking=True)
    )
    return DeviceSchedule(tuple(map(convert, plan.steps, indices)), plan.relayed, on_device(plan.key_order), padded)


def _indices(transfer: schedule.Transfer, slots: int) -> list[Integers]:
    """The tensors of a `DeviceTransfer`, in order."""
    block_rows = np.arange(slots) if transfer.block_rows is None else transfer.block_rows
    arrivals = np.full(slots, len(block_rows))
    arrivals[block_rows] = np.arange(len(block_rows))
    copies = np.bincount(transfer.send_rows)
    targets = copies.nonzero()[0]
    starts = np.append(0, copies[targets].cumsum())
    return [transfer.send_rows, block_rows, arrivals, targets, starts, transfer.send_rows.argsort(kind="stable")]


def _in_one_copy(arrays: Sequence[Integers], device: torch.device) -> dict[int, Tensor]:
    """The arrays as int32 tensors, by their `id`."""
    distinct = {id(array): array for array in arrays}
    if not distinct:
        return {}
    # Each begins on 16 bytes, for the kernels' vector loads.
    sizes = [array.size + -array.size % 4 for array in distinct.values()]
    joined = np.zeros(sum(sizes), np.int32)
    for array, first in zip(distinct.values(), accumulate([0, *sizes]), strict=False):
        joined[first : first + array.size] = array.ravel()
    pieces = torch.from_numpy(joined).to(device, non_blocking=True).split(sizes)
    return {key: x[: array.size].view(array.shape) for (key, array), x in zip(distinct.items(), pieces, strict=True)}
