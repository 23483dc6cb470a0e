"""Packed documents in ring-flash-attention's terms. Tensors are `[tokens, heads, head_dim]`, and a call is one pass."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ringattn_nn.compat.call import Groups, Result, attend_with, function_options, group_or_world, planner
from ringattn_nn.sequence_plan import SequencePlan


def ring_varlen(
    layout: str, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Result:
    """Ring attention over documents that were each sharded by itself. Takes and returns `[tokens, heads, head_dim]`.

    `cu_seqlens` has the offsets of the documents in this rank's shard, and `max_seqlen` the longest of them.
    """
    options, lengths = function_options(*args, **kwargs), _lengths("cu_seqlens", cu_seqlens, q, k, v)
    if max(lengths) > max_seqlen:
        raise ValueError(f"max_seqlen is {max_seqlen}, but cu_seqlens has a document of {max(lengths)} tokens")
    plans = planner(Groups(ring=group_or_world(options.group)), options.deterministic)
    return _attend(plans.of_sharded_documents(layout, lengths), q, k, v, options)


def llama3_flash_attn_prepare_cu_seqlens(
    cu_seqlens: Tensor, causal: bool, rank: int, world_size: int
) -> tuple[Tensor, Tensor, int, int, slice]:
    """For the rank's chunk: the offsets of its queries and keys, their longest runs, and where its keys lie."""
    offsets = cu_seqlens.tolist()
    if not offsets[-1] or offsets[-1] % world_size:
        raise ValueError(f"cu_seqlens ends at {offsets[-1]} tokens, which do not make {world_size} equal chunks")
    begin, end = (chunk * offsets[-1] // world_size for chunk in (rank, rank + 1))
    *starts, last_end = offsets[bisect_right(offsets, begin) - 1 : bisect_left(offsets, end) + 1]
    keys = slice(starts[0], end if causal else last_end)
    of_queries = [max(offset - begin, 0) for offset in (*starts, end)]
    of_keys = [offset - keys.start for offset in (*starts, keys.stop)]
    longest_q, longest_k = (max(b - a for a, b in pairwise(side)) for side in (of_queries, of_keys))
    return cu_seqlens.new_tensor(of_queries), cu_seqlens.new_tensor(of_keys), longest_q, longest_k, keys


def llama3_flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    heads_k_stride: int,
    local_k_slice: slice,
    *args: Any,
    **kwargs: Any,
) -> Result:
    """Ring attention over contiguous chunks of packed documents. Takes and returns `[tokens, heads, head_dim]`.

    The offsets, lengths and slice come from `llama3_flash_attn_prepare_cu_seqlens`. `heads_k_stride` bounds an
    all-gather's memory, and so changes nothing here.
    """
    options, lengths = function_options(*args, **kwargs), _lengths("cu_seqlens_q", cu_seqlens_q, q, k, v)
    plans = planner(Groups(ring=group_or_world(options.group)), options.deterministic)
    opens = torch.zeros(len(q), dtype=torch.uint8)
    opens[torch.tensor(lengths[:-1], dtype=torch.int64).cumsum(0)] = 1
    opens[0] = local_k_slice.start == plans.config.rank * len(q)
    starts = plans.config.all_gather(opens.to(q.device)).flatten().nonzero()[:, 0].tolist()
    return _attend(plans.of_documents((*starts, len(q) * plans.config.size)), q, k, v, options)


def flatten_varlen_lse(lse: Tensor, cu_seqlens: Tensor) -> Tensor:
    """From an older FlashAttention's padded `[documents, heads, longest]` to `[heads, tokens]`."""
    lengths = cu_seqlens.diff().to(lse.device)
    return lse.transpose(0, 1)[:, torch.arange(lse.shape[2], device=lse.device) < lengths[:, None]]


def _lengths(name: str, cu_seqlens: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    bounds = cu_seqlens.tolist()
    lengths = tuple(end - start for start, end in pairwise(bounds) if end != start)
    if q.ndim != 3 or not len(q) == len(k) == len(v):
        raise ValueError(f"want [tokens, heads, head_dim] of one length, got q {tuple(q.shape)}, k {tuple(k.shape)}")
    if not lengths or bounds[0] != 0 or bounds[-1] != len(q) or min(lengths) < 0:
        raise ValueError(f"{name} must rise from 0 to this rank's {len(q)} tokens, got {bounds}")
    return lengths


def _attend(plan: SequencePlan, q: Tensor, k: Tensor, v: Tensor, options: Any) -> Result:
    result = attend_with(plan, None, q[None], k[None], v[None], options)
    return result[0] if isinstance(result, Tensor) else (result[0][0], result[1][0], None)
