"""Starting Intel's SYCL runtime for the CPU, with no shell set-up and no lasting change to the environment."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import torch

from ringattn_nn.backends.library import Unavailable

INSTALL_HINT = "pip install 'ringattn_nn[sycl]' adds it"
_SYCL, _CPU_DRIVER, _DRIVER_LIST = "libsycl.so.8", "libintelocl.so", "OCL_ICD_FILENAMES"
_USERS_PINNING = ("DPCPP_CPU_CU_AFFINITY", "SYCL_CPU_CU_AFFINITY")
_PARALLEL_GRAIN = 32768  # the elements for which torch uses one more thread
_starting = threading.RLock()


def wheel_file(distribution: str, name: str) -> Path | None:
    """Where an installed wheel put the file of that name."""
    try:
        files = metadata.files(distribution) or []
    except metadata.PackageNotFoundError:
        return None
    found = (Path(str(file.locate())).resolve() for file in files if file.name == name)
    return next((path for path in found if path.is_file()), None)


@contextmanager
def cpu_runtime() -> Iterator[None]:
    """Load the runtime, or raise `Unavailable`. Open the kernel library and make its first queue inside the block.

    The runtime comes from Intel's wheels, or else from the loader's path (oneAPI's `setvars.sh`). OpenCL reads its
    list of drivers once, when the process first asks for a device.
    """
    with _starting, _driver_listed(wheel_file("intel-opencl-rt", _CPU_DRIVER)), _workers_on_torchs_cores():
        try:
            ctypes.CDLL(str(wheel_file("intel-sycl-rt", _SYCL) or _SYCL))
            loaded = True
        except OSError:
            loaded = False  # a library from the user's own compiler may yet find that compiler's runtime
        try:
            yield
        except Unavailable as reason:
            if loaded:
                raise
            raise Unavailable(f"Intel's SYCL runtime 2025 is missing: {INSTALL_HINT} ({reason})") from reason


def _threads() -> set[int]:
    return {int(task.name) for task in Path("/proc/self/task").glob("*")}


@contextmanager
def _workers_on_torchs_cores() -> Iterator[None]:
    """Let the threads that start in the block run wherever torch's do.

    The runtime starts one worker for each core of the calling thread, of which `OMP_PROC_BIND` leaves it one. It pins
    them in the same order in every process, so ranks on one host would all queue for the first cores.
    """
    if sys.platform != "linux" or any(name in os.environ for name in _USERS_PINNING):
        yield
        return
    torch.ones(_PARALLEL_GRAIN * torch.get_num_threads(), device="cpu")  # starts torch's threads
    earlier, own_cores = _threads(), os.sched_getaffinity(0)
    cores = set(own_cores)
    for thread in earlier:
        with suppress(ProcessLookupError):
            cores |= os.sched_getaffinity(thread)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own_cores)
        for thread in _threads() - earlier:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, cores)


@contextmanager
def _driver_listed(driver: Path | None) -> Iterator[None]:
    before = os.environ.get(_DRIVER_LIST)
    if driver is None or _CPU_DRIVER in (before or ""):
        yield
        return
    os.environ[_DRIVER_LIST] = os.pathsep.join(filter(None, [before, str(driver)]))
    try:
        yield
    finally:
        if before is None:
            del os.environ[_DRIVER_LIST]
        else:
            os.environ[_DRIVER_LIST] = before
