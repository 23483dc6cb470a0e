"""The caller's dispatch modes and `torch.func` transforms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_TRACING_MODES = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE


def has_tracing_mode() -> bool:
    return any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def unobserved(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For work that is not done at every call, such as filling a cache. Only a tracer still sees its operators.

    Selective checkpointing pairs a recomputation's operators with the first run's by their count, so one that ran only
    once would hand the caller's operators each other's results. And a transform would leave its wrappers in the cache.
    """

    @functools.wraps(function)
    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if torch.compiler.is_compiling() or not _is_observed() or has_tracing_mode():
            return function(*args, **kwargs)
        with _disable_current_modes(), torch._C._DisableFuncTorch():
            return function(*args, **kwargs)

    return run


def _is_observed() -> bool:
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._are_functorch_transforms_active()
