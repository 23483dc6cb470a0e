"""Wrappers for the layers that need more than their own tokens outside attention: those that scan, and that count."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.call import Call, CallMask, PaddingMask, call_among
from ringattn_nn.hf.enable.swaps import ForwardWrapper, functions_swapped, namespaces_of
from ringattn_nn.hf.layers.ngrams import ngrams_sharded
from ringattn_nn.hf.layers.scans import SCANS, Scan


def find_scanning_layers(module: nn.Module) -> list[nn.Module]:
    """The innermost modules that hold a convolution and take a mask, in code that has one of the known scans."""
    inner = [layer for child in module.children() for layer in find_scanning_layers(child)]
    if inner or not any(isinstance(part, nn.Conv1d) for part in module.modules()):
        return inner
    takes_mask = any("mask" in name for name in inspect.signature(type(module).forward).parameters)
    return (
        [module] if takes_mask and any(SCANS.keys() & namespace.keys() for namespace in namespaces_of(module)) else []
    )


def recurrent_mask(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for `create_recurrent_attention_mask`, which would cut the whole mask to a shard's length."""
    call = call_among(args, kwargs)
    return stock(*args, **kwargs) if call is None else PaddingMask(call)


class ScanningForward(ForwardWrapper):
    """Gives the layer its shard of the padding mask, and has the call run its scans."""

    scans_per_call = 0  # as the probe saw it

    def __init__(self, module: nn.Module, mlp_slice: int | None) -> None:
        super().__init__(module)
        self.mlp_slice = mlp_slice

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = call_among(args, kwargs)
        if call is None:
            return self.stock(*args, **kwargs)
        namespace, kinds = ChainMap(*namespaces_of(self.module)), []

        def run(kind: type[Scan], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            kinds.append(kind)
            scan = kind(function, namespace, args, kwargs)
            scan.slice_tokens = self.mlp_slice and self.mlp_slice * call.config.size
            return scan.result(call.scan(scan))

        def local(value: Any) -> Any:
            return call.local_mask() if isinstance(value, (CallMask, PaddingMask)) else value

        stand_ins: dict[str, Any] = {name: partial(run, kind) for name, kind in SCANS.items()}
        stand_ins |= dict.fromkeys(upstream.FUSED_LAYERS, lambda *args, **kwargs: None)
        with functions_swapped(self.module, stand_ins), ngrams_sharded(self.module, call):
            output = self.stock(*map(local, args), **{name: local(value) for name, value in kwargs.items()})
        if len(kinds) < self.scans_per_call:
            raise ValueError(
                f"{type(self.module).__name__} now scans in a kernel of an unknown kind, which cannot be sharded; "
                "load the model without use_kernels"
            )
        self.scans_per_call = len(kinds)
        return output


class CountingForward(ForwardWrapper):
    """For an attention layer that numbers its tokens with `arange`, as Llama 4 does for its temperature.

    One `arange` serves all rows. Where rows differ in their documents, the layer gets them laid end to end.
    """

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = call_among(args, kwargs)
        if call is None:
            return self.stock(*args, **kwargs)
        counts = call.token_counts()
        rows, tokens = counts.shape

        def in_one_row(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(in_one_row, value))
            if isinstance(value, Tensor) and value.shape[:2] in ((rows, tokens), (1, tokens)):
                return value.expand(rows, *value.shape[1:]).flatten(0, 1)[None]
            return value

        with GlobalArange(call, counts.flatten()):
            if rows == 1:
                return self.stock(*args, **kwargs)
            output, *rest = self.stock(*in_one_row(args), **{name: in_one_row(value) for name, value in kwargs.items()})
        return output[0].unflatten(0, (rows, tokens)), *rest


class GlobalArange(TorchFunctionMode):
    """The layer's own `arange` over its tokens gives their numbers in the whole document."""

    def __init__(self, call: Call, counts: Tensor) -> None:
        self.call, self.counts = call, counts
        call.has_attended = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.arange and len(result) == len(self.counts) and not self.call.has_attended:
            return self.counts.to(result) + result[0]
        return result
