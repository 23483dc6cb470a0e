"""Gives each rank's tokens their own dropout, while the generators of a group stay in step outside the model."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode

from ringattn_nn.config import SPConfig


@contextmanager
def independent_noise(config: SPConfig, module: nn.Module, device: torch.device) -> Iterator[None]:
    """Inside, the generator of `device` is this rank's own. `module` is what runs there, on a shard.

    The rank's seed follows from the shared state alone, so a checkpoint needs to hold nothing more. A model that draws
    nothing leaves that state as it was. Activation checkpointing replays the rank's own generator, as it does any.
    """
    # peft adds dropout in training mode to a model that from_pretrained has left in evaluation mode.
    if config.size == 1 or device.type == "meta" or not any(each.training for each in module.modules()):
        yield
        return
    generator = default_generator(device)
    shared = torch.Generator(device)
    shared.set_state(generator.get_state())
    place = f"{config.rank} {dist.get_rank() if dist.is_initialized() else 0}".encode()
    digest = hashlib.blake2b(bytes(shared.get_state().tolist()) + place, digest_size=8).digest()
    start = generator.manual_seed(int.from_bytes(digest, "little")).get_state()
    try:
        # LayerDrop draws on the host, whose generator a model on a GPU does not touch otherwise.
        with SharedScalars(shared) if device.type == "cpu" and drops_layers(module) else nullcontext():
            yield
    finally:
        if not torch.equal(generator.get_state(), start):
            torch.empty(1, device=device).uniform_(generator=shared)  # so that the next call gets another seed
        generator.set_state(shared.get_state())


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


def take_first_ranks_generator(config: SPConfig, device: torch.device) -> None:
    generator = default_generator(device)
    states = config.all_gather_bytes(bytes(generator.get_state().tolist()), "sharing the generator's state")
    generator.set_state(torch.frombuffer(bytearray(states[0]), dtype=torch.uint8))


def has_dropout_on(module: nn.Module) -> bool:
    """Of the kind that is a module, as peft's is. An adapter may have been off when the model was last tried."""
    return any(isinstance(part, nn.Dropout) and part.training and part.p > 0 for part in module.modules())


def drops_layers(module: nn.Module) -> bool:
    return any(vars(each).get("layerdrop") for each in module.modules())


class SharedScalars(TorchFunctionMode):
    """`torch.rand([])` decides for all tokens whether a layer runs, so all ranks must draw the same."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.rand and args in (([],), ((),)):
            kwargs = {"generator": self.generator, **(kwargs or {})}
        return func(*args, **(kwargs or {}))
