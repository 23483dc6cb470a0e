"""Every mask as one interval of keys per query, in global positions."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.backends.abi import MAX_BATCH, MAX_TOKENS

Window = tuple[int | None, int | None]


class WindowSize(NamedTuple):
    """How far a query sees to each side, inclusive. `MAX_TOKENS` is unbounded."""

    left: int
    right: int


def read_window(causal: bool, window: Window | None) -> WindowSize:
    sides = (None, None) if window is None else window
    wanted = "it must be (left, right), each a count of tokens from 0 or None for no limit"
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise TypeError(f"window is {window!r}; {wanted}")
    for side in sides:
        if side is not None and (isinstance(side, bool) or not isinstance(side, (int, Integral)) or side < 0):
            raise ValueError(f"window is {window!r}; {wanted}")
    left, right = (MAX_TOKENS if side is None else min(int(side), MAX_TOKENS) for side in sides)
    return WindowSize(left, 0 if causal else right)


class Tokens(NamedTuple):
    """A sequence with its padding and documents."""

    length: int
    # int32 `[2, batch, length]`: where each token's document begins and ends, padding left out. Padding at position
    # i has [i, i), which keeps both bounds in order. None if all tokens are real and form one document.
    spans: Tensor | None = None
    has_documents: bool = False


def read_tokens(
    length: int,
    attention_mask: Tensor | None,
    document_ids: Tensor | None,
    cu_seqlens: Tensor | Sequence[int] | None,
    device: torch.device,
) -> Tokens:
    """Check the user's description of a batch, and work out its spans on `device`."""
    if document_ids is not None and cu_seqlens is not None:
        raise ValueError("document_ids and cu_seqlens both describe the documents; pass only one")
    real = None if attention_mask is None else _read_mask(attention_mask, length).to(device)
    opens = None
    if document_ids is not None:
        opens = _read_ids(document_ids, length).to(device)
    elif cu_seqlens is not None:
        opens = _read_offsets(cu_seqlens, length).to(device)
    if real is not None and opens is not None and len(real) != len(opens):
        source = "document_ids" if cu_seqlens is None else "cu_seqlens"
        raise ValueError(f"attention_mask has {len(real)} rows but {source} describes {len(opens)}; they must agree")
    if real is None and opens is None:
        return Tokens(length)
    if real is not None:
        _refuse_holes(real, opens)
    return Tokens(length, _spans(real, opens), opens is not None)


def key_bounds(reach: WindowSize, queries: Tokens, keys: Tokens | None, slots: int, device: torch.device) -> Tensor:
    """The keys `[lo, hi)` of each of `slots` positions, as int32 `[2, batch or 1, slots]`.

    `keys` is None for self-attention. Otherwise the sequences align at their last tokens. Filler sees nothing.
    """
    key_count = (keys or queries).length
    position = torch.arange(key_count - queries.length, key_count, dtype=torch.int32, device=device)
    bounds = torch.stack([position - reach.left, position + (reach.right + 1)])[:, None].clamp_(0, key_count)
    if keys is None and queries.spans is not None:
        bounds = bounds.clamp(*queries.spans)
    if keys is not None and keys.spans is not None:
        bounds = bounds.clamp(*_real_range(keys.spans))
    if keys is not None and queries.spans is not None:
        begin, end = _real_range(queries.spans)
        index = position - (key_count - queries.length)
        bounds = torch.where(index < begin, 0, torch.where(index >= end, key_count, bounds))
    return pad(bounds, (0, slots - queries.length), value=key_count)


def _real_range(spans: Tensor) -> tuple[Tensor, Tensor]:
    """`[batch, 1]` bounds of the real tokens, for rows that hold one document."""
    real = spans[0] < spans[1]
    end = (spans[1] * real).amax(-1, keepdim=True)
    return end - real.sum(-1, keepdim=True, dtype=torch.int32), end


def _check_rows(name: str, tensor: object, length: int) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a [batch, {length}] tensor")
    if tensor.dim() != 2 or tensor.shape[1] != length:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [batch, {length}], the whole sequence")


def _refuse_graph_capture(name: str, tensor: Tensor) -> None:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{name} is checked on the host, which a CUDA graph cannot capture; "
            "make a plan with SPConfig().plan(...) beforehand and call RingAttention with it"
        )


def _read_mask(attention_mask: Tensor, length: int) -> Tensor:
    _check_rows("attention_mask", attention_mask, length)
    _refuse_graph_capture("attention_mask", attention_mask)
    real = attention_mask != 0
    if attention_mask.dtype != torch.bool and (odd := attention_mask[real & (attention_mask != 1)]).numel():
        raise ValueError(f"attention_mask holds {odd[0].item()}; it must be 1 at real tokens and 0 at padding")
    return real


def _read_ids(document_ids: Tensor, length: int) -> Tensor:
    """True where a document opens."""
    _check_rows("document_ids", document_ids, length)
    if document_ids.is_floating_point():
        raise TypeError(f"document_ids has dtype {document_ids.dtype}; it must hold integers")
    return document_ids != document_ids.roll(1, 1)


def _read_offsets(cu_seqlens: Tensor | Sequence[int], length: int) -> Tensor:
    """True where a document opens."""
    if isinstance(cu_seqlens, Tensor):
        _refuse_graph_capture("cu_seqlens", cu_seqlens)
    offsets = torch.as_tensor(cu_seqlens, device="cpu")
    if offsets.dim() != 1 or not len(offsets) or offsets.is_floating_point() or offsets.dtype == torch.bool:
        raise ValueError(f"cu_seqlens is {offsets.dtype} of shape {list(offsets.shape)}; it must be a row of integers")
    first, total = int(offsets[0]), int(offsets[-1])
    if (falls := (offsets.diff() < 0).nonzero()).numel():
        raise ValueError(f"cu_seqlens falls after entry {int(falls[0])}; it must be a running sum of lengths")
    if first != 0 or total % max(length, 1):
        raise ValueError(f"cu_seqlens runs from {first} to {total}; it must run from 0 to batch * {length}")
    if (rows := total // max(length, 1)) > MAX_BATCH:
        raise ValueError(f"cu_seqlens describes {rows} rows of {length} tokens; the limit is {MAX_BATCH}")
    opens = torch.zeros(total + 1, dtype=torch.bool, device="cpu").index_fill_(0, offsets.long(), True)
    return opens[:total].view(rows, length)


def _refuse_holes(real: Tensor, opens: Tensor | None) -> None:
    document = torch.zeros_like(real, dtype=torch.int64) if opens is None else opens.cumsum(1)
    latest_real = torch.where(real, document, -1).cummax(1).values
    resumes = real[:, 1:] & ~real[:, :-1] & (latest_real[:, :-1] == document[:, 1:])
    if resumes.any():
        row, before = resumes.nonzero()[0].tolist()
        raise ValueError(
            f"attention_mask has a hole: in row {row}, real tokens resume at position {before + 1} after padding. "
            "Padding may only lie at the ends of a row or of a document"
        )


def _spans(real: Tensor | None, opens: Tensor | None) -> Tensor:
    if real is not None:
        edges = real != real.roll(1, 1)
        opens = edges if opens is None else opens | edges
    assert opens is not None
    length = opens.shape[1]
    index = torch.arange(length, dtype=torch.int32, device=opens.device)
    begin = torch.where(opens, index, 0).cummax(1).values
    end = torch.where(opens.roll(-1, 1), index + 1, length).flip(1).cummin(1).values.flip(1)
    spans = torch.stack([begin, end])
    return spans if real is None else torch.where(real, spans, index)
