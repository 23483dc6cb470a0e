"""How a failure in native code reaches Python, through a library whose one entry point only throws."""

import ctypes
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ringattn_nn.backends.cpu import OpenMpBackend

KERNELS = Path(__file__).parents[2] / "kernels"
SOURCE = """
#include "common/boundary.h"

extern "C" ra_status fail(const char* kind) {
  return ra::guarded(kind, [](char letter) {
    if (letter == 'm') throw std::bad_alloc();
    if (letter == 'a') throw std::invalid_argument("a bad argument");
    if (letter == 'r') throw std::runtime_error("the runtime failed");
    throw letter;
  });
}
"""


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    compiler = shutil.which(os.environ.get("CXX", "c++")) or pytest.skip("no C++ compiler")
    path = tmp_path_factory.mktemp("boundary") / "failing.so"
    command = [compiler, "-std=c++17", "-shared", "-fPIC", f"-I{KERNELS}", "-xc++", "-", "-o", path]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    backend = OpenMpBackend()
    backend.library = ctypes.CDLL(str(path))
    backend.library.ra_last_error.restype = ctypes.c_char_p
    return backend


@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [
        (b"memory", MemoryError, "out of memory"),
        (b"argument", ValueError, "a bad argument"),
        (b"runtime", RuntimeError, "the runtime failed"),
        (b"other", RuntimeError, "an unknown C"),
    ],
)
def test_every_exception_becomes_a_python_one(failing, kind, error, message):
    with pytest.raises(error, match=message):
        failing.check(failing.library.fail(kind), None)


def test_each_thread_reads_its_own_error(failing):
    failing.library.fail(b"memory")
    with ThreadPoolExecutor(1) as other:
        other.submit(failing.library.fail, b"argument").result()
    assert failing.library.ra_last_error() == b"out of memory"


def test_two_threads_load_a_library_once():
    backend, loads = OpenMpBackend(), []
    backend.load = lambda: loads.append(time.sleep(0.05)) or object()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: backend.why_unavailable(), range(2))) == [None, None]
    assert len(loads) == 1
