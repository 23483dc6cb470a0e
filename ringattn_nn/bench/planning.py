"""`python -m ringattn_nn.bench.planning`: the host time that a rank spends on a new batch, before its first layer."""

from __future__ import annotations

import statistics
import time

import torch

from ringattn_nn.attention.plan_state import Use
from ringattn_nn.bench.cases import K, drawn_documents
from ringattn_nn.bench.stand_ins import Replay
from ringattn_nn.config import SPConfig
from ringattn_nn.plan.masks import read_window

# Ranks, tokens each, drawn batches, and the documents' mean lengths.
JOBS = (
    (8, 8 * K, 8, (500, 4 * K, 32 * K)),
    (64, 16 * K, 3, (1000, 32 * K)),
    (1024, 16 * K, 1, (1000, 512 * K)),
)


def planning_seconds(ranks: int, lengths: tuple[int, ...]) -> float:
    """The placement, what the ranks compare of it, and a middle rank's schedule."""
    config, offsets = SPConfig(Replay(ranks // 2, ranks)), torch.tensor([0, *lengths]).cumsum(0)
    start = time.perf_counter()
    placed = config.plan(sum(lengths), cu_seqlens=offsets).placed
    assert placed.description
    placed.steps(None, Use(read_window(True, None), 1, config.group.rates, torch.device("cpu"), with_positions=False))
    return time.perf_counter() - start


def main() -> None:
    """Print a line for each job."""
    torch.set_num_threads(1)
    planning_seconds(2, (5, 3))  # the first call loads code
    for ranks, shard, batches, means in JOBS:
        for mean in means:
            times = [planning_seconds(ranks, drawn_documents(mean, ranks * shard, seed)) for seed in range(batches)]
            figures = f"{statistics.median(times) * 1e3:.0f} ms, at most {max(times) * 1e3:.0f}"
            print(f"{ranks} ranks x {shard} tokens, documents of mean {mean}: {figures}", flush=True)


if __name__ == "__main__":
    main()
