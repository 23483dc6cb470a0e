"""Reading which keys a query sees from the mask function that a model hands to transformers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

# A short sequence is checked in every pair. A long one in this many, besides the ends of each query's interval.
CHECKED_PAIRS, FEWEST_CHECKED_QUERIES = 2**22, 4
UNKNOWN_PATTERN = (
    "the model asks for a custom attention mask, which cannot be sharded. Causal and bidirectional masks can, with a "
    "sliding window, chunks, or blocks of neighbours that see each other"
)


@dataclass(frozen=True, eq=False)
class Pattern:
    """A layer's mask, but for padding and documents."""

    causal: bool = True
    window: tuple[int | None, int | None] | None = None  # keys on each side of the query
    chunk: int | None = None  # tokens, counted from a document's first
    blocks: Tensor | None = None  # as the plan's block_ids


def has_overlay(request: Mapping[str, Any]) -> bool:
    """transformers allows a kernel's own mask only if nothing was laid over it."""
    return not (request.get("allow_is_causal_skip", True) or request.get("allow_is_bidirectional_skip"))


def read_pattern(request: Mapping[str, Any], batch_size: int, seq_len: int) -> Pattern:
    """`request` has the keywords of an `AttentionMaskInterface` function, for a mask of `[batch_size, seq_len]`."""
    function, size = request.get("mask_function", causal_mask_function), request.get("local_size")
    if function is causal_mask_function or function is bidirectional_mask_function:
        return Pattern(causal=function is causal_mask_function)
    device = request.get("device")

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        rows = torch.arange(batch_size, device=device)[:, None, None]
        visible = function(rows, rows.new_zeros(()), queries, keys)
        return visible.expand(torch.broadcast_shapes(rows.shape, queries.shape, keys.shape))

    if size is None or has_overlay(request):
        return read_overlay(sees, torch.arange(seq_len, device=device))
    if request.get("allow_is_bidirectional_skip"):
        return Pattern(causal=False, window=(size, size))
    if getattr(request.get("config"), "attention_chunk_size", None) == size:
        neighbours = torch.arange(size + 1, device=device)
        if not sees(neighbours[1:], neighbours[:-1]).all():
            return Pattern(chunk=size)
    return Pattern(window=(size - 1, 0))


def read_overlay(sees: Callable[[Tensor, Tensor], Tensor], index: Tensor) -> Pattern:
    """Guess the pattern from the first query, the last, and each one's neighbour. Then check the guess."""
    last = len(index) - 1
    if last == 0:
        return Pattern()
    sees_next = sees(index[:-1], index[1:])[:, 0]
    left = last - int(sees(index[-1:], index).flatten(0, 1).any(0).int().argmax())
    if sees_next.all():
        right = int((index * sees(index[:1], index)).max())
        pattern = Pattern(causal=False, window=(left if left < last else None, right if right < last else None))
        ends = (index + right).clamp(max=last)[None]
    else:
        joined_to_next, joined_to_previous = pad(sees_next, (0, 1)), pad(sees_next, (1, 0))
        blocks = torch.where(joined_to_next | joined_to_previous, (~joined_to_previous).cumsum(1), -1)
        pattern = Pattern(window=(left, None) if left < last else None, blocks=blocks if sees_next.any() else None)
        ends = index.masked_fill(joined_to_next, last).flip(1).cummin(1).values.flip(1)

    starts, ends = (index - left).clamp(min=0)[None, :, None], ends[:, :, None]
    edges = torch.cat(torch.broadcast_tensors(starts - 1, starts, ends, ends + 1), 2).clamp(0, last)
    step = max(1, len(index) // max(FEWEST_CHECKED_QUERIES, CHECKED_PAIRS // len(index)))
    for queries, keys in ((slice(None), edges), (slice(last % step, None, step), index)):
        expected = (starts[:, queries] <= keys) & (keys <= ends[:, queries])
        if (sees(index[queries, None], keys) != expected).any():
            raise ValueError(UNKNOWN_PATTERN)
    return pattern
