"""Checking what the user passes to an attention call. torch.compile traces all of this."""

from __future__ import annotations

import math
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.backends.abi import MAX_BATCH, MAX_HEADS, MAX_TOKENS
from ringattn_nn.backends.contract import accumulator_dtype
from ringattn_nn.plan.masks import Window, WindowSize, read_window

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Options(NamedTuple):
    window: WindowSize
    scale: float | None
    softcap: float | None
    dropout: float


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    alibi_slopes: Tensor | None
    sinks: Tensor | None


def read_options(
    causal: bool, window: Window | None, scale: float | None, softcap: float | None, dropout: float
) -> Options:
    if scale is not None and not -math.inf < (scale := _number("scale", scale)) < math.inf:
        raise ValueError(f"scale is {scale}; it must be finite, or None for head_dim ** -0.5")
    if softcap is not None and not 0 < (softcap := _number("softcap", softcap)) < math.inf:
        raise ValueError(f"softcap is {softcap}; it must be positive and finite, or None for no cap")
    if not 0 <= (dropout := _number("dropout", dropout)) < 1:
        raise ValueError(f"dropout is {dropout}; it must be at least 0 and below 1")
    check_flag("causal", causal)
    return Options(read_window(causal, window), scale, softcap, dropout)


def read_inputs(q: Tensor, k: Tensor, v: Tensor, alibi_slopes: Tensor | None, sinks: Tensor | None) -> Inputs:
    """The tensors as the kernels take them: q, k and v under autocast's dtype, the rest in the accumulator's."""
    q, k, v = _read_tensor("q", q), _read_tensor("k", k), _read_tensor("v", v)
    for name, tensor in (("k", k), ("v", v)):
        _check_device(name, tensor, q)
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}, but q has {q.dtype}; they must be the same")
    if v.shape != k.shape:
        raise ValueError(f"v has shape {list(v.shape)}, but k has {list(k.shape)}; they must be the same")
    for dim, meaning in ((0, "batch size"), (3, "head size")):
        if k.shape[dim] != q.shape[dim]:
            raise ValueError(f"k has {meaning} {k.shape[dim]}, but q has {q.shape[dim]}; they must be the same")
    if q.shape[2] % k.shape[2]:
        raise ValueError(
            f"q has {q.shape[2]} heads, which is not a multiple of the {k.shape[2]} heads of k; "
            "tensors are [batch, tokens, heads, head_dim]"
        )
    if isinstance(alibi_slopes, Tensor) and alibi_slopes.requires_grad:
        raise ValueError("alibi_slopes requires a gradient, which is not computed; pass alibi_slopes.detach()")
    return Inputs(q, k, v, _read_per_head("alibi_slopes", alibi_slopes, q), _read_per_head("sinks", sinks, q))


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be True or False")


def _number(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} is {value!r}; it must be a Python number")
    return float(value)


def _read_tensor(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a [batch, tokens, heads, head_dim] tensor")
    _check_dense(name, tensor)
    if tensor.dim() != 4:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [batch, tokens, heads, head_dim]")
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be float32, bfloat16, float16 or float64")
    batch, tokens, heads, head_dim = tensor.shape
    if batch > MAX_BATCH or tokens > MAX_TOKENS or not 1 <= heads <= MAX_HEADS or head_dim < 1:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; the limits are a batch of {MAX_BATCH}, {MAX_TOKENS} tokens, "
            f"1 to {MAX_HEADS} heads and a head size from 1"
        )
    kind = tensor.device.type
    if kind != "meta" and tensor.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _check_dense(name: str, tensor: Tensor) -> None:
    if tensor.is_nested or tensor.layout != torch.strided or hasattr(tensor, "to_local"):
        raise TypeError(f"{name} is a nested, sparse or distributed tensor; it must be a plain dense one")


def _check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}, but q is on {q.device}; they must be on one device")


def _read_per_head(name: str, values: Tensor | None, q: Tensor) -> Tensor | None:
    if values is None:
        return None
    if not isinstance(values, Tensor) or not values.is_floating_point():
        found = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(f"{name} is {found}; it must be a floating-point tensor")
    _check_dense(name, values)
    if values.shape != (q.shape[2],):
        raise ValueError(f"{name} has shape {list(values.shape)}; it must be [{q.shape[2]}], one for each query head")
    _check_device(name, values, q)
    values = values.to(accumulator_dtype(q.dtype)).contiguous()
    return values if type(values) is Tensor else values.clone()  # a subclass may only wrap its memory
