"""What a job would cost each rank, counted and not timed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ringattn_nn.plan.cost import Rates, choose_exchange
from ringattn_nn.plan.layouts import Placement
from ringattn_nn.plan.traffic import VisibleKeys, count_load

FP32_BYTES = 4


class Shape(NamedTuple):
    """The busiest rank's attention, after any Ulysses exchange."""

    batch: int
    heads: int
    key_heads: int
    head_dim: int
    element_bytes: int


class Estimate(NamedTuple):
    """Of the ring's busiest rank, for one layer and both passes."""

    relayed: bool
    steps: int
    balance: float  # the mean rank's work over the busiest one's
    bytes_sent: int
    peak_bytes: int  # in the backward pass, with the inputs, the output and their gradients
    seconds: float
    ideal_seconds: float  # with the work level, and no exchange


def estimate(mask: VisibleKeys, placement: Placement, ulysses: int, shape: Shape, rates: Rates) -> Estimate:
    """The exchange is the one that a plan with these `rates` takes; its time is scaled to `shape`."""
    load, shard, size = count_load(mask, placement, placement), placement.slots, shape.element_bytes
    exchange = choose_exchange(load, shard, shape.batch, rates)
    row = 2 * shape.key_heads * shape.head_dim  # elements
    rates = rates.for_shape(shape.heads * shape.head_dim, row * size)
    queries, keys = shape.batch * shard * shape.heads * shape.head_dim, shape.batch * shard * row
    tensors, steps = (2 * queries + keys) * size, len(exchange.weights) + 1  # q, the output, k and v

    if exchange.relayed:
        # Backward, the first block is still here and the last is the rank's own; gradients move at every step.
        sent = (2 * steps - 3) * keys * size + (steps - 1) * keys * FP32_BYTES
        in_the_ring, last_block = min(steps - 1, 3) * keys * size + 3 * keys * FP32_BYTES, keys * size
    else:
        outgoing, incoming = (
            rows.sum(0) * (shape.batch // len(rows)) * row * size for rows in (load.sent, load.received)
        )
        last = exchange.weights[-1] / sum(exchange.weights) if steps > 1 else 0
        sent = int((outgoing * (2 - last) + incoming).max())
        last_block, returned = (int(sizes.max() * last) for sizes in (incoming, outgoing))
        # A block with its gradients, before and after packing; or the rank's own gradients with those that came back,
        # and the fp32 copies in which PyTorch's operators sum them. With more steps, both, and the fp32 sums.
        packing, summing = 3 * last_block + returned, keys * size + last_block + returned * (1 + 3 * FP32_BYTES // size)
        in_the_ring = max(packing, summing) if steps <= 2 else packing + summing + keys * size
    sent += 2 * tensors * (ulysses - 1) // ulysses
    # Throughout: those, dout and the running dq, and under Ulysses the rank's own shards and their gradients too.
    peak = tensors * (3 if ulysses > 1 else 1) + queries * (size + FP32_BYTES)
    peak += max(in_the_ring, (queries + keys) * size + last_block)  # or at the end dq, dk, dv and the last block
    work = float(np.mean(load.work)) * shape.batch / mask.rows
    return Estimate(
        relayed=exchange.relayed,
        steps=steps,
        balance=float(np.mean(load.work) / max(load.work.max(), 1)),
        bytes_sent=sent,
        peak_bytes=peak,
        seconds=float(exchange.seconds_at(load, shard, shape.batch, rates).max()),
        ideal_seconds=work * rates.pair + shape.batch * shard * rates.token,
    )
