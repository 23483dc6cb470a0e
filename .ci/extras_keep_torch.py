"""Shows that pip, asked for an extra of the wheel given, leaves an installed torch and all that it pins in place.

Each torch is a stand-in: only the record of an installed package, with pins like the real build's.
"""

from __future__ import annotations

import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib.metadata import PathDistribution
from pathlib import Path
from zipfile import Path as ZipPath

INTEL = ("intel-sycl-rt", "intel-opencl-rt", "intel-cmplr-lib-rt", "intel-cmplr-lib-ur", "intel-cmplr-lic-rt")
PINS_OF_TORCH = {
    "2.13.0+xpu": dict.fromkeys(INTEL, "2026.0.0") | {"impi-rt": "2021.18.0", "tbb": "2023.0.0", "tcmlib": "1.5.0"},
    "2.8.0+xpu": dict.fromkeys(INTEL, "2025.1.1") | {"impi-rt": "2021.15.0", "tbb": "2022.1.0", "tcmlib": "1.3.0"},
    "2.13.0+cu130": {"triton": "3.7.1"},
    "2.6.0+cu124": {"triton": "3.2.0", "sympy": "1.13.1"},
    "2.5.1+cu124": {"triton": "3.1.0", "sympy": "1.13.1"},
}
TOO_OLD_FOR = {"2.5.1+cu124": ("hf", "trl", "liger", "dev")}  # accelerate, TRL and bitsandbytes ask for torch 2.6


def record(site: Path, name: str, version: str, pins: dict[str, str]) -> None:
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir()
    requirements = "".join(f"Requires-Dist: {pinned}=={pin}\n" for pinned, pin in pins.items())
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirements}")


def replaced(torch: str, requirement: str) -> set[str]:
    pins = PINS_OF_TORCH[torch]
    with tempfile.TemporaryDirectory() as environment:
        venv.create(environment)
        site = Path(sysconfig.get_path("purelib", vars={"base": environment}))
        record(site, "torch", torch, pins)
        for name, version in pins.items():
            record(site, name, version, {})
        pip = [sys.executable, "-m", "pip", "--python", environment]
        report = subprocess.check_output([*pip, "install", "--quiet", "--dry-run", "--report", "-", requirement])
    installs = {package["metadata"]["name"].lower().replace("_", "-") for package in json.loads(report)["install"]}
    return installs & {"torch", *pins}


def main(wheel: str) -> int:
    (folder,) = (entry for entry in ZipPath(wheel).iterdir() if entry.name.endswith(".dist-info"))
    extras = PathDistribution(folder).metadata.get_all("Provides-Extra")
    newest_xpu = next(iter(PINS_OF_TORCH))
    cases = [(newest_xpu, extra) for extra in extras]
    for torch in PINS_OF_TORCH:
        cases.append((torch, ",".join(extra for extra in extras if extra not in TOO_OLD_FOR.get(torch, ()))))
    failed = False
    for torch, asked in cases:
        names = replaced(torch, f"{wheel}[{asked}]")
        print(f"torch {torch}, [{asked}]:", f"REPLACES {', '.join(sorted(names))}" if names else "kept", flush=True)
        failed |= bool(names)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
