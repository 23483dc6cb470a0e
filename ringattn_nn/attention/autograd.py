"""The executor as an autograd Function, for eager mode: an operator would cost more than a short attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ringattn_nn.attention import calls, execute, tape
from ringattn_nn.attention.spec import Spec
from ringattn_nn.backends.contract import ScoreParams

_Gradients = Sequence[Tensor | None]


class Attention(torch.autograd.Function):
    """Returns the output, and `lse` or None. The sinks are an argument only so that they get their gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        spec: Spec,
        scores: ScoreParams,
        returns_lse: bool,
        replayed: tape.Recording | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        with spec.grid.guard("attention"):
            results = replayed.results(spec, q, k, v) if replayed else execute.forward_pass(spec)(spec, scores, q, k, v)
        tape.record(spec, scores, results)
        out, lse, *saved = results
        ctx.spec, ctx.number, ctx.returns_lse = spec, calls.call_number(spec), returns_lse
        # A saved output ties a second derivative to the inputs. Under Ulysses only `lse` is one.
        ctx.save_for_backward(scores.seed, scores.indices, scores.slopes, sinks, *saved, lse if spec.stages else None)
        return out, lse if returns_lse or spec.stages else None

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None) -> _Gradients:
        seed, indices, slopes, sinks, *saved = ctx.saved_tensors
        values = None if sinks is None else sinks.detach()
        scores = ctx.spec.scores._replace(seed=seed, indices=indices, slopes=slopes, sinks=values)

        def compute() -> _Gradients:
            # Whether a loss uses lse may differ from rank to rank, but all must send the same messages.
            return calls.backward(ctx.spec, scores, ctx.number, (dout, dlse if ctx.returns_lse else None, *saved))

        return None, None, None, None, *first_order_only("attention", compute, dout, dlse, sinks, *saved)


def first_order_only(operation: str, compute: Callable[[], _Gradients], *sources: Tensor | None) -> _Gradients:
    """`compute()`, whose results depend on `sources` and raise if they are differentiated."""
    return _FirstOrderOnly.apply(operation, compute, *sources) if torch.is_grad_enabled() else compute()


class _FirstOrderOnly(torch.autograd.Function):
    """`once_differentiable` would take the gradients for constants of the inputs."""

    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], _Gradients], *sources: Tensor | None) -> _Gradients:
        ctx.operation = name
        return tuple(None if gradient is None else gradient.clone() for gradient in compute())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            f"ringattn_nn's {ctx.operation} has no second derivative: its gradients cannot be differentiated"
        )
