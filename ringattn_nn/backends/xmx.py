"""The "xmx" backend: SYCL `joint_matrix` kernels for Intel GPUs, which a Xeon with AMX can run too."""

from __future__ import annotations

import ctypes
import os
import threading
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path

import torch

from ringattn_nn.backends import abi, sycl_runtime
from ringattn_nn.backends.cpu import INSTRUCTION_SETS
from ringattn_nn.backends.library import Unavailable, built_file, library_path, open_library
from ringattn_nn.backends.native import NativeBackend

MAX_HEAD_DIM = 256
_AMX_FLAGS = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}
_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir ."
_AFTER_SYCL_CPU = (
    '"sycl-cpu" has started in this process, after which Intel\'s CPU driver compiles nothing for AMX: '
    'pass backend="xmx" or "openmp" in every call, or use another process'
)


class XmxBackend(NativeBackend):
    name = "xmx"
    takes_tile_masks = True

    def __init__(self) -> None:
        super().__init__()
        self._cpu_queue: int | None = None
        self._verdicts: dict[tuple[torch.device, torch.dtype], str | None] = {}
        self._asking = threading.RLock()

    def load(self) -> ctypes.CDLL:
        path = library_path("xmx", self.name)
        if not _has_gpu() and _AMX_FLAGS[torch.bfloat16] not in _cpu_flags():
            raise Unavailable("torch sees no Intel GPU, and this CPU has no AMX")
        if not _has_gpu() and _sycl_cpu_has_started():
            raise Unavailable(_AFTER_SYCL_CPU)
        # An XPU build of torch has loaded its own SYCL runtime, and a second one beside it would crash.
        torch_runtime = getattr(torch.version, "xpu", None)
        if _has_gpu() and not torch_runtime:
            raise Unavailable(f"torch {torch.__version__} does not say which SYCL runtime it has: install 2.8 or newer")
        if torch_runtime and (mismatch := runtime_mismatch(_compiler_version(), str(torch_runtime))):
            raise Unavailable(mismatch)
        with nullcontext() if torch_runtime else sycl_runtime.cpu_runtime():
            library = open_library(path)
            library.ra_xmx_check_device.argtypes = [ctypes.c_void_p, ctypes.c_int64]
            library.ra_xmx_wait.argtypes = [ctypes.c_void_p]
            if not _has_gpu():
                self._cpu_queue = _make_cpu_queue(library)
                if reason := _verdict(library, self._cpu_queue, torch.bfloat16):
                    raise Unavailable(reason)
        return library

    def describe(self) -> str:
        if not _has_gpu():
            return 'AMX, for CPU tensors with backend="xmx"'
        device = torch.device("xpu", torch.xpu.current_device())
        return self._device_verdict(device, torch.bfloat16) or torch.xpu.get_device_name(device)

    def why_unsuited(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        if device.type not in ("xpu", "cpu"):
            return f"it takes XPU tensors, or CPU tensors on a Xeon with AMX, not {device.type} tensors"
        if dtype not in _AMX_FLAGS:
            return f"matrix units take bfloat16 and float16, not {dtype}: cast q, k and v, or use autocast"
        if head_dim > MAX_HEAD_DIM:
            return f"it takes head sizes up to {MAX_HEAD_DIM}, not {head_dim}"
        if device.type == "cpu" and _AMX_FLAGS[dtype] not in _cpu_flags():
            return f"this CPU has no AMX for {dtype}, which needs a Xeon with the flag {_AMX_FLAGS[dtype]}"
        if device.type == "cpu" and _sycl_cpu_has_started():
            return _AFTER_SYCL_CPU
        # Only the driver knows a GPU's matrix shapes, so this one question does load the library.
        return self._device_verdict(device, dtype) if device.type == "xpu" and not self.why_unavailable() else None

    def stream(self, device: torch.device) -> int | None:
        if device.type == "xpu":
            return int(torch.xpu.current_stream(device).sycl_queue)
        library = self.library
        with self._asking:
            if self._cpu_queue is None:
                self._cpu_queue = _make_cpu_queue(library)
            return self._cpu_queue

    def place(self, q: torch.Tensor) -> tuple[int, int, int]:
        if reason := self._device_verdict(q.device, q.dtype):
            raise ValueError(f'backend "{self.name}": {reason}')
        return super().place(q)

    def check(self, status: int, args: ctypes.Structure) -> None:
        """On a GPU a launch only submits. Nothing else orders the CPU's queue with torch, so there this waits."""
        try:
            super().check(status, args)
        finally:
            if args.block.stream == self._cpu_queue and self.library.ra_xmx_wait(self._cpu_queue):
                raise RuntimeError(f'backend "{self.name}": {self.library.ra_last_error().decode()}')

    def _device_verdict(self, device: torch.device, dtype: torch.dtype) -> str | None:
        with self._asking:
            if (device, dtype) not in self._verdicts:
                self._verdicts[device, dtype] = _verdict(self.library, self.stream(device), dtype)
            return self._verdicts[device, dtype]


def runtime_mismatch(compiler: str, torch_runtime: str) -> str | None:
    """Why a library from that compiler cannot use torch's SYCL runtime, if so. Both are written as 20250302.

    A runtime serves libraries from its own release and from earlier ones of the same year.
    """
    built, loaded = _release(compiler), _release(torch_runtime)
    if built[0] == loaded[0] and built <= loaded:
        return None
    wanted = f"{loaded[0]}.{loaded[1]}"
    return (
        f"it was built with oneAPI {built[0]}.{built[1]}, but this torch has the SYCL runtime of oneAPI {wanted}. "
        f"To rebuild it, run this in ringattn_nn's source folder: "
        f"`source /opt/intel/oneapi/{wanted}/oneapi-vars.sh && {_REBUILD}`"
    )


def _release(version: str) -> tuple[int, int]:
    return int(version[:4]), int(version[4:6])


def _compiler_version() -> str:
    if record := built_file("xmx.compiler"):
        return record.read_text().strip()
    raise Unavailable("the record of its compiler, lib/xmx.compiler, is missing: install the package again")


def _has_gpu() -> bool:
    return torch.xpu.is_available()


@cache
def _cpu_flags() -> frozenset[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset()
    return frozenset(next((line for line in lines if line.startswith("flags")), "").split())


def _sycl_cpu_has_started() -> bool:
    """Its libraries are compiled ahead of time, and the driver takes their instruction set for the CPU's."""
    for path in filter(None, (built_file(f"libringattn_sycl_{isa}.so") for isa in INSTRUCTION_SETS)):
        with suppress(OSError):
            return bool(ctypes.CDLL(str(path), mode=os.RTLD_NOLOAD))
    return False


def _make_cpu_queue(library: ctypes.CDLL) -> int | None:
    queue = ctypes.c_void_p()
    if library.ra_xmx_make_cpu_queue(ctypes.byref(queue)):
        raise Unavailable(f"SYCL finds no CPU device ({library.ra_last_error().decode()}): {sycl_runtime.INSTALL_HINT}")
    return queue.value


def _verdict(library: ctypes.CDLL, queue: int | None, dtype: torch.dtype) -> str | None:
    """Why the queue's device cannot run the kernels, if so."""
    return library.ra_last_error().decode() if library.ra_xmx_check_device(queue, abi.DTYPES[dtype]) else None
