"""Every backend with the device to test it on. An absent one is skipped by name."""

from typing import NamedTuple

import pytest
import torch

from ringattn_nn.backends import BACKENDS, Backend
from ringattn_nn.backends.triton.backend import TritonBackend
from tests.support import triton_interpreter
from tests.support.xmx_stand_in import STAND_INS


class TritonInHalf(TritonBackend):
    """Most tests use a backend's first dtype, and half precision has tiles of its own."""

    name = "triton-half"

    def why_unsuited(self, device, dtype, head_dim):
        return "it leaves fp32 out" if dtype == torch.float32 else super().why_unsuited(device, dtype, head_dim)


DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
EVERY_BACKEND = {**BACKENDS, **{backend.name: backend for backend in (*STAND_INS, TritonInHalf())}}


class Target(NamedTuple):
    backend: Backend
    device: torch.device

    def takes(self, dtype, head_dim=64):
        return self.backend.why_unsuited(self.device, dtype, head_dim) is None

    @property
    def dtypes(self):
        """Those that it takes, fp32 first."""
        return [dtype for dtype in DTYPES if self.takes(dtype)]


def device_of(name):
    on_triton = name.startswith("triton") and not triton_interpreter.IS_ON
    if (name == "xmx" or on_triton) and torch.xpu.is_available():
        return torch.device("xpu:0")
    return torch.device("cuda:0" if name == "hopper" or on_triton else "cpu")


def target_of(name):
    backend = EVERY_BACKEND[name]
    target = Target(backend, device_of(name))
    dtype = target.dtypes[0] if target.dtypes else torch.bfloat16
    if reason := backend.why_unsuited(target.device, dtype, 64) or backend.why_unavailable():
        pytest.skip(f'"{name}": {reason}')
    return target
