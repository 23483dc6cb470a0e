"""The ways in which models number the tokens of a batch that brings no `position_ids`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Numbering(NamedTuple):
    """Count from `first` at the start of each document, passing over the masked tokens or those of one id."""

    first: int = 0
    skips_masked: bool = False
    skips_id: int | None = None
    at_masked: int | None = None  # the position of the masked tokens that it passes over, if that is known
    repeats_at_masked: bool = False  # or else they repeat the position before them

    @property
    def numbers_padding(self) -> bool:
        """Whether the positions of masked tokens are the model's too."""
        return not self.skips_masked or self.at_masked is not None or self.repeats_at_masked

    def positions(self, real: Tensor, token_ids: Tensor | None, documents: Tensor | None) -> Tensor:
        counted = real if self.skips_masked else torch.ones_like(real)
        if self.skips_id is not None and token_ids is not None:
            counted = token_ids != self.skips_id
        positions = (
            count_in_documents(counted, documents) * (counted | self.repeats_at_masked) + self.first - 1
        ).clamp(min=0)
        return positions if self.at_masked is None else positions.masked_fill(~real, self.at_masked)


def known_numberings(pad_id: int | None) -> list[Numbering]:
    """As in Llama, OPT and PaliGemma; and as in RoBERTa."""
    plain = [Numbering(first, skips_masked) for first in (0, 1) for skips_masked in (False, True)]
    return plain if pad_id is None else [*plain, Numbering(pad_id + 1, skips_id=pad_id)]


def count_in_documents(counted: Tensor, documents: Tensor | None) -> Tensor:
    """For each token, how many of its document count, up to and with itself."""
    total = counted.cumsum(1)
    if documents is None:
        return total
    starts = pad(documents.diff() != 0, (1, 0))
    return total - ((total - counted.long()) * starts).cummax(1).values


def bounds_of_runs(ids: Tensor) -> tuple[Tensor, Tensor]:
    """For each token, where its run of equal ids begins and ends."""
    numbers = pad(ids.diff() != 0, (1, 0)).cumsum(1)
    return torch.searchsorted(numbers, numbers), torch.searchsorted(numbers, numbers, right=True)
