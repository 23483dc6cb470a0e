"""The backends, and the choice among them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from enum import IntEnum
from types import MappingProxyType
from typing import NamedTuple

import torch

from ringattn_nn.backends.contract import Backend
from ringattn_nn.backends.cpu import OpenMpBackend, SyclCpuBackend
from ringattn_nn.backends.hopper import HopperBackend
from ringattn_nn.backends.self_check import why_wrong
from ringattn_nn.backends.tiled import TorchBackend
from ringattn_nn.backends.triton.backend import TritonBackend
from ringattn_nn.backends.xmx import XmxBackend
from ringattn_nn.modes import unobserved

__all__ = ["BACKENDS", "Backend", "agree_on_backend", "check_backend", "choose_backend"]

BACKENDS: MappingProxyType[str, Backend] = MappingProxyType(
    {
        backend.name: backend
        for backend in (
            HopperBackend(),
            XmxBackend(),
            TritonBackend(),
            SyclCpuBackend(),
            OpenMpBackend(),
            TorchBackend(),
        )
    }
)
_FASTEST_FIRST = {"cuda": ("hopper", "triton"), "xpu": ("xmx", "triton"), "cpu": ("sycl-cpu", "openmp")}
_REASON_BYTES = 1023

Gather = Callable[[bytes], list[bytes]]


class _Outcome(IntEnum):
    WORKS = 0
    UNSUITED = 1
    UNAVAILABLE = 2
    WRONG = 3


class _Verdict(NamedTuple):
    outcome: _Outcome
    reason: str = ""

    def encode(self) -> bytes:
        return bytes([self.outcome]) + self.reason.encode()[:_REASON_BYTES].ljust(_REASON_BYTES)

    @staticmethod
    def decode(message: bytes) -> _Verdict:
        return _Verdict(_Outcome(message[0]), message[1:].decode(errors="ignore").rstrip())


def check_backend(backend: str | Backend) -> None:
    if not isinstance(backend, Backend) and backend not in ("auto", *BACKENDS):
        raise ValueError(f"backend is {backend!r}; choose from {', '.join(map(repr, ('auto', *BACKENDS)))}")


@unobserved
def choose_backend(backend: str | Backend, device: torch.device, dtype: torch.dtype, head_dim: int) -> Backend:
    """The backend for such tensors. One that is named and cannot run them is an error."""
    check_backend(backend)
    if backend == "auto":
        return _first_that_works_here(device, dtype, head_dim)
    named = BACKENDS[backend] if isinstance(backend, str) else backend
    outcome, reason = _verdict(named, device, dtype, head_dim)
    if outcome == _Outcome.UNSUITED:
        raise ValueError(f'backend "{named.name}" cannot take {_tensors(device, dtype, head_dim)}: {reason}')
    if outcome != _Outcome.WORKS:
        raise RuntimeError(f'backend "{named.name}" cannot run here: {reason}')
    return named


def agree_on_backend(device: torch.device, dtype: torch.dtype, head_dim: int, gather: Gather) -> Backend:
    """The first of "auto"'s backends that works on every rank. `gather` returns all ranks' messages, of one length.

    It warns if it passes over a backend that some rank could run or that failed its check, or if only "torch" is left.
    """
    chosen, reasons, unexpected = BACKENDS["torch"], [], False
    for name in _FASTEST_FIRST.get(device.type, ()):
        verdicts = list(map(_Verdict.decode, gather(_verdict(BACKENDS[name], device, dtype, head_dim).encode())))
        objections = {rank: verdict for rank, verdict in enumerate(verdicts) if verdict.outcome != _Outcome.WORKS}
        if not objections:
            chosen = BACKENDS[name]
            break
        rank, worst = max(objections.items(), key=lambda item: item[1].outcome)
        alike = all(verdict.outcome == worst.outcome for verdict in verdicts)
        reasons.append(f'"{name}"{"" if alike else f" on rank {rank}"}: {worst.reason}')
        unexpected |= len(objections) < len(verdicts) or worst.outcome == _Outcome.WRONG
    is_slow = chosen is BACKENDS["torch"]
    if unexpected or (is_slow and dtype != torch.float64):
        warnings.warn(
            f'ringattn_nn runs {_tensors(device, dtype, head_dim)} on the {"slow " * is_slow}"{chosen.name}" backend '
            f"({'; '.join(reasons) or 'no kernel is written for this device'}). "
            f'`ringattn-nn info` lists the backends; pass backend="{chosen.name}" to accept it without a warning.',
            stacklevel=2,
        )
    return chosen


@functools.cache  # so that it warns once
def _first_that_works_here(device: torch.device, dtype: torch.dtype, head_dim: int) -> Backend:
    return agree_on_backend(device, dtype, head_dim, lambda message: [message])


def _verdict(backend: Backend, device: torch.device, dtype: torch.dtype, head_dim: int) -> _Verdict:
    if reason := backend.why_unsuited(device, dtype, head_dim):
        return _Verdict(_Outcome.UNSUITED, reason)
    if reason := backend.why_unavailable():
        return _Verdict(_Outcome.UNAVAILABLE, reason)
    if _is_untested(backend, device) and (reason := why_wrong(backend, device, dtype, head_dim)):
        return _Verdict(_Outcome.WRONG, f"it failed its first-use check, as {reason}")
    return _Verdict(_Outcome.WORKS)


def _is_untested(backend: Backend, device: torch.device) -> bool:
    if isinstance(backend, TritonBackend):
        return not backend.has_run_on(device)
    return isinstance(backend, XmxBackend) and device.type == "xpu"


def _tensors(device: torch.device, dtype: torch.dtype, head_dim: int) -> str:
    return f"{dtype} tensors on {device} with head size {head_dim}"
