"""The one way in, for the modules and `ra.attention`: read the arguments, resolve the spec, execute it."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn_nn.attention import calls, operators, tape
from ringattn_nn.attention.arguments import Inputs, check_indices, is_dtensor, read_inputs, read_options
from ringattn_nn.attention.autograd import Attention
from ringattn_nn.attention.dtensors import HeadSplit, read_dtensors
from ringattn_nn.attention.group import Group
from ringattn_nn.attention.plan_state import PlanState
from ringattn_nn.attention.spec import Call, check_shards, resolve
from ringattn_nn.comm.agreement import wants_gradient
from ringattn_nn.modes import has_tracing_mode
from ringattn_nn.plan.masks import MaskArguments, Window


class Arguments(NamedTuple):
    """A call as the user made it, not yet checked. A module gives plans, and `ra.attention` masks."""

    q: Tensor
    k: Tensor
    v: Tensor
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    indices: Tensor | None
    causal: bool
    window: Window | None
    scale: float | None
    softcap: float | None
    dropout: float
    heads_first: bool
    return_lse: bool
    plan: Any
    kv_plan: Any
    masks: MaskArguments  # no default, which torch 2.5 could not compile


def is_traced(q: object) -> bool:
    """Whether the call must be an operator, since a tracer cannot see what a kernel does through a pointer."""
    return torch.compiler.is_compiling() or (isinstance(q, Tensor) and q.is_meta) or has_tracing_mode()


def attend(group: Group, given: Arguments) -> Tensor | tuple[Tensor, Tensor]:
    """An eager call. A bad argument raises on all ranks."""
    with calls.turn(group.agreement):
        replayed = tape.replay()
        call, spec = resolve(group, partial(_read_with_masks, given), compare=replayed is None)
        q, k, v, _, sinks, *_ = call.inputs
        seed = calls.draw_seed(q.device) if call.options.dropout else None  # in a replay too, for the draws that follow
        scores = calls.scores_of(spec, call.inputs, seed, replayed)
        out, lse = Attention.apply(spec, scores, call.returns_lse, replayed, q, k, v, sinks)
    return _as_asked(out, lse, given, call.split)


def attend_as_operator(config: Any, given: Arguments) -> Tensor | tuple[Tensor, Tensor]:
    """A traced call. `config` is an `SPConfig`, or an `operators.OneDevice`."""
    call = _read(given)
    if not torch.compiler.is_compiling():  # a graph must not depend on the plans, so there the operator checks
        place = config.ring_size, config.ulysses_size, config.ring_rank * config.ulysses_size + config.ulysses_rank
        check_shards(place, call.inputs.q, call.inputs.k, call.plan, call.kv_plan)
    out, lse = operators.attend(config, call, given.plan, given.kv_plan, given.masks)
    return _as_asked(out, lse, given, call.split)


def _read(given: Arguments) -> Call:
    options = read_options(given.causal, given.window, given.scale, given.softcap, given.dropout)
    tensors = given.q, given.k, given.v, given.alibi_slopes, given.sinks
    if is_dtensor(given.q):
        inputs, split = read_dtensors(*tensors, given.heads_first)
    else:
        inputs, split = read_inputs(*tensors, given.heads_first), None
    if given.indices is not None:
        check_indices(given.indices, inputs.q)
        inputs = Inputs(*inputs[:-1], given.indices)  # torch 2.5 cannot compile `_replace`
    backward = wants_gradient(inputs.q, inputs.k, inputs.v, inputs.sinks)
    plan, kv_plan = _placed("plan", given.plan), _placed("kv_plan", given.kv_plan)
    return Call(inputs, options, plan, kv_plan, backward, bool(given.return_lse), split)


def _read_with_masks(given: Arguments) -> Call:
    return calls.with_masks(_read(given), given.masks)


def _placed(name: str, plan: Any) -> PlanState | None:
    if plan is not None and not isinstance(getattr(plan, "placed", None), PlanState):
        raise TypeError(f"{name} is a {type(plan).__name__}; it must come from config.plan(...)")
    return None if plan is None else plan.placed


def _as_asked(out: Tensor, lse: Tensor, given: Arguments, split: HeadSplit | None) -> Tensor | tuple[Tensor, Tensor]:
    if given.heads_first:
        out = out.transpose(1, 2)
    if split is not None:
        out = split.wrap(out, 1 if given.heads_first else 2)
    if not given.return_lse:
        return out
    return out, lse.float() if split is None else split.wrap(lse.float(), 1)
