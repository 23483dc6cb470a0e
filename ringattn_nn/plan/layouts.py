"""Which ring rank holds which tokens, and the layouts that a formula gives."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

LAYOUTS = ("zigzag", "contiguous", "balanced", "striped")
BY_WORK = "by-work"  # depends on the mask; see `placement.py`
TILE = 128
Integers = NDArray[np.integer]


def check_layout(layout: str) -> None:
    if not isinstance(layout, LayoutName) and layout not in (choices := ("auto", *LAYOUTS, BY_WORK)):
        raise ValueError(f"layout is {layout!r}; choose from {', '.join(map(repr, choices))}")


def ranges(starts: Integers, lengths: Integers) -> Integers:
    """`range(start, start + length)` for each pair, end to end."""
    ends = lengths.cumsum()
    return np.repeat(starts - (ends - lengths), lengths) + np.arange(ends[-1] if len(ends) else 0)


@dataclass(frozen=True, eq=False)
class Placement:
    """Runs of consecutive positions, by rank and then by position. Every rank holds `slots` positions.

    Positions past the end of the sequence are filler.
    """

    layout: str
    ranks: int
    slots: int
    starts: Integers
    lengths: Integers  # none is 0

    @cached_property
    def first_slots(self) -> Integers:
        """Where each run begins in the ranks' shards, laid end to end."""
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def owners(self) -> Integers:
        return self.first_slots // max(self.slots, 1)

    @cached_property
    def first_runs(self) -> Integers:
        """Rank r has the runs `first_runs[r]` to `first_runs[r + 1]`."""
        return np.searchsorted(self.owners, np.arange(self.ranks + 1))

    def runs_of(self, rank: int) -> slice:
        return slice(*self.first_runs[rank : rank + 2])

    def positions(self, rank: int | None = None) -> Integers:
        """Of one rank, or of all ranks end to end."""
        runs = slice(None) if rank is None else self.runs_of(rank)
        return ranges(self.starts[runs], self.lengths[runs])

    def owner_of(self, positions: Integers) -> Integers:
        order = self.starts.argsort()
        return self.owners[order][np.searchsorted(self.starts[order], positions, "right") - 1]

    @property
    def name(self) -> LayoutName:
        name = LayoutName(self.layout)
        name.placement = self
        return name

    def __str__(self) -> str:
        if self.layout in LAYOUTS:
            return self.layout
        checksum = hashlib.blake2b(self.starts.tobytes() + self.lengths.tobytes(), digest_size=6).hexdigest()
        return f"{self.layout} with checksum {checksum}"


class LayoutName(str):
    """A plan's `layout`. Given to another plan of that length, it places the tokens alike, whatever the masks."""

    placement: Placement


def lay_out(layout: str, ranks: int, slots: int) -> Placement:
    """Chunks go to the ranks back and forth (0, 1, ..., 1, 0); the last round's are shorter if they must be.

    "striped" is plain round robin, as in other libraries.
    """
    half = (slots + 1) // 2
    chunk = max(1, {"contiguous": slots, "zigzag": half, "balanced": min(TILE, half), "striped": 1}[layout])
    rank, first_slot = np.arange(ranks)[:, None], np.arange(0, slots, chunk)
    turn = np.where((first_slot // chunk % 2 == 0) | (layout == "striped"), rank, ranks - 1 - rank)
    length = np.minimum(chunk, slots - first_slot)
    return Placement(layout, ranks, slots, (first_slot * ranks + turn * length).ravel(), np.tile(length, ranks))


def lay_out_each(layout: str, ranks: int, lengths: Sequence[int]) -> Placement:
    """Every document by itself. A rank holds `lengths` of them."""
    parts = [lay_out(layout, ranks, length) for length in lengths]
    shifted = [part.starts + before * ranks for part, before in zip(parts, accumulate([0, *lengths]), strict=False)]
    starts, sizes = (
        np.hstack([x.reshape(ranks, -1) for x in of_parts]).ravel()
        for of_parts in (shifted, [part.lengths for part in parts])
    )
    return Placement(f"{layout} in each document", ranks, sum(lengths), starts, sizes)
