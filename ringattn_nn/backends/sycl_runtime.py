"""Starting Intel's SYCL runtime for the CPU, with no shell set-up and no lasting change to the environment."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from .library import Unavailable

INSTALL_HINT = "pip install 'ringattn_nn[sycl]' adds it"
_SYCL, _CPU_DRIVER, _DRIVER_LIST = "libsycl.so.8", "libintelocl.so", "OCL_ICD_FILENAMES"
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
    with _starting, _driver_listed(wheel_file("intel-opencl-rt", _CPU_DRIVER)):
        try:
            ctypes.CDLL(str(wheel_file("intel-sycl-rt", _SYCL) or _SYCL))
        except OSError as error:
            raise Unavailable(f"Intel's SYCL runtime 2025 does not load ({error}): {INSTALL_HINT}") from error
        yield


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
