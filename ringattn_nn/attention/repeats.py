"""A pass that comes a second time is turned into a command list, which is kept on its spec."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ringattn_nn.attention.commands import CommandList
from ringattn_nn.attention.dry_run import Pass, command_list
from ringattn_nn.attention.spec import Spec
from ringattn_nn.backends.contract import ScoreParams
from ringattn_nn.exchange.tracing import is_profiling


@dataclass
class _Lists:
    """Of one pass: one for each stream and layout of its tensors."""

    made: list[CommandList] = field(default_factory=list)
    tries_left: int = 8


def run_pass(run: Pass, spec: Spec, scores: ScoreParams, tensors: Sequence[Any]) -> Sequence[Any]:
    """`run(spec, scores, *tensors)`, or the same allocations, launches and messages from a list."""
    by_pass = spec.command_lists
    # A profiler wants its named ranges, and a dispatch mode may match a recomputation's operators with the first run's.
    watched = is_profiling() or torch._C._len_torch_dispatch_stack()
    if by_pass is None or scores is not spec.scores or watched:
        return run(spec, scores, *tensors)
    if (lists := by_pass.get(run)) is None:
        results = run(spec, scores, *tensors)  # which also makes the tables that the backend keeps on the plan
        by_pass[run] = _Lists()
        return results
    for commands in lists.made:
        if listed := commands(*tensors):
            return listed
    if lists.tries_left > 0:
        tries, lists.tries_left = lists.tries_left, 0  # unless this one succeeds
        if (new := command_list(run, spec, tensors)) and (listed := new(*tensors)):
            lists.made.append(new)
            lists.tries_left = tries - 1
            return listed
    return run(spec, scores, *tensors)
