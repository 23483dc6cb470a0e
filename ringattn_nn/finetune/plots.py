"""Loss by step and loss by position, each as a table and a plot."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ringattn_nn.finetune.folder import POSITION_COLUMNS

SIZE, DPI = (7, 4), 120


class Bin(NamedTuple):
    start: int
    end: int  # not included
    tokens: int
    loss: float


def write_losses(losses: dict[int, float], eval_losses: dict[int, float], folder: Path) -> None:
    figure = Figure(figsize=SIZE, layout="constrained")
    axes = figure.subplots()
    for name, label, curve in (("loss.csv", "training", losses), ("eval_loss.csv", "held out", eval_losses)):
        if curve:
            write_table(folder / name, ("step", "loss"), curve.items())
            axes.plot(list(curve), list(curve.values()), marker=".", label=label)
    axes.set(xlabel="step", ylabel="loss")
    save(figure, axes, folder / "loss.png")


def write_losses_by_position(curves: Sequence[tuple[str, list[Bin], int | None]], plot: Path) -> None:
    """Each curve has a model's name, its bins and its context."""
    plot.parent.mkdir(parents=True, exist_ok=True)
    rows = ((name, *row) for name, bins, _ in curves for row in bins)
    write_table(plot.with_suffix(".csv"), POSITION_COLUMNS, rows)
    figure = Figure(figsize=SIZE, layout="constrained")
    axes = figure.subplots()
    for name, bins, context in curves:
        middles = [(start + end) / 2 for start, end, _, _ in bins]
        (line,) = axes.plot(middles, [loss for *_, loss in bins], marker=".", label=name.replace("$", r"\$"))
        if context is not None and context < bins[-1].end:
            axes.axvline(context, color=line.get_color(), linestyle=":", label=f"its context, {context:,} tokens")
    axes.set(xlabel="position in the document (tokens)", ylabel="loss (nats per token)")
    save(figure, axes, plot)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    partial = path.with_name(path.name + ".partial")
    with partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
    partial.replace(path)


def save(figure: Figure, axes: Any, path: Path) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    partial = path.with_name(path.name + ".partial")
    figure.savefig(partial, dpi=DPI, format="png")
    partial.replace(path)
