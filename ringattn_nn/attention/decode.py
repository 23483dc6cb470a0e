"""Attention to keys that stay where they are: every rank attends to its own, and the partial results are merged."""

from __future__ import annotations

from collections.abc import Callable

import torch
from einops import rearrange
from torch import Tensor

from ringattn_nn.attention.group import Group
from ringattn_nn.backends import choose_backend
from ringattn_nn.backends.adapters import adapted
from ringattn_nn.backends.contract import Block, Intervals, OutAndLse, ScoreParams, accumulator_dtype, nothing_seen
from ringattn_nn.backends.indexed import as_int32, indexed
from ringattn_nn.comm.grid import Grid


def attend_to_own_keys(
    group: Group,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Intervals | None,
    scores: ScoreParams,
    so_far: OutAndLse | None = None,
    final: bool = False,
    key_positions: Tensor | None = None,
) -> OutAndLse:
    """The partial result over this rank's keys and those of `so_far`. `keys` is None if no query sees any of them.

    `final` says that nothing will be merged into it, so that it may have the dtype of q. `key_positions`, int32
    `[batch, keys]`, are needed with `scores.indices`.
    """
    has_sinks = group.grid.rank == 0 and so_far is None  # a sink counts once
    scores = scores._replace(sinks=scores.sinks if has_sinks else None)
    head_dim, value_dim = q.shape[3], v.shape[3]
    if keys is None:
        return so_far or nothing_seen(q, scores.sinks, accumulator_dtype(q.dtype), value_dim)
    backend = adapted(choose_backend(group.backend, q.device, q.dtype, max(head_dim, value_dim)), head_dim, value_dim)
    block = Block(keys, key_positions=key_positions)
    if scores.indices is not None:
        backend = indexed(backend, q, value_dim, [block], scores, group.deterministic)
        scores = scores._replace(indices=(indices := backend.ordered(as_int32(scores.indices))))
        block = block._replace(query_positions=indices.new_zeros(q.shape[1]))  # only ALiBi and dropout read them
    return backend.forward(q, k, v, block, scores, so_far, final)


def merge_shared_queries(grid: Grid, result: OutAndLse) -> OutAndLse:
    """The result, on every rank, of queries that every rank holds."""
    if grid.size == 1:
        return result
    partial = _message(result)
    for transport in (grid.ulysses, grid.ring):
        if transport.size > 1:
            partial = _merge(transport.all_gather(partial, "decoding"))
    return _result(partial)


def attend_with_sharded_queries(grid: Grid, q: Tensor, attend: Callable[[Tensor], OutAndLse]) -> OutAndLse:
    """The result of this rank's queries, which were sharded round robin. `attend` gives the partial result of all."""
    partial = rearrange(
        _message(attend(of_all_queries(grid, q))),
        "batch (slot ring ulysses) heads dim -> ring ulysses batch slot heads dim",
        ring=grid.ring.size,
        ulysses=grid.ulysses.size,
    )
    for transport in (grid.ring, grid.ulysses):
        send = partial.contiguous()
        received, counts = torch.empty_like(send), [send[0].numel()] * transport.size
        transport.all_to_all(send.flatten(), counts, received.flatten(), counts, "prefill").wait()
        partial = _merge(received)
    return _result(partial)


def of_all_queries(grid: Grid, shard: Tensor) -> Tensor:
    """In order, from `[batch, slots, ...]` that were sharded round robin."""
    return rearrange(grid.all_gather(shard.contiguous(), "prefill"), "rank batch slot ... -> batch (slot rank) ...")


def _result(message: Tensor) -> OutAndLse:
    return OutAndLse(message[..., :-1], message[..., -1].mT)


def _message(result: OutAndLse) -> Tensor:
    """`[batch, queries, heads, value_dim + 1]`: the output, then its log-sum-exp."""
    return torch.cat([result.out, result.lse.mT[..., None]], -1)


def _merge(partials: Tensor) -> Tensor:
    return torch.cat(merge_stacked(partials[..., :-1], partials[..., -1:]), -1)


def merge_stacked(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp over all keys, from those over disjoint sets of keys along the first dimension."""
    total = lses.logsumexp(0)
    weights = (lses - total.masked_fill(total == -torch.inf, 0)).exp()
    return (outs * weights).sum(0), total
