"""The one way in, for the modules and `ra.attention`: read the arguments, resolve the spec, execute it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ringattn_nn.agreement import wants_gradient
from ringattn_nn.arguments import Inputs, Options, is_dtensor, read_inputs
from ringattn_nn.engine import calls, operators, tape
from ringattn_nn.engine.autograd import Attention, apply_directly
from ringattn_nn.engine.dtensors import HeadSplit, read_dtensors
from ringattn_nn.engine.group import Group
from ringattn_nn.engine.placed import PlacedBatch
from ringattn_nn.engine.spec import Call, resolve
from ringattn_nn.plan.masks import Masks

Plans = tuple[PlacedBatch | None, PlacedBatch | None]
Tensors = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]  # q, k, v, the slopes and the sinks, as given
_TRACING_MODES = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE


def is_traced(q: object) -> bool:
    """Whether the call must be an operator, since a tracer cannot see what a kernel does through a pointer."""
    if torch.compiler.is_compiling() or (isinstance(q, Tensor) and q.is_meta):
        return True
    return bool(torch._C._len_torch_dispatch_stack()) and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def attend(
    group: Group,
    tensors: Tensors,
    options: Options,
    plans: Callable[[Inputs], Plans],
    heads_first: bool,
    returns_lse: bool,
) -> Any:
    """`plans` may raise, as the other checks of the arguments do: the error reaches all ranks."""
    split = None

    def read() -> Call:
        nonlocal split
        inputs, split = _read(tensors, heads_first)
        backward = wants_gradient(inputs.q, inputs.k, inputs.v, inputs.sinks)
        return Call(inputs, options, *plans(inputs), backward, bool(returns_lse))

    with calls.turn(group.agreement):
        kept = None if (running := tape.running.get()) is None else running.take()
        call, spec = resolve(group, read, kept is None)
        q, k, v, _, sinks, _ = call.inputs
        seed = calls.shared_seed(group.grid, calls.draw_seed(q.device), kept) if options.dropout else None
        scores = calls.scores_of(spec, call.inputs, seed)
        apply = Attention.apply if torch._C._are_functorch_transforms_active() else apply_directly
        results = apply((spec, scores, returns_lse, running, kept), q, k, v, sinks)
    if type(results) is not tuple and split is None:
        return results.transpose(1, 2) if heads_first else results
    out, lse = results if type(results) is tuple else (results, None)
    return _as_asked(out, lse if returns_lse else None, heads_first, split)


def attend_as_operator(
    site: Callable[[Inputs], operators.Site],
    tensors: Tensors,
    options: Options,
    masks: Masks,
    heads_first: bool,
    returns_lse: bool,
) -> Any:
    inputs, split = _read(tensors, heads_first)
    out, lse = operators.attend(inputs, options, masks, site(inputs))
    return _as_asked(out, lse if returns_lse else None, heads_first, split)


def _read(tensors: Tensors, heads_first: bool) -> tuple[Inputs, HeadSplit | None]:
    return (
        read_dtensors(*tensors, heads_first) if is_dtensor(tensors[0]) else (read_inputs(*tensors, heads_first), None)
    )


def _as_asked(out: Tensor, lse: Tensor | None, heads_first: bool, split: HeadSplit | None) -> Any:
    if heads_first:
        out = out.transpose(1, 2)
    if split is not None:
        out = split.wrap(out, 1 if heads_first else 2)
    if lse is None:
        return out
    return out, lse.float() if split is None else split.wrap(lse.float(), 1)
