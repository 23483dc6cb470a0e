"""A pass that comes a second time with tensors of the same layout is turned into a command list, kept on its spec."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from ringattn_nn.backends.contract import ScoreParams
from ringattn_nn.engine.dry_run import Pass, command_list
from ringattn_nn.engine.spec import Spec

_MOST_LISTS = 32
_ALIGNMENT = 16  # bytes; the most that a backend asks for
_NEW, _SEEN_ONCE = object(), object()


def run_pass(run: Pass, spec: Spec, scores: ScoreParams, tensors: Sequence[Any]) -> Sequence[Any]:
    """`run(spec, scores, *tensors)`, or the same allocations, launches and messages from a list."""
    lists = spec.command_lists
    # A profiler wants its named ranges, and a dispatch mode may match a recomputation's operators with the first run's.
    watched = getattr(profiler, "_is_profiler_enabled", True) or torch._C._len_torch_dispatch_stack()
    if lists is None or scores is not spec.scores or watched:
        return run(spec, scores, *tensors)
    backend: Any = spec.backend
    layout: list[object] = [run, backend.place(tensors[0])]
    addresses = []
    for each in tensors:
        if each is None:
            layout.append(None)
            addresses.append(0)
        elif type(each) is Tensor and (address := each.data_ptr()) and not address % _ALIGNMENT:
            layout += each.shape, each.is_contiguous() or each.stride(), each.dtype
            addresses.append(address)
        else:
            return run(spec, scores, *tensors)
    commands = lists.get(key := tuple(layout), _NEW)
    if commands is _NEW:  # this run also makes the tables that the backend keeps on the plan
        if len(lists) >= _MOST_LISTS:
            lists.clear()
        lists[key], commands = _SEEN_ONCE, None
    elif commands is _SEEN_ONCE:
        commands = lists[key] = command_list(run, spec, tensors)
    if commands is None:
        return run(spec, scores, *tensors)
    return commands.run(tensors, addresses, backend.allocator(tensors[0]))
