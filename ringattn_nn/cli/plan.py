"""`ringattn-nn plan`: compare the layouts for a job, without running it."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from torch import Tensor

from ringattn_nn.backends.abi import MAX_HEADS, MAX_TOKENS
from ringattn_nn.cli import shapes
from ringattn_nn.cli.options import positive_int
from ringattn_nn.engine.heads import split_heads
from ringattn_nn.plan.cost import cheapest_layout
from ringattn_nn.plan.estimate import Shape, estimate, tile_owners
from ringattn_nn.plan.layouts import LAYOUTS
from ringattn_nn.plan.masks import key_bounds, read_tokens, read_window

MIB = 2**20
MOST_RANKS = 4096
PIXELS = 499  # a prime, so that the samples of a striped layout do not all fall on one rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seq-len", type=positive_int, required=True, help="tokens, over all ranks")
    shapes.add_arguments(parser)
    parser.add_argument("--draw", type=Path, metavar="FILE.png", help="draw which rank computes which tiles")


def run(args: argparse.Namespace) -> int:
    job = shapes.fill_defaults(args)
    for name, limit in (("seq_len", MAX_TOKENS), ("heads", MAX_HEADS), ("ring", MOST_RANKS), ("ulysses", MOST_RANKS)):
        if getattr(job, name) > limit:
            raise ValueError(f"--{name.replace('_', '-')} is {getattr(job, name)}; the limit is {limit}")
    if job.draw:
        shapes.require_matplotlib("--draw")
    size, host = job.ring * job.ulysses, torch.device("cpu")
    offsets = job.documents and torch.tensor([0, *job.documents]).cumsum(0)
    tokens, slots = read_tokens(job.seq_len, None, None, offsets, host), -(-job.seq_len // size)
    bounds = key_bounds(read_window(job.mask == "causal", job.window), tokens, None, slots * size, host)
    (heads,) = split_heads(job.heads, job.key_heads, job.ulysses, 1)
    most_heads, most_key_heads = (max(map(len, each)) for each in heads)
    shape = Shape(job.batch, most_heads, most_key_heads, job.head_dim, job.dtype.itemsize)

    print(f"{job.seq_len} tokens on ring {job.ring} x Ulysses {job.ulysses}: each rank holds {slots} tokens,")
    print(f"and attends with up to {shape.heads} query and {shape.key_heads} key heads. Per rank and layer:\n")
    print(f"{'layout':<12}{'cost':>8}{'balance':>9}{'steps':>7}{'sent MiB':>11}{'peak MiB':>11}")
    chosen = cheapest_layout(bounds, job.ring)
    for layout in LAYOUTS:
        steps, cost, balance, sent, peak = estimate(bounds, layout, job.ring, job.ulysses, shape)
        figures = f"{cost:>8.2f}{balance:>9.0%}{steps:>7}{sent / MIB:>11.1f}{peak / MIB:>11.1f}"
        print(f"{layout:<12}{figures}{'  <- auto' * (layout == chosen)}")
    print("\ncost: the tiles of each step's slowest rank, over perfectly shared useful work (1.00 is ideal).")
    print("sent: forward plus backward. peak: the backward pass, with q, k, v, the output and their gradients.")
    if job.draw:
        _draw(bounds, job.ring, job.seq_len, job.draw)
        print(f"Drew {job.draw}")
    return 0


def _draw(bounds: Tensor, ring: int, seq_len: int, path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(3.2 * len(LAYOUTS), 3.3), layout="constrained")
    panels = figure.subplots(1, len(LAYOUTS), sharey=True)
    colours = colormaps["turbo"].resampled(ring).with_extremes(under="white")
    for axes, layout in zip(panels, LAYOUTS, strict=True):
        owners = tile_owners(bounds, layout, ring, seq_len, PIXELS).tolist()
        limits = {"vmin": -0.5, "vmax": ring - 0.5, "extent": (0, seq_len, seq_len, 0)}
        image = axes.imshow(owners, cmap=colours, interpolation="nearest", **limits)
        axes.set(title=layout, xlabel="key")
    panels[0].set_ylabel("query")
    figure.colorbar(image, ax=panels, label="ring rank", ticks=MaxNLocator(integer=True))
    figure.savefig(path, dpi=90)
