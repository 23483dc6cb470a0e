"""One run at a time in an output folder: a second would write over the first one's checkpoints and model."""

from __future__ import annotations

import errno
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

LOCK = ".finetune.lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and takes it away again if nothing was written in it."""
    is_new, path = not folder.exists(), folder / LOCK
    folder.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        if not take(file, path):
            raise ValueError(f"another run is using {folder}. Stop it or let it end, or choose another --output")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            if is_new:
                with suppress(OSError):
                    folder.rmdir()


def take(file: BinaryIO, path: Path) -> bool:
    """A POSIX lock holds across NFS, ends with its process however that dies, and does not pass to forked workers."""
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        # Lustre, say, if it is mounted without `flock`.
        warnings.warn(f"{path.parent} cannot be locked ({error.strerror}): start no second run in it", stacklevel=1)
    # The last holder may have deleted this file since it was opened, and a third run made another.
    return path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))
