"""`ringattn-nn info`: what can run on this machine, and why the rest cannot."""

from __future__ import annotations

import argparse
import os
import platform

import torch

from ringattn_nn import __version__
from ringattn_nn.backends import BACKENDS
from ringattn_nn.comm import LaunchError
from ringattn_nn.comm.intel_extensions import IPEX, ONECCL_BINDINGS
from ringattn_nn.comm.launchers import detect_launch
from ringattn_nn.comm.startup import DEVICE_TYPE_OF_LIBRARY, is_built, is_present

NAME_WIDTH = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    print(versions())
    print(f"Launcher: {_launcher()}")
    print("\nDevices")
    _row("cpu", f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    for device_type in ("cuda", "xpu"):
        _row(device_type, _accelerators(device_type))
    print("\nAttention backends")
    for name, backend in BACKENDS.items():
        _verdict(name, reason := backend.why_unavailable(), "" if reason else backend.describe())
    print("\nCommunication")
    for name in DEVICE_TYPE_OF_LIBRARY:
        _verdict(name, None if is_built(name) else "it is not in this build of torch", "built into torch")
    for name, extension in (("ccl", ONECCL_BINDINGS), ("ipex", IPEX)):
        _verdict(name, extension.why_unusable(), f"{extension.distribution} {extension.version()}")
    return 0


def versions() -> str:
    system = f"{platform.system()} {platform.machine()}"
    return f"ringattn_nn {__version__}, torch {torch.__version__}, Python {platform.python_version()}, {system}"


def _launcher() -> str:
    try:
        launch = detect_launch(os.environ)
    except LaunchError as error:
        return str(error)
    return f"{launch.launcher}, rank {launch.rank} of {launch.size}" if launch else "none"


def _accelerators(device_type: str) -> str:
    try:
        if not is_present(device_type):
            return "none"
    except LaunchError as error:
        return f"none: {error}"
    module = torch.get_device_module(device_type)
    return f"{module.device_count()} x {module.get_device_name(0)}"


def _verdict(name: str, why_not: str | None, description: str) -> None:
    _row(name, f"no   {why_not}" if why_not else f"yes  {description}")


def _row(name: str, text: str) -> None:
    print(f"  {name:<{NAME_WIDTH}}{text}")
