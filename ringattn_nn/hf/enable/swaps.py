"""Standing in for a model's methods, and for the module-level functions that they call."""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from ringattn_nn.exactness import replaced as replaced

Function = Callable[..., Any]

_stand_ins: ContextVar[Mapping[str, Function]] = ContextVar("stand_ins")
_users: Counter[tuple[int, str]] = Counter()
_lock = threading.Lock()


class WrappedForward:
    """Stands in for a module's `forward` until it is removed, and is copied along with the module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.install()

    def install(self) -> None:
        self.replaced = vars(self.module).get("forward")
        self.stock = self.module.forward
        vars(self.module)["forward"] = self

    def restore(self) -> None:
        """The `kernels` package resets `forward` to a plain method at every `train()` and `eval()`."""
        current = self.module.forward
        if isinstance(current, MethodType) and inspect.unwrap(current) is not self:
            self.install()

    def remove(self) -> None:
        self.restore()
        del self.module.forward
        if self.replaced is not None:
            self.module.forward = self.replaced


def namespaces_of(module: nn.Module) -> list[dict[str, Any]]:
    """Where the names in a module's `forward`, and in those that it overrides, are looked up."""
    forwards = (vars(each)["forward"] for each in type(module).__mro__ if "forward" in vars(each))
    found = (getattr(inspect.unwrap(forward), "__globals__", {}) for forward in forwards)
    return list({id(namespace): namespace for namespace in found}.values())


@contextmanager
def functions_swapped(module: nn.Module, stand_ins: Mapping[str, Function]) -> Iterator[None]:
    """In this thread, the module's calls of these functions go to `stand_in(function, *args, **kwargs)`.

    transformers has no registry for them. Other threads get the functions themselves, which are put back afterwards.
    """
    places = [(namespace, name) for namespace in namespaces_of(module) for name in stand_ins if name in namespace]
    with _lock:
        for namespace, name in places:
            if not _users[id(namespace), name]:
                namespace[name] = partial(_dispatch, name, namespace[name])
            _users[id(namespace), name] += 1
    token = _stand_ins.set({**_stand_ins.get({}), **stand_ins})
    try:
        yield
    finally:
        _stand_ins.reset(token)
        with _lock:
            for namespace, name in places:
                _users[id(namespace), name] -= 1
                if not _users[id(namespace), name]:
                    namespace[name] = namespace[name].args[1]


@torch.compiler.disable
def _dispatch(name: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    stand_in = _stand_ins.get({}).get(name)
    return function(*args, **kwargs) if stand_in is None else stand_in(function, *args, **kwargs)
