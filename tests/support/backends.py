"""Every back end with the device to test it on. An absent one is skipped by name."""

from typing import NamedTuple

import pytest
import torch

from ringattn_nn.backends import BACKENDS, Backend
from tests.support.xmx_stand_in import STAND_INS

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
EVERY_BACKEND = {**BACKENDS, **{each.name: each for each in STAND_INS}}


class Target(NamedTuple):
    backend: Backend
    device: torch.device

    def takes(self, dtype, head_dim=64):
        return self.backend.why_unsuited(self.device, dtype, head_dim) is None

    @property
    def dtypes(self):
        """Those that it takes, fp32 first."""
        return [dtype for dtype in DTYPES if self.takes(dtype)]


def target_of(name):
    backend = EVERY_BACKEND[name]
    on_xpu = name == "xmx" and torch.xpu.is_available()
    target = Target(backend, torch.device("cuda:0" if name == "hopper" else "xpu:0" if on_xpu else "cpu"))
    if reason := backend.why_unsuited(target.device, torch.bfloat16, 64) or backend.why_unavailable():
        pytest.skip(f'"{name}": {reason}')
    return target
