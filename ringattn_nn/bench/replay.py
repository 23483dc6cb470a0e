"""Playing one rank of a group on one device, and finding the slowest."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ringattn_nn.bench import meters
from ringattn_nn.bench.cases import Case
from ringattn_nn.bench.link import Link
from ringattn_nn.bench.problem import Problem, operations
from ringattn_nn.bench.stand_ins import Replay
from ringattn_nn.config import SPConfig
from ringattn_nn.plan.cost import choose_exchange
from ringattn_nn.plan.masks import read_window
from ringattn_nn.plan.traffic import VisibleKeys, count_load

MOST_RANKS_TRIED, MOST_LAYERS = 8, 32
_OPERATIONS_PER_PASS = 2e13  # about 40 ms of an H100
_SCREENING, _SINGLE_CALLS = (1, 0.04), (3, 0.0)


def one_rank_of(
    ring: int, ulysses: int, link: Link | None, ring_rank: int = 0, options: SPConfig | None = None
) -> SPConfig:
    """A config with which one device plays a rank of a larger group. It receives noise, so only its times are right.

    Args:
        ring: ranks of the ring.
        ulysses: ranks of a Ulysses group.
        link: such as `Link(50e9, device)`, or `Link(300e9, device, within_node=True)`. None takes no time.
        ring_rank: the rank that is played.
        options: gives the backend and `deterministic`.
    """
    groups = Replay(ring_rank, ring, link, copies=False), Replay(0, ulysses, link, copies=False)
    return with_groups(options or SPConfig(), *(group if group.size > 1 else None for group in groups))


def with_groups(options: SPConfig, ring: Any, ulysses: Any = None) -> SPConfig:
    """A config like `options`, over those groups."""
    return SPConfig(ring, ulysses, backend=options.backend, deterministic=options.deterministic)


def layers_of(case: Case) -> int:
    """In one backward pass over a link. A model hands over to autograd's thread once, which matters to short calls."""
    return max(1, min(MOST_LAYERS, round(_OPERATIONS_PER_PASS * case.ranks / operations(case))))


def replayed(case: Case, ring_rank: int, options: SPConfig, device: torch.device) -> Problem:
    """The case on one rank, with stand-ins for the others."""
    link = Link(case.link, device, case.within_node) if case.link else None
    return Problem(case, one_rank_of(case.ring, case.ulysses, link, ring_rank, options), device)


def seconds_per_layer(problem: Problem, unsharded: meters.Run, rounds: meters.Rounds | None) -> dict[str, float]:
    """Of "ours" over its link, of the "planning" that it includes, and of the ideal share of the "unsharded" run.

    What a layer with a new plan takes longer is spread over `MOST_LAYERS`, as many as Llama-3-8B has.
    """
    layers, alternate = layers_of(problem.case), partial(meters.alternate, device=problem.device, group=SPConfig())
    first = alternate({"new": problem.in_layers(1, new_plan=True), "used": problem.in_layers(1)}, rounds=_SINGLE_CALLS)
    times = alternate({"used": problem.in_layers(layers), "unsharded": unsharded}, rounds=rounds)
    planning = max(0.0, first["new"] - first["used"]) / MOST_LAYERS
    ideal = times["unsharded"] / problem.case.ranks
    return {"ours": times["used"] / layers + planning, "planning": planning, "unsharded": ideal}


def slowest_rank(case: Case, options: SPConfig, device: torch.device) -> Problem:
    """By trying them. In a long ring, only those that the cost model finds slowest are tried."""
    first = replayed(case, 0, options, device)
    if case.ring == 1:  # Ulysses' ranks all do alike
        return first
    problems = {str(rank): replayed(case, rank, options, device) for rank in _suspects(first)}
    steps = {
        name: problem.in_layers(layers_of(case)) if case.link else problem.ours() for name, problem in problems.items()
    }
    for step in steps.values():
        step()
    times = meters.alternate(steps, device, SPConfig(), _SCREENING)
    return problems[max(times, key=times.__getitem__)]


def _suspects(problem: Problem) -> list[int]:
    case, placed, rates = problem.case, problem.plan.placed, problem.config.group.rates
    if case.ring <= MOST_RANKS_TRIED:
        return list(range(case.ring))
    queries, keys = placed.placement, problem.kv_plan.placed.placement
    of_keys = None if problem.kv_plan is problem.plan else problem.kv_plan.placed.tokens
    mask = VisibleKeys(read_window(case.causal, case.window), placed.tokens, of_keys, queries.ranks * queries.slots)
    job = count_load(mask, queries, keys), keys.slots, case.batch, rates
    return choose_exchange(*job).seconds_at(*job).argsort(kind="stable")[-MOST_RANKS_TRIED:].tolist()
