"""The passes as an autograd Function, for eager mode: an operator would cost more than a short attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ringattn_nn.engine import passes

_Gradients = tuple[Tensor | None, ...]


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, job: passes.Job, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, returns_lse: bool
    ) -> tuple[Tensor, ...]:
        (out, lse), saved = passes.forward(job, q, k, v)
        ctx.job, ctx.out_shape = job, q.shape
        # Whether a loss uses lse may differ from rank to rank, but all must send the same messages.
        ctx.set_materialize_grads(bool(returns_lse))
        # The job holds the slopes and sinks too; saving them lets autograd notice a change in place.
        ctx.save_for_backward(lse, job.scores.slopes, sinks, *passes.flatten(saved))
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> _Gradients:
        lse, _, _, *flat = ctx.saved_tensors
        saved = passes.unflatten(flat)

        def gradients() -> _Gradients:
            upstream = saved[0].q.new_zeros(ctx.out_shape) if dout is None else dout
            dq, dkv, dsinks = passes.backward(ctx.job, saved, upstream, dlse)
            return dq, *dkv.unbind(), dsinks

        return None, *first_order_only(gradients, lse, dout, dlse), None


def first_order_only(compute: Callable[[], _Gradients], *sources: Tensor | None) -> _Gradients:
    """Gradients that raise when differentiated. `once_differentiable` would take them for constants of q, k and v."""
    return _FirstOrderOnly.apply(compute, *sources) if torch.is_grad_enabled() else compute()


class _FirstOrderOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], _Gradients], *sources: Tensor | None) -> _Gradients:
        return tuple(None if each is None else each.clone() for each in compute())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError("ringattn_nn's attention has no second derivative: its gradients cannot be differentiated")
