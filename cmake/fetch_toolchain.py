"""Puts the pinned SYCL toolchain in the user's cache, once, and prints its folder."""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

PACKAGES = (
    "dpcpp_linux-64=2025.3.2",
    # Old headers, so that the libraries load with a cluster's old glibc and libstdc++.
    "sysroot_linux-64=2.28",
    "gxx_linux-64=10",
    "cuda-nvcc-tools=12.8",
    "cuda-nvvm-tools=12.8",
    "cuda-cudart-dev=12.8",
)


def toolchain_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    return cache / "ringattn_nn" / f"toolchain-{hashlib.sha256(' '.join(PACKAGES).encode()).hexdigest()[:8]}"


async def download(prefix: Path, channel: str, downloads: Path) -> None:
    import rattler

    gateway = rattler.Gateway(cache_dir=downloads / "index")
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve([channel], PACKAGES, gateway=gateway, virtual_packages=machine)
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


def fetch(prefix: Path) -> None:
    complete = prefix / ".complete"
    if complete.exists():
        return
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if complete.exists():  # another build fetched it meanwhile
            return
        channel = os.environ.get("RINGATTN_CONDA_CHANNEL") or "conda-forge"
        print(f"Fetching the SYCL compiler from {channel} into {prefix} (0.8 GB; 3.6 GB on disk)", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted fetch left
        with tempfile.TemporaryDirectory(dir=prefix.parent) as downloads:
            asyncio.run(download(prefix, channel, Path(downloads)))
        complete.touch()


def main() -> int:
    prefix = toolchain_folder()
    try:
        fetch(prefix)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        return 1
    print(prefix, flush=True)
    return 0


if __name__ == "__main__":
    os._exit(main())  # rattler's threads can abort the interpreter while it shuts down
