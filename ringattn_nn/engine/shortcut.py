"""Repeated plain calls on one device, with as little Python as can be.

An H100 finishes both passes over 2k tokens in 0.3 ms, which is less than the general route takes to launch them.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ringattn_nn.backends.contract import OutAndLse
from ringattn_nn.engine.autograd import first_order_only
from ringattn_nn.engine.passes import Job


def memo_for(q: Tensor, k: Tensor, v: Tensor, window: object, *options: object) -> list[Job] | None:
    """A list that holds the job of such a call, once one has been checked. None if the call is not plain."""
    if not (type(q) is type(k) is type(v) is Tensor) or torch._C._is_any_autocast_enabled():
        return None
    try:
        sides = (None,) if window is None else (type(window), *window)  # type: ignore[misc]
        tensors = [(each.shape, each.dtype, each.device, each.layout) for each in (q, k, v)]
        return _memo(*tensors, torch.are_deterministic_algorithms_enabled(), *options, *sides)
    except (TypeError, RuntimeError):  # the general route says what is wrong
        return None


@functools.lru_cache(maxsize=64, typed=True)
def _memo(*signature: object) -> list[Job]:
    return []


class OneBlock(torch.autograd.Function):
    """For a job with one block of keys, and no tensor but q, k and v."""

    @staticmethod
    def forward(ctx: Any, job: Job, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _, (block,), backend = job.ring
        assert block is not None
        out, lse = backend.forward(q, k, v, block, job.scores, None, True)
        ctx.job = job
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        job = ctx.job
        _, (block,), backend = job.ring

        def gradients() -> tuple[Tensor, ...]:
            backward = backend.backward(q, OutAndLse(out, lse), dout, None, job.scores, job.deterministic)
            dk, dv = k.new_empty(job.key_shape), k.new_empty(job.key_shape)
            backward.add_block(k, v, block, dk, dv)
            return backward.finish(), dk, dv

        return None, *first_order_only(gradients, out, dout)
