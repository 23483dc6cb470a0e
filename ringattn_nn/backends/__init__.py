"""The back ends, and the choice among them."""

from __future__ import annotations

import functools
import warnings
from types import MappingProxyType

import torch

from ringattn_nn.backends.contract import Backend
from ringattn_nn.backends.cpu import OpenMpBackend, SyclCpuBackend
from ringattn_nn.backends.hopper import HopperBackend
from ringattn_nn.backends.tiled import TorchBackend
from ringattn_nn.backends.xmx import XmxBackend

__all__ = ["BACKENDS", "Backend", "check_backend", "choose_backend"]

BACKENDS: MappingProxyType[str, Backend] = MappingProxyType(
    {each.name: each for each in (HopperBackend(), XmxBackend(), SyclCpuBackend(), OpenMpBackend(), TorchBackend())}
)
_COMPILED_FOR = {"cuda": ("hopper",), "xpu": ("xmx",), "cpu": ("sycl-cpu", "openmp")}


def check_backend(backend: str | Backend) -> None:
    if not isinstance(backend, Backend) and backend not in ("auto", *BACKENDS):
        raise ValueError(f"backend is {backend!r}; choose from {', '.join(map(repr, ('auto', *BACKENDS)))}")


def choose_backend(backend: str | Backend, device: torch.device, dtype: torch.dtype, head_dim: int) -> Backend:
    """The back end for such tensors. One that is named and cannot run them is an error."""
    check_backend(backend)
    if backend == "auto":
        return _first_that_fits(device, dtype, head_dim)
    named = BACKENDS[backend] if isinstance(backend, str) else backend
    if reason := named.why_unsuited(device, dtype, head_dim):
        raise ValueError(f'backend "{named.name}" cannot take {_tensors(device, dtype, head_dim)}: {reason}')
    if reason := named.why_unavailable():
        raise RuntimeError(f'backend "{named.name}" cannot run here: {reason}')
    return named


@functools.cache  # so that it warns once
def _first_that_fits(device: torch.device, dtype: torch.dtype, head_dim: int) -> Backend:
    reasons = []
    for name in _COMPILED_FOR.get(device.type, ()):
        backend = BACKENDS[name]
        if not (reason := backend.why_unsuited(device, dtype, head_dim) or backend.why_unavailable()):
            return backend
        reasons.append(f'"{name}": {reason}')
    if dtype != torch.float64:
        warnings.warn(
            f'ringattn_nn runs {_tensors(device, dtype, head_dim)} on the slow "torch" back end '
            f"({'; '.join(reasons) or 'no kernel is written for this device'}). "
            '`ringattn-nn info` lists the back ends; pass backend="torch" to accept this one without a warning.',
            stacklevel=2,
        )
    return BACKENDS["torch"]


def _tensors(device: torch.device, dtype: torch.dtype, head_dim: int) -> str:
    return f"{dtype} tensors on {device} with head size {head_dim}"
