"""From a call's checked arguments to a `Job`, on one device or across a group."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.agreement import agree, fingerprint
from ringattn_nn.arguments import Inputs, Options
from ringattn_nn.backends import Backend, choose_backend
from ringattn_nn.backends.abi import MAX_TOKENS
from ringattn_nn.backends.contract import ScoreParams
from ringattn_nn.comm import transport_for
from ringattn_nn.config import SPConfig
from ringattn_nn.engine.heads import split_heads
from ringattn_nn.engine.passes import Job
from ringattn_nn.engine.ring import Ring
from ringattn_nn.plan.masks import Tokens, read_tokens
from ringattn_nn.plan.schedule import local_schedule
from ringattn_nn.sequence_plan import SequencePlan

_ALONE = transport_for(None, timeout=None)
_MOST_STAGES = 4
# Elements of q per stage. With fewer, a GPU's kernels would no longer fill it.
_SMALLEST_STAGE = 1 << 23


class Masks(NamedTuple):
    attention_mask: Tensor | None
    document_ids: Tensor | None
    cu_seqlens: Tensor | Sequence[int] | None


class Plans(NamedTuple):
    """`keys` is None for self-attention, and `queries` too when the shards are equal consecutive pieces."""

    queries: SequencePlan | None
    keys: SequencePlan | None


class Call(NamedTuple):
    inputs: Inputs
    backward_may_follow: bool
    returns_lse: bool


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(1 << 62, (1,), device=device)


def local_job(
    inputs: Inputs, options: Options, masks: Masks, backend: str | Backend, deterministic: bool, seed: Tensor | None
) -> Job:
    q, k = inputs.q, inputs.k
    tokens = read_tokens(k.shape[1], *masks, q.device)
    if tokens.spans is not None and tokens.length and (rows := tokens.spans.shape[1]) != q.shape[0]:
        given = " and ".join(name for name, mask in masks._asdict().items() if mask is not None)
        raise ValueError(f"{given} describes {rows} rows, but q has {q.shape[0]}; they must be the same")
    queries, keys = (tokens, None) if q.shape[1] == k.shape[1] else (Tokens(q.shape[1]), tokens)
    if keys is not None and keys.has_documents:
        raise ValueError(
            f"document_ids and cu_seqlens need as many queries as keys, but q has {q.shape[1]} and k {k.shape[1]}"
        )
    scores = scores_of(inputs, options, seed)
    schedule = local_schedule(options.window, queries, keys, q.device, scores.needs_positions)
    ring = Ring(_ALONE, schedule, choose_backend(backend, q.device, q.dtype, q.shape[3]))
    return Job(ring, scores, _deterministic(deterministic), _ALONE, (), k.shape)


def sharded_job(
    inputs: Inputs, options: Options, config: SPConfig, plans: Plans, seed: Tensor | None, most_stages: int
) -> Job:
    q, k = inputs.q, inputs.k
    plan, kv_plan = plans
    if plan is None:
        plan = SequencePlan(config, Tokens(q.shape[1] * config.size), "contiguous")
        if k.shape[1] != q.shape[1]:
            kv_plan = SequencePlan(config, Tokens(k.shape[1] * config.size), "contiguous")
    if seed is not None:  # rank 0 decides, without a visit to the host
        seed = config.all_reduce(seed * (config.rank == 0))
    scores = scores_of(inputs, options, seed)
    schedule = plan.schedule(options.window, kv_plan, q.device, scores.needs_positions)
    stages = split_heads(q.shape[2], k.shape[2], config.ulysses_size, most_stages) if config.ulysses_size > 1 else ()
    if len(schedule) > 1 or len(stages) > 1:
        schedule = tuple(block and block._replace(beside_transfers=True) for block in schedule)
    ring = Ring(config.ring_transport, schedule, choose_backend(config.backend, q.device, q.dtype, q.shape[3]))
    return Job(ring, scores, _deterministic(config.deterministic), config.ulysses_transport, stages, k.shape)


def most_stages(config: SPConfig, q: Tensor) -> int:
    if config.ulysses_stages is not None:
        return config.ulysses_stages
    for count in (_MOST_STAGES, 2):
        if q.numel() >= count * _SMALLEST_STAGE:
            return count
    return 1


def check_shards(inputs: Inputs, config: SPConfig, plans: Plans) -> None:
    """Refuse tensors that are not this rank's shards under the plans."""
    plan, kv_plan = plans
    if plan is None:
        if kv_plan is not None:
            raise ValueError("kv_plan came without plan; pass the plan that sharded q as well")
        if (tokens := max(inputs.q.shape[1], inputs.k.shape[1]) * config.size) > MAX_TOKENS:
            raise ValueError(f"the shards add up to {tokens} tokens; the limit is {MAX_TOKENS}")
        return
    key_side = ("plan", plan) if kv_plan is None else ("kv_plan", kv_plan)
    for name, tensor, (plan_name, its_plan) in (("q", inputs.q, ("plan", plan)), ("k", inputs.k, key_side)):
        if not isinstance(its_plan, SequencePlan):
            raise TypeError(f"{plan_name} is a {type(its_plan).__name__}; it must come from config.plan(...)")
        maker = its_plan.config
        if (maker.ring_size, maker.ulysses_size, maker.rank) != (config.ring_size, config.ulysses_size, config.rank):
            raise ValueError(f"{plan_name} was made by {maker!r}, but this module has {config!r}; use the same config")
        if tensor.shape[1] != its_plan.local_len:
            raise ValueError(
                f"{name} has {tensor.shape[1]} tokens, but {plan_name} gives each rank {its_plan.local_len} of "
                f"{its_plan.seq_len}; pass {plan_name}.shard({name}), and a kv_plan for keys of another length"
            )
        if (spans := its_plan.tokens.spans) is not None and (rows := spans.shape[1]) != tensor.shape[0]:
            raise ValueError(f"{name} has {tensor.shape[0]} rows, but the mask or documents of {plan_name} have {rows}")
        if kv_plan is not None and its_plan.tokens.has_documents:
            raise ValueError(f"{plan_name} has documents (document_ids or cu_seqlens), which kv_plan does not support")


def compare_ranks(config: SPConfig, plans: Plans, options: Options, read: Callable[[], Call]) -> Inputs:
    """Call `read`, which checks this rank's tensors, and compare the call across the group if that is due.

    With plans, a comparison is due at their first use; without, at every call.
    """
    memories = [plan.memory for plan in plans if isinstance(plan, SequencePlan)]
    if not config.check or config.size == 1 or (memories and all(memory.compared for memory in memories)):
        return read().inputs
    read = functools.cache(read)

    def describe() -> dict[str, object]:
        (q, k, _, slopes, sinks), backward, returns_lse = read()
        choose_backend(config.backend, q.device, q.dtype, q.shape[3])
        left, right = (None if side == MAX_TOKENS else side for side in options.window)
        fields = {
            "batch size": q.shape[0],
            "length of q": q.shape[1],
            "length of k": k.shape[1],
            "number of heads": q.shape[2],
            "number of key heads": k.shape[2],
            "head size": q.shape[3],
            "dtype": q.dtype,
            "device type": q.device.type,
            "causal": right == 0,
            "window": (left, right or None),
            "scale": options.scale,
            "softcap": options.softcap,
            "dropout": options.dropout,
            "alibi_slopes": None if slopes is None else fingerprint(slopes),
            "sinks": None if sinks is None else fingerprint(sinks),
            "requires_grad": backward,
            "return_lse": backward and returns_lse,
            "deterministic": _deterministic(config.deterministic),
            "ring_exchange": config.ring_exchange,
            "ulysses_stages": config.ulysses_stages,
        }
        for prefix, plan in zip(("", "kv_plan's "), plans, strict=True):
            fields |= {prefix + name: value for name, value in (plan.description() if plan else {}).items()}
        return fields

    agree(config, "attention", describe)
    for memory in memories:
        memory.compared = True
    return read().inputs


def scores_of(inputs: Inputs, options: Options, seed: Tensor | None) -> ScoreParams:
    q, k, _, slopes, sinks = inputs
    scale = q.shape[3] ** -0.5 if options.scale is None else options.scale
    sinks = None if sinks is None else sinks.detach()
    return ScoreParams(scale, q.shape[2] // k.shape[2], 0, options.softcap, options.dropout, seed, slopes, sinks)


def _deterministic(asked: bool) -> bool:
    return asked or torch.are_deterministic_algorithms_enabled()
