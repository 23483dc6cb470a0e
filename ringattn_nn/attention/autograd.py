"""The executor as an autograd Function, for eager mode: an operator would cost more than a short attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ringattn_nn.attention import calls, execute
from ringattn_nn.attention.repeats import run_pass
from ringattn_nn.attention.spec import Spec
from ringattn_nn.attention.tape import Kept, Tape
from ringattn_nn.backends.contract import ScoreParams

_Gradients = Sequence[Tensor | None]
_Call = tuple[Spec, ScoreParams, bool, Tape | None, Kept | None]


class Attention(torch.autograd.Function):
    """Returns `(out, lse)` if `returns_lse` or the heads are split, and else the output alone, which is quicker."""

    @staticmethod
    def forward(ctx: Any, call: _Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Any:
        spec, scores, returns_lse, tape, kept = call
        if tape is None:
            out, lse, *saved = run_pass(execute.forward, spec, scores, (q, k, v))
        else:
            out, lse, *saved = tape.forward(kept, spec, scores, (q, k, v))
        ctx.call = spec, scores, calls.call_number(spec), returns_lse
        if scores is not spec.scores or spec.stages:
            # The scores hold the slopes and sinks too; saving them lets autograd notice a change in place.
            # `lse` ties a second derivative to the inputs where no other saved tensor is an output.
            saved += [scores.slopes, sinks, lse if spec.stages else None]
        ctx.save_for_backward(*saved)
        return (out, lse) if returns_lse or spec.stages else out

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None = None) -> _Gradients:
        (spec, scores, number, returns_lse), tensors = ctx.call, ctx.saved_tensors
        # Whether a loss uses lse may differ from rank to rank, but all must send the same messages.
        arguments = spec, scores, number, (dout, dlse if returns_lse else None, *tensors)
        if torch.is_grad_enabled():
            gradients = FirstOrderOnly.apply("attention", lambda: calls.backward(*arguments), dout, dlse, *tensors)
        else:
            gradients = calls.backward(*arguments)
        return None, *gradients


# `Function.apply` spends as long on functorch's wrappers as a launch takes. Under a transform it must run, to refuse.
apply_directly = super(torch.autograd.Function, Attention).apply


class FirstOrderOnly(torch.autograd.Function):
    """Gradients that raise when differentiated. `once_differentiable` would take them for constants of the inputs."""

    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], _Gradients], *sources: Tensor | None) -> _Gradients:
        ctx.operation = name
        return tuple(None if each is None else each.clone() for each in compute())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            f"ringattn_nn's {ctx.operation} has no second derivative: its gradients cannot be differentiated"
        )
