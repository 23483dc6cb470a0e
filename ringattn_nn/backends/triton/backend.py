"""What "triton" takes and where it runs. Triton itself is imported only when a kernel is wanted."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Sequence
from functools import cache, cached_property
from types import ModuleType

import torch
from torch import Tensor

from ringattn_nn.backends.contract import Backend, BackwardPass, Block, OutAndLse, RowGroups, ScoreParams
from ringattn_nn.backends.triton.tiles import MAX_HEAD_DIM

OLDEST_TRITON, OLDEST_CAPABILITY = (3, 4), (8, 0)
TESTED_TRITON, TESTED_CAPABILITY = (3, 6), (9, 0)


class TritonBackend(Backend):
    name = "triton"
    takes_tile_masks = True

    def takes_value_dim(self, head_dim: int, value_dim: int) -> bool:
        return True

    def why_unavailable(self) -> str | None:
        if not (torch.cuda.is_available() or torch.xpu.is_available() or _interprets()):
            return "torch sees no GPU"
        try:
            version = _triton_version()
        except ImportError as error:
            return f"Triton cannot be imported ({error}); it comes with torch's CUDA, ROCm and XPU builds for Linux"
        if version < OLDEST_TRITON:
            return "it needs Triton {}.{}, which comes with torch 2.8, and this is {}.{}".format(
                *OLDEST_TRITON, *version
            )
        return None

    def why_unsuited(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        if device.type not in (("cpu",) if _interprets() else ("cuda", "xpu")):
            place = "the CPU while TRITON_INTERPRET is set" if _interprets() else "GPUs"
            return f"it runs on {place}, and the tensors are on {device}"
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            return f"it takes bfloat16, float16 and float32, not {dtype}"
        if dtype == torch.bfloat16 and _interprets():
            return "Triton's interpreter cannot multiply bfloat16"
        if head_dim > MAX_HEAD_DIM:
            return f"it takes head sizes up to {MAX_HEAD_DIM}, not {head_dim}"
        if (capability := _nvidia_capability(device)) and capability < OLDEST_CAPABILITY:
            return f"Triton needs an NVIDIA GPU from Ampere on, and {device} is a {torch.cuda.get_device_name(device)}"
        return None

    def has_run_on(self, device: torch.device) -> bool:
        """Whether the test suite has passed on such a device with this Triton. The interpreter is only for tests."""
        is_tested_gpu = _nvidia_capability(device) == TESTED_CAPABILITY and _triton_version() == TESTED_TRITON
        return is_tested_gpu or device.type == "cpu"

    def can_gather(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
        """Whether the kernels of `gather.py` take such tensors. The widest heads need NVIDIA's shared memory."""
        return dtype.itemsize == 2 and (head_dim <= MAX_HEAD_DIM // 2 or _nvidia_capability(device) is not None)

    def describe(self) -> str:
        gpu = torch.cuda if torch.cuda.is_available() else torch.xpu
        return "Triton {}.{}, {}".format(*_triton_version(), "interpreted" if _interprets() else gpu.get_device_name())

    @cached_property
    def _passes(self) -> ModuleType:
        return importlib.import_module("ringattn_nn.backends.triton.passes")

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
    ) -> OutAndLse:
        return self._passes.forward(q, k, v, block, scores, so_far, final)

    def backward(
        self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, deterministic: bool
    ) -> BackwardPass:
        return self._passes.TritonBackward(q, result, dout, dlse, scores, deterministic)

    def gather_rows(self, parts: Sequence[Tensor], rows: Tensor) -> Tensor:
        message = self._passes.gather_rows(parts, rows)
        return super().gather_rows(parts, rows) if message is None else message

    def add_rows(self, dk: Tensor, dv: Tensor, terms: Tensor, groups: RowGroups) -> None:
        if not self._passes.add_rows(dk, dv, terms, groups):
            super().add_rows(dk, dv, terms, groups)


def _interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def _triton_version() -> tuple[int, ...]:
    import triton

    return tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))


def _nvidia_capability(device: torch.device) -> tuple[int, int] | None:
    is_nvidia = device.type == "cuda" and torch.version.hip is None and torch.cuda.is_available()
    return torch.cuda.get_device_capability(device) if is_nvidia else None
