"""Finding and opening the compiled libraries."""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path

from ringattn_nn.backends import abi


class Unavailable(Exception):
    """A backend cannot run on this machine. The message says why, and what to do."""


def built_file(name: str) -> Path | None:
    """A file that the build put in `ringattn_nn/lib`. An editable install spreads the package over two folders."""
    candidates = (Path(folder, "lib", name) for folder in sys.modules["ringattn_nn"].__path__)
    return next((path for path in candidates if path.is_file()), None)


def library_path(name: str, backend: str) -> Path:
    """Where `libringattn_<name>.so` is. For a backend that it leaves out, the build writes `<backend>.missing`."""
    if path := built_file(f"libringattn_{name}.so"):
        return path
    note = built_file(f"{backend}.missing")
    reason = note.read_text().strip() if note else "install the package with pip to compile it"
    raise Unavailable(f"it was not built: {reason}")


def open_library(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"its library does not load: {error}") from error
    if library.ra_abi_version() != abi.VERSION:
        raise Unavailable(f"{path} is from another version of ringattn_nn: install the package again")
    abi.declare(library)
    return library
