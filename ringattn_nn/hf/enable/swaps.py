"""Standing in for a model's methods, and for the module-level functions that they call."""

from __future__ import annotations

import inspect
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

Function = Callable[..., Any]
WRAPPERS = "ringattn_forward_wrappers"

_stand_ins: ContextVar[Mapping[str, Function]] = ContextVar("stand_ins")
_users: Counter[tuple[int, str]] = Counter()
_lock = threading.Lock()


class ForwardWrapper(ABC):
    """Stands in for a module's `forward` until it is removed, and is copied along with the module.

    A hook would not do, as peft calls `forward` directly. The module gets a real method, which accelerate expects, and
    that finds the wrapper through the module, so that a copy of the module finds its own.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.install()

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def stock(self, /, *args: Any, **kwargs: Any) -> Any:
        """The forward that it stands in for."""
        return (self.replaced or partial(type(self.module).forward, self.module))(*args, **kwargs)

    @torch.compiler.disable
    def install(self) -> None:
        wrappers = vars(self.module).setdefault(WRAPPERS, [])
        self.replaced, self.slot = vars(self.module).get("forward"), (slot := len(wrappers))
        wrappers.append(self)

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return vars(module)[WRAPPERS][slot](*args, **kwargs)

        # Trainer and generate read the signature. functools.wraps would let accelerate strip this wrapper with its own.
        vars(forward).update(__signature__=inspect.signature(type(self.module).forward), ringattn_slot=slot)
        self.module.forward = MethodType(forward, self.module)

    def is_outermost(self) -> bool:
        forward = self.module.forward
        return getattr(forward, "ringattn_slot", None) == self.slot and not hasattr(forward, "__wrapped__")

    def renew(self) -> None:
        """Liger overwrites a module's `forward`, and the `kernels` package does at every `train()` and `eval()`."""
        if not hasattr(self.module.forward, "ringattn_slot"):
            self.remove()
            self.install()

    @torch.compiler.disable
    def remove(self) -> None:
        """If another library has wrapped it since, its method stays, and passes every call on."""
        wrappers = vars(self.module)[WRAPPERS]
        wrappers[self.slot] = self.replaced or partial(type(self.module).forward, self.module)
        if self.is_outermost():
            del self.module.forward, wrappers[self.slot :]
            if self.replaced is not None:
                self.module.forward = self.replaced
            if not wrappers:
                delattr(self.module, WRAPPERS)


class StandIn(ForwardWrapper):
    """`function` is the module's forward within a `with` block."""

    def __init__(self, module: nn.Module, function: Function) -> None:
        super().__init__(module)
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.remove()


def namespaces_of(module: nn.Module) -> list[dict[str, Any]]:
    """Where the names in a module's `forward`, and in those that it overrides, are looked up."""
    found = (getattr(forward, "__globals__", {}) for forward in forwards_of(module))
    return list({id(namespace): namespace for namespace in found}.values())


def names_in(module: nn.Module) -> set[str]:
    """The functions and attributes that a module's `forward`, and those that it overrides, name."""
    codes = (getattr(forward, "__code__", None) for forward in forwards_of(module))
    return {name for code in codes if code is not None for name in code.co_names}


def forwards_of(module: nn.Module) -> list[Function]:
    """Those of its class and its bases, without their decorators."""
    return [inspect.unwrap(vars(base)["forward"]) for base in type(module).__mro__ if "forward" in vars(base)]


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
