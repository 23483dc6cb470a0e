"""Running one case: check it, then time it beside its peers."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ringattn_nn.backends import choose_backend
from ringattn_nn.bench import meters
from ringattn_nn.bench.cases import Case, drawn_documents
from ringattn_nn.bench.peers import PEERS
from ringattn_nn.bench.problem import Passes, Problem, check_close, operations
from ringattn_nn.bench.replay import seconds_per_layer, slowest_rank, with_groups
from ringattn_nn.bench.stand_ins import IdleBackend, Replay
from ringattn_nn.config import SPConfig

OURS = "ours"
# Easier jobs: ours with all tokens on one device, and SDPA on one shard alone.
BASELINES = ("unsharded", "shard-sdpa")
DRAWN_BATCHES = 8
_ROUNDS_OVER_A_LINK, _ROUNDS_PER_BATCH = (3, 0.4), (1, 0.4)
LONGEST_REASON = 300
Row = dict[str, Any]


def run_case(case: Case, options: SPConfig, device: torch.device, trace_folder: Path | None = None) -> Row:
    """`options` gives the backend and the like. A case over real ranks must be run by all of them."""
    if case.graph and device.type != "cuda":
        raise ValueError(f'the case "{case.name}" runs in CUDA graphs, but the device is {device}')
    if case.deterministic:
        options = dataclasses.replace(options, deterministic=True)
    if case.link:
        return _over_a_link(case, options, device)
    problem = slowest_rank(case, options, device) if case.replay else Problem(case, _real_group(case, options), device)
    group = SPConfig() if case.replay else problem.config
    results = _checked_run(problem)
    steps, absent = _peers(problem, results)
    results.clear()
    runs: dict[str, meters.Run] = {OURS: problem.ours(), **steps}
    if case.graph:
        times = meters.alternate({name: meters.in_graph(run) for name, run in runs.items()}, device, group)
        times = {name: seconds / meters.CALLS_PER_GRAPH for name, seconds in times.items()}
    else:
        times = meters.alternate(runs, device, group)
    if "unsharded" in times:
        times["unsharded"] /= case.ranks

    row = _row(problem, times, operations(case) / case.ranks)
    row |= {"peak_bytes": _peak_bytes(problem), "absent": absent}
    if case.queries == 1:
        row["share_of_copy_bandwidth"] = 2 * problem.k.nbytes / row["seconds"] / meters.copy_bandwidth(device)
    if trace_folder is not None:
        row |= _trace(problem, group, trace_folder)
    return row


def _checked_run(problem: Problem) -> list[Tensor]:
    if problem.case.replay:
        problem.prepare_replay()
    results = list(problem.ours()())
    problem.check(results)
    return results


def _peak_bytes(problem: Problem) -> int:
    """Of a run after the timed ones, which have made the plan's tables and a replay's noise.

    Not of the checked run: it frees the messages that were prepared for it, which would hide as much of its own memory.
    """
    with contextlib.ExitStack() as stack:
        for wire in (problem.config.ring_transport, problem.config.ulysses_transport):
            if isinstance(wire, Replay):
                stack.enter_context(mock.patch.object(wire, "copies", True))
        return meters.peak_bytes(problem.ours(), problem.device)


def _over_a_link(case: Case, options: SPConfig, device: torch.device) -> Row:
    """Mean times and the highest peak of the drawn batches. The ratio to "unsharded" is the share of the ideal."""
    batches = [case]
    if case.mean_document:
        drawn = (drawn_documents(case.mean_document, case.queries, seed) for seed in range(DRAWN_BATCHES))
        batches = [dataclasses.replace(case, documents=lengths) for lengths in drawn]
    on_a_gpu = _ROUNDS_PER_BATCH if case.mean_document else _ROUNDS_OVER_A_LINK
    rounds, times, peaks = None if device.type == "cpu" else on_a_gpu, [], []
    for batch in batches:
        problem = slowest_rank(batch, options, device)
        # A replay of Ulysses gets noise for the other ranks' tokens, so it cannot be checked.
        if batch is batches[0] and case.ulysses == 1:
            _checked_run(problem)
        times.append(seconds_per_layer(problem, _baseline(problem, "unsharded"), rounds))
        peaks.append(_peak_bytes(problem))
    means = {name: statistics.mean(of_batch[name] for of_batch in times) for name in times[0]}
    planning = means.pop("planning")
    row = _row(problem, means, statistics.mean(map(operations, batches)) / case.ranks)
    shares = [of_batch["unsharded"] / of_batch[OURS] for of_batch in times]
    row["peers"]["unsharded"]["ratio"] = statistics.mean(shares)
    ahead = statistics.mean(of_batch["unsharded"] / (of_batch[OURS] - of_batch["planning"]) for of_batch in times)
    row |= {"shares_of_ideal": shares, "planning_seconds": planning, "share_without_planning": ahead}
    return row | {"peak_bytes": max(peaks), "absent": {}}


def _row(problem: Problem, times: dict[str, float], share: float) -> Row:
    case, seconds = problem.case, times.pop(OURS)
    head_dim = max(case.head_dim, case.value_dim or 0)
    return {
        "case": dataclasses.asdict(case) | {"dtype": str(case.dtype)},
        "backend": choose_backend(problem.config.backend, problem.device, case.dtype, head_dim).name,
        "threads": torch.get_num_threads(),
        "layout": problem.plan.layout,
        "seconds": seconds,
        "operations": share,
        "tflops": share / seconds / 1e12,
        "peers": {
            name: {"seconds": theirs, "tflops": share / theirs / 1e12, "ratio": theirs / seconds}
            for name, theirs in times.items()
        },
    }


def _real_group(case: Case, options: SPConfig) -> SPConfig:
    return SPConfig.from_degrees(case.ring, case.ulysses, backend=options.backend, deterministic=options.deterministic)


def _peers(problem: Problem, ours: Sequence[Tensor]) -> tuple[dict[str, Passes], dict[str, str]]:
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
        if name not in BASELINES:
            compared = ("output", "dq", "dk", "dv")[: 2 if problem.case.replay else 4]  # no gradient comes back
            for tensor, found, expected in zip(compared, ours, theirs, strict=False):
                check_close(f"compared with {name}, our {tensor}", found, expected)
        steps[name] = step
    return steps, absent


def _baseline(problem: Problem, name: str) -> Passes:
    config = problem.config
    if name == "unsharded":
        return Problem(problem.case, with_groups(config, None), problem.device).ours()
    shard = dataclasses.replace(problem.case, queries=problem.plan.local_len, ring=1, ulysses=1)
    return PEERS["sdpa"](Problem(shard, SPConfig(), problem.device))


def _without_wire(config: SPConfig) -> SPConfig:
    ring, ulysses = (Replay(wire.rank, wire.size) for wire in (config.ring_transport, config.ulysses_transport))
    return with_groups(config, ring, ulysses)


def _trace(problem: Problem, group: SPConfig, folder: Path) -> Row:
    """Write a timeline, and find how much of the exchanges' own time the pass does not hide."""
    config, step = problem.config, problem.ours()
    name = "".join(letter if letter.isalnum() else "-" for letter in problem.case.name)
    path = folder / f"{name}.rank{config.rank}.trace.json"
    with torch.profiler.profile() as profile:
        meters.seconds_of(step, problem.device)
    profile.export_chrome_trace(str(path))
    if config.size == 1 or problem.case.replay:
        return {"trace": str(path)}
    idle = SPConfig(config.ring_transport, config.ulysses_transport, backend=IdleBackend(), check=False)
    parts = {"both": step, "compute": problem.ours(_without_wire(config)), "exchanges": problem.ours(idle)}
    times = meters.alternate(parts, problem.device, group)
    exposed = (times["both"] - times["compute"]) / times["exchanges"]
    return {"trace": str(path), "exchange_seconds": times["exchanges"], "share_not_hidden": min(1.0, max(0.0, exposed))}
