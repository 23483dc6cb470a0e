"""`ringattn-nn bench`: time attention beside its peers."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist

from ringattn_nn.backends import BACKENDS
from ringattn_nn.bench import report
from ringattn_nn.bench.cases import Case, suites
from ringattn_nn.bench.peers import PEERS
from ringattn_nn.bench.runner import BASELINES, Row, run_case
from ringattn_nn.cli import shapes
from ringattn_nn.cli.info import versions
from ringattn_nn.cli.options import positive_int
from ringattn_nn.cli.ranks import add_nproc
from ringattn_nn.comm import init_distributed
from ringattn_nn.comm.startup import DEVICE_TYPES
from ringattn_nn.config import SPConfig
from ringattn_nn.finetune.options import flag

_OWN_CASE_OPTIONS = (*shapes.NAMES, "keys", "forward_only", "replay")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suites())}")
    parser.add_argument("--only", metavar="TEXT", help="run the suites' cases whose name contains this")
    parser.add_argument("--device", choices=DEVICE_TYPES, help="default: an accelerator if there is one")
    parser.add_argument("--backend", choices=("auto", *BACKENDS), default="auto")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--peers", nargs="*", choices=(*PEERS, *BASELINES), metavar="PEER", help="any of %(choices)s")
    parser.add_argument("--threads", type=shapes.counts, metavar="1,2,...", help="repeat with these many CPU threads")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="write SUITE.json and SUITE.png here")
    parser.add_argument("--trace", action="store_true", help="write torch.profiler timelines (to --output, or here)")
    add_nproc(parser)
    own = parser.add_argument_group("your own case")
    own.add_argument("--seq-len", type=positive_int, help="queries, over all ranks")
    own.add_argument("--keys", type=positive_int, help="default: as many as queries")
    own.add_argument("--forward-only", action="store_true", default=None)
    own.add_argument("--replay", action="store_true", default=None, help="play one rank of --ring, with no wire")
    shapes.add_arguments(own)


def validate(args: argparse.Namespace) -> None:
    """Refuse bad flags before any rank starts."""
    _chosen(args, args.nproc or 1)
    if args.output:
        shapes.require_matplotlib("--output")
        args.output.mkdir(parents=True, exist_ok=True)


def run(args: argparse.Namespace) -> int:
    """Time the chosen cases on this rank, and return the exit status."""
    device = init_distributed(device=args.device)
    if args.threads and device.type != "cpu":
        raise ValueError(f"--threads is for the CPU, but the device is {device}; add --device cpu")
    leads = dist.get_rank() == 0
    say = print if leads else lambda *_, **__: None
    hardware = _hardware(device)
    say(f"{versions()}\n{hardware}")
    for suite, cases in _chosen(args, dist.get_world_size()).items():
        say(f"\n{suite}\n{report.HEADER}")
        rows = []
        for row in _rows(cases, args, device):
            say(report.lines(row, with_threads=bool(args.threads)), flush=True)
            rows.append(row)
        for line in report.means(rows):
            say(line)
        if leads and args.output:
            document = {"versions": versions(), "hardware": hardware, "rows": rows}
            (args.output / f"{suite}.json").write_text(json.dumps(document, indent=1))
            report.plot(rows, f"{suite}: {hardware}", args.output / f"{suite}.png")
    return 0


def _rows(cases: list[Case], args: argparse.Namespace, device: torch.device) -> Iterator[Row]:
    options = SPConfig(backend=args.backend, deterministic=args.deterministic)
    for case, threads in product(cases, args.threads or [torch.get_num_threads()]):
        if not case.replay and case.ranks > dist.get_world_size():
            raise ValueError(f'the case "{case.name}" needs {case.ranks} ranks: add --nproc {case.ranks}')
        torch.set_num_threads(threads)
        yield run_case(case, options, device, (args.output or Path()) if args.trace else None)


def _chosen(args: argparse.Namespace, world: int) -> dict[str, list[Case]]:
    known = suites()
    if unknown := [name for name in args.suites if name not in known]:
        raise ValueError(f"there is no suite {unknown[0]!r}; choose from {', '.join(known)}")
    chosen = {name: [case for case in known[name] if (args.only or "") in case.name] for name in args.suites}
    if args.only and not any(chosen.values()):
        raise ValueError(f"--only {args.only!r} is in the name of no case of the chosen suites")
    if args.seq_len:
        chosen["own"] = [_own_case(args, world)]
    elif given := [name for name in _OWN_CASE_OPTIONS if getattr(args, name) is not None]:
        raise ValueError(f"{flag(given[0])} describes your own case, which needs --seq-len")
    if not chosen:
        raise ValueError(f"name a suite ({', '.join(known)}), or give --seq-len for a case of your own")
    linked = [name for name, cases in chosen.items() if any(case.link for case in cases)]
    if linked and (args.trace or args.peers):
        raise ValueError(f"the suite {linked[0]} runs over a modelled link, and takes neither --trace nor --peers")
    peers = {} if args.peers is None else {"peers": tuple(args.peers)}
    return {name: [replace(case, **peers) for case in cases] for name, cases in chosen.items() if cases}  # type: ignore[arg-type]


def _own_case(args: argparse.Namespace, world: int) -> Case:
    shape = shapes.fill_defaults(args)
    ring = shape.ring if args.ring or args.ulysses else world
    if args.replay and (shape.ulysses > 1 or ring == 1):
        raise ValueError("--replay plays one rank of a ring: give --ring above 1, and no --ulysses")
    if shape.documents and (args.keys or shape.seq_len) != shape.seq_len:
        raise ValueError("--documents and --random-documents need --keys to equal --seq-len")
    peers: tuple[str, ...] = ("flex", "varlen") if shape.window or shape.documents else ("sdpa",)
    if ring * shape.ulysses > 1:
        peers = ("ring-cudnn", "ring-cpu") if ring > 1 else ("ulysses-sdpa",)
    return Case(
        f"{shape.seq_len} x {args.keys or shape.seq_len}",
        shape.seq_len,
        args.keys,
        **{
            name: getattr(shape, name)
            for name in ("batch", "heads", "key_heads", "head_dim", "dtype", "window", "documents")
        },
        causal=shape.mask == "causal",
        backward=not args.forward_only,
        ring=ring,
        ulysses=shape.ulysses,
        replay=bool(args.replay),
        peers=peers,
    )


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU with {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores"
    return str(torch.get_device_module(device).get_device_name(device))
