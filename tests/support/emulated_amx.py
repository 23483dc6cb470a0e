"""A pytest plugin that runs the real "xmx" library, fp16 included, on any CPU that has AVX-512.

    pytest -p tests.support.emulated_amx tests/backends -k "xmx and not stand-in"

Intel's driver compiles the kernels for Granite Rapids, and amx_emulator.cpp carries out what this CPU lacks.
"""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest

from ringattn_nn.backends import xmx


def install(folder):
    """Build the emulator there, and let it take this process's illegal instructions."""
    library, source = Path(folder, "emulator.so"), Path(__file__).with_name("amx_emulator.cpp")
    flags = ["-std=c++20", "-O3", "-march=x86-64-v4", "-fno-strict-aliasing", "-shared", "-fPIC"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
    ctypes.CDLL(str(library)).install_amx_emulator()


@pytest.fixture(autouse=True, scope="session")
def emulated_amx(tmp_path_factory):
    install(tmp_path_factory.mktemp("amx"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CL_CONFIG_CPU_TARGET_ARCH", "graniterapids")
        patch.setattr(xmx, "_cpu_flags", lambda: {"amx_bf16", "amx_fp16"})
        yield
