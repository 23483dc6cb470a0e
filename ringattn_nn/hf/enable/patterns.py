"""Reading which keys a query sees from the mask function that a model hands to transformers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from ringattn_nn.hf.enable.foreign import is_foreign

# The libraries' functions are checked in this many pairs, besides the ends of each query's interval.
CHECKED_PAIRS, FEWEST_CHECKED_QUERIES = 2**22, 4


@dataclass(frozen=True, eq=False)
class Pattern:
    """A layer's mask, but for padding and documents."""

    causal: bool = True
    window: tuple[int | None, int | None] | None = None  # keys on each side of the query
    chunk: int | None = None  # tokens, counted from a document's first
    blocks: Tensor | None = None  # as the plan's block_ids
    function: Callable[..., Tensor] | None = None  # a `mask_mod`, for a mask that the fields above cannot express
    reads_tokens: bool = False  # that function holds a tensor, such as token types

    @property
    def needs_own_plan(self) -> bool:
        return self.chunk is not None or self.blocks is not None or self.function is not None


CAUSAL = Pattern()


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
        parts, index = list(parts_of(function)), torch.arange(seq_len, device=device)
        pattern = read_overlay(sees, index, checks_all=any(is_foreign(part) for part in parts if callable(part)))
        reads_tokens = any(isinstance(part, Tensor) and part.ndim > 0 for part in parts)
        return pattern or Pattern(causal=False, function=function, reads_tokens=reads_tokens)
    if request.get("allow_is_bidirectional_skip"):
        return Pattern(causal=False, window=(size, size))
    if getattr(request.get("config"), "attention_chunk_size", None) == size:
        neighbours = torch.arange(size + 1, device=device)
        if not sees(neighbours[1:], neighbours[:-1]).all():
            return Pattern(chunk=size)
    return Pattern(window=(size - 1, 0))


def parts_of(function: Any) -> Iterator[Any]:
    """It, and all that it was put together from."""
    yield function
    for cell in getattr(function, "__closure__", None) or ():
        parts = cell.cell_contents
        for part in parts if isinstance(parts, (tuple, list)) else [parts]:
            yield from parts_of(part) if part is not function else ()


def read_overlay(sees: Callable[[Tensor, Tensor], Tensor], index: Tensor, checks_all: bool) -> Pattern | None:
    """Guess an interval for each query from the first, the last, and their neighbours. None if the guess is wrong."""
    last = len(index) - 1
    if last == 0:
        return Pattern() if sees(index, index).all() else None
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
    height = max(FEWEST_CHECKED_QUERIES, CHECKED_PAIRS // len(index))
    step = max(1, len(index) // height)
    strips = [slice(first, first + height) for first in range(0, len(index), height)]
    checked = strips if checks_all else [slice(last % step, None, step)]
    for queries, keys in ((slice(None), edges), *((strip, index) for strip in checked)):
        expected = (starts[:, queries] <= keys) & (keys <= ends[:, queries])
        if (sees(index[queries, None], keys) != expected).any():
            return None
    return pattern
