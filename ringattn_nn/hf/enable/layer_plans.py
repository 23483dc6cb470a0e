"""The plans of one kind of layer: the batch's placement, under the layer's pattern."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.hf.enable.patterns import Pattern
from ringattn_nn.hf.enable.positions import bounds_of_runs, count_in_documents
from ringattn_nn.modes import unobserved
from ringattn_nn.plan.key_ranges import KeyRanges
from ringattn_nn.sequence_plan import SequencePlan


@unobserved
def plan_with(plan: SequencePlan, pattern: Pattern, real: Tensor, documents: Tensor | None) -> SequencePlan:
    """For attention that skips padding. `real` and `documents` are `[batch, seq_len]`."""
    return plan.with_masks(
        mask=function_of(pattern, documents),
        attention_mask=real,
        document_ids=in_chunks(pattern, real, documents),
        block_ids=pattern.blocks,
    )


@unobserved
def plans_with_padded_queries(
    plan: SequencePlan, pattern: Pattern, real: Tensor, documents: Tensor | None
) -> tuple[SequencePlan, SequencePlan]:
    """A query at padding sees real keys, as in transformers: that is cross-attention from all tokens to the real ones.

    Returns the plans of the queries and of the keys. With blocks, the first holds the causal mask too.
    """
    keys, documents = plan.with_masks(attention_mask=real), in_chunks(pattern, real, documents)
    if pattern.function is not None or (documents is None and pattern.blocks is None):
        return plan.with_masks(mask=function_of(pattern, documents)), keys
    begin, end = bounds_of_runs(torch.zeros_like(real, dtype=torch.long) if documents is None else documents)
    if (blocks := pattern.blocks) is not None:
        each_alone = -1 - torch.arange(blocks.shape[1], device=blocks.device)
        end = end.minimum(bounds_of_runs(torch.where(blocks < 0, each_alone, blocks))[1].to(end.device))
    return plan.with_masks(mask=KeyRanges(torch.stack([begin, end], -1)[:, :, None])), keys


def in_chunks(pattern: Pattern, real: Tensor, documents: Tensor | None) -> Tensor | None:
    """Chunks are shorter documents, counted from a document's first real token."""
    if pattern.chunk is None:
        return documents
    since_first = count_in_documents(count_in_documents(real, documents) > 0, documents) - 1
    starts = since_first % pattern.chunk == 0
    return (starts if documents is None else starts | pad(documents.diff() != 0, (1, 0))).cumsum(1)


def function_of(pattern: Pattern, documents: Tensor | None) -> Callable[..., Tensor] | None:
    """The pattern's mask function, which starts afresh in each document."""
    function = pattern.function
    if function is None or documents is None:
        return function
    if pattern.reads_tokens:
        raise ValueError("the model's mask function reads a tensor over the tokens, and so takes no packed documents")
    begin = bounds_of_runs(documents)[0]

    def in_documents(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        query_begin, key_begin = begin[row, query], begin[row, key]
        return (query_begin == key_begin) & function(row, head, query - query_begin, key - key_begin)

    return in_documents
