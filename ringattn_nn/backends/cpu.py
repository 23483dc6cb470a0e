"""The two CPU backends: one tile source, launched by SYCL or by OpenMP, in one library for each width of vectors."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache, cached_property

import torch

from ringattn_nn.backends import abi, sycl_runtime
from ringattn_nn.backends.library import Unavailable, library_path, open_library
from ringattn_nn.backends.native import NativeBackend

MAX_HEAD_DIM = 256
ISA_VARIABLE = "RINGATTN_CPU_ISA"
INSTRUCTION_SETS = ("portable", "avx2", "avx512", "amx")
_HAS_AMX = "ra_cpu_has_amx"
_ASK_FOR_AMX = 158, 0x1023, 18  # Linux's arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


def usable_instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, slowest first. It honours `ATEN_CPU_CAPABILITY`."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    if best == "avx512" and _may_use_amx():
        best = "amx"
    return INSTRUCTION_SETS[: INSTRUCTION_SETS.index(best) + 1 if best in INSTRUCTION_SETS else 1]


def build_of(isa: str) -> str:
    """The library that holds an instruction set's kernels. One of its own for AMX would only lengthen the build."""
    return "avx512" if isa == "amx" else isa


@cache
def _may_use_amx() -> bool:
    """A process must ask for the matrix registers, and is refused where there are none."""
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _ASK_FOR_AMX)) == 0


class _CpuBackend(NativeBackend):
    takes_tile_masks = True

    def __init__(self, isa: str | None = None) -> None:
        super().__init__()
        self._isa = isa

    def open_build(self, launcher: str) -> ctypes.CDLL:
        usable, asked = usable_instruction_sets(), self._isa or os.environ.get(ISA_VARIABLE)
        self._isa = asked or usable[-1]
        if self._isa not in usable:
            raise Unavailable(f"{ISA_VARIABLE} is {self._isa!r}; this processor runs {', '.join(usable)}")
        library = open_library(library_path(f"{launcher}_{build_of(self._isa)}", self.name))
        if self._isa == "amx" and not hasattr(library, _HAS_AMX):
            if asked:
                raise Unavailable(f"{ISA_VARIABLE} is 'amx', which needs a build with binutils 2.36 or newer")
            self._isa = "avx512"
        return library

    def place(self, q: torch.Tensor) -> tuple[int, int, int]:
        stream, _, threads = super().place(q)
        return stream, int(self._uses_amx), threads

    @cached_property
    def _uses_amx(self) -> bool:
        return hasattr(self.library, _HAS_AMX) and self._isa == "amx"

    def why_unsuited(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        if device.type != "cpu":
            return f"it runs on the CPU, and the tensors are on {device}"
        if dtype not in abi.DTYPES:
            return f"it takes float32, bfloat16 and float16, not {dtype}"
        if head_dim > MAX_HEAD_DIM:
            return f"it takes head sizes up to {MAX_HEAD_DIM}, not {head_dim}"
        return None

    def describe(self) -> str:
        return f"{self._isa} build, threads: {torch.get_num_threads()}"


class OpenMpBackend(_CpuBackend):
    name = "openmp"

    def load(self) -> ctypes.CDLL:
        return self.open_build("openmp")


class SyclCpuBackend(_CpuBackend):
    name = "sycl-cpu"

    def load(self) -> ctypes.CDLL:
        library_path("sycl_portable", self.name)  # a build without SYCL is a better reason than a missing runtime
        with sycl_runtime.cpu_runtime():
            library = self.open_build("sycl")
            if library.ra_cpu_start():
                raise Unavailable(f"{_why_no_device()} ({library.ra_last_error().decode()})")
        return library


def _why_no_device() -> str:
    if selector := os.environ.get("ONEAPI_DEVICE_SELECTOR"):
        return f"SYCL finds no CPU under ONEAPI_DEVICE_SELECTOR={selector}: add ';opencl:cpu' to it"
    return f"SYCL cannot start Intel's OpenCL driver for the CPU: {sycl_runtime.INSTALL_HINT}"
