"""The passes as `torch.library` operators, for torch.compile and meta tensors."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn_nn.agreement import wants_gradient
from ringattn_nn.arguments import Inputs, Options
from ringattn_nn.backends.contract import accumulator_dtype
from ringattn_nn.config import SPConfig
from ringattn_nn.engine import jobs, passes
from ringattn_nn.engine.heads import split_heads
from ringattn_nn.engine.remainder import keeps_remainder
from ringattn_nn.handles import target_of
from ringattn_nn.plan.masks import WindowSize


class _Counts(NamedTuple):
    left: int
    right: int
    deterministic: int = 0
    backward_may_follow: int = 0
    ring_size: int = 1
    ulysses_size: int = 1
    ulysses_rank: int = 0
    most_stages: int = 1


class _Settings(NamedTuple):
    """All arguments but q, k and v, in the only kinds of value that an operator takes."""

    alibi_slopes: Tensor | None
    sinks: Tensor | None
    seed: Tensor | None
    attention_mask: Tensor | None
    document_ids: Tensor | None
    cu_seqlens: Tensor | None
    config: Tensor | None  # this and the plans are handles
    plan: Tensor | None
    kv_plan: Tensor | None
    counts: list[int]  # a `_Counts`
    numbers: list[float]  # scale (inf for the default), softcap (0 for none), dropout
    backend: str


_TENSOR_SETTINGS = _Settings._fields[:-3]
_SETTINGS = "".join(f"Tensor? {name}, " for name in _TENSOR_SETTINGS) + "int[] counts, float[] numbers, str backend"


def local_attention(
    inputs: Inputs, options: Options, masks: jobs.Masks, backend: str, deterministic: bool
) -> tuple[Tensor, Tensor]:
    cu_seqlens = None if masks.cu_seqlens is None else torch.as_tensor(masks.cu_seqlens)
    sources = [masks.attention_mask, masks.document_ids, cu_seqlens, None, None, None]
    return _call(inputs, options, sources, _Counts(*options.window, int(deterministic)), backend)


def sharded_attention(inputs: Inputs, options: Options, config: SPConfig, plans: jobs.Plans) -> tuple[Tensor, Tensor]:
    sources = [None, None, None, config.handle, *(None if plan is None else plan.handle for plan in plans)]
    group = config.ring_size, config.ulysses_size, config.ulysses_rank, jobs.most_stages(config, inputs.q)
    return _call(inputs, options, sources, _Counts(*options.window, 0, int(wants_gradient(*inputs)), *group), "")


def _call(
    inputs: Inputs, options: Options, sources: list[Tensor | None], counts: _Counts, backend: str
) -> tuple[Tensor, Tensor]:
    seed = torch.ops.ringattn_nn.draw_seed(torch.empty(1, device=inputs.q.device)) if options.dropout else None
    numbers = [math.inf if options.scale is None else options.scale, options.softcap or 0.0, options.dropout]
    out, lse, _ = torch.ops.ringattn_nn.attention(*inputs, seed, *sources, list(counts), numbers, backend)
    return out, lse


# An operator of its own, so that compiled code takes from torch's generator just what eager code does. Its argument
# keeps the compiler from merging two draws, and its tag makes a recomputation replay the draw.
torch.library.define("ringattn_nn::draw_seed", "(Tensor unique) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
torch.library.impl("ringattn_nn::draw_seed", "default", lambda unique: jobs.draw_seed(unique.device))
torch.library.register_fake("ringattn_nn::draw_seed", lambda unique: unique.new_empty(1, dtype=torch.int64))


def _job(q: Tensor, k: Tensor, settings: _Settings) -> passes.Job:
    """q and k give only shapes, dtype and device."""
    inputs, counts = Inputs(q, k, k, settings.alibi_slopes, settings.sinks), _Counts(*settings.counts)
    scale, softcap, dropout = settings.numbers
    options = Options(
        WindowSize(counts.left, counts.right), None if scale == math.inf else scale, softcap or None, dropout
    )
    if settings.config is None:
        masks = jobs.Masks(settings.attention_mask, settings.document_ids, settings.cu_seqlens)
        return jobs.local_job(inputs, options, masks, settings.backend, bool(counts.deterministic), settings.seed)
    config, plans = target_of(settings.config), jobs.Plans(target_of(settings.plan), target_of(settings.kv_plan))
    jobs.compare_ranks(config, plans, options, lambda: jobs.Call(inputs, bool(counts.backward_may_follow), True))
    return jobs.sharded_job(inputs, options, config, plans, settings.seed, counts.most_stages)


@torch.library.custom_op(
    "ringattn_nn::attention",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> (Tensor, Tensor, Tensor[])",
)
def attention(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns the output, `lse`, and what the backward pass needs that is neither an input nor an output."""
    job = _job(q, k, _Settings(*settings))
    (out, lse), stages = passes.forward(job, q, k, v)
    kept = []
    for saved in stages:
        if job.stages:
            kept += [tensor.contiguous() for tensor in (saved.q, saved.k, saved.v, saved.out, saved.lse)]
        # Their shapes may not depend on whether the ring stopped early.
        shapes = _optional_shapes(saved.q, saved.k, _Settings(*settings))
        for tensor, shape in zip((saved.last_visitor, saved.remainder), shapes, strict=True):
            kept.append(q.new_zeros(shape) if tensor is None else tensor)
    return out, lse, kept


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    counts = _Counts(*_Settings(*settings).counts)

    def results(queries: Tensor) -> list[Tensor]:
        batch, tokens, heads, _ = queries.shape
        return [q.new_empty(queries.shape), q.new_empty((batch, heads, tokens), dtype=accumulator_dtype(q.dtype))]

    def gathered(shard: Tensor, heads: tuple[range, ...]) -> Tensor:
        batch, tokens, _, head_dim = shard.shape
        return shard.new_empty((batch, tokens * counts.ulysses_size, len(heads[counts.ulysses_rank]), head_dim))

    def optional(queries: Tensor, keys: Tensor) -> list[Tensor]:
        return [q.new_empty(shape) for shape in _optional_shapes(queries, keys, _Settings(*settings))]

    out, lse = results(q)
    if counts.ulysses_size == 1:
        return out, lse, optional(q, k)
    kept = []
    for query_heads, key_heads in split_heads(
        int(q.shape[2]), int(k.shape[2]), counts.ulysses_size, counts.most_stages
    ):
        inputs = [gathered(q, query_heads), gathered(k, key_heads), gathered(v, key_heads)]
        kept += [*inputs, *results(inputs[0]), *optional(*inputs[:2])]
    return out, lse, kept


def _optional_shapes(q: Tensor, k: Tensor, settings: _Settings) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the last visitor and the remainder. An empty tensor stands for None."""
    *_, dropout = settings.numbers
    visitor = (2, *k.shape) if _Counts(*settings.counts).ring_size > 1 else (0,)
    return visitor, q.shape if keeps_remainder(q, k, dropout) else (0,)


@torch.library.custom_op(
    "ringattn_nn::attention_backward",
    mutates_args=(),
    schema=f"(Tensor dout, Tensor dlse, Tensor[] saved, SymInt[] key_shape, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
)
def attention_backward(
    dout: Tensor, dlse: Tensor, saved: list[Tensor], key_shape: list[int], *settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dq, `[dk, dv]` and the sinks' gradient, which is empty if there are none."""
    job = _job(dout, dout.new_empty(()).expand(key_shape), _Settings(*settings))
    dq, dkv, dsinks = passes.backward(job, passes.unflatten(saved), dout, dlse)
    return dq, dkv, dlse.new_empty(0) if dsinks is None else dsinks


@attention_backward.register_fake
def _(
    dout: Tensor, dlse: Tensor, saved: list[Tensor], key_shape: list[int], *settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    sinks = 0 if _Settings(*settings).sinks is None else dout.shape[2]
    return dout.new_empty(dout.shape), dout.new_empty((2, *key_shape)), dlse.new_empty(sinks)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, list[Tensor]]) -> None:
    (q, k, v), settings, (out, lse, kept) = inputs[:3], _Settings(*inputs[3:]), output
    ctx.key_shape, ctx.plain_settings = k.shape, settings[len(_TENSOR_SETTINGS) :]
    ctx.mark_non_differentiable(*kept)
    saved = kept if _Counts(*settings.counts).ulysses_size > 1 else [q, k, v, out, lse, *kept]
    ctx.save_for_backward(*settings[: len(_TENSOR_SETTINGS)], *saved)


def _differentiate(ctx: Any, dout: Tensor, dlse: Tensor, _: list[Tensor]) -> tuple[Tensor | None, ...]:
    tensors, count = ctx.saved_tensors, len(_TENSOR_SETTINGS)
    settings = _Settings._make((*tensors[:count], *ctx.plain_settings))
    dq, dkv, dsinks = attention_backward(dout, dlse, list(tensors[count:]), ctx.key_shape, *settings)
    of_settings = (dsinks if name == "sinks" and settings.sinks is not None else None for name in _Settings._fields)
    return dq, dkv[0], dkv[1], *of_settings


attention.register_autograd(_differentiate, setup_context=_save)
