"""Keeps the time for exchanges, which no Python call can give up on or speak from.

On an accelerator, waiting only orders streams: a stalled peer shows later, as a device call that never returns. No
exception can reach a thread that is stuck there, so, like torch's own NCCL watchdog, this one reports and ends the
process.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch

POLL_SECONDS = 0.05
NOTICE_SECONDS = 60.0
SECONDS_BEFORE_ASKING = 1.0  # whether another rank has reported a failure
SECONDS_AFTER_EXIT = 5.0  # for which a watch without a timeout keeps a finished program alive
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@dataclass(eq=False)
class Watch:
    """Something that should end within `timeout` seconds of everything watched before it."""

    timeout: float | None = None
    explain: Callable[[str], str] = str  # from a cause to the whole message
    has_failed: Callable[[], bool] = lambda: False
    has_ended: Callable[[], bool] = lambda: False
    describe: Callable[[], str] | None = None  # what is waited for and from whom, to be said after a minute
    device: torch.device | None = None  # on which `has_ended` asks
    reported_loss: Callable[[], str | None] = lambda: None  # another rank's word that it will not answer

    def cancel(self) -> None:
        """Count it as ended."""
        self.has_ended, self.device = lambda: True, None


class Watchdog:
    """Times only the oldest watch, since the host may be many steps ahead of a healthy device."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._watches: deque[Watch] = deque()
        # For `add` to drop. While CUDA loads a kernel behind a stuck exchange, freeing an event hangs, with the GIL.
        self._taken: list[Watch] = []
        self._lock, self._running = threading.Lock(), False

    def add(self, watch: Watch) -> Watch:
        """Queue the watch, and return it."""
        del self._taken[:-1]  # the thread may still name the last one
        with self._lock:
            self._watches.append(watch)
            if not self._running:
                # Not a daemon: it leaves by itself when nothing is left, and still guards the job's last exchange.
                threading.Thread(target=self._run, name="ringattn-watchdog", daemon=False).start()
                self._running = True
        return watch

    def _run(self) -> None:
        device = None
        while True:
            time.sleep(POLL_SECONDS)  # by then most have ended, and a busy job need not start the thread again
            with self._lock:
                if not (count := len(self._watches)):
                    self._running = False
                    return
            for _ in range(count):
                self._taken.append(watch := self._watches.popleft())
                if (wanted := watch.device) is not None and wanted != device:
                    _ask_on(device := wanted)
                _see_out(watch)


def _ask_on(device: torch.device) -> None:
    """A new thread starts on device 0, where a query would make every rank open a context."""
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    if device.type == "cuda" and torch.version.cuda:
        # Or else a query from this thread would break a CUDA graph that another thread is capturing.
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))


def _see_out(watch: Watch) -> None:
    start = program_alive_at = time.monotonic()
    describe = watch.describe
    try:
        while not watch.has_ended():
            now = time.monotonic()
            if now > start + SECONDS_BEFORE_ASKING and (loss := watch.reported_loss()) and not watch.has_ended():
                end_process("CommunicationError", watch.explain(loss))
            if watch.timeout is not None:
                if watch.has_failed():
                    end_process("CommunicationError", watch.explain("the library reported an error"))
                if now > start + watch.timeout:
                    end_process("CommunicationError", watch.explain(f"no answer within {watch.timeout:g} s"))
            elif threading.main_thread().is_alive():
                program_alive_at = now
            elif now > program_alive_at + SECONDS_AFTER_EXIT:
                return
            if describe and now > start + NOTICE_SECONDS:
                print(f"ringattn_nn: after {NOTICE_SECONDS:g} s, {describe()}", file=sys.stderr, flush=True)
                describe = None
            time.sleep(POLL_SECONDS)
    except RuntimeError as error:
        if watch.timeout is not None:  # or else the library's own handling applies
            end_process("CommunicationError", watch.explain(str(error)))


def end_process(error: str, message: str) -> NoReturn:
    """Print the message as that error, and exit with status 1 from any thread."""
    print(f"ringattn_nn.{error}: {message} Ending this process.", file=sys.stderr, flush=True)
    os._exit(1)


# One for the process: a stall in one group holds up the others' streams, and only the oldest wait is to blame.
WATCHDOG = Watchdog()
