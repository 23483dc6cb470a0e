"""What `ringattn-nn check` measures of the link, and the settings that follow from it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from ringattn_nn.comm import Transport

_MESSAGE_BYTES = {"cpu": 1 << 22, "cuda": 1 << 26, "xpu": 1 << 26}
_MATRIX = {"cpu": (256, torch.float32), "cuda": (4096, torch.bfloat16), "xpu": (4096, torch.bfloat16)}
_ROUNDS = 3
_WELL_HIDDEN = 0.5


class LinkReport(NamedTuple):
    bandwidth: float  # bytes a second from each rank, with all sending at once
    hidden: float  # the share of a message's time that compute hides


def measure_link(world: Transport, device: torch.device, ranks_per_host: int) -> LinkReport:
    """Between hosts if there are several, since a ring runs at the speed of its slowest link."""
    distance = ranks_per_host % world.size or 1
    send, receive = torch.ones((2, _MESSAGE_BYTES[device.type] // 4), device=device)
    size, dtype = _MATRIX[device.type]
    matrix, synchronize = (
        torch.randn(size, size, device=device, dtype=dtype),
        torch.get_device_module(device).synchronize,
    )

    def seconds(exchanges: bool, products: int) -> float:
        def run() -> None:
            pending = world.shift(send, receive, distance, "measuring the link") if exchanges else None
            for _ in range(products):
                matrix @ matrix
            if pending is not None:
                pending.wait()
            synchronize()

        return min(_slowest(world, device, run) for _ in range(_ROUNDS))

    wire = seconds(True, 0)
    products = max(1, round(wire / seconds(False, 1)))
    compute, both = seconds(False, products), seconds(True, products)
    return LinkReport(send.nbytes / wire, min(1.0, max(0.0, (wire + compute - both) / min(wire, compute))))


def advice(link: LinkReport, hosts: int, ranks: int) -> str:
    where = "between hosts" if hosts > 1 else "within the host"
    overlap = "overlap" if link.hidden >= _WELL_HIDDEN else "do NOT overlap well"
    ring, ulysses = (hosts, ranks // hosts) if ranks % hosts == 0 else (ranks, 1)
    bandwidth = (
        f"link_bandwidth={link.bandwidth / 1e9:.2g}e9"
        if link.bandwidth < 1e10
        else f"link_bandwidth={link.bandwidth / 1e9:.0f}e9"
    )
    return (
        f"Link {where}: {link.bandwidth / 1e9:.3g} GB/s from each rank. Exchanges {overlap} with compute: "
        f"{link.hidden:.0%} of their time was hidden.\n"
        f"For packed documents:  SPConfig.from_degrees(ring={ranks}, {bandwidth})\n"
        f"For one long document: SPConfig.from_degrees(ring={ring}, ulysses={ulysses}, {bandwidth}), "
        "with ulysses at most the model's KV heads"
    )


def _slowest(world: Transport, device: torch.device, run: Callable[[], None]) -> float:
    world.all_gather_bytes(b".", "lining the ranks up")
    start = time.perf_counter()
    run()
    return float(world.all_gather(torch.tensor(time.perf_counter() - start, device=device), "collecting times").max())
