"""Undoing what a trial step has done to a trainer: its counters, logged metrics, iterators, generators and weights."""

from __future__ import annotations

import copy
import itertools
import random
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.scheduler import AcceleratedScheduler
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.overrides import TorchFunctionMode

from ringattn_nn.exactness import tensors_in
from ringattn_nn.hf import upstream
from ringattn_nn.noise import default_generator
from ringattn_nn.trial_runs import LARGEST_KEPT, is_copied

DEPTH, MOST_ENTRIES = 4, 1000  # a longer list is data or a log, and only its own entries are put back
IN_PLACE = re.compile("(?<!_)(?<!requires_grad)_$|^__(iadd|isub|imul|idiv|itruediv|setitem)__$")


class Snapshot:
    """The attributes of `owners`, with what they hold: containers, small tensors, and objects from `packages`."""

    def __init__(self, owners: Iterable[object], packages: Collection[str], device: torch.device) -> None:
        self.packages, self.seen = packages, set[int]()
        self.generators = torch.default_generator, default_generator(device)
        self.states = [generator.get_state() for generator in self.generators]
        self.undo: list[Callable[[], object]] = [
            *(partial(generator.set_state, generator.get_state()) for generator in self.generators),
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
        ]
        self.attributes = [(vars(owner), dict(vars(owner))) for owner in owners]
        for _, before in self.attributes:
            for name, value in before.items():
                if isinstance(value, Iterator) and not hasattr(value, "write"):  # a second loader, say; not a file
                    before[name] = itertools.tee(value, 1)[0]
                elif not name.endswith("dataset"):
                    self.keep(value, DEPTH)
        self.restore(keeps_set_up=False)

    def keep(self, value: Any, depth: int) -> None:
        if not depth or id(value) in self.seen:
            return
        self.seen.add(id(value))
        if is_copied(value):
            self.undo.append(partial(restore_tensor, value, value.detach().clone()))
        elif isinstance(value, torch.Generator):
            self.undo.append(partial(value.set_state, value.get_state()))
        elif type(value) is random.Random:
            self.undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, np.random.Generator):
            self.undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, (dict, list, deque, set, tuple)):
            entries = list(value.values() if isinstance(value, dict) else value)
            if not isinstance(value, tuple):
                self.undo.append(partial(refill, value, dict(value) if isinstance(value, dict) else entries))
            for entry in entries if len(entries) <= MOST_ENTRIES else ():
                self.keep(entry, depth - 1)
        elif isinstance(value, Optimizer):
            self.keep(value.param_groups, DEPTH)
        elif isinstance(value, (LRScheduler, AcceleratedScheduler)):
            self.keep(vars(value), DEPTH)
        elif type(value).__module__.partition(".")[0] in self.packages and not isinstance(value, nn.Module):
            self.keep(getattr(value, "__dict__", None), depth)

    def has_drawn(self) -> bool:
        """Whether torch's generators have moved since."""
        pairs = zip(self.generators, self.states, strict=True)
        return not all(torch.equal(generator.get_state(), state) for generator, state in pairs)

    def restore(self, keeps_set_up: bool) -> None:
        """With `keeps_set_up`, new attributes and flags stay: they may record that a hook has been registered."""
        for undo in self.undo:
            undo()
        for attributes, before in self.attributes:
            if keeps_set_up:
                is_unset = {name: before.get(name) is None or before[name] is False for name in attributes}
                before.update({name: value for name, value in attributes.items() if is_unset[name]})
            refill(attributes, {name: copy.copy(value) if is_tee(value) else value for name, value in before.items()})


class WeightsKept(TorchFunctionMode):
    """Puts back the weights that a step overwrites, as a moving average does. Only those are copied."""

    def __init__(self, modules: nn.Module) -> None:
        weights = [weight for weight in modules.parameters() if type(weight) in (nn.Parameter, DTensor)]
        large = [buffer for buffer in modules.buffers() if type(buffer) is Tensor and buffer.numel() > LARGEST_KEPT]
        self.data = [(weight, weight.data) for weight in weights if not upstream.is_zero_parameter(weight)]
        self.storages = {local_part(data).untyped_storage() for _, data in self.data}
        self.storages |= {buffer.untyped_storage() for buffer in large}  # `State` has copies of the others
        self.copies: dict[tuple[int, torch.Size], tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and IN_PLACE.search(getattr(function, "__name__", "")):
            for written in map(local_part, tensors_in(args[0])):
                if type(written) is Tensor and not written.is_sparse and written.untyped_storage() in self.storages:
                    self.copies.setdefault((written.data_ptr(), written.shape), (written, written.clone()))
        return function(*args, **kwargs or {})

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for written, before in reversed(self.copies.values()):
            written.copy_(before)
        for weight, data in self.data:
            if type(data) is Tensor and weight.data_ptr() != data.data_ptr():
                weight.data = data


def local_part(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def is_tee(value: Any) -> bool:
    return type(value) is type(itertools.tee((), 1)[0])


def restore_tensor(tensor: Tensor, before: Tensor) -> None:
    if tensor.shape == before.shape and not torch.equal(tensor, before):  # or a graph that saved it would be stale
        tensor.detach().copy_(before)


def refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        container.update({key: value for key, value in contents.items() if container.get(key, container) is not value})
    elif list(map(id, container)) != list(map(id, contents)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
