"""The forward and backward pass of every strategy: a ring, inside an all-to-all if the heads are split."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.backends.contract import OutAndLse, ScoreParams, accumulator_dtype, nothing_seen
from ringattn_nn.comm import Transport
from ringattn_nn.engine.heads import Stage, shares_key_heads
from ringattn_nn.engine.remainder import dlse_with_remainder, keeps_remainder, round_off
from ringattn_nn.engine.ring import Ring, ring_backward, ring_forward
from ringattn_nn.engine.ulysses import Exchange


class Job(NamedTuple):
    """Everything about one call but q, k and v."""

    ring: Ring
    scores: ScoreParams  # for all heads
    deterministic: bool
    ulysses: Transport
    stages: tuple[Stage, ...]  # none if the heads are not split
    key_shape: torch.Size  # of this rank's shard


class Saved(NamedTuple):
    """What the backward pass needs of one stage, with the tokens and heads that the ring saw."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor
    last_visitor: Tensor | None = None
    remainder: Tensor | None = None  # what rounding took from `out`; see `keeps_remainder`


class Gradients(NamedTuple):
    dq: Tensor
    dkv: Tensor  # `[dk, dv]`
    dsinks: Tensor | None  # this rank's share


def flatten(saved: Sequence[Saved]) -> list[Tensor | None]:
    return [tensor for stage in saved for tensor in stage]


def unflatten(tensors: Sequence[Tensor]) -> list[Saved]:
    width = len(Saved._fields)
    return [Saved(*tensors[start : start + width]) for start in range(0, len(tensors), width)]


def forward(job: Job, q: Tensor, k: Tensor, v: Tensor) -> tuple[OutAndLse, list[Saved]]:
    if not job.stages:
        saved = _attend(job.ring, q, k, v, job.scores)
        return OutAndLse(saved.out, saved.lse), [saved]

    def fetch(index: int) -> list[Callable[[], Tensor]]:
        exchange, (query_heads, key_heads) = Exchange(job.ulysses, "forward", index), job.stages[index]
        return [exchange.to_heads(*each) for each in ((q, query_heads), (k, key_heads), (v, key_heads))]

    out = q.new_empty(q.shape)
    lse = q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=accumulator_dtype(q.dtype))
    stages, returning = [], []
    arriving = fetch(0)
    for index, stage in enumerate(job.stages):
        inputs, arriving = arriving, fetch(index + 1) if index + 1 < len(job.stages) else []
        q_heads, k_heads, v_heads = (arrived() for arrived in inputs)
        saved = _attend(job.ring, q_heads, k_heads, v_heads, _scores_of(job, stage))
        stages.append(saved)
        exchange = Exchange(job.ulysses, "output", index)
        returning.append(exchange.to_tokens(saved.out, stage.query_heads, out))
        returning.append(exchange.to_tokens(_as_tokens(saved.lse), stage.query_heads, _as_tokens(lse)))
    for arrived in returning:
        arrived()
    return OutAndLse(out, lse), stages


def backward(job: Job, stages: Sequence[Saved], dout: Tensor, dlse: Tensor | None) -> Gradients:
    if not job.stages:
        return _attend_backward(job, stages[0], dout, dlse, job.scores, dout.dtype)

    def fetch(index: int) -> list[Callable[[], Tensor]]:
        exchange = Exchange(job.ulysses, "backward", index)
        upstream = [dout] if dlse is None else [dout, _as_tokens(dlse)]
        return [exchange.to_heads(each, job.stages[index].query_heads) for each in upstream]

    # The copies of a shared key head are summed before they are rounded.
    shared = shares_key_heads(job.stages, job.key_shape[2])
    dtype = accumulator_dtype(dout.dtype) if shared else dout.dtype
    dq = dout.new_empty(dout.shape)
    dkv = (dout.new_zeros if shared else dout.new_empty)((2, *job.key_shape), dtype=dtype)
    dsinks = None if job.scores.sinks is None else torch.zeros_like(job.scores.sinks)
    returning = []
    arriving = fetch(0)
    for index, (stage, saved) in enumerate(zip(job.stages, stages, strict=True)):
        inputs, arriving = arriving, fetch(index + 1) if index + 1 < len(job.stages) else []
        dout_heads = inputs[0]()
        dlse_heads = None if dlse is None else inputs[1]()[..., 0].mT
        part = _attend_backward(job, saved, dout_heads, dlse_heads, _scores_of(job, stage), dtype)
        exchange = Exchange(job.ulysses, "gradients", index)
        returning.append(exchange.to_tokens(part.dq, stage.query_heads, dq))
        returning.append(exchange.to_tokens(part.dkv.flatten(0, 1), stage.key_heads, dkv.flatten(0, 1), add=shared))
        if dsinks is not None and part.dsinks is not None:
            mine = stage.query_heads[job.ulysses.rank]
            dsinks[mine.start : mine.stop] = part.dsinks
    for arrived in returning:
        arrived()
    return Gradients(dq, dkv.to(dout.dtype), dsinks)


def _attend(ring: Ring, q: Tensor, k: Tensor, v: Tensor, scores: ScoreParams) -> Saved:
    if not q.numel():  # then it is empty all around this ring
        return Saved(q, k, v, *nothing_seen(q, scores.sinks, q.dtype))
    wide = keeps_remainder(q, k, scores.dropout)
    (out, lse), last_visitor = ring_forward(ring, q, k, v, scores, accumulator_dtype(q.dtype) if wide else q.dtype)
    rounded, remainder = round_off(out, q.dtype)
    return Saved(q, k, v, rounded, lse, last_visitor, remainder)


def _attend_backward(
    job: Job, saved: Saved, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, key_dtype: torch.dtype
) -> Gradients:
    q, k, v, out, lse, last_visitor, remainder = saved
    if not q.numel():
        dsinks = None if scores.sinks is None else torch.zeros_like(scores.sinks)
        return Gradients(q.new_empty(q.shape), k.new_zeros((2, *k.shape), dtype=key_dtype), dsinks)
    dlse = dlse_with_remainder(dlse, remainder, dout)
    gradients = job.ring.backend.backward(q, OutAndLse(out, lse), dout, dlse, scores, job.deterministic)
    dkv = ring_backward(job.ring, gradients, k, v, last_visitor, key_dtype)
    dsinks = None
    if scores.sinks is not None:
        sink_weights = (scores.sinks[:, None] - lse).exp()
        dsinks = -torch.where(lse == -torch.inf, 0, sink_weights * gradients.delta).sum((0, 2))
    return Gradients(gradients.finish(), dkv, dsinks)


def _scores_of(job: Job, stage: Stage) -> ScoreParams:
    mine, scores = stage.query_heads[job.ulysses.rank], job.scores
    slopes, sinks = (None if each is None else each[mine.start : mine.stop] for each in (scores.slopes, scores.sinks))
    return scores._replace(first_head=mine.start, slopes=slopes, sinks=sinks)


def _as_tokens(lse: Tensor) -> Tensor:
    """`[batch, heads, tokens]` viewed as `[batch, tokens, heads, 1]`."""
    return lse.mT[..., None]
