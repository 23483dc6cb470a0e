"""Running one case: check it, then time it beside its peers."""

from __future__ import annotations

import dataclasses
import textwrap
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ringattn_nn.backends import choose_backend
from ringattn_nn.bench import meters
from ringattn_nn.bench.cases import Case
from ringattn_nn.bench.peers import PEERS
from ringattn_nn.bench.problem import Problem, Step, check_close, operations
from ringattn_nn.bench.stand_ins import IdleBackend, Replay
from ringattn_nn.config import SPConfig

OURS = "ours"
# Our own code under easier conditions: all tokens on one device, and messages that take no time.
BASELINES = ("unsharded", "undelayed")
MOST_RANKS_TRIED = 8
LONGEST_REASON = 300
Row = dict[str, Any]


def run_case(case: Case, options: SPConfig, device: torch.device, trace_folder: Path | None = None) -> Row:
    """`options` gives the back end and the like. A case over real ranks must be run by all of them."""
    if case.graph and device.type != "cuda":
        raise ValueError(f'the case "{case.name}" runs in CUDA graphs, but the device is {device}')
    problem = _slowest_rank(case, options, device) if case.replay else Problem(case, _real_group(case, options), device)
    group = SPConfig() if case.replay else problem.config
    step = problem.ours()
    results: list[Tensor] = []
    start = time.perf_counter()
    peak_bytes = meters.peak_bytes(lambda: results.extend(step()), device)
    torch.get_device_module(device).synchronize()
    first_seconds = time.perf_counter() - start
    problem.check(results)
    steps, absent = _peers(problem, results)
    results.clear()
    if case.delay:
        _delay_messages(problem)
    runs: dict[str, meters.Run] = {OURS: step, **steps}
    if case.graph:
        times = meters.alternate({name: meters.in_graph(run) for name, run in runs.items()}, device, group)
        times = {name: seconds / meters.CALLS_PER_GRAPH for name, seconds in times.items()}
    else:
        times = {OURS: first_seconds} if case.once else meters.alternate(runs, device, group)
    if "unsharded" in times:
        times["unsharded"] /= case.ranks

    seconds, share = times.pop(OURS), operations(case) / case.ranks
    row = {
        "case": dataclasses.asdict(case) | {"dtype": str(case.dtype)},
        "backend": choose_backend(options.backend, device, case.dtype, case.head_dim).name,
        "threads": torch.get_num_threads(),
        "layout": problem.plan.layout,
        "seconds": seconds,
        "operations": share,
        "tflops": share / seconds / 1e12,
        "peak_bytes": peak_bytes,
        "peers": {
            name: {"seconds": each, "tflops": share / each / 1e12, "ratio": each / seconds}
            for name, each in times.items()
        },
        "absent": absent,
    }
    if case.queries == 1:
        row["share_of_copy_bandwidth"] = 2 * problem.k.nbytes / seconds / meters.copy_bandwidth(device)
    if trace_folder is not None:
        row |= _trace(problem, group, trace_folder)
    return row


def _with_groups(options: SPConfig, ring: Any, ulysses: Any = None) -> SPConfig:
    return SPConfig(ring, ulysses, backend=options.backend, deterministic=options.deterministic, check=False)


def _real_group(case: Case, options: SPConfig) -> SPConfig:
    return SPConfig.from_degrees(case.ring, case.ulysses, backend=options.backend, deterministic=options.deterministic)


def _slowest_rank(case: Case, options: SPConfig, device: torch.device) -> Problem:
    def problem_of(rank: int) -> Problem:
        return Problem(case, _with_groups(options, Replay(rank, case.ring)), device)

    if case.once or case.ring > MOST_RANKS_TRIED or case.delay:
        return problem_of(case.ring - 1)
    steps = {str(rank): problem_of(rank).ours() for rank in range(case.ring)}
    times = meters.alternate(steps, device, SPConfig(), once=True)
    return problem_of(int(max(times, key=times.__getitem__)))


def _peers(problem: Problem, ours: Sequence[Tensor]) -> tuple[dict[str, Step], dict[str, str]]:
    """The peers that run and agree with us, and why the others do not run."""
    steps, absent = {}, {}
    for name in problem.case.peers:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # SDPA warns about every kernel that it passes over
                step = _baseline(problem, name) if name in BASELINES else PEERS[name](problem)
                theirs = step()
        except Exception as error:
            absent[name] = textwrap.shorten(f"{type(error).__name__}: {error}", LONGEST_REASON)
            continue
        if name != "unsharded":
            for tensor, found, expected in zip(("output", "dq", "dk", "dv"), ours, theirs, strict=False):
                check_close(f"compared with {name}, our {tensor}", found, expected)
        steps[name] = step
    return steps, absent


def _baseline(problem: Problem, name: str) -> Step:
    config = problem.config
    if name == "unsharded":
        return Problem(problem.case, _with_groups(config, None), problem.device).ours()
    return problem.ours(_without_wire(config))


def _without_wire(config: SPConfig) -> SPConfig:
    ring, ulysses = (Replay(each.rank, each.size) for each in (config.ring_transport, config.ulysses_transport))
    return _with_groups(config, ring, ulysses)


def _delay_messages(problem: Problem) -> None:
    case, wire = problem.case, problem.config.ring_transport
    assert isinstance(wire, Replay)
    forward_only = Problem(dataclasses.replace(case, backward=False), problem.config, problem.device)
    times = meters.alternate({"forward": forward_only.ours(), "all": problem.ours()}, problem.device, SPConfig())
    wire.forward_delay = case.delay * times["forward"] / case.ring
    wire.backward_delay = case.delay * max(0.0, times["all"] - times["forward"]) / case.ring


def _trace(problem: Problem, group: SPConfig, folder: Path) -> Row:
    """Write a timeline, and find how much of the exchanges' own time the pass does not hide."""
    config, step = problem.config, problem.ours()
    name = "".join(letter if letter.isalnum() else "-" for letter in problem.case.name)
    path = folder / f"{name}.rank{config.rank}.trace.json"
    with torch.profiler.profile() as profile:
        meters.seconds_of(step, problem.device)
    profile.export_chrome_trace(str(path))
    if config.size == 1 or (problem.case.replay and not problem.case.delay):
        return {"trace": str(path)}
    idle = SPConfig(config.ring_transport, config.ulysses_transport, backend=IdleBackend(), check=False)
    parts = {"both": step, "compute": problem.ours(_without_wire(config)), "exchanges": problem.ours(idle)}
    times = meters.alternate(parts, problem.device, group)
    exposed = (times["both"] - times["compute"]) / times["exchanges"]
    return {"trace": str(path), "exchange_seconds": times["exchanges"], "share_not_hidden": min(1.0, max(0.0, exposed))}
