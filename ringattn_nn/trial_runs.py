"""Runs of a model that are only for comparing: they draw no noise, and leave no trace."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ringattn_nn import upstream

LARGEST_KEPT = 2**20  # elements; running statistics are small, and a copy of a large table would cost memory
DROPOUT_RATE = re.compile("dropout|pdrop|layerdrop")
SETTINGS = ("training", "gradient_checkpointing")  # which a trial may switch, as it does dropout rates
Place = tuple[nn.Module, str]


class State:
    """What a forward pass may change in a model, as it is now: buffers, and attributes that are numbers or tensors.

    Also the lists and dicts that `hooks` hold, in which they may collect activations.
    """

    def __init__(self, model: nn.Module, hooks: Iterable[Callable[..., Any]] = ()) -> None:
        self.modules = {module: set(vars(module)) | set(upstream.buffers_of(module)) for module in model.modules()}
        self.values = dict(self.current())
        self.copies = {place: value.detach().clone() for place, value in self.values.items() if is_copied(value)}
        self.containers = [
            (held, held.copy()) for hook in hooks for held in held_by(hook) if type(held) in (list, dict)
        ]

    def current(self) -> Iterator[tuple[Place, Any]]:
        for module in self.modules:
            for name, value in (*vars(module).items(), *upstream.buffers_of(module).items()):
                if name in SETTINGS or not (value is None or isinstance(value, (int, float, Tensor))):
                    continue
                if not (isinstance(value, float) and is_dropout_rate(module, name)):
                    yield (module, name), value

    def changes(self) -> dict[Place, Any]:
        """The new values. A setting that was None, and is now an object, is not among them."""
        return {place: value for place, value in self.current() if self.differs(place, value)}

    def differs(self, place: Place, value: Any) -> bool:
        before: Any = self.values.get(place)
        if isinstance(value, Tensor) and value is before:
            return place in self.copies and not torch.equal(before, self.copies[place])
        return isinstance(value, Tensor) or isinstance(before, Tensor) or value != before

    @torch.no_grad()
    def restore(self, changes: dict[Place, Any] | None = None) -> None:
        """`changes` saves a second search, if they have just been found."""
        for (module, name), value in (self.changes() if changes is None else changes).items():
            if (module, name) in self.values:
                if isinstance(value, bool) and self.values[module, name] is None:
                    continue
                setattr(module, name, before := self.values[module, name])
                if (module, name) in self.copies and self.differs((module, name), before):
                    before.copy_(self.copies[module, name])
            elif name not in self.modules[module] and not self.has_set_itself_up(module):
                delattr(module, name)
        for held, contents in self.containers:
            if isinstance(held, list):
                held[:] = contents
            else:
                held.update(contents)
                for key in held.keys() - contents.keys():
                    del held[key]

    def has_set_itself_up(self, module: nn.Module) -> bool:
        """With a new flag or object, it may count on the new tensors beside that."""
        new = (value for name, value in vars(module).items() if name not in self.modules[module])
        return any(isinstance(value, bool) or not isinstance(value, (int, float, Tensor)) for value in new)


def is_dropout_rate(owner: object, name: str) -> bool:
    """Judged by its name."""
    return bool(DROPOUT_RATE.search(type(owner).__name__.lower() if name == "p" else name))


def is_copied(value: Any) -> bool:
    """Whether `State` keeps a copy of it."""
    return type(value) is Tensor and value.numel() <= LARGEST_KEPT and not (value.is_inference() or value.is_meta)


def held_by(function: Any) -> list[Any]:
    """The objects that a callable has at hand."""
    if isinstance(function, partial):
        return [*function.args, *function.keywords.values(), *held_by(function.func)]
    if inspect.ismethod(function):
        return held_by(function.__self__)
    if not inspect.isfunction(function):
        return [value for name, value in getattr(function, "__dict__", {}).items() if not name.startswith("_")]
    names = inspect.getclosurevars(function)
    return [*names.nonlocals.values(), *names.globals.values(), *(function.__defaults__ or ())]


@contextmanager
def state_kept(model: nn.Module, hooks: Iterable[Callable[..., Any]] = ()) -> Iterator[State]:
    """Afterwards the model's `State`, and the generators of the host and of the model's device, are as before."""
    state, device = State(model, hooks), next(model.parameters(), torch.empty(0)).device
    devices = [] if device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        try:
            yield state
        finally:
            state.restore()


@contextmanager
def without_checkpointing(model: nn.Module) -> Iterator[None]:
    """The reentrant kind refuses `torch.autograd.grad`."""
    with ExitStack() as stack:
        for module in model.modules():
            if vars(module).get("gradient_checkpointing"):
                stack.callback(setattr, module, "gradient_checkpointing", True)
                vars(module)["gradient_checkpointing"] = False
        yield


@contextmanager
def noise_off(model: nn.Module) -> Iterator[None]:
    """Every module stays in its mode, but dropout rates are 0, and any other draw in a module gives its mean."""
    owners = {id(owner): owner for module in model.modules() for owner in (module, vars(module).get("config"))}
    rates = [
        (owner, name, value)
        for owner in owners.values()
        for name, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, float) and is_dropout_rate(owner, name)
    ]
    with ExitStack() as stack:
        for owner, name, value in rates:
            vars(owner)[name] = 0.0
            stack.callback(vars(owner).__setitem__, name, value)
        if any(module.training for module in model.modules()):
            means = stack.enter_context(Means())
            for module in model.modules():
                stack.enter_context(module.register_forward_pre_hook(partial(means.descend, 1), prepend=True))
                stack.enter_context(module.register_forward_hook(partial(means.descend, -1), always_call=True))
        yield


class Means(upstream.DispatchMode):
    """A dispatch mode, as only that reaches the layers that the backward pass runs again."""

    depth = 0

    def descend(self, step: int, /, *hook_arguments: Any) -> None:
        self.depth += step

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.__name__.partition(".")[0]
        is_inside = self.depth > 0 or upstream.is_in_backward()
        if is_inside and name == "native_dropout":
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if not is_inside or name not in MEANS:
            return operator(*args, **(kwargs or {}))
        if name.endswith("_"):
            return args[0].fill_(MEANS[name](*args[1:]))
        return operator(*args, **(kwargs or {})).fill_(MEANS[name]())


MEANS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda: 0.5),
    **dict.fromkeys(("randn", "randn_like"), lambda: 0.0),
    "bernoulli_": lambda p=0.5: p if isinstance(p, float) else 1.0,
    "uniform_": lambda low=0.0, high=1.0: (low + high) / 2,
    "normal_": lambda mean=0.0, std=1.0: mean,
    "exponential_": lambda rate=1.0: 1 / rate,
}
