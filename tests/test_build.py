"""What the build does on a platform that has no SYCL compiler."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def test_an_aarch64_build_leaves_hopper_out_and_says_why(tmp_path, monkeypatch):
    if not (cmake := shutil.which("cmake", path=Path(sys.executable).parent) or shutil.which("cmake")):
        pytest.skip("needs cmake")
    monkeypatch.delenv("RINGATTN_SYCL", raising=False)
    platform = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
    subprocess.run([cmake, "-S", Path(__file__).parents[1], "-B", tmp_path, *platform], check=True)
    assert "only on x86-64" in (tmp_path / "hopper.missing").read_text()
