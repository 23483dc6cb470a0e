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

from ringattn_nn.backends.library import Unavailable, built_file

INSTALL_HINT = "pip install 'ringattn_nn[sycl]' adds it"
_CPU_DRIVER, _DRIVER_LIST = "libintelocl.so", "OCL_ICD_FILENAMES"
# What the SYCL runtime links, by wheel and in the order of loading. Their interfaces last across Intel's releases.
_LINKED = {
    "intel-cmplr-lib-rt": ("libintlc.so.5", "libimf.so", "libsvml.so", "libirng.so"),
    "intel-opencl-rt": ("libOpenCL.so.1",),
    "tcmlib": ("libhwloc.so.15",),
}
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

    OpenCL reads its list of drivers once, when the process first asks for a device.
    """
    with _starting, _driver_settings(wheel_file("intel-opencl-rt", _CPU_DRIVER)), _workers_on_torchs_cores():
        why_not_loaded = _load_runtime()
        try:
            yield
        except Unavailable as reason:
            if why_not_loaded is None:
                raise
            raise Unavailable(f"{why_not_loaded} ({reason})") from reason


def _load_runtime() -> str | None:
    """Load the build's copy of the SYCL runtime, or say why not. The kernel library may yet find one that fits."""
    if getattr(torch.version, "xpu", None):  # a second runtime beside torch's would crash
        return "it needs the SYCL runtime of the compiler that built it, and this XPU torch has loaded its own"
    linked = [wheel_file(wheel, name) for wheel, names in _LINKED.items() for name in names]
    try:
        # What no wheel has comes from the loader's path, as after oneAPI's `setvars.sh`.
        for path in filter(None, [*linked, built_file("sycl/libumf.so.1")]):
            ctypes.CDLL(str(path))
        ctypes.CDLL(str(built_file("sycl/libsycl.so") or "libsycl.so"))
    except OSError:
        return f"Intel's runtime is missing: {INSTALL_HINT}"
    return None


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
def _driver_settings(driver: Path | None) -> Iterator[None]:
    # Intel's 2026 driver would otherwise take over the process's signal handlers, SIGTERM's among them.
    settings = {"CL_DISABLE_STACK_TRACE": "1"}
    listed = os.environ.get(_DRIVER_LIST, "")
    if driver is not None and _CPU_DRIVER not in listed:
        settings[_DRIVER_LIST] = os.pathsep.join(filter(None, [listed, str(driver)]))
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
