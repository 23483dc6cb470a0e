"""Reading a batch's masks. All but `mask=` become one interval of keys per query, in global positions."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ringattn_nn.plan.dense_masks import MaskFunction, MaskMod, ranges_of_block_mask, ranges_of_tensor, without_heads
from ringattn_nn.plan.key_ranges import KeyRanges, RangeMask
from ringattn_nn.plan.limits import MAX_BATCH, MAX_TOKENS

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Window = tuple[int | None, int | None]
Mask: TypeAlias = "Tensor | KeyRanges | MaskMod | BlockMask"


class WindowSize(NamedTuple):
    """How far a query sees to each side, inclusive. `MAX_TOKENS` is unbounded."""

    left: int
    right: int


_CAUSAL, _FULL = WindowSize(MAX_TOKENS, 0), WindowSize(MAX_TOKENS, MAX_TOKENS)


def read_window(causal: bool, window: Window | None) -> WindowSize:
    if window is None:
        return _CAUSAL if causal else _FULL
    wanted = "it must be (left, right), each a count of tokens from 0 or None for no limit"
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; {wanted}")
    for side in window:
        if side is not None and (isinstance(side, bool) or not isinstance(side, (int, Integral)) or side < 0):
            raise ValueError(f"window is {window!r}; {wanted}")
    left, right = (MAX_TOKENS if side is None else min(int(side), MAX_TOKENS) for side in window)
    return WindowSize(left, 0 if causal else right)


class MaskArguments(NamedTuple):
    """A batch as the user describes it."""

    attention_mask: Tensor | None = None
    document_ids: Tensor | None = None
    cu_seqlens: Tensor | Sequence[int] | None = None
    block_ids: Tensor | None = None
    mask: Mask | None = None

    @property
    def are_absent(self) -> bool:
        return self.attention_mask is self.document_ids is self.cu_seqlens is self.block_ids is self.mask is None


class SequenceMasks(NamedTuple):
    """A sequence with its padding, documents and bidirectional blocks."""

    length: int
    # int32 `[2, batch, length]`: where each token's document begins and ends, the padding at its ends left out. Such
    # padding at position i has [i, i), which keeps both bounds in order. None if each row is one whole document.
    spans: Tensor | None = None
    has_documents: bool = False
    # bool `[batch, length]`: padding between real tokens of one document. No interval can leave it out, and an empty
    # one would break the order, so the schedule takes these keys away and the call blanks these queries.
    interior_padding: Tensor | None = None
    block_ends: Tensor | None = None  # int32 `[batch, length]`: a token sees ahead to here, whatever the window
    mask: RangeMask | MaskFunction | None = None  # of these tokens as queries

    @property
    def rows(self) -> int | None:
        """The batch size, if the description fixes it."""
        of_mask = self.mask.rows if self.mask is not None and self.mask.rows != 1 else None
        return next((table.shape[-2] for table in (self.spans, self.block_ends) if table is not None), of_mask)

    def to(self, device: torch.device) -> SequenceMasks:
        return SequenceMasks._make(field.to(device) if isinstance(field, Tensor) else field for field in self)


def read_tokens(length: int, masks: MaskArguments, device: torch.device) -> SequenceMasks:
    """Check the user's description of a batch, and work out its spans on `device`."""
    attention_mask, document_ids, cu_seqlens, block_ids, mask = masks
    if document_ids is not None and cu_seqlens is not None:
        raise ValueError("document_ids and cu_seqlens both describe the documents; pass only one")
    real = None if attention_mask is None else _read_mask(attention_mask, length).to(device)
    opens = None
    if document_ids is not None:
        opens = _changes(_read_ids("document_ids", document_ids, length)).to(device)
    elif cu_seqlens is not None:
        opens = _read_offsets(cu_seqlens, length).to(device)
    ids = None if block_ids is None else _read_ids("block_ids", block_ids, length).to(device)
    read = {"attention_mask": real, "document_ids" if cu_seqlens is None else "cu_seqlens": opens, "block_ids": ids}
    rows = [(name, len(table)) for name, table in read.items() if table is not None]
    general = None if mask is None else read_general_mask(mask, length)
    if general is not None and general.rows != 1:
        rows.append(("mask", general.rows))
    for name, count in rows[1:]:
        if count != rows[0][1]:
            raise ValueError(f"{rows[0][0]} has {rows[0][1]} rows but {name} describes {count}; they must agree")
    interior_padding = None if real is None else _interior_padding(real, opens)
    covered = real if real is None or interior_padding is None else real | interior_padding
    spans = None if real is None and opens is None else _spans(covered, opens)
    block_ends = None if ids is None else _spans(None, _changes(ids) | (ids < 0))[1]
    return SequenceMasks(length, spans, opens is not None, interior_padding, block_ends, general)


def read_plan_tokens(length: int, masks: MaskArguments) -> SequenceMasks:
    """On the host. A mask's function is evaluated now if it can be, while it still means what the caller meant."""
    with torch.inference_mode(False):  # a plan made for evaluation must serve for training too
        tokens = read_tokens(length, masks, torch.device("cpu"))
    if isinstance(tokens.mask, MaskFunction):
        tokens.mask.evaluate_ahead(tokens.rows)
    return tokens


def read_general_mask(mask: Mask, queries: int) -> RangeMask | MaskFunction:
    read: RangeMask | MaskFunction
    if isinstance(mask, KeyRanges):
        _refuse_graph_capture("mask", mask.ranges)
        read = RangeMask.of(mask)
    elif isinstance(mask, Tensor):
        _refuse_graph_capture("mask", mask)
        if mask.dtype != torch.bool:
            raise TypeError(
                f"mask has dtype {mask.dtype}; it must be boolean, True where a query sees a key. "
                "Wrap integer ranges in KeyRanges; additive masks are not supported"
            )
        if mask.dim() not in (3, 4) or mask.shape[-2] != queries:
            raise ValueError(
                f"mask has shape {list(mask.shape)}; it must be [batch or 1, {queries}, keys], of the whole sequence"
            )
        read = ranges_of_tensor(mask if mask.dim() == 3 else without_heads(mask))
    elif hasattr(mask, "kv_num_blocks"):  # without importing FlexAttention, which takes a second
        read = ranges_of_block_mask(mask)
    elif callable(mask):
        read = MaskFunction(mask, queries)
    else:
        raise TypeError(f"mask is a {type(mask).__name__}; it must be a tensor, a KeyRanges, a mask_mod or a BlockMask")
    if read.queries != queries:
        raise ValueError(f"mask covers {read.queries} queries, but the whole sequence has {queries}")
    return read


def key_bounds(
    window: WindowSize, queries: SequenceMasks, keys: SequenceMasks | None, slots: int, device: torch.device
) -> Tensor:
    """The keys `[lo, hi)` of each of `slots` positions, as int32 `[2, batch or 1, slots]`.

    `keys` is None for self-attention. Otherwise the sequences align at their last tokens. Filler sees nothing.
    """
    key_count = (keys or queries).length
    position = torch.arange(key_count - queries.length, key_count, dtype=torch.int32, device=device)
    bounds = position.new_empty(2, 1, queries.length)
    torch.sub(position, window.left, out=bounds[0, 0]).clamp_(0, key_count)
    torch.add(position, window.right + 1, out=bounds[1, 0]).clamp_(0, key_count)
    if keys is None and queries.block_ends is not None:
        bounds = torch.stack([bounds[0].expand_as(queries.block_ends), bounds[1].maximum(queries.block_ends)])
    if keys is None and queries.spans is not None:
        bounds = torch.clamp(bounds, *queries.spans, out=bounds if bounds.shape == queries.spans.shape else None)
    if keys is not None and keys.spans is not None:
        bounds = bounds.clamp(*_real_range(keys.spans))
    if keys is not None and queries.spans is not None:
        # The empty intervals of padding touch those of the real queries, so that a run of queries asks for no more.
        index, (begin, end) = position - (key_count - queries.length), _real_range(queries.spans)
        bounds = bounds.expand(-1, len(begin), -1)
        first, last = bounds[0].gather(1, begin.long()), bounds[1].gather(1, (end - 1).clamp(min=0).long())
        bounds = torch.where(index < begin, first, torch.where(index >= end, last, bounds))
    if slots == queries.length:
        return bounds
    return torch.cat([bounds, bounds[1:, :, -1:].expand(2, -1, slots - queries.length)], 2)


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
    if attention_mask.is_floating_point() and real.numel() and not real.any():
        raise ValueError(
            "attention_mask is floating-point and all 0, so it may be an additive mask that hides nothing. It must be "
            "1 at real tokens and 0 at padding; pass booleans if every token is padding"
        )
    return real


def _read_ids(name: str, ids: Tensor, length: int) -> Tensor:
    _check_rows(name, ids, length)
    if ids.is_floating_point():
        raise TypeError(f"{name} has dtype {ids.dtype}; it must hold integers")
    if name == "block_ids" and not ids.is_signed():
        raise TypeError(f"block_ids has dtype {ids.dtype}, which cannot hold the -1 of an ordinary token")
    return ids


def _changes(ids: Tensor) -> Tensor:
    return ids != ids.roll(1, 1)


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


def _interior_padding(real: Tensor, opens: Tensor | None) -> Tensor | None:
    document = torch.zeros_like(real, dtype=torch.int32) if opens is None else opens.cumsum(1, dtype=torch.int32)
    follows_real = torch.where(real, document, -1).cummax(1).values == document
    precedes_real = torch.where(real, document, MAX_TOKENS + 1).flip(1).cummin(1).values.flip(1) == document
    interior_padding = follows_real & precedes_real & ~real
    return interior_padding if interior_padding.any() else None


def _spans(real: Tensor | None, opens: Tensor | None) -> Tensor:
    if real is not None:
        edges = _changes(real)
        opens = edges if opens is None else opens | edges
    assert opens is not None
    spans = _spans_by_runs(opens) if opens.is_cpu and opens.numel() else _spans_by_scans(opens)
    if real is None:
        return spans
    return torch.where(real, spans, torch.arange(opens.shape[1], dtype=torch.int32, device=opens.device))


def _spans_by_runs(opens: Tensor) -> Tensor:
    """Ten times as fast as the scans, but a GPU would make the host wait for the number of runs."""
    flags, length = opens.numpy().copy(), opens.shape[1]
    flags[:, 0] = True
    starts = np.flatnonzero(flags)
    lengths = np.diff(starts, append=flags.size)
    bounds = np.array([starts % length, starts % length + lengths], np.int32)
    return torch.from_numpy(bounds.repeat(lengths, 1)).view(2, *opens.shape)


def _spans_by_scans(opens: Tensor) -> Tensor:
    length = opens.shape[1]
    index = torch.arange(length, dtype=torch.int32, device=opens.device)
    begin = torch.where(opens, index, 0).cummax(1).values
    end = torch.where(opens.roll(-1, 1), index + 1, length).flip(1).cummin(1).values.flip(1)
    return torch.stack([begin, end])
