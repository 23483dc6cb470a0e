"""The one way in, for the modules and `ra.attention`: read the arguments, resolve the spec, execute it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringattn_nn.attention import calls, operators, tape
from ringattn_nn.attention.arguments import (
    Inputs,
    Options,
    Settings,
    autocast_dtype,
    is_dtensor,
    read_inputs,
    read_options,
)
from ringattn_nn.attention.autograd import Attention, apply_directly
from ringattn_nn.attention.dtensors import HeadSplit, read_dtensors
from ringattn_nn.attention.group import Group
from ringattn_nn.attention.placed import PlacedBatch
from ringattn_nn.attention.spec import Call, Spec, compare_call, resolve
from ringattn_nn.attention.spec_cache import SpecCache
from ringattn_nn.comm.agreement import wants_gradient
from ringattn_nn.modes import has_tracing_mode
from ringattn_nn.plan.masks import Masks

Plans = tuple[PlacedBatch | None, PlacedBatch | None]
Tensors = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]  # q, k, v, the slopes and the sinks, as given


def is_traced(q: object) -> bool:
    """Whether the call must be an operator, since a tracer cannot see what a kernel does through a pointer."""
    if torch.compiler.is_compiling() or (isinstance(q, Tensor) and q.is_meta):
        return True
    return bool(torch._C._len_torch_dispatch_stack()) and has_tracing_mode()


def attend(
    group: Group,
    tensors: Tensors,
    options: Options | Settings,
    plans: tuple[Any, Any],
    masks: Masks | None,
    heads_first: bool,
    returns_lse: bool,
) -> Any:
    """A module gives its `plan` and `kv_plan`, and `ra.attention` any masks. A bad argument raises on all ranks."""
    (q, k, v, _, sinks), split = tensors, None
    with calls.turn(agreement := group.agreement):
        kept = None if (running := tape.running.get()) is None else running.take()
        known, signature, spec = _recall(group, tensors, plans, masks, (options, heads_first, returns_lse))
        if spec is not None:
            scores = spec.scores
            if heads_first:
                q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            if agreement is not None and kept is None:
                compare_call(agreement, spec.report, [] if plans[0] is None else [plans[0].placed], q.device)
        else:
            read = partial(_read_call, tensors, options, plans, masks, heads_first, returns_lse)
            call, spec = resolve(group, read, kept is None)
            seed = calls.shared_seed(group.grid, calls.draw_seed(q.device), kept) if call.options.dropout else None
            scores = calls.scores_of(spec, call.inputs, seed)
            if known is not None and not call.options.dropout and call.inputs.q.dtype == q.dtype == k.dtype == v.dtype:
                known.add_signature(signature, spec)
            (q, k, v, _, sinks, _), split = call.inputs, call.split
        apply = Attention.apply if torch._C._are_functorch_transforms_active() else apply_directly
        results = apply((spec, scores, returns_lse, running, kept), q, k, v, sinks)
    if type(results) is not tuple and split is None:
        return results.transpose(1, 2) if heads_first else results
    out, lse = results if type(results) is tuple else (results, None)
    return _as_asked(out, lse if returns_lse else None, heads_first, split)


def _read_call(
    tensors: Tensors,
    options: Options | Settings,
    plans: tuple[Any, Any],
    masks: Masks | None,
    heads_first: bool,
    returns_lse: bool,
) -> Call:
    options = options if isinstance(options, Options) else read_options(*options)
    inputs, split = _read(tensors, heads_first)
    placed = placed_of(*plans) if masks is None else calls.plans_of(masks, inputs.q, inputs.k)
    backward = wants_gradient(inputs.q, inputs.k, inputs.v, inputs.sinks)
    return Call(inputs, options, *placed, backward, bool(returns_lse), split)


def _recall(
    group: Group, tensors: Tensors, plans: tuple[Any, Any], masks: Masks | None, options: object
) -> tuple[SpecCache | None, Any, Spec | None]:
    """Where a call's spec is kept, the signature of its arguments, and the spec if such a call has come before.

    Then its arguments have passed their checks, and need no cast.
    """
    (q, k, v, slopes, sinks), (plan, kv_plan) = tensors, plans
    if not (type(q) is type(k) is type(v) is Tensor and slopes is sinks is kv_plan is masks is None):
        return None, None, None
    if plan is None and group.reordered:  # which may call for a warning
        return None, None, None
    try:
        known = group.specs if plan is None else plan.placed.cache(None).specs
        # fmt: off
        signature = (
            group, options, torch.are_deterministic_algorithms_enabled(),
            q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype,
            q.device, k.device, v.device, q.layout, k.layout, v.layout,
            torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad),
            torch._C._is_any_autocast_enabled() and autocast_dtype(q),
        )
        # fmt: on
        return known, signature, known.by_signature.get(signature)
    except (AttributeError, TypeError, RuntimeError):  # reading the arguments will say what is wrong with them
        return None, None, None


def placed_of(plan: Any, kv_plan: Any) -> Plans:
    for name, each in (("plan", plan), ("kv_plan", kv_plan)):
        if each is not None and not isinstance(getattr(each, "placed", None), PlacedBatch):
            raise TypeError(f"{name} is a {type(each).__name__}; it must come from config.plan(...)")
    return None if plan is None else plan.placed, None if kv_plan is None else kv_plan.placed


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
