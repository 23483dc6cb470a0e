"""The caller's dispatch modes and `torch.func` transforms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import ParamSpec, TypeVar

import torch

from ringattn_nn import upstream

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def has_tracing_mode() -> bool:
    return bool(upstream.count_dispatch_modes()) and any(map(upstream.dispatch_mode, upstream.TRACING_MODES))


def unobserved(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For work that is not done at every call, such as filling a cache. Only a tracer still sees its operators.

    Selective checkpointing pairs a recomputation's operators with the first run's by their count, so one that ran only
    once would hand the caller's operators each other's results. And a transform would leave its wrappers in the cache.
    """

    @functools.wraps(function)
    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if torch.compiler.is_compiling() or not _is_observed() or has_tracing_mode():
            return function(*args, **kwargs)
        # Only if needed, since a mask's function is evaluated under a transform of our own.
        transforms = upstream.without_transforms if upstream.are_transforms_active() else nullcontext
        with upstream.without_dispatch_modes(), transforms():
            return function(*args, **kwargs)

    return run


def _is_observed() -> bool:
    return bool(upstream.count_dispatch_modes()) or upstream.are_transforms_active()
