"""How many multiprocessors a kernel leaves free for the messages that travel beside it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ringattn_nn.attention.heads import Stage
from ringattn_nn.backends.contract import Block
from ringattn_nn.comm import Transport, nccl
from ringattn_nn.comm.grid import Grid
from ringattn_nn.exchange.steps import DeviceStep

FEWEST_FREE, MOST_FREE = nccl.NETWORK_CHANNELS, 16
_OPERATIONS_PER_SECOND = 550e12  # an H100's
_Message = Sequence[int]  # bytes by distance round the group: a send shares its channels with the opposite receive


def blocks_of(
    grid: Grid, steps: Sequence[DeviceStep], stages: Sequence[Stage], q: Tensor, k: Tensor, v: Tensor, backward: bool
) -> tuple[Block | None, ...]:
    """Each step's block for one pass, with `beside_transfers` and `only`. q, k and v are this rank's shards."""
    batch, tokens, heads, _ = q.shape
    key_heads, dims, last = k.shape[2], q.shape[3] + v.shape[3], len(steps) - 1
    if stages:
        heads, key_heads = (max(map(len, shares)) for shares in stages[0])
    row, only = key_heads * dims * q.itemsize, sum(step.block is not None for step in steps) == 1

    def keys_of(number: int) -> _Message:
        if (transfer := steps[number].transfer) is None:
            return [batch * steps[number].keys * row]
        sent, received = np.roll([transfer.send_counts, transfer.receive_counts], -grid.ring.rank, axis=1)
        return (np.maximum(sent[1:], received[:0:-1]) * row).tolist()

    def fitted(number: int, block: Block) -> Block:
        pairs = steps[number].pairs or block.keys_of_query.rows * steps[number].keys / 2
        seconds = (5 if backward else 2) * dims * batch * heads * pairs / _OPERATIONS_PER_SECOND
        # Forward, the next step's keys travel. Backward, that step's gradients do, and the keys of the step before.
        beside = [number + 1] * (number < last) + [number - 1] * (backward and number > 1)
        free = _free_for(grid.ring, [keys_of(other) for other in beside], seconds)
        if backward and last > 1:  # a message may still be under way from the step before
            free = max(free, FEWEST_FREE)
        if len(stages) > 1:  # the next stage's queries arrive, or the last one's results leave, or both
            of_stage = [batch * tokens * heads * q.shape[3] * q.itemsize] * (grid.ulysses.size - 1)
            free = max(free, _free_for(grid.ulysses, [of_stage] * min(2, len(stages) - 1), seconds * len(steps)))
        return block._replace(beside_transfers=free, only=only)

    return tuple(step.block and fitted(number, step.block) for number, step in enumerate(steps))


def _free_for(transport: Transport, messages: Sequence[_Message], seconds: float) -> int:
    """As many as carry the messages in that time. More would be idle, and with fewer the next kernel would wait."""
    if not messages:
        return 0
    if not transport.is_within_node():
        return FEWEST_FREE
    needed = sum(map(sum, messages)) / (nccl.NVLINK_CHANNEL_BANDWIDTH * max(seconds, 1e-9))
    usable = max(sum(nccl.channels(message, transport.size, within_node=True)) for message in messages)
    return max(FEWEST_FREE, 2 * math.ceil(min(needed, usable, MOST_FREE) / 2))  # work-groups come in pairs
