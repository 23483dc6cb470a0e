"""What happens round the executor in either form of a call, the autograd Function and the operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ringattn_nn import upstream
from ringattn_nn.attention import execute
from ringattn_nn.attention.arguments import Inputs
from ringattn_nn.attention.group import Group
from ringattn_nn.attention.plan_state import PlanState
from ringattn_nn.attention.spec import Call, Spec
from ringattn_nn.attention.tape import Recording
from ringattn_nn.backends.contract import ScoreParams
from ringattn_nn.backends.indexed import Indexed, as_int32
from ringattn_nn.comm.agreement import Agreement, report_of
from ringattn_nn.comm.agreement.reports import CALLS_SINCE
from ringattn_nn.comm.grid import Grid
from ringattn_nn.plan.masks import MaskArguments, SequenceMasks, read_general_mask, read_tokens

_Result = TypeVar("_Result")
_ANY_TIME = nullcontext()
# Work for the host, once a grid's next backward pass has launched its kernels and before it waits for any verdict.
after_next_backward: WeakKeyDictionary[Grid, Callable[[], None]] = WeakKeyDictionary()


def turn(agreement: Agreement | None) -> AbstractContextManager[object]:
    """Keeps another thread's messages out from between a comparison and the exchanges that it vouches for."""
    return _ANY_TIME if agreement is None else agreement.turn


@upstream.disable_dynamo
def outside_graph(run: Callable[[], _Result]) -> _Result:
    return run()


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(1 << 62, (1,), device=device)


def scores_of(spec: Spec, inputs: Inputs, seed: Tensor | None, replayed: Recording | None = None) -> ScoreParams:
    """With this call's tensors. The seed becomes the first rank's, and the indices those of the ring rank's queries."""
    grid, indices = spec.grid, inputs.indices
    if replayed is not None:
        seed, indices = replayed.seed, replayed.indices
    else:
        if seed is not None and grid.size > 1:
            grid.all_reduce(seed := seed * (grid.rank == 0), "sharing the dropout seed")
        indices = None if indices is None else as_int32(indices)
        if indices is not None and grid.ulysses.size > 1:
            indices = grid.ulysses.all_gather(indices, "sharing the indices").movedim(0, 1).flatten(1, 2).contiguous()
        if indices is not None and isinstance(spec.backend, Indexed):
            indices = spec.backend.ordered(indices)
    sinks = None if inputs.sinks is None else inputs.sinks.detach()
    return spec.scores._replace(seed=seed, slopes=inputs.alibi_slopes, sinks=sinks, indices=indices)


def call_number(of: Spec | Group) -> int:
    return 0 if of.agreement is None else of.agreement.calls


def backward(spec: Spec, scores: ScoreParams, number: int, tensors: Sequence[Any]) -> Sequence[Any]:
    """Takes the tensors of `execute.backward`, and returns its gradients."""
    if torch.compiler.is_dynamo_compiling():  # the forward pass was eager, but compiled code has called `backward()`
        return outside_graph(functools.partial(backward, spec, scores, number, tensors))
    if after_next_backward and upstream.is_in_backward() and (work := after_next_backward.pop(spec.grid, None)):
        upstream.call_after_backward(work)
    with turn(spec.agreement):
        if spec.agreement is not None:
            compare_backward(spec.agreement, "attention", number, tensors[0].device)
        with spec.grid.guard("attention's backward pass"):
            return execute.backward(spec, scores, *tensors)


def compare_backward(agreement: Agreement, operation: str, number: int, device: torch.device) -> None:
    """`number` is the forward call's. The ranks agreed on that call, so its number stands for all its fields."""
    # Counted back from now, so that every training step has the same reports.
    fields = {CALLS_SINCE: agreement.calls - number, "device type": device.type}
    agreement.compare(f"{operation}'s backward pass", report_of(fields), device, may_be_late=True)


def with_masks(call: Call, masks: MaskArguments) -> Call:
    """A call of `ra.attention`, with plans for its masks."""
    if masks.are_absent:
        return call
    plan, kv_plan = plans_of(masks, call.inputs.q, call.inputs.k)
    return call._replace(plan=plan, kv_plan=kv_plan)


def plans_of(masks: MaskArguments, q: Tensor, k: Tensor) -> tuple[PlanState | None, PlanState | None]:
    """The plans of q and k on one device. With unequal lengths all masks but `mask` describe the keys."""
    tokens = read_tokens(k.shape[1], masks._replace(mask=None), q.device)
    general = None if masks.mask is None else read_general_mask(masks.mask, q.shape[1])
    if not tokens.length:
        return None, None
    if tokens.rows not in (None, q.shape[0]):
        given = " and ".join(name for name, mask in masks._asdict().items() if mask is not None and name != "mask")
        raise ValueError(f"{given} describes {tokens.rows} rows, but q has {q.shape[0]}; they must be the same")
    if q.shape[1] == k.shape[1]:
        return PlanState(tokens._replace(mask=general), 1, 1, 0), None
    if tokens.has_documents or tokens.block_ends is not None:
        given = "document_ids and cu_seqlens" if tokens.has_documents else "block_ids"
        raise ValueError(f"{given} need as many queries as keys, but q has {q.shape[1]} and k {k.shape[1]}")
    return PlanState(SequenceMasks(q.shape[1], mask=general), 1, 1, 0), PlanState(tokens, 1, 1, 0)
