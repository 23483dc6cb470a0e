"""The passes as an autograd Function, for eager mode: an operator would cost more than a short attention."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from . import passes


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: passes.Job, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, ...]:
        (out, lse), saved = passes.forward(job, q, k, v)
        ctx.job, ctx.out_shape = job, q.shape
        ctx.set_materialize_grads(False)
        # The job holds the slopes and sinks too; saving them lets autograd notice a change in place.
        ctx.save_for_backward(lse, job.scores.slopes, sinks, *passes.flatten(saved))
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        lse, _, _, *flat = ctx.saved_tensors
        saved = passes.unflatten(flat)
        if dout is None:
            dout = saved[0].q.new_zeros(ctx.out_shape)
        with torch.no_grad():
            dq, dkv, dsinks = passes.backward(ctx.job, saved, dout, dlse)
            gradients = dq, dkv[0], dkv[1], dsinks
        if torch.is_grad_enabled():
            gradients = _FirstOrderOnly.apply(gradients, lse, dout, dlse)
        return None, *gradients


class _FirstOrderOnly(torch.autograd.Function):
    """Ties gradients to what they depend on. `once_differentiable` would treat them as constants of q, k and v."""

    @staticmethod
    def forward(ctx: Any, gradients: tuple[Tensor | None, ...], *sources: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(None if each is None else each.clone() for each in gradients)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError("ringattn_nn's attention has no second derivative: its gradients cannot be differentiated")
