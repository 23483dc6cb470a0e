"""Following values through a pass, for what rows that share a prefix must not do with them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ringattn_nn.exactness import tensors_in
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.swaps import functions_swapped
from ringattn_nn.hf.probe.trials import Trials

# All that may happen to RoPE's tables, and to what they have rotated, on the way to attention.
ROTATING = {"mul", "add", "sub", "neg", "cat", "concat", "stack", "getitem", "chunk", "split", "unbind", "clone"}
ROTATING |= {"view", "reshape", "flatten", "transpose", "permute", "unsqueeze", "squeeze", "contiguous"}
ROTATING |= {"expand", "expand_as", "repeat", "repeat_interleave", "to", "type_as", "float", "copy"}


def only_rotates(trials: Trials) -> bool:
    """Whether positions do nothing but rotate queries and keys, so that only their distances matter.

    Values could not tell: a learned scale after the rotation, as HunYuan has, shows only once it is no longer 1.
    """
    if not any(hasattr(module, "rope_type") for module in trials.decoder.modules()):
        return False
    ids, real = trials.varied_batch()
    positions = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
    with (
        functions_swapped(trials.decoder, {upstream.LLAMA_ROPE.checked(): without_hub_kernel}),
        DerivedFrom(ids) as of_tokens,
        Rotations(positions, of_tokens, trials) as rotations,
        ExitStack() as hooks,
    ):
        for module in trials.decoder.modules():
            if "forward" in vars(module) and not any(module.children()):  # as a norm that has become a kernel
                hooks.enter_context(module.register_forward_hook(of_tokens.follow_module))
        trials.run(ids, real, position_ids=positions)
    return rotations.is_all and rotations.reach_attention


def without_hub_kernel(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """transformers' own form, whose steps can be followed."""
    return upstream.plain_function(function)(*args, **kwargs)


class DerivedFrom(TorchFunctionMode):
    """`tensors` are those that depend on `source`, for as long as anything else refers to them."""

    def __init__(self, source: Tensor) -> None:
        self.tensors: Any = WeakIdKeyDictionary({source: None})

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        # Most calls only ask for one of these.
        if not isinstance(result, (int, torch.Size, torch.dtype, torch.device)) or name == "data_ptr":
            self.follow(name, args, kwargs, result)
        return result

    def follow(self, name: str, args: Any, kwargs: Any, result: Any) -> list[Tensor]:
        """Note the results of one function. Returns its inputs if any of those is among `tensors`."""
        read = args[:1] if name in ("to", "type_as") else [args, kwargs or {}]  # those read only the other's dtype
        if not any(tensor in self.tensors for tensor in tensors_in(read)):
            return []
        if name in ("__setitem__", "copy_"):  # they write to their first argument, which may be a view
            result = args[0], upstream.view_base(args[0])
        self.tensors.update((tensor, None) for tensor in tensors_in(result))
        return list(tensors_in(read))

    def follow_module(self, module: nn.Module, args: Any, result: Any) -> None:
        """A forward hook, for a module whose steps torch may not see."""
        self.follow("", args, None, result)


class Rotations(DerivedFrom):
    """`is_all` is true while positions become numbers only in a rotary embedding, and those meet only activations.

    A kernel that torch cannot see into might do anything with them. If it goes unnoticed, they seem to end there.
    """

    def __init__(self, positions: Tensor, of_tokens: DerivedFrom, trials: Trials) -> None:
        super().__init__(positions)
        self.of_tokens, self.trials, self.is_all, self.reach_attention = of_tokens, trials, True, False

    def follow(self, name: str, args: Any, kwargs: Any, result: Any) -> list[Tensor]:
        if name == adaptive_avg_pool1d.__name__:  # `ProbeCall` reads the queries and keys, as attention would
            self.reach_attention |= args[0] in self.tensors
            return []
        inputs = super().follow(name, args, kwargs, result)
        if inputs and (name == "data_ptr" or (result is None and not name.startswith("__"))):  # such a kernel
            self.is_all = False
        makes_numbers = any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors_in(result))
        if inputs and makes_numbers and not hasattr(self.trials.stack[-1], "rope_type"):
            self.is_all &= name.strip("_") in ROTATING and all(
                tensor.is_floating_point() and (tensor in self.tensors or tensor in self.of_tokens.tensors)
                for tensor in inputs
            )
        return inputs
