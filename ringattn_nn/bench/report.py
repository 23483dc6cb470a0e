"""The benchmark's rows as text and as plots."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path

from ringattn_nn.bench.runner import OURS, Row

HEADER = f"{'case':<28}{'backend':<10}{'ms':>10}{'TFLOP':>10}{'TFLOP/s':>9}{'peak MiB':>10}  our speed over each peer's"


def lines(row: Row, with_threads: bool) -> str:
    """A case's line under `HEADER`, and its notes."""
    name = row["case"]["name"] + (f" ({row['threads']} thr)" if with_threads else "")
    peers = ", ".join(f"{side['ratio']:.2f}x {peer} ({side['tflops']:.3g})" for peer, side in row["peers"].items())
    figures = f"{row['seconds'] * 1e3:>10.4g} {row['operations'] / 1e12:>9.3g} {row['tflops']:>8.3g}"
    notes = [f"{peer} did not run: {reason}" for peer, reason in row["absent"].items()]
    if "share_of_copy_bandwidth" in row:
        notes.append(f"keys and values are read at {row['share_of_copy_bandwidth']:.0%} of the copy bandwidth")
    if "share_without_planning" in row:
        notes.append(f"{row['share_without_planning']:.0%} of the ideal without the time to plan")
    if "share_not_hidden" in row:
        notes.append(f"{row['share_not_hidden']:.0%} of {row['exchange_seconds'] * 1e3:.3g} ms of exchanges not hidden")
    if "trace" in row:
        notes.append(f"timeline: {row['trace']}")
    first = f"{name:<27} {row['backend']:<10}{figures}{row['peak_bytes'] / 2**20:>10.1f}  {peers}"
    return "\n    ".join([first, *notes])


def means(rows: Sequence[Row]) -> list[str]:
    """For each peer that ran every one of several cases, and for the fastest in each case."""
    peers = [peer for peer in rows[0]["peers"] if len(rows) > 1 and all(peer in row["peers"] for row in rows)]
    ratios = {peer: statistics.geometric_mean(row["peers"][peer]["ratio"] for row in rows) for peer in peers}
    found = [f"geometric mean: {ratio:.2f}x {peer}" for peer, ratio in ratios.items()]
    if len(rows) > 1 and all(row["peers"] for row in rows) and any(len(row["peers"]) > 1 for row in rows):
        over_fastest = [min(side["ratio"] for side in row["peers"].values()) for row in rows]
        least = min(over_fastest)
        found.append(
            f"geometric mean: {statistics.geometric_mean(over_fastest):.2f}x the fastest peer; "
            f"the least is {least:.2f}x, in {rows[over_fastest.index(least)]['case']['name']}"
        )
    return found


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    """Bars by case, or lines over the thread counts if there are several."""
    from matplotlib.figure import Figure

    rates = [{OURS: row["tflops"]} | {peer: side["tflops"] for peer, side in row["peers"].items()} for row in rows]
    sides = list(dict.fromkeys(side for of_case in rates for side in of_case))
    names = [row["case"]["name"] for row in rows]
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    if len(threads := sorted({row["threads"] for row in rows})) > 1:
        for number, name in enumerate(dict.fromkeys(names)):
            for side in sides:
                points = [
                    (row["threads"], of_case[side])
                    for row, of_case in zip(rows, rates, strict=True)
                    if row["case"]["name"] == name and side in of_case
                ]
                if points:
                    axes.plot(
                        *zip(*points, strict=True),
                        "o-" if side == OURS else "x--",
                        color=f"C{number}",
                        label=f"{name}: {side}",
                    )
        axes.set(xlabel="threads", ylabel="TFLOP/s", xticks=threads, ylim=(0, None))
    else:
        height = 0.8 / len(sides)
        for number, side in enumerate(sides):
            present = [index for index, of_case in enumerate(rates) if side in of_case]
            places = [index - 0.4 + (number + 0.5) * height for index in present]
            bars = axes.barh(places, [rates[index][side] for index in present], height, label=side)
            axes.bar_label(bars, fmt="%.3g", fontsize=7, padding=2)
        axes.set(xlabel="TFLOP/s", yticks=range(len(names)), yticklabels=names)
        axes.invert_yaxis()
    axes.set_title(title)
    figure.legend(loc="outside right upper", fontsize=8)
    figure.savefig(path, dpi=100)
