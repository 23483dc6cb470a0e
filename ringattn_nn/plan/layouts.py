"""Which ring rank holds which tokens."""

from __future__ import annotations

import torch
from torch import Tensor

# In the order that "auto" prefers among equally cheap ones.
LAYOUTS = ("zigzag", "contiguous", "balanced", "striped")
TILE = 128


def check_layout(layout: str) -> None:
    if layout not in ("auto", *LAYOUTS):
        raise ValueError(f"layout is {layout!r}; choose from {', '.join(map(repr, ('auto', *LAYOUTS)))}")


def deal(layout: str, ranks: int, slots: int) -> Tensor:
    """The positions that each rank holds: int32 `[ranks, slots]` on the host, each row sorted.

    Chunks are dealt back and forth (0, 1, ..., 1, 0); the last round's are shorter if they must be. "striped" is
    plain round robin, as in other libraries. Positions past the end of the sequence are filler.
    """
    rank = torch.arange(ranks, dtype=torch.int32, device="cpu")[:, None]
    slot = torch.arange(slots, dtype=torch.int32, device="cpu")
    if layout == "striped":
        return slot * ranks + rank
    half = (slots + 1) // 2
    chunk = max(1, {"contiguous": slots, "zigzag": half, "balanced": min(TILE, half)}[layout])
    within = slot % chunk
    round_start = slot - within
    turn = torch.where(slot // chunk % 2 == 0, rank, ranks - 1 - rank)
    return round_start * ranks + turn * (slots - round_start).clamp(max=chunk) + within
