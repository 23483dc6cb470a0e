"""Named ranges in a torch.profiler timeline."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from torch.autograd import profiler

from ringattn_nn.comm import Pending

PREFIX = "ringattn_nn"
_UNTRACED = nullcontext()


def traced(activity: str, phase: str, step: int) -> AbstractContextManager[object]:
    """`activity` is "compute", "exchange" (posting one) or "wait"."""
    # A range costs about 10 microseconds even when nothing records it.
    if not getattr(profiler, "_is_profiler_enabled", True):
        return _UNTRACED
    return profiler.record_function(f"{PREFIX}.{activity} {phase} {step}")


def wait_for(pending: Pending, phase: str, step: int) -> None:
    with traced("wait", phase, step):
        pending.wait()
