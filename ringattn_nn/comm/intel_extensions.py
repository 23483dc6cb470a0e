"""IPEX and the oneCCL bindings, which only the older XPU stack needs.

Each must match torch's minor version. On a mismatch their import exits or raises something unrelated, so the
versions are compared first.
"""

from __future__ import annotations

import importlib
import importlib.metadata
from typing import NamedTuple

import torch

from ringattn_nn.comm.errors import LaunchError

LAST_RELEASE = (2, 8)


class Extension(NamedTuple):
    """A package, by the names under which it is imported and installed."""

    module: str
    distribution: str

    def version(self) -> str | None:
        """None if it is not installed."""
        try:
            return importlib.metadata.version(self.distribution)
        except importlib.metadata.PackageNotFoundError:
            return None

    def why_unusable(self) -> str | None:
        """The cause and the remedy, or None if it fits this torch."""
        version, wanted = self.version(), minor_version(torch.__version__)
        if version is not None and minor_version(version) == wanted:
            return None
        found = "is not installed" if version is None else f"{version} does not fit torch {torch.__version__}"
        if wanted > LAST_RELEASE:
            remedy = 'it ended with torch 2.8, and newer XPU builds of torch have the devices and "xccl" built in'
        else:
            remedy = f"install {self.distribution}=={wanted[0]}.{wanted[1]}.* from Intel's index"
        return f"{self.distribution} {found}: {remedy}"

    def load(self) -> None:
        """Import it, or raise `LaunchError`."""
        if reason := self.why_unusable():
            raise LaunchError(reason)
        try:
            importlib.import_module(self.module)
        except (Exception, SystemExit) as error:
            raise LaunchError(f"{self.distribution} {self.version()} does not import: {error!r}") from error


IPEX = Extension("intel_extension_for_pytorch", "intel-extension-for-pytorch")
ONECCL_BINDINGS = Extension("oneccl_bindings_for_pytorch", "oneccl_bind_pt")


def minor_version(version: str) -> tuple[int, int]:
    """`2.8.10+xpu` gives `(2, 8)`."""
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def torch_needs_ipex() -> bool:
    """Whether torch sees no Intel GPU by itself, and an XPU build of IPEX is there to provide one."""
    is_old = minor_version(torch.__version__) <= LAST_RELEASE
    return is_old and "xpu" in (IPEX.version() or "") and not torch.xpu.is_available()


def load_ccl(device: torch.device) -> None:
    """Register the "ccl" backend. On a GPU it runs on IPEX's streams."""
    if device.type == "xpu":
        IPEX.load()
    ONECCL_BINDINGS.load()
