"""Checking what the user passes to an attention call. torch.compile traces all of this."""

from __future__ import annotations

import math
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.backends.contract import accumulator_dtype
from ringattn_nn.plan.limits import MAX_BATCH, MAX_HEADS, MAX_TOKENS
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
    first_head: int = 0  # among the heads of all tensor-parallel ranks
    indices: Tensor | None = None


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


def read_inputs(
    q: Tensor, k: Tensor, v: Tensor, alibi_slopes: Tensor | None, sinks: Tensor | None, heads_first: bool = False
) -> Inputs:
    """As the kernels take them: tokens first, in autocast's dtype; slopes and sinks in the accumulator's."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        _check_tensor(name, tensor, heads_first)
    q, k, v = _autocast(q), _autocast(k), _autocast(v)
    _check_together(q, k, v, heads_first)
    if heads_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if alibi_slopes is not None:
        if isinstance(alibi_slopes, Tensor) and alibi_slopes.requires_grad:
            raise ValueError("alibi_slopes requires a gradient, which is not computed; pass alibi_slopes.detach()")
        alibi_slopes = _read_per_head("alibi_slopes", alibi_slopes, q, per_row=True)
    return Inputs(q, k, v, alibi_slopes, None if sinks is None else _read_per_head("sinks", sinks, q, per_row=False))


def check_indices(indices: Tensor, q: Tensor) -> None:
    """`q` has its tokens first."""
    if not isinstance(indices, Tensor) or indices.is_floating_point() or indices.dtype == torch.bool:
        found = indices.dtype if isinstance(indices, Tensor) else f"a {type(indices).__name__}"
        raise TypeError(f"indices is {found}; it must be a tensor of integers")
    check_plain(indices, "indices")
    _check_device("indices", indices, q)
    if indices.dim() != 3 or indices.shape[:2] != q.shape[:2]:
        raise ValueError(
            f"indices has shape {list(indices.shape)}; it must be [{q.shape[0]}, {q.shape[1]}, k], "
            "the positions that each of this rank's queries sees, for all heads alike"
        )


def is_dtensor(tensor: object) -> bool:
    """Without importing the class, which takes a second."""
    return type(tensor).__name__ == "DTensor"


def check_plain(x: object, name: str = "x") -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}; it must be a tensor")
    if is_dtensor(x):
        raise TypeError(f"{name} is a DTensor, which only attention takes; pass its to_local() or its full_tensor()")


def dimensions(heads_first: bool) -> str:
    return "[batch, heads, tokens, head_dim]" if heads_first else "[batch, tokens, heads, head_dim]"


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be True or False")


def _number(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} is {value!r}; it must be a Python number")
    return float(value)


def _check_tensor(name: str, tensor: Tensor, heads_first: bool) -> None:
    order = dimensions(heads_first)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a {order} tensor")
    _check_dense(name, tensor)
    if tensor.dim() != 4:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {order}")
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be float32, bfloat16, float16 or float64")
    batch, tokens, heads, head_dim = tensor.shape
    if heads_first:
        tokens, heads = heads, tokens
    if batch > MAX_BATCH or tokens > MAX_TOKENS or not 1 <= heads <= MAX_HEADS or head_dim < 1:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} as {order}; the limits are a batch of {MAX_BATCH}, "
            f"{MAX_TOKENS} tokens, 1 to {MAX_HEADS} heads and a head size from 1"
        )


def _check_dense(name: str, tensor: Tensor) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} is a nested or sparse tensor; it must be a dense one")
    if is_dtensor(tensor):
        raise TypeError(f"{name} is a DTensor, but q is not; pass q, k and v as DTensors, or {name}.to_local()")


def _check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}, but q is on {q.device}; they must be on one device")


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    applies = kind != "meta" and tensor.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return tensor.to(torch.get_autocast_dtype(kind)) if applies else tensor


def _check_together(q: Tensor, k: Tensor, v: Tensor, heads_first: bool) -> None:
    for name, tensor in (("k", k), ("v", v)):
        _check_device(name, tensor, q)
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}, but q has {q.dtype}; they must be the same")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v has shape {list(v.shape)}, but k has {list(k.shape)}; only their head sizes may differ")
    for dim, meaning in ((0, "batch size"), (3, "head size")):
        if k.shape[dim] != q.shape[dim]:
            raise ValueError(f"k has {meaning} {k.shape[dim]}, but q has {q.shape[dim]}; they must be the same")
    heads, kv_heads = (q.shape[1], k.shape[1]) if heads_first else (q.shape[2], k.shape[2])
    if heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads, which is not a multiple of the {kv_heads} heads of k; "
            f"tensors are {dimensions(heads_first)}"
        )


def _read_per_head(name: str, values: Tensor, q: Tensor, per_row: bool) -> Tensor:
    if not isinstance(values, Tensor) or not values.is_floating_point():
        found = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(f"{name} is {found}; it must be a floating-point tensor")
    _check_dense(name, values)
    batch, _, heads, _ = q.shape
    if values.shape != (heads,) and not (per_row and values.shape == (batch, heads)):
        or_rows = f", or [{batch}, {heads}] with a row for each of the batch" if per_row else ""
        raise ValueError(
            f"{name} has shape {list(values.shape)}; it must be [{heads}], one for each query head{or_rows}"
        )
    _check_device(name, values, q)
    values = values.to(accumulator_dtype(q.dtype)).contiguous()
    return values if type(values) is Tensor else values.clone()  # a subclass may only wrap its memory
