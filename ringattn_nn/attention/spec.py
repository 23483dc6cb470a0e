"""A call resolved once: everything about it but the tensors' values. Every call but decoding's goes through here."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.attention.arguments import Inputs, Options
from ringattn_nn.attention.dtensors import HeadSplit
from ringattn_nn.attention.group import Group
from ringattn_nn.attention.heads import Stage, most_stages, split_heads
from ringattn_nn.attention.interior_padding import InteriorPadding
from ringattn_nn.attention.overlap import blocks_of
from ringattn_nn.attention.plan_state import PlanState, Use
from ringattn_nn.attention.remainder import keeps_remainder
from ringattn_nn.backends import Backend, choose_backend
from ringattn_nn.backends.adapters import adapted
from ringattn_nn.backends.contract import Block, ScoreParams
from ringattn_nn.backends.indexed import indexed
from ringattn_nn.comm.agreement import Agreement, report_of
from ringattn_nn.comm.agreement.reports import CHECKSUM
from ringattn_nn.comm.grid import Grid
from ringattn_nn.exchange.key_exchange import KeyExchange
from ringattn_nn.exchange.planned import PlannedExchange
from ringattn_nn.exchange.relayed import RelayedRing
from ringattn_nn.modes import unobserved
from ringattn_nn.plan.limits import MAX_TOKENS
from ringattn_nn.plan.masks import SequenceMasks

_MOST_SPECS = 64  # of one plan. An option may change at every step, as an annealed scale does


class Call(NamedTuple):
    """`plan` is None if rank r holds the r-th contiguous chunk, and `kv_plan` is None for self-attention."""

    inputs: Inputs
    options: Options
    plan: PlanState | None
    kv_plan: PlanState | None
    backward_may_follow: bool
    returns_lse: bool
    split: HeadSplit | None = None  # of DTensors, whose local parts the inputs are


class Spec(NamedTuple):
    backend: Backend
    exchange: KeyExchange
    forward_blocks: tuple[Block | None, ...]  # by step
    backward_blocks: tuple[Block | None, ...]
    final_step: int | None  # whose kernel rounds the output
    interior_padding: InteriorPadding | None
    scores: ScoreParams  # for all heads, without the call's tensors
    keeps_remainder: bool
    deterministic: bool
    grid: Grid
    stages: tuple[Stage, ...]  # none if the heads are not split
    sends_lse: bool  # back from the stages. Ranks need to agree on `return_lse` only if a backward pass may follow
    shapes: tuple[torch.Size, torch.Size, torch.Size]  # of this rank's q, k and v
    agreement: Agreement | None
    report: bytes  # what the ranks compare


def resolve(group: Group, read: Callable[[], Call], compare: bool = True) -> tuple[Call, Spec]:
    """Run `read`, which checks this rank's arguments, and compare the call, or its error, across the group."""
    agreement = group.agreement if compare else None
    try:
        call = read()
        (q, k, v, slopes, sinks, first_head, indices), options, plan, kv_plan, backward, returns_lse, _ = call
        deterministic = group.deterministic or torch.are_deterministic_algorithms_enabled()
        tensors = q.shape, k.shape, v.shape, q.dtype, q.device, slopes is not None and slopes.dim(), sinks is None
        top_k = None if indices is None else indices.shape[2]
        key = group, tensors, top_k, first_head, options, backward, returns_lse, deterministic
        if plan is None and group.grid.size > 1:
            _refuse_forgotten_plan(group, call)
        known = group.specs if plan is None else plan.cache(kv_plan).specs
        spec = known.get(key)
        if spec is None:
            placed = _with_plans(group, call)
            kind = q.device, q.dtype, max(q.shape[3], v.shape[3])
            if group.backend != "auto":
                choose_backend(group.backend, *kind)  # here, so that its refusal reaches all ranks
            report = b"" if group.agreement is None else _describe(group, placed, deterministic)
        else:
            report = spec.report
    except Exception as error:
        if agreement is not None:
            agreement.fail("attention", error)
        raise
    if agreement is not None:
        plans = [side for side in (plan, kv_plan) if side is not None]
        # `compare_also` may have added to a plan since its spec was made.
        addenda, repeated = (side.addendum for side in plans), not any(side.addendum_is_new for side in plans)
        for side in plans:
            side.addendum_is_new = False
        per_head = [values for values in (slopes, sinks) if values is not None]
        agreement.compare("attention", report + b"".join(addenda), q.device, per_head, repeated and spec is not None)
    if spec is None:
        with group.grid.guard("attention"):
            spec = _new_spec(group, placed, group.backend_for(*kind), deterministic, report)
        # A CUDA graph may go on reading a spec's tensors, so on one device only a plan may hold any.
        if plan is not None or group.grid.size > 1 or (slopes is indices is None and not options.dropout):
            if len(known) >= _MOST_SPECS:
                known.clear()
            known[key] = spec
    return call, spec


def score_params(inputs: Inputs, options: Options) -> ScoreParams:
    """With the call's tensors as they were given, and no seed."""
    q, k, _, slopes, sinks, first_head, indices = inputs
    scale = q.shape[3] ** -0.5 if options.scale is None else options.scale
    rules = scale, q.shape[2] // k.shape[2], first_head, options.softcap, options.dropout
    return ScoreParams(*rules, None, slopes, None if sinks is None else sinks.detach(), indices)


@unobserved
def _new_spec(group: Group, call: Call, backend: Backend, deterministic: bool, report: bytes) -> Spec:
    (q, k, v, *_), options, plan, kv_plan, *_ = call
    assert plan is not None
    if not backend.takes_tile_masks and not (plan.tokens.mask is call.inputs.indices is None):
        raise ValueError(f'backend "{backend.name}" takes neither mask nor indices; see Backend.takes_tile_masks')
    fitted = adapted(backend, q.shape[3], v.shape[3])
    ring, ulysses, scores = group.grid.ring, group.grid.ulysses, score_params(call.inputs, options)
    rates = group.rates._replace(within_node=ring.is_within_node())
    use = Use(options.window, len(q), rates, q.device, scores.needs_positions)
    steps, relayed, key_order, padded_queries = plan.steps(kv_plan, use)
    stages: tuple[Stage, ...] = ()
    if ulysses.size > 1:
        stages = split_heads(q.shape[2], k.shape[2], ulysses.size, most_stages(group.ulysses_stages, q), ring.size)
    busy = [number for number, step in enumerate(steps) if step.block is not None]
    if scores.indices is not None:
        fitted = indexed(fitted, q, v.shape[3], [step.block for step in steps if step.block], scores, deterministic)
    remainder = keeps_remainder(q, v, options.scale, options.dropout, ulysses.size)
    return Spec(
        backend=fitted,
        exchange=(RelayedRing if relayed else PlannedExchange)(ring, steps, backend),
        forward_blocks=blocks_of(group.grid, steps, stages, q, k, v, backward=False),
        backward_blocks=blocks_of(group.grid, steps, stages, q, k, v, backward=True),
        final_step=busy[-1] if busy and not remainder else None,
        interior_padding=None
        if key_order is None and padded_queries is None
        else InteriorPadding(padded_queries, key_order),
        scores=scores._replace(slopes=None, sinks=None, indices=None),
        keeps_remainder=remainder,
        deterministic=deterministic,
        grid=group.grid,
        stages=stages,
        sends_lse=call.returns_lse or not call.backward_may_follow,
        shapes=(q.shape, k.shape, v.shape),
        agreement=group.agreement,
        report=report,
    )


@unobserved
def _with_plans(group: Group, call: Call) -> Call:
    grid, (q, k, *_) = group.grid, call.inputs
    place = grid.ring.size, grid.ulysses.size, grid.rank
    check_shards(place, q, k, call.plan, call.kv_plan)
    if call.plan is not None:
        call.plan.general_mask(call.kv_plan, len(q))  # here, so that its errors reach all ranks
        return call
    plan, kv_plan = (PlanState(SequenceMasks(x.shape[1] * grid.size), *place) for x in (q, k))
    return call._replace(plan=plan, kv_plan=None if q.shape[1] == k.shape[1] else kv_plan)


def check_shards(
    place: tuple[int, int, int], q: Tensor, k: Tensor, plan: PlanState | None, kv_plan: PlanState | None
) -> None:
    """Refuse tensors that are not the shards of the rank at `place` under the plans."""
    if plan is None:
        if kv_plan is not None:
            raise ValueError("kv_plan came without plan; pass the plan that sharded q as well")
        if (tokens := max(q.shape[1], k.shape[1]) * place[0] * place[1]) > MAX_TOKENS:
            raise ValueError(f"the shards add up to {tokens} tokens; the limit is {MAX_TOKENS}")
        return
    key_side = ("plan", plan) if kv_plan is None else ("kv_plan", kv_plan)
    for name, tensor, (plan_name, its_plan) in (("q", q, ("plan", plan)), ("k", k, key_side)):
        if its_plan.place != place:
            maker, user = ("SPConfig(ring={}, ulysses={}, rank={})".format(*where) for where in (its_plan.place, place))
            raise ValueError(f"{plan_name} was made by {maker}, but this module has {user}; use the same config")
        if tensor.shape[1] != its_plan.local_len:
            raise ValueError(
                f"{name} has {tensor.shape[1]} tokens, but {plan_name} gives each rank {its_plan.local_len} of "
                f"{its_plan.tokens.length}; pass {plan_name}.shard({name}), and a kv_plan for keys of another length"
            )
        if (rows := its_plan.tokens.rows) not in (None, tensor.shape[0]):
            raise ValueError(f"{name} has {tensor.shape[0]} rows, but the mask or documents of {plan_name} have {rows}")
        if kv_plan is not None and its_plan.tokens.has_documents:
            raise ValueError(f"{plan_name} has documents (document_ids or cu_seqlens), which kv_plan does not support")
        if kv_plan is not None and its_plan.tokens.block_ends is not None:
            raise ValueError(f"{plan_name} has block_ids, which kv_plan does not support")
    if kv_plan is not None and kv_plan.tokens.mask is not None:
        raise ValueError("kv_plan has a mask, but a mask belongs to the plan of the queries; see with_masks")


@unobserved
def _describe(group: Group, call: Call, deterministic: bool) -> bytes:
    (q, k, v, slopes, sinks, first_head, indices), options, plan, kv_plan, backward, returns_lse, _ = call
    left, right = (None if side == MAX_TOKENS else side for side in options.window)
    fields = {
        "batch size": q.shape[0],
        "length of q": q.shape[1],
        "length of k": k.shape[1],
        "number of heads": q.shape[2],
        "number of KV heads": k.shape[2],
        "first head": first_head,
        "head size": q.shape[3],
        "head size of v": v.shape[3],
        "dtype": q.dtype,
        "device type": q.device.type,
        "causal": right == 0,
        "window": (left, right or None),
        "scale": options.scale,
        "softcap": options.softcap,
        "dropout": options.dropout,
        "alibi_slopes": None if slopes is None else f"{list(slopes.shape)} with checksum {CHECKSUM}",
        "sinks": None if sinks is None else f"{list(sinks.shape)} with checksum {CHECKSUM}",
        "indices": None if indices is None else list(indices.shape),
        "requires_grad": backward,
        "return_lse": backward and returns_lse,
        "deterministic": deterministic,
        "ring_exchange": group.ring_exchange,
        "ulysses_stages": group.ulysses_stages,
        "link_bandwidth": group.rates.bandwidth,
    }
    general = None if plan is None else plan.general_mask(kv_plan, len(q))
    fields["mask"] = "none" if general is None else general.digest
    for prefix, side in (("", plan), ("kv_plan's ", kv_plan)):
        if side is not None:
            fields |= {prefix + name: value for name, value in side.description.items()}
    return report_of(fields)


def _refuse_forgotten_plan(group: Group, call: Call) -> None:
    uses_positions = call.inputs.alibi_slopes is not None or call.inputs.indices is not None
    order_matters = min(call.options.window) < MAX_TOKENS or uses_positions
    refuse_forgotten_plan(
        group, call.inputs.q.shape[1], lambda plan: plan.is_masked or (plan.is_reordered and order_matters)
    )


def refuse_forgotten_plan(group: Group, local_len: int, is_needed: Callable[[PlanState], bool]) -> None:
    """Without a plan, the shards are taken for contiguous chunks. That is wrong for most plans' shards."""

    def suspect() -> str | None:
        plan = group.last_to_shard.get(local_len)
        return repr(plan) if plan is not None and is_needed(plan) else None

    if suspect():
        gc.collect()  # so that a plan that the caller has dropped never counts
        if plan := suspect():
            raise ValueError(
                f"attention was called without a plan, but {plan} has made shards of this length. Pass that plan; or, "
                'if rank r does hold the r-th chunk of one document, pass config.plan(seq_len, layout="contiguous")'
            )
