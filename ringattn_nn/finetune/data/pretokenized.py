"""Rows that hold tokens already: `input_ids`, with `labels` or masks."""

from __future__ import annotations

from typing import NamedTuple

from ringattn_nn.finetune.data.cells import Cells
from ringattn_nn.finetune.data.lines import DataError, shown

NO_LABEL = -100
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


class Tokens(NamedTuple):
    ids: list[int]
    is_trained: list[bool]


def tokens_of(row: Cells, column: tuple[str, ...]) -> Tokens | str:
    """Without the padding, but for an end token that has a label there, as where the pad token is the end token."""
    if not (ids := numbers_in(row, *column)):
        return ""
    labels, real, positions, *masks = (
        numbers_in(row, name, count=len(ids)) for name in ("labels", "attention_mask", "position_ids", *LOSS_MASKS)
    )
    if any(label not in (NO_LABEL, token) for label, token in zip(labels, ids, strict=False)):
        raise DataError(f"each of 'labels' must be its token in 'input_ids', not shifted, or else {NO_LABEL}")
    real = real or [1] * len(ids)
    start, count = real.index(1) if 1 in real else 0, sum(map(bool, real))
    has_restarts = 0 in positions[start + 1 : start + count] or len(numbers_in(row, "seq_lengths")) > 1
    if has_restarts or set(real[start : start + count]) - {1}:
        raise DataError("the row is packed, or has a gap in its 'attention_mask'; give each document a row of its own")
    is_trained = [label != NO_LABEL for label in labels or ids]
    for mask in filter(None, masks):
        is_trained = [was and bool(kept) for was, kept in zip(is_trained, mask, strict=True)]
    end = start + count + bool(count and labels and is_trained[start + count : start + count + 1] == [True])
    return Tokens(ids[start:end], is_trained[start:end]) if count else ""


def numbers_in(row: Cells, *column: str, count: int | None = None) -> list[int]:
    """Empty if the row has no such column."""
    numbers = row.take_json(*column)
    if numbers is None:
        return []
    if not (isinstance(numbers, list) and all(isinstance(number, int) for number in numbers)):
        raise DataError(f"column {column[0]!r} must hold a list of whole numbers, got {shown(numbers)}")
    if count not in (None, len(numbers)):
        raise DataError(f"column {column[0]!r} has {len(numbers)} numbers, and 'input_ids' has {count}")
    return numbers


def masks_some(row: Cells) -> bool:
    """Whether the row keeps some of its tokens out of the loss, which its text would not show."""
    values = [row.values[name] for name in row.filled("labels", *LOSS_MASKS)]
    if not (row.filled("input_ids") and any(isinstance(value, list) for value in values)):
        return False
    tokens = tokens_of(Cells(row.values), ("input_ids",))
    return isinstance(tokens, Tokens) and not all(tokens.is_trained[1:])
