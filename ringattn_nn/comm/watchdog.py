"""Keeps the time for exchanges that no Python call can give up on.

On an accelerator, waiting only orders streams: a stalled peer shows later, as a device call that never returns. No
exception can reach a thread that is stuck there, so, like torch's own NCCL watchdog, this one reports and ends the
process.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

POLL_SECONDS = 0.05


@dataclass(eq=False)
class Watch:
    """Something that must end within `timeout` seconds of everything watched before it."""

    timeout: float
    explain: Callable[[str], str]  # from a cause to the whole message
    has_failed: Callable[[], bool]
    has_ended: Callable[[], bool] = lambda: False

    def cancel(self) -> None:
        self.has_ended = lambda: True


class Watchdog:
    """Times only the oldest watch, since the host may be many steps ahead of a healthy device."""

    def __init__(self) -> None:
        self._watches: deque[Watch] = deque()
        self._lock = threading.Lock()

    def add(self, watch: Watch) -> Watch:
        with self._lock:
            self._watches.append(watch)
            if len(self._watches) == 1:
                # Not a daemon: it leaves by itself when nothing is left, and still guards the job's last exchange.
                threading.Thread(target=self._run, name="ringattn-watchdog", daemon=False).start()
        return watch

    def _run(self) -> None:
        while True:
            _see_out(self._watches[0])
            with self._lock:
                self._watches.popleft()
                if not self._watches:
                    return


def _see_out(watch: Watch) -> None:
    deadline = time.monotonic() + watch.timeout
    try:
        while not watch.has_ended():
            if watch.has_failed():
                _end_process(watch.explain("the library reported an error"))
            if time.monotonic() > deadline:
                _end_process(watch.explain(f"no answer within {watch.timeout:g} s"))
            time.sleep(POLL_SECONDS)
    except RuntimeError as error:
        _end_process(watch.explain(str(error)))


def _end_process(message: str) -> NoReturn:
    print(f"ringattn_nn.CommunicationError: {message} Ending this process.", file=sys.stderr, flush=True)
    os._exit(1)


# One for the process: a stall in one group holds up the others' streams, and only the oldest wait is to blame.
WATCHDOG = Watchdog()
