"""What `ringattn-nn check` measures of the link, and the settings that follow from it."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from ringattn_nn.comm import Pending, Transport

ROW_BYTES = 4096  # a token's keys and values in Llama-3-8B
# Tokens a rank. NCCL gives a longer message more channels, so one size would not do. The middle one sets the advice.
_SHARDS = {"cpu": (64, 256, 1024), "cuda": (2048, 8192, 32768), "xpu": (2048, 8192, 32768)}
_MATRIX = {"cpu": (256, torch.float32), "cuda": (4096, torch.bfloat16), "xpu": (4096, torch.bfloat16)}
_ROUNDS = 3
_WELL_HIDDEN = 0.5
_LABEL = "measuring the link"


class LinkReport(NamedTuple):
    """Rates are in bytes a second from each rank, with all sending at once, by the tokens of a shard."""

    to_one: dict[int, float]  # as on the relayed ring, or with a window
    to_all: dict[int, float]  # as in the planned exchange of a long document
    hidden: float  # the share of a message's time that compute hides


def measure_link(world: Transport, device: torch.device, ranks_per_host: int) -> LinkReport:
    """Between hosts if there are several, since a ring runs at the speed of its slowest link."""
    shards, (size, dtype) = _SHARDS[device.type], _MATRIX[device.type]
    send, receive = torch.ones((2, shards[-1] * ROW_BYTES), dtype=torch.uint8, device=device)
    matrix = torch.randn(size, size, device=device, dtype=dtype)

    def to_one(tokens: int) -> Pending:
        length = tokens * ROW_BYTES
        return world.shift(send[:length], receive[:length], ranks_per_host % world.size or 1, _LABEL)

    def to_all(tokens: int) -> Pending:
        counts = [
            tokens * ROW_BYTES // (world.size - 1) // 16 * 16 * (rank != world.rank) for rank in range(world.size)
        ]
        return world.all_to_all(send[: sum(counts)], counts, receive[: sum(counts)], counts, _LABEL)

    def seconds(post: Callable[[], Pending] | None, products: int = 0) -> float:
        def run() -> None:
            pending = post() if post else None
            for _ in range(products):
                matrix @ matrix
            if pending is not None:
                pending.wait()
            torch.get_device_module(device).synchronize()

        return min(_slowest(world, device, run) for _ in range(_ROUNDS))

    def rates(post: Callable[[int], Pending]) -> dict[int, float]:
        return {tokens: tokens * ROW_BYTES / seconds(partial(post, tokens)) for tokens in shards}

    shifts, middle = rates(to_one), shards[1]
    wire = middle * ROW_BYTES / shifts[middle]
    products = max(1, round(wire / seconds(None, 1)))
    compute, both = seconds(None, products), seconds(partial(to_one, middle), products)
    return LinkReport(shifts, rates(to_all), min(1.0, max(0.0, (wire + compute - both) / min(wire, compute))))


def advice(link: LinkReport, hosts: int, ranks: int) -> str:
    """The rates as a table, and the configs to use."""
    where = "between hosts" if hosts > 1 else "within the host"
    overlap = "overlap" if link.hidden >= _WELL_HIDDEN else "do NOT overlap well"
    ring, ulysses = (hosts, ranks // hosts) if ranks % hosts == 0 else (ranks, 1)
    gigabytes = list(link.to_one.values())[1] / 1e9
    bandwidth = f"link_bandwidth={gigabytes:{'.2g' if gigabytes < 10 else '.0f'}}e9"
    rows = (
        f"  {tokens:>6} tokens, {tokens * ROW_BYTES / 2**20:>4g} MiB: {rate / 1e9:>7.3g} to one rank, "
        f"{link.to_all[tokens] / 1e9:>7.3g} spread over all\n"
        for tokens, rate in link.to_one.items()
    )
    return (
        f"Link {where}, in GB/s from each rank, for a shard's keys and values:\n{''.join(rows)}"
        f"Exchanges {overlap} with compute: {link.hidden:.0%} of their time was hidden.\n"
        f"For packed documents:  SPConfig.from_degrees(ring={ranks}, {bandwidth})\n"
        f"For one long document: SPConfig.from_degrees(ring={ring}, ulysses={ulysses}, {bandwidth}), "
        "with ulysses at most the model's KV heads"
    )


def _slowest(world: Transport, device: torch.device, run: Callable[[], None]) -> float:
    world.all_gather_bytes(b".", "lining the ranks up")
    start = time.perf_counter()
    run()
    return float(world.all_gather(torch.tensor(time.perf_counter() - start, device=device), "collecting times").max())
