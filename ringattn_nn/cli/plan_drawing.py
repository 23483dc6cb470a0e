"""The pictures of `ringattn-nn plan`: who holds each token, and who computes each pair."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ringattn_nn.plan.layouts import Integers, Placement
from ringattn_nn.plan.traffic import VisibleKeys

PIXELS = 499  # a prime, so that the samples of a striped layout do not all fall on one rank
COLUMNS, MOST_RANKS_SHOWN = 96, 16


def holdings(placement: Placement) -> str:
    """A line for each rank, with `#` where it holds most of a stretch of the sequence and `.` where it holds some."""
    total = placement.ranks * placement.slots
    columns = min(COLUMNS, total)
    lines = []
    for rank in range(min(placement.ranks, MOST_RANKS_SHOWN)):
        held = np.bincount(placement.positions(rank) * columns // total, minlength=columns)
        marks = "".join("#" if count * 2 > total / columns else "." if count else " " for count in held)
        lines.append(f"rank {rank:<3}|{marks}|")
    return "\n".join(lines + [f"and {placement.ranks - len(lines)} more"] * (placement.ranks > len(lines)))


def draw(panels: Sequence[tuple[str, VisibleKeys, Placement]], path: Path) -> None:
    """One panel for each title, with the first row of its mask."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    ring, seq_len = panels[0][2].ranks, panels[0][1].queries.length
    figure = Figure(figsize=(2.9 * len(panels), 3.4), layout="constrained")
    axes = figure.subplots(2, len(panels), sharex=True, sharey="row", height_ratios=(12, 1))
    colours = colormaps["turbo"].resampled(ring).with_extremes(under="white")
    style = {"cmap": colours, "interpolation": "nearest", "vmin": -0.5, "vmax": ring - 0.5, "aspect": "auto"}
    sample = np.linspace(0, seq_len - 1, min(PIXELS, seq_len)).astype(np.int64)
    for (pairs, tokens), (title, mask, placement) in zip(axes.T, panels, strict=True):
        owners = placement.owner_of(sample)
        computed_by = np.where(_visible(mask, sample), owners[:, None], -1)
        image = pairs.imshow(computed_by, extent=(0, seq_len, seq_len, 0), **style)
        tokens.imshow(owners[None], extent=(0, seq_len, 0, 1), **style)
        pairs.set(title=title)
        tokens.set(xlabel="key, and its holder", yticks=[])
    axes[0, 0].set_ylabel("query")
    figure.colorbar(image, ax=axes, label="ring rank", ticks=MaxNLocator(integer=True))
    figure.savefig(path, dpi=90)


def _visible(mask: VisibleKeys, sample: Integers) -> NDArray[np.bool_]:
    """A pixel shows if its query sees any key from its own up to the next pixel's, so that thin ranges appear."""
    query: Integers
    if mask.ranges is None:
        query, lo, hi = np.arange(len(sample)), mask.lo[0, sample], mask.hi[0, sample]
    else:
        query, lo, hi = mask.ranges.of_queries(0, sample)
    changes = np.zeros((len(sample), len(sample) + 1), np.int64)
    np.add.at(changes, (query, sample.searchsorted(lo, "right") - 1), lo < hi)
    np.subtract.at(changes, (query, sample.searchsorted(hi)), lo < hi)
    return changes.cumsum(1)[:, :-1] > 0
