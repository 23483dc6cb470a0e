"""`scaled_dot_product_attention`: torch's function on our kernels, on one device or on shards."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.config import SPConfig
from ringattn_nn.functional import attention
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.sequence_plan import SequencePlan
from ringattn_nn.upstream import assert_on_device, disable_dynamo

VERY_NEGATIVE = -1e3  # exp of it is 0 in every dtype
ONE_DEVICE = SPConfig()


class Placing(NamedTuple):
    """Where the tensors of a call are. Without plans, rank r holds the r-th contiguous chunk."""

    config: SPConfig = ONE_DEVICE
    plan: SequencePlan | None = None
    kv_plan: SequencePlan | None = None
    is_local: bool = False  # every rank has all keys, and the config only lends its options

    @staticmethod
    def of(config: SPConfig | None, plan: SequencePlan | None, kv_plan: SequencePlan | None) -> Placing:
        """From the user's arguments."""
        for name, given in (("plan", plan), ("kv_plan", kv_plan)):
            if not (given is None or isinstance(given, SequencePlan)):
                raise TypeError(f"{name} is a {type(given).__name__}; it must come from config.plan(...)")
        if plan is None and kv_plan is not None:
            raise ValueError("kv_plan came without plan; pass the plan that sharded query as well")
        return Placing(config or (ONE_DEVICE if plan is None else plan.config), plan, kv_plan)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    plan: SequencePlan | None = None,
    kv_plan: SequencePlan | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` on our kernels, whole or on this rank's shards.

    Args:
        query, key, value: `[..., heads, tokens, head_dim]`, or `[tokens, head_dim]`. Leading dimensions broadcast.
        attn_mask: broadcasts to `[..., heads, queries, keys]` of the whole sequence. True, or an added 0, lets a query
            see a key; False, or -1000 and below, hides it. Any other bias is refused. A query that sees no key gives 0.
        dropout_p: the share of weights that is dropped. It applies whenever it is above 0.
        is_causal: query i sees the keys up to i, also if their numbers differ.
        scale: by default `head_dim ** -0.5`.
        enable_gqa: `key` and `value` may have fewer heads than `query`.
        plan: the plan that sharded the three tensors. Every rank of its group must make the call.
        kv_plan: the plan that sharded `key` and `value`, if they are another sequence.

    Returns:
        `[..., heads, queries, value's head_dim]`; with a plan, this rank's queries.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor; pad a nested one, and pass an attn_mask")
        if tensor.dim() < 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [..., tokens, head_dim]")
    placing = Placing.of(None, plan, kv_plan)
    dims = max(query.dim(), key.dim(), value.dim())
    q, k, v = (x[(None,) * (max(dims, 3) - x.dim())] for x in (query, key, value))
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    heads, kv_heads = _head_counts(q.shape[-3], k.shape[-3], v.shape[-3], enable_gqa)
    q, k, v = (
        _rows(q, batch, heads),
        _rows(_repeated(k, kv_heads), batch, kv_heads),
        _rows(_repeated(v, kv_heads), batch, kv_heads),
    )
    seen = None
    if attn_mask is not None:
        lengths = (q.shape[2], k.shape[2]) if plan is None else (plan.seq_len, (kv_plan or plan).seq_len)
        seen, whole = read_mask("attn_mask", attn_mask), (*batch, heads, *lengths)
        if seen.dim() > len(whole) or any(
            size not in (1, full) for size, full in zip(seen.shape[::-1], whole[::-1], strict=False)
        ):
            raise ValueError(
                f"attn_mask has shape {list(seen.shape)}; it must broadcast to {list(whole)}, for the whole sequence"
            )
        seen = seen[(None,) * (len(whole) - seen.dim())]
        seen = _rows(seen, batch if any(size != 1 for size in seen.shape[:-3]) else (1,) * len(batch), seen.shape[-3])
    out, _ = attend(q, k, v, seen, placing, causal=is_causal, scale=scale, dropout=dropout_p)
    out = out.reshape(*batch, *out.shape[1:])
    return out[0] if dims == 2 else out


def visible(mask: Tensor) -> Tensor:
    """Of a boolean or additive mask."""
    return mask if mask.dtype == torch.bool else mask > VERY_NEGATIVE


def has_no_bias(mask: Tensor) -> Tensor:
    return mask.new_ones(()) if mask.dtype == torch.bool else ((mask == 0) | (mask <= VERY_NEGATIVE)).all()


def read_mask(name: str, mask: Tensor) -> Tensor:
    """As booleans, with size 1 along the dimensions that it was only expanded along."""
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(
            f"{name} is {getattr(mask, 'dtype', type(mask).__name__)}; it must be a boolean or floating-point tensor"
        )
    if mask.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, and a learned bias is not supported; for ALiBi there is alibi_slopes"
        )
    mask = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]
    if mask.dtype != torch.bool:
        message = (
            f"{name} is an additive bias, which is not supported; its values must be 0, or {VERY_NEGATIVE:g} and below"
        )
        if torch.compiler.is_compiling() or mask.is_meta:
            assert_on_device(has_no_bias(mask), message)
        elif not has_no_bias(mask):
            raise ValueError(message)
    return visible(mask)


def attend(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, placing: Placing, return_lse: bool = False, **options: Any
) -> tuple[Tensor, Any]:
    """On `[batch, heads, tokens, head_dim]`, with SDPA's masks. `seen` broadcasts to the whole sequence's scores."""
    batch, heads = q.shape[:2]
    if seen is not None and _differs_by_head(seen):
        # The kernels have one mask for all heads, so each head becomes a row of the batch.
        tensors = q, _repeated(k, heads), _repeated(v, heads), seen
        q, k, v, seen = (_rows(x, (batch,), heads).flatten(0, 1)[:, None] for x in tensors)
    seen = None if seen is None else seen[:, 0]
    if placing.plan is None and (placing.is_local or placing.config.size == 1):
        out, lse = _attend_here(q, k, v, seen, placing.config, return_lse, **options)
    else:
        config, plan, kv_plan, _ = placing
        is_skewed = options["causal"] and plan is not None and kv_plan is not None and plan.seq_len != kv_plan.seq_len
        if seen is not None or is_skewed:
            plan, kv_plan = _masked_plans(plan, kv_plan, seen, len(q), is_skewed)
        module = HybridSPAttention(
            config, heads_first=True, **{**options, "causal": options["causal"] and not is_skewed}
        )
        result = module(q, k, v, plan, kv_plan=kv_plan, return_lse=return_lse)
        out, lse = result if return_lse else (result, None)
    return out.reshape(batch, heads, *out.shape[2:]), lse.reshape(batch, heads, lse.shape[2]) if return_lse else None


def _differs_by_head(seen: Tensor) -> bool:
    return seen.shape[1] > 1 and (torch.compiler.is_compiling() or not torch.equal(seen, seen[:, :1].expand_as(seen)))


def _attend_here(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Tensor | None,
    config: SPConfig,
    return_lse: bool,
    causal: bool,
    **options: Any,
) -> tuple[Tensor, Any]:
    queries, keys = q.shape[2], k.shape[2]
    seen = None if seen is None else seen.expand(-1, -1, keys)
    if causal and keys > queries:  # no query sees the further keys
        k, v, keys, seen = k[:, :, :queries], v[:, :, :queries], queries, None if seen is None else seen[..., :queries]
    if seen is not None and seen.shape[1] > 1:
        options["mask"] = seen
    elif seen is not None:
        options["attention_mask"] = seen[:, 0].expand(len(q), -1)
        if queries == keys:  # with equal lengths that would cover the queries too
            q = pad(q, (0, 0, 0, 1))
    if causal:  # SDPA lines the first query up with the first key, and we the last with the last
        options["window"] = None, q.shape[2] - keys
    options["backend"], options["deterministic"] = config.backend, config.deterministic
    result: Any = attention(q, k, v, heads_first=True, return_lse=return_lse, **options)
    return (result[0][:, :, :queries], result[1][:, :, :queries]) if return_lse else (result[:, :, :queries], None)


# Every layer brings the same mask. By plan, then by the kind of call: the last mask, and the plan that holds it.
_masked: WeakKeyDictionary[SequencePlan, dict[Any, tuple[Tensor, SequencePlan]]] = WeakKeyDictionary()


@disable_dynamo
def _masked_plans(
    plan: SequencePlan, kv_plan: SequencePlan | None, seen: Tensor | None, batch: int, is_skewed: bool
) -> tuple[SequencePlan, SequencePlan | None]:
    keys = kv_plan or plan
    if is_skewed:
        earlier = torch.arange(keys.seq_len, device="cpu") <= torch.arange(plan.seq_len, device="cpu")[None, :, None]
        seen = earlier if seen is None else seen & earlier.to(seen.device)
    assert seen is not None
    if seen.shape[1] == 1:  # in the keys' plan, since SDPA gives a padded query its output
        return plan, _with_mask(keys, "attention_mask", seen[:, 0].expand(batch, keys.seq_len), kv_plan is None)
    return _with_mask(plan, "mask", seen.expand(-1, -1, keys.seq_len), kv_plan is None), kv_plan


def _with_mask(plan: SequencePlan, argument: str, mask: Tensor, is_self: bool) -> SequencePlan:
    if plan.placed.has_own_masks:
        raise ValueError("a mask was passed with a plan that has masks of its own; give them all to config.plan")
    known, kind = _masked.setdefault(plan, {}), (argument, mask.device, is_self)
    if kind not in known or not torch.equal(known[kind][0], mask):
        known[kind] = mask.clone(), plan.with_masks(**{argument: mask})
    return known[kind][1]


def _head_counts(of_query: int, of_key: int, of_value: int, enable_gqa: bool) -> tuple[int, int]:
    """Of the result, and of keys and values alike."""
    heads = max(of_query, of_key, of_value)
    if any(of_query % count if enable_gqa else count not in (1, heads) for count in (of_query, of_key, of_value)):
        raise ValueError(
            f"query, key and value have {of_query}, {of_key} and {of_value} heads; they must be equal, or with "
            "enable_gqa=True divide the query's"
        )
    return heads, of_key if of_key == of_value else heads


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[-3] in (1, heads) else x.repeat_interleave(heads // x.shape[-3], -3)


def _rows(x: Tensor, batch: Any, heads: int) -> Tensor:
    """`[rows, heads, ...]`, with the leading dimensions broadcast and flattened."""
    x = x.expand(*batch, heads, -1, -1)
    return x.flatten(0, -4) if len(batch) else x[None]
