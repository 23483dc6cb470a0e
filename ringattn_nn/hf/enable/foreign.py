"""Telling the user's own code from that of the libraries whose behaviour is known."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import is_kernels_available

from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.swaps import WRAPPERS
from ringattn_nn.upstream import find

LIBRARIES = frozenset(
    {"abc", "builtins", "contextlib", "typing", "ringattn_nn", "torch", "transformers", "accelerate", "peft", "trl"}
    | {"bitsandbytes", "deepspeed", "fla", "kernels", "liger_kernel", "torchao"}
)


class ForeignCode(NamedTuple):
    """One piece of it. `kind` is "forward", "class", "hook" or "loss_function"."""

    module_name: str
    kind: str
    function: Callable[..., Any]


def is_foreign(function: Any) -> bool:
    """Whether a callable, or any that it wraps, was written outside the known libraries. False for None."""
    if function is None:
        return False
    if isinstance(function, functools.partial):
        return is_foreign(function.func) or is_foreign(getattr(function, "__wrapped__", None))
    function = getattr(function, "__func__", function)
    # Not a function's `__module__`, which functools.wraps copies from the one that it wraps.
    origin = function.__globals__.get("__name__", "") if inspect.isfunction(function) else type(function).__module__
    return not is_library(origin.partition(".")[0]) or is_foreign(getattr(function, "__wrapped__", None))


@torch.compiler.assume_constant_result
def is_library(package: str) -> bool:
    """The Hub's kernels count, which `from_pretrained` puts into a model by default. Each build has its own name."""
    if package in LIBRARIES or not is_kernels_available():
        return package in LIBRARIES
    return any(kernel.module.__name__ == package for kernel in find("kernels:get_loaded_kernels")())


def foreign_code(model: nn.Module) -> list[ForeignCode]:
    """All that runs in a call of `model`. Two results are equal until any of it is added, removed or replaced."""
    found = [ForeignCode("", "hook", hook) for hook in upstream.global_hooks() if is_foreign(hook)]
    for name, module in model.named_modules():
        # Every step asks, and most modules are done with here.
        module_class: Any = type(module)
        if "forward" in vars(module) or upstream.hooks_of(module) or not is_plain(module_class, module_class.forward):
            found += [ForeignCode(name, kind, function) for kind, function in foreign_code_of(module)]
    return found


@functools.lru_cache(1024)
def is_plain(module_class: type, forward: Any) -> bool:
    return not (foreign_bases(module_class) or is_foreign(forward) or issubclass(module_class, PreTrainedModel))


def foreign_code_of(module: nn.Module) -> Iterator[tuple[str, Callable[..., Any]]]:
    """The kinds and functions of one module, without its children's."""
    yield from (("forward", forward) for forward in foreign_forwards(module))
    yield from (("class", base) for base in foreign_bases(type(module))[:1])  # type: ignore[arg-type]
    yield from (("hook", hook) for hook in upstream.hooks_of(module) if is_foreign(hook))
    if isinstance(module, PreTrainedModel) and is_foreign(loss_function := upstream.own_loss_function(module)):
        yield "loss_function", loss_function


def foreign_forwards(module: nn.Module) -> list[Callable[..., Any]]:
    """Those of its class and of the instance, under our wrappers too."""
    under_ours = [getattr(wrapper, "replaced", None) for wrapper in vars(module).get(WRAPPERS, ())]
    forwards = type(module).forward, vars(module).get("forward"), *under_ours
    return list(dict.fromkeys(innermost_foreign(forward) for forward in forwards if is_foreign(forward)))


def innermost_foreign(function: Any) -> Any:
    """Trainers put a new wrapper round a forward at every step, which is no change to the user's code."""
    wrapped = getattr(function, "__wrapped__", None)
    return innermost_foreign(wrapped) if is_foreign(wrapped) else getattr(function, "__func__", function)


@functools.lru_cache(1024)
def foreign_bases(module_class: type) -> list[type]:
    """The class and its bases, as far as they are the user's."""
    return [base for base in module_class.__mro__ if base.__module__.partition(".")[0] not in LIBRARIES]
