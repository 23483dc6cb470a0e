"""Named ranges in a torch.profiler timeline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch.autograd import profiler

from ringattn_nn.upstream import is_profiling

PREFIX = "ringattn_nn"
_Function = TypeVar("_Function", bound=Callable[..., Any])


def traced(function: _Function, activity: str, phase: str, step: int) -> _Function:
    """For one call. `activity` is "compute", "exchange" (posting one) or "wait"."""
    # A range costs about 10 microseconds even when nothing records it.
    if not is_profiling():
        return function
    return profiler.record_function(f"{PREFIX}.{activity} {phase} {step}")(function)
