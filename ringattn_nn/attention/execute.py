"""Both passes of every strategy: one loop over key blocks, inside an all-to-all if heads are split."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn_nn.attention.heads import shares_key_heads
from ringattn_nn.attention.remainder import dlse_with_remainder, round_off
from ringattn_nn.attention.spec import Spec
from ringattn_nn.backends.contract import OutAndLse, ScoreParams, accumulator_dtype, nothing_seen
from ringattn_nn.exchange.tracing import traced
from ringattn_nn.exchange.ulysses import AllToAll

# Elements of q in one group of heads: 128k tokens of Llama-3-8B.
GROUP_ELEMENTS = 1 << 29


class Saved(NamedTuple):
    """What the backward pass needs of one stage, with the tokens and heads that the ring saw."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor
    last_block: Tensor | None = None  # the buffer of the last step's keys and values
    remainder: Tensor | None = None  # what rounding took from `out`; see `keeps_remainder`


class Gradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dsinks: Tensor | None  # this rank's share


def unflatten(spec: Spec, tensors: Sequence[Tensor | None]) -> list[Saved]:
    """More tensors may follow those of the stages."""
    width = len(Saved._fields)
    if not spec.stages:
        return [Saved._make(tensors[:width])]
    return [Saved._make(tensors[stage * width : (stage + 1) * width]) for stage in range(len(spec.stages))]


def forward_pass(spec: Spec) -> Callable[[Spec, ScoreParams, Tensor, Tensor, Tensor], list[Any]]:
    """The function that takes q, k and v, and returns the output, `lse`, and then each stage's `Saved`, flat."""
    if spec.stages:
        return _forward_by_stages
    return _forward_by_groups if len(spec.forward_blocks) > 1 and takes_groups(*spec.shapes[:2]) else _forward_at_once


def backward(spec: Spec, scores: ScoreParams, dout: Tensor, dlse: Tensor | None, *kept: Tensor | None) -> Gradients:
    """`kept` is what the forward pass returned after `lse`."""
    stages = unflatten(spec, kept)
    if spec.stages:
        return _backward_by_stages(spec, scores, stages, dout, dlse)
    if takes_groups(*spec.shapes[:2]):
        return _backward_by_groups(spec, scores, stages[0], dout, dlse)
    return _attend_backward(spec, scores, stages[0], dout, dlse, dout.dtype)


def _forward_at_once(spec: Spec, scores: ScoreParams, q: Tensor, k: Tensor, v: Tensor) -> list[Any]:
    saved = _attend(spec, scores, q, k, v)
    return [saved.out, saved.lse, *saved]


def _forward_by_stages(spec: Spec, scores: ScoreParams, q: Tensor, k: Tensor, v: Tensor) -> list[Any]:
    """Under Ulysses: the next stage's heads arrive while this stage computes."""

    def fetch(index: int) -> list[Callable[[], list[Tensor]]]:
        all_to_all, (query_heads, key_heads) = AllToAll(spec.grid.ulysses, "forward", index), spec.stages[index]
        queries = all_to_all.to_heads([q], query_heads)
        return [queries, all_to_all.to_heads([k, v], key_heads)] if any(key_heads) else [queries]

    out = q.new_empty((*q.shape[:3], v.shape[3]))
    lse = q.new_zeros((q.shape[0], q.shape[2], q.shape[1]), dtype=accumulator_dtype(q.dtype))
    results: list[Tensor | None] = [out, lse]
    returning, keys_and_values = [], list[Tensor]()
    arriving = fetch(0)
    for index, stage in enumerate(spec.stages):
        inputs, arriving = arriving, fetch(index + 1) if index + 1 < len(spec.stages) else []
        queries, *new = (tensor for arrived in inputs for tensor in arrived())
        keys_and_values = new or keys_and_values
        saved = _attend(spec, _scores_of(scores, stage.query_heads[spec.grid.ulysses.rank]), queries, *keys_and_values)
        if not new:  # the first stage has saved them
            no_keys, no_values = (x.new_empty((*x.shape[:2], 0, x.shape[3])) for x in keys_and_values)
            saved = saved._replace(k=no_keys, v=no_values)
        results += saved
        all_to_all = AllToAll(spec.grid.ulysses, "output", index)
        returning.append(all_to_all.to_tokens([saved.out], stage.query_heads, [out]))
        if spec.sends_lse:
            returning.append(all_to_all.to_tokens([_as_tokens(saved.lse)], stage.query_heads, [_as_tokens(lse)]))
    for arrived in returning:
        arrived()
    return results


def _backward_by_stages(
    spec: Spec, scores: ScoreParams, stages: list[Saved], dout: Tensor, dlse: Tensor | None
) -> Gradients:
    def fetch(index: int) -> list[Callable[[], list[Tensor]]]:
        all_to_all = AllToAll(spec.grid.ulysses, "backward", index)
        of_results = [dout] if dlse is None else [dout, _as_tokens(dlse)]
        return [all_to_all.to_heads([gradient], spec.stages[index].query_heads) for gradient in of_results]

    # A KV head's gradients from several ranks, or from several stages, are summed before they are rounded.
    query_shape, *kv_shapes = spec.shapes
    shared, reused = shares_key_heads(spec.stages, kv_shapes[0][2]), not any(spec.stages[-1].key_heads)
    dtype = accumulator_dtype(dout.dtype) if shared else dout.dtype
    of_parts = accumulator_dtype(dout.dtype) if reused else dtype
    dq = dout.new_empty(query_shape)
    dk, dv = ((dout.new_zeros if shared else dout.new_empty)(shape, dtype=dtype) for shape in kv_shapes)
    dsinks = None if scores.sinks is None else torch.zeros_like(scores.sinks)
    returning, sums = [], list[Tensor]()
    arriving = fetch(0)
    for index, (stage, saved) in enumerate(zip(spec.stages, stages, strict=True)):
        is_last, owner = index + 1 == len(stages), 0 if reused else index  # the stage that brought the keys
        inputs, arriving = arriving, [] if is_last else fetch(index + 1)
        dout_heads = inputs[0]()[0]
        dlse_heads = None if dlse is None else inputs[1]()[0][..., 0].mT
        mine, saved = stage.query_heads[spec.grid.ulysses.rank], saved._replace(k=stages[owner].k, v=stages[owner].v)
        part = _attend_backward(spec, _scores_of(scores, mine), saved, dout_heads, dlse_heads, of_parts)
        all_to_all = AllToAll(spec.grid.ulysses, "gradients", index)
        returning.append(all_to_all.to_tokens([part.dq], stage.query_heads, [dq]))
        sums = [part.dk, part.dv] if owner == index else [sums[0].add_(part.dk), sums[1].add_(part.dv)]
        if is_last or not reused:
            returning.append(all_to_all.to_tokens(sums, spec.stages[owner].key_heads, [dk, dv], shared))
        if dsinks is not None and part.dsinks is not None:
            dsinks[mine.start : mine.stop] = part.dsinks
    for arrived in returning:
        arrived()
    return Gradients(dq, dk.to(dout.dtype), dv.to(dout.dtype), dsinks)


def takes_groups(of_q: torch.Size, of_k: torch.Size) -> bool:
    """Whether a call with no Ulysses stages goes through its heads in groups."""
    return math.prod(of_q) > GROUP_ELEMENTS and of_k[2] > 1


def head_groups(elements: int, key_heads: int) -> list[range]:
    """The KV heads of each group, for a q with that many elements."""
    count = min(key_heads, -(-elements // GROUP_ELEMENTS))
    return [range(*ends) for ends in pairwise(key_heads * cut // count for cut in range(count + 1))]


def _groups_of(q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice]]:
    """Each group's query heads and KV heads."""
    per_key = q.shape[2] // k.shape[2]
    for group in head_groups(q.numel(), k.shape[2]):
        yield slice(group.start * per_key, group.stop * per_key), slice(group.start, group.stop)


def _forward_by_groups(spec: Spec, scores: ScoreParams, q: Tensor, k: Tensor, v: Tensor) -> list[Any]:
    """For a long shard of a ring: the fp32 output and the messages exist for a few heads, and no block is kept."""
    out = q.new_empty((*q.shape[:3], v.shape[3]))
    lse = q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=accumulator_dtype(q.dtype))
    remainder = torch.empty_like(out) if spec.keeps_remainder else None
    for heads, keys in _groups_of(q, k):
        mine = _scores_of(scores, range(heads.start, heads.stop))
        part = _attend(spec, mine, q[:, :, heads], k[:, :, keys], v[:, :, keys])
        out[:, :, heads], lse[:, heads] = part.out, part.lse
        if remainder is not None and part.remainder is not None:
            remainder[:, :, heads] = part.remainder
        del part
    return [out, lse, *Saved(q, k, v, out, lse, None, remainder)]


def _backward_by_groups(spec: Spec, scores: ScoreParams, saved: Saved, dout: Tensor, dlse: Tensor | None) -> Gradients:
    """For a long shard: dq's fp32 sum, twice the size of q, and the messages exist for a few heads."""
    q, k, v, out, lse, _, remainder = saved
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    dsinks = None if scores.sinks is None else torch.empty_like(scores.sinks)
    for heads, keys in _groups_of(q, k):
        rest = remainder[:, :, heads] if remainder is not None and remainder.numel() else None
        inputs = q[:, :, heads], k[:, :, keys], v[:, :, keys]
        some = Saved(*inputs, out[:, :, heads], lse[:, heads].contiguous(), None, rest)
        upstream = dout[:, :, heads], None if dlse is None else dlse[:, heads].contiguous()
        part = _attend_backward(spec, _scores_of(scores, range(heads.start, heads.stop)), some, *upstream, dout.dtype)
        dq[:, :, heads], dk[:, :, keys], dv[:, :, keys] = part[:3]
        if dsinks is not None and part.dsinks is not None:
            dsinks[heads] = part.dsinks
        del part
    return Gradients(dq, dk, dv, dsinks)


def _attend(spec: Spec, scores: ScoreParams, q: Tensor, k: Tensor, v: Tensor) -> Saved:
    """Attend to every rank's keys."""
    padding, result, buffer = spec.interior_padding, None, None
    if q.numel():  # or else it is empty all around this ring
        own = (q, k, v) if padding is None else (padding.without(q), padding.in_key_order(k), padding.in_key_order(v))
        for step, held in enumerate(spec.exchange.forward(own[1], own[2])):
            keys, values, buffer = held
            if (block := spec.forward_blocks[step]) is not None:
                attend = traced(spec.backend.forward, "compute", "forward", step)
                result = attend(own[0], keys, values, block, scores, result, step == spec.final_step)
    if result is None:
        dtype = accumulator_dtype(q.dtype) if spec.keeps_remainder else q.dtype
        result = nothing_seen(q, scores.sinks, dtype, v.shape[3])
    if padding is not None:
        padding.blank(result, scores.sinks)
    out, remainder = round_off(result.out, q.dtype)
    return Saved(q, k, v, out, result.lse, buffer, remainder)


def _attend_backward(
    spec: Spec, scores: ScoreParams, saved: Saved, dout: Tensor, dlse: Tensor | None, key_dtype: torch.dtype
) -> Gradients:
    """Retraces the forward pass from its end, so that the last gradients come home during the rank's own step."""
    q, k, v, out, lse, last_block, remainder = saved
    if not q.numel():
        dk, dv = (x.new_zeros(x.shape, dtype=key_dtype) for x in (k, v))
        return Gradients(q.new_empty(q.shape), dk, dv, None if scores.sinks is None else torch.zeros_like(scores.sinks))
    result = OutAndLse(out, lse)
    if (padding := spec.interior_padding) is not None:
        q, k, v, dout = padding.without(q), padding.in_key_order(k), padding.in_key_order(v), padding.without(dout)
        result = OutAndLse(out, padding.weightless(lse))
    if remainder is not None:
        dlse = dlse_with_remainder(dlse, remainder, dout)
    queries = spec.backend.backward(q, result, dout, dlse, scores, spec.deterministic)
    keys, step = spec.exchange.gradients(k, v, key_dtype), len(spec.backward_blocks)
    for held in spec.exchange.backward(k, v, last_block):
        step -= 1
        if (block := spec.backward_blocks[step]) is not None:
            traced(queries.add_block, "compute", "backward", step)(held[0], held[1], block, *keys.target(step))
        keys.send(step)
    dk, dv = keys.result() if padding is None else map(padding.in_token_order, keys.result())
    del keys  # its fp32 sums, before dq takes memory
    dsinks = None
    if scores.sinks is not None:
        sink_weights = (scores.sinks[:, None] - lse).exp()
        dsinks = -torch.where(lse == -torch.inf, 0, sink_weights * queries.delta).sum((0, 2))
    return Gradients(queries.finish(), dk, dv, dsinks)


def _scores_of(scores: ScoreParams, mine: range) -> ScoreParams:
    slopes, sinks = (
        None if values is None else values[..., mine.start : mine.stop].contiguous()
        for values in (scores.slopes, scores.sinks)
    )
    return scores._replace(first_head=scores.first_head + mine.start, slopes=slopes, sinks=sinks)


def _as_tokens(lse: Tensor) -> Tensor:
    """`[batch, heads, tokens]` viewed as `[batch, tokens, heads, 1]`."""
    return lse.mT[..., None]
