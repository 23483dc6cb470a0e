"""`ringattn-nn check`: the first thing to run on a new cluster."""

from __future__ import annotations

import argparse
import faulthandler
import os
import socket
import struct
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

from ringattn_nn.backends import BACKENDS, choose_backend
from ringattn_nn.cli import check_cases
from ringattn_nn.cli.check_link import advice, measure_link
from ringattn_nn.cli.failures import FAILED
from ringattn_nn.cli.info import versions
from ringattn_nn.cli.options import positive_float
from ringattn_nn.cli.ranks import add_nproc, is_local_rank
from ringattn_nn.comm import RING_EXCHANGES, Transport, init_distributed, make_groups, transport_for
from ringattn_nn.comm.launchers import detect_launch
from ringattn_nn.comm.startup import DEVICE_TYPE_OF_LIBRARY, DEVICE_TYPES
from ringattn_nn.config import SPConfig
from ringattn_nn.modules import HybridSPAttention, RingAttention, UlyssesAttention

DTYPES = {"cpu": (torch.float32, torch.bfloat16), "cuda": (torch.bfloat16, torch.float16)}
DTYPES["xpu"] = DTYPES["cuda"]
TEXT_BYTES = 256
NAME_WIDTH = 64
# A rank that is stuck outside any exchange, in a kernel or a driver, gives up this long after its peers would.
STUCK_SECONDS = 60
ERROR_FORMAT = struct.Struct("<d")

Case = tuple[str, Callable[[], float]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `check`."""
    add_nproc(parser)
    parser.add_argument("--device", choices=DEVICE_TYPES, help="default: an accelerator if there is one")
    parser.add_argument("--comm", choices=(*DEVICE_TYPE_OF_LIBRARY, "ccl"), help="default: the device's library")
    parser.add_argument("--backend", choices=("auto", *BACKENDS), default="auto", help="the attention backend")
    parser.add_argument(
        "--ring-exchange", choices=RING_EXCHANGES, default="auto", help="how keys travel between ring ranks"
    )
    parser.add_argument(
        "--timeout",
        type=positive_float,
        default=60.0,
        metavar="SECONDS",
        help="how long a rank waits for another (default: %(default)g)",
    )


def run(args: argparse.Namespace) -> int:
    """Run every case on all ranks, print the report on the first, and return the exit status."""
    launch = detect_launch(os.environ)
    launcher = "--nproc" if is_local_rank() else launch.launcher if launch else "none"
    device = init_distributed(args.comm, device=args.device, timeout=args.timeout)
    world = transport_for(dist.group.WORLD, timeout=args.timeout, ring_exchange=args.ring_exchange)
    dtypes = _dtypes(args.backend, device)

    def say(text: str, end: str = "\n") -> None:
        if world.rank == 0:
            print(text, end=end, flush=True)

    try:
        _limit_time(args.timeout)
        say(versions())
        say(f"{_count(world.size, 'rank')} over {dist.get_backend()}; launcher: {launcher}")
        hosts, description = _describe_ranks(world, device)
        settings = " ".join(f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("CCL_"))
        say(f"{description}{settings and ', with '}{settings}\n")
        outcomes = []
        for name, case in _cases(world, device, dtypes, args):
            _limit_time(args.timeout)
            # The name goes first, so that a hang shows where it is.
            say(f"{name:<{NAME_WIDTH}}", end=" ")
            try:
                passed, verdict = _judge(world, case())
            except Exception:
                say("FAILED")
                raise
            say(verdict)
            outcomes.append(passed)
        failed = outcomes.count(False)
        if world.size > 1 and not failed:
            _limit_time(args.timeout)
            group, _ = make_groups(world.size, 1, args.timeout)
            ring = transport_for(group, timeout=args.timeout, ring_exchange=args.ring_exchange)
            say("\n" + advice(measure_link(ring, device, world.size // hosts), hosts, world.size))
        say(f"\n{failed} of {len(outcomes)} checks FAILED." if failed else f"\nAll {len(outcomes)} checks passed.")
        # A launcher ends rank 0 as soon as another rank fails, which would cut the report short.
        world.all_gather_bytes(b".", "ending the report")
    finally:
        faulthandler.cancel_dump_traceback_later()
    return FAILED if failed else 0


def _limit_time(timeout: float) -> None:
    faulthandler.dump_traceback_later(timeout + STUCK_SECONDS, exit=True, file=sys.__stderr__ or sys.stderr)


def _dtypes(backend: str, device: torch.device) -> list[torch.dtype]:
    usual = DTYPES[device.type]
    if backend == "auto":
        return list(usual)
    reasons = {dtype: BACKENDS[backend].why_unsuited(device, dtype, check_cases.HEAD_DIM) for dtype in usual}
    if reason := reasons[usual[-1]] if all(reasons.values()) else BACKENDS[backend].why_unavailable():
        raise ValueError(f"--backend {backend} cannot run on {device} here: {reason}")
    return [dtype for dtype in usual if not reasons[dtype]]


def _describe_ranks(world: Transport, device: torch.device) -> tuple[int, str]:
    """The number of hosts, and a line."""

    def from_every_rank(text: str) -> list[str]:
        messages = world.all_gather_bytes(text.encode()[:TEXT_BYTES].ljust(TEXT_BYTES), "describing the ranks")
        return [message.decode(errors="replace").strip() for message in messages]

    if device.type == "cpu":
        hardware = f"CPU ({torch.backends.cpu.get_cpu_capability()}, {_count(torch.get_num_threads(), 'thread')})"
    else:
        hardware = torch.get_device_module(device).get_device_name(device)
    hosts = set(from_every_rank(socket.gethostname()))
    kinds = Counter(from_every_rank(f"{hardware} with torch {torch.__version__}"))
    return len(hosts), f"{_count(len(hosts), 'host')}: " + "; ".join(
        f"{count} x {kind}" for kind, count in kinds.items()
    )


def _cases(
    world: Transport, device: torch.device, dtypes: list[torch.dtype], args: argparse.Namespace
) -> Iterator[Case]:
    if world.size > 1:
        yield "all-reduce", partial(check_cases.all_reduce, world, device)
        yield "all-gather", partial(check_cases.all_gather, world, device)
        yield "all-to-all, uneven", partial(check_cases.all_to_all, world, device)
        yield "all-to-all with few peers, or none", partial(check_cases.sparse_all_to_all, world, device)
        yield f"ring shift ({args.ring_exchange})", partial(check_cases.ring_shifts, world, device)
    least_factor = next((factor for factor in range(2, world.size) if world.size % factor == 0), 1)
    modules = ((RingAttention, 1), (UlyssesAttention, world.size), (HybridSPAttention, least_factor))
    for module_type, ulysses in modules:
        ring = world.size // ulysses
        groups = make_groups(ring, ulysses, args.timeout)
        config = SPConfig(*groups, backend=args.backend, timeout=args.timeout, ring_exchange=args.ring_exchange)
        for dtype in dtypes:
            backend = choose_backend(args.backend, device, dtype, check_cases.HEAD_DIM).name
            name = f"{module_type.__name__}, ring {ring} x Ulysses {ulysses}, {str(dtype).removeprefix('torch.')}"
            yield f"{name}, {backend}", partial(check_cases.attention, module_type(config, causal=True), dtype, device)


def _judge(world: Transport, error: float) -> tuple[bool, str]:
    messages = world.all_gather_bytes(ERROR_FORMAT.pack(error), "collecting the results")
    errors = [ERROR_FORMAT.unpack(message)[0] for message in messages]
    if wrong := [str(rank) for rank, share in enumerate(errors) if not share <= 1]:
        return False, f"FAILED: wrong values on rank {', '.join(wrong)} ({max(errors):.3g} times the tolerance)"
    return True, f"ok ({max(errors):.0%} of the tolerance)" if max(errors) else "ok"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
