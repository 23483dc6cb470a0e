"""How a command's failure reaches the user: once, and without a traceback if it is theirs to fix."""

from __future__ import annotations

import os
import signal
import sys
import time
import traceback
from pathlib import Path

from ringattn_nn.comm import CommunicationError, LaunchError
from ringattn_nn.comm.launchers import find_launcher

FAILED = 1
SIGNAL_BASE = 128  # shells report death by signal N as 128 + N
INTERRUPTED = SIGNAL_BASE + signal.SIGINT
USER_ERRORS = (ValueError, OSError, ImportError, NotImplementedError, LaunchError, CommunicationError)
# Set for the ranks of `--nproc`: the file in which one leaves its last words for the parent.
REPORT_FILE = "RINGATTN_FAILURE_FILE"
# A launcher ends all ranks when one fails, so those that wait this long do not repeat rank 0's message.
RANK_ZERO_HEAD_START_SECONDS = 2.0


def report(error: Exception, with_traceback: bool) -> int:
    if isinstance(error, USER_ERRORS) and not with_traceback:
        message = f"ringattn-nn: error: {error}\n"
    else:
        message = "".join(traceback.format_exception(error))
    if path := os.environ.get(REPORT_FILE):
        (partial := Path(f"{path}.partial")).write_text(message, errors="backslashreplace")
        partial.replace(path)
        return FAILED
    launcher = find_launcher(os.environ)
    if launcher and os.environ.get(launcher.rank, "0") != "0" and not isinstance(error, CommunicationError):
        time.sleep(RANK_ZERO_HEAD_START_SECONDS)
    sys.stderr.write(message)
    return FAILED
