"""The ring: queries stay, and blocks of keys and values visit. One loop each way, for every layout and mask."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.backends.contract import Backend, BackwardPass, OutAndLse, ScoreParams, accumulator_dtype, nothing_seen
from ringattn_nn.comm import Pending, Transport
from ringattn_nn.engine.tracing import traced
from ringattn_nn.plan.schedule import Schedule


class Ring(NamedTuple):
    transport: Transport
    schedule: Schedule
    backend: Backend


def ring_forward(
    ring: Ring, q: Tensor, k: Tensor, v: Tensor, scores: ScoreParams, dtype: torch.dtype
) -> tuple[OutAndLse, Tensor | None]:
    """Attend to every rank's keys, with the output in `dtype`. Also returns the last visitor, for `ring_backward`."""
    steps = len(ring.schedule)
    busy = [step for step, block in enumerate(ring.schedule) if block is not None]
    final = busy[-1] if busy and dtype == q.dtype else None
    visitors: Iterable[Tensor | tuple[Tensor, Tensor]] = [(k, v)]
    if steps > 1:
        visitors = _travel(ring.transport, torch.stack([k, v]), range(steps), "forward", reuse_first=True)
    result = None
    for step, (block, visitor) in enumerate(zip(ring.schedule, visitors, strict=True)):
        if block is not None:
            with traced("compute", "forward", step):
                result = ring.backend.forward(q, *_halves(visitor), block, scores, result, step == final)
    return result or nothing_seen(q, scores.sinks, dtype), visitor if isinstance(visitor, Tensor) else None


def ring_backward(
    ring: Ring, gradients: BackwardPass, k: Tensor, v: Tensor, last_visitor: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Add every block to `gradients`, and return `[dk, dv]` of this rank's own block in `dtype`.

    It retraces the forward pass from its end, so each block's sums move towards their owner. They skip every other
    rank: then they travel during one step, and the next step's kernel adds to them in place. The sums of the even and
    of the odd steps meet at the owner, while it computes its own.
    """
    steps = range(len(ring.schedule) - 1, -1, -1)
    visitors: Iterable[Tensor | tuple[Tensor, Tensor]] = [(k, v)]
    sums = sent = arriving = k.new_empty((2, *k.shape), dtype=dtype if len(steps) == 1 else accumulator_dtype(k.dtype))
    if len(steps) > 1:
        assert last_visitor is not None
        visitors = chain(_travel(ring.transport, last_visitor, steps[:-1], "backward", reuse_first=False), visitors)
        sent, arriving = torch.empty_like(sums), torch.empty_like(sums)
    pending = None
    for step, visitor in zip(steps, visitors, strict=True):
        block, begun = ring.schedule[step], step + 2 in steps
        if block is not None:
            with traced("compute", "backward", step):
                gradients.add_block(*_halves(visitor), block, *_halves(sums), begun)
        elif not begun:
            sums.zero_()
        if pending is not None:
            _wait(pending, "gradients", step)
        if step > 0:
            sums, sent, arriving = arriving, sums, sent
            pending = _shift(ring.transport, sent, arriving, -min(step, 2), "gradients", step)
    if len(steps) == 1:
        return sums
    return torch.add(sums, arriving, out=sums if sums.dtype == dtype else torch.empty_like(sums, dtype=dtype))


def _travel(transport: Transport, held: Tensor, steps: range, phase: str, reuse_first: bool) -> Iterator[Tensor]:
    """Yield the `[k, v]` of each step. The next one travels while the caller computes, in two buffers."""
    spare = None
    for step in steps[:-1]:
        arriving = torch.empty_like(held) if spare is None else spare
        pending = _shift(transport, held, arriving, steps.step, phase, step)
        yield held
        _wait(pending, phase, step)
        held, spare = arriving, held if reuse_first or step != steps[0] else None
    yield held


def _halves(pair: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    first, second = pair.unbind() if isinstance(pair, Tensor) else pair
    return first, second


def _shift(transport: Transport, send: Tensor, receive: Tensor, distance: int, phase: str, step: int) -> Pending:
    with traced("exchange", phase, step):
        return transport.shift(send, receive, distance, f"ring {phase}, step {step}")


def _wait(pending: Pending, phase: str, step: int) -> None:
    with traced("wait", phase, step):
        pending.wait()
