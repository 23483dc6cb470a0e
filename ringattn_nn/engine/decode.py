"""Attention to keys that stay where they are: every rank attends to its own, and the partial results are merged.

A partial result is `[..., head_dim + 1]` in the accumulator's dtype: the output, then its log-sum-exp.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from einops import rearrange
from torch import Tensor

from ringattn_nn.backends import choose_backend
from ringattn_nn.backends.contract import Block, Intervals, ScoreParams, accumulator_dtype, nothing_seen
from ringattn_nn.config import SPConfig


def attend_to_own_keys(config: SPConfig, q: Tensor, kv: Tensor, keys: Intervals | None, scores: ScoreParams) -> Tensor:
    """The partial result over `kv`, `[k, v]`. `keys` is None if no query sees any of them."""
    scores = scores._replace(sinks=scores.sinks if config.rank == 0 else None)  # a sink counts once
    if keys is None:
        out, lse = nothing_seen(q, scores.sinks, accumulator_dtype(q.dtype))
    else:
        backend = choose_backend(config.backend, q.device, q.dtype, q.shape[3])
        out, lse = backend.forward(q, kv[0], kv[1], Block(keys), scores, None, final=False)
    return torch.cat([out, lse.mT[..., None]], -1)


def merge_shared_queries(config: SPConfig, partial: Tensor) -> Tensor:
    """The output, on every rank, of queries that every rank holds."""
    for transport in (config.ulysses_transport, config.ring_transport):
        if transport.size > 1:
            partial = _merge(transport.all_gather(partial, "decoding"))
    return partial[..., :-1]


def attend_with_dealt_queries(config: SPConfig, q: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """The output of this rank's queries, which were dealt round robin. `attend` gives the partial result of all."""
    everyones = rearrange(config.all_gather(q), "rank batch slot heads dim -> batch (slot rank) heads dim")
    partial = rearrange(
        attend(everyones),
        "batch (slot ring ulysses) heads dim -> ring ulysses batch slot heads dim",
        ring=config.ring_size,
        ulysses=config.ulysses_size,
    )
    for transport in (config.ring_transport, config.ulysses_transport):
        send = partial.contiguous()
        received, counts = torch.empty_like(send), [send[0].numel()] * transport.size
        transport.all_to_all(send.flatten(), counts, received.flatten(), counts, "prefill").wait()
        partial = _merge(received)
    return partial[..., :-1]


def _merge(partials: Tensor) -> Tensor:
    """Over the first dimension."""
    out, lse = partials[..., :-1], partials[..., -1:]
    total = lse.logsumexp(0)
    weights = (lse - total.masked_fill(total == -torch.inf, 0)).exp()
    return torch.cat([(out * weights).sum(0), total], -1)
