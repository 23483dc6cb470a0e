"""A block's double, on which the probe may do anything.

It has the block's code and the user's hooks, in fp32, with random weights: a gate that starts at zero would hide what
is behind it. It lacks whatever moves or caches tensors, so that FSDP, offloading and caches never see the probe.
"""

from __future__ import annotations

import copy
import inspect
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from functools import partial
from itertools import islice
from types import MethodType
from typing import Any

import torch
from diffusers.hooks import HookRegistry
from torch import Tensor, nn

from ringattn_nn.diffusion import upstream

STORAGE_HOOKS = ("diffusers.hooks.group_offloading", "diffusers.hooks.layerwise_casting")
SETTINGS, MOST_ITEMS = (bool, int, float, str), 16
NO_SETTINGS = frozenset((*vars(nn.Module()), "forward", "processor"))
NO_SETTINGS_OF_PEFT = NO_SETTINGS | {"scaling", "kwargs"}  # a step's LoRA scale, and the layer's name
# Their objects in a module hold its weights or hooks, and are each block's own.
LIBRARIES = ("builtins", "torch", "diffusers", "accelerate", "peft", "bitsandbytes")


class Noise:
    """The same on every rank, and drawn without touching torch's own generators."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(0)
        self.weights: dict[tuple[int, ...], nn.Parameter] = {}

    def values(self, shape: Any, is_complex: bool = False) -> Tensor:
        dtype = torch.complex64 if is_complex else torch.float32
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=dtype)

    def weight(self, *shape: int) -> nn.Parameter:
        if shape not in self.weights:  # shared, to save memory
            self.weights[shape] = nn.Parameter(self.values(shape).div_(math.prod(shape[1:]) ** 0.5), False)
        return self.weights[shape]

    def copy_of(self, x: Tensor) -> Tensor:
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        return self.values(x.shape).to(dtype) if x.is_meta else x.detach().to(self.device, dtype, copy=True)


def replica_of(module: nn.Module, noise: Noise) -> nn.Module:
    module = upstream.unwrapped(module)
    if is_quantised(module):
        plain = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")  # type: ignore[arg-type]
        plain.weight = noise.weight(*plain.weight.shape)
        return plain
    replica = _copied(module)
    state = vars(replica)
    for name in (upstream.HOOK_REGISTRY, upstream.COMPILED_CALL, "forward"):
        state.pop(name, None)
    for table, make in (
        (upstream.PARAMETERS, lambda x: noise.weight(*x.shape) if x.is_floating_point() else noise.copy_of(x)),
        (upstream.BUFFERS, noise.copy_of),
        (upstream.CHILDREN, partial(replica_of, noise=noise)),
    ):
        state[table] = {name: None if value is None else make(value) for name, value in state[table].items()}
    for table in upstream.FORWARD_HOOKS:
        state[table] = OrderedDict((key, hook) for key, hook in state[table].items() if _is_users(hook))
    for name in upstream.CHECKPOINT_FUNCTIONS:
        if state.get(name) is not None:
            state[name] = lambda part, *args, **kwargs: part(*args, **kwargs)
    if state.get("processor") is not None:
        state["processor"] = _copied(state["processor"])
    if (forward := _patched_forward(module)) is not None:
        is_bound = getattr(forward, "__self__", None) is module
        state["forward"] = MethodType(forward.__func__, replica) if is_bound else forward
    for name, hook in _computing_hooks(module):
        HookRegistry.check_if_exists_or_initialize(replica).register_hook(_copied(hook), name)
    return replica


def kind_of(block: nn.Module) -> Hashable:
    """Equal for blocks whose replicas would behave alike. It is asked at every call, as anything may have changed."""
    parts: list[Any] = []
    for module in block.modules():
        state, kind = vars(module), type(module)
        parts += kind, kind.forward, module.training, *state[upstream.CHILDREN]
        parts += [name for name, weight in state[upstream.PARAMETERS].items() if weight is not None]
        parts += [hook for table in upstream.FORWARD_HOOKS for hook in state[table].values() if _is_users(hook)]
        ignored = NO_SETTINGS_OF_PEFT if kind.__module__.startswith("peft.") else NO_SETTINGS
        parts += [_described(value) for name, value in state.items() if name not in ignored]
        if state[upstream.BUFFERS]:  # whose values are not read here, and may be switches
            parts += id(module), _described(state[upstream.BUFFERS])
        if (processor := state.get("processor")) is not None:
            parts += (
                processor if inspect.isfunction(processor) else type(processor).__call__,
                *map(_described, getattr(processor, "__dict__", {}).values()),
            )
        if "forward" in state:
            parts += _patched_forward(module), *(type(hook) for _, hook in _computing_hooks(module))
    return tuple(parts)


def _described(value: Any) -> Any:
    if value is None or type(value) in SETTINGS:
        return value
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, tuple | list | dict):
        return tuple(map(_described, islice(value.values() if isinstance(value, dict) else value, MOST_ITEMS)))
    if isinstance(value, partial):
        return _described((value.func, value.args, value.keywords))
    if isinstance(value, nn.Module) or str(getattr(value, "__module__", "builtins")).partition(".")[0] in LIBRARIES:
        return getattr(value, "__qualname__", type(value))
    return id(value)


def users_hooks(module: nn.Module) -> list[Any]:
    tables = (vars(part)[table] for part in module.modules() for table in upstream.FORWARD_HOOKS)
    return [hook for table in tables for hook in table.values() if _is_users(hook)]


def is_quantised(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and not module.weight.is_floating_point()


def _copied(original: Any) -> Any:
    if not hasattr(original, "__dict__") or isinstance(original, type(_copied)):
        return original
    double = object.__new__(type(original))
    for name, value in vars(original).items():
        vars(double)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    return double


def _is_users(hook: object) -> bool:
    return not getattr(hook, "__module__", "").startswith(("torch.distributed", "diffusers.hooks"))


def _patched_forward(module: nn.Module) -> Any:
    """What was put in place of the class's forward, below the hooks of diffusers and accelerate."""
    forward: Any = vars(module).get("forward")
    while isinstance(forward, partial) and forward.func.__module__.startswith(("diffusers.hooks", "accelerate")):
        forward = vars(forward)["__wrapped__"]
    return None if getattr(forward, "__func__", None) is type(module).forward else forward


def _computing_hooks(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, hook in upstream.diffusers_hooks(module).items():
        source = type(hook).__module__
        if source not in STORAGE_HOOKS and not (source.startswith("diffusers.") and hasattr(hook, "state_manager")):
            yield name, hook
