"""Finding the slowest rank of a ring, with one device."""

from __future__ import annotations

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
from ringattn_nn.plan.traffic import Visibility, count_load

MOST_RANKS_TRIED, MOST_LAYERS = 8, 32
_OPERATIONS_PER_PASS = 2e13  # about 40 ms of an H100
_SCREENING = 1, 0.04


def with_groups(options: SPConfig, ring: Any, ulysses: Any = None) -> SPConfig:
    return SPConfig(ring, ulysses, backend=options.backend, deterministic=options.deterministic)


def layers_of(case: Case) -> int:
    """In one backward pass over a link. A model hands over to autograd's thread once, which matters to short calls."""
    return max(1, min(MOST_LAYERS, round(_OPERATIONS_PER_PASS * case.ranks / operations(case))))


def slowest_rank(case: Case, options: SPConfig, device: torch.device) -> Problem:
    """By trying them. In a long ring, only those that the cost model finds slowest are tried."""

    def problem_of(rank: int) -> Problem:
        link = Link(case.link, device) if case.link else None
        return Problem(case, with_groups(options, Replay(rank, case.ring, link, copies=False)), device)

    problems = {str(rank): problem_of(rank) for rank in _suspects(problem_of(0))}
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
    mask = Visibility(read_window(case.causal, case.window), placed.tokens, of_keys, queries.ranks * queries.slots)
    job = count_load(mask, queries, keys), keys.slots, case.batch, rates
    return choose_exchange(*job).seconds_at(*job).argsort(kind="stable")[-MOST_RANKS_TRIED:].tolist()
