"""A comparison on an accelerator, whose verdict the host reads when it is there."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.comm.agreement.reports import (
    CHECKSUM_BYTES,
    RECORD_BYTES,
    TEXT_BYTES,
    all_waited,
    differences,
    record_of,
    telltales,
)
from ringattn_nn.comm.grid import Grid
from ringattn_nn.comm.watchdog import WATCHDOG, Watch, end_process

# After a mismatch: for the other ranks to read theirs before their connections go, and for the program to notice.
SECONDS_BEFORE_ABORT, SECONDS_TO_NOTICE = 1.0, 20.0
_MOST_RECORDS_KEPT = 1024


class _Mailbox(NamedTuple):
    """For one comparison at a time. They are reused, since each layer pays twice for all that a comparison does."""

    records: Tensor  # on the host
    telltales: list[memoryview]
    posted: torch.Event
    arrival: torch.Event


class Carrier:
    """Gathers records on a stream of its own, so that the compute stream waits for no other rank."""

    def __init__(self, grid: Grid, device: torch.device) -> None:
        self.grid, self.device, runtime = grid, device, torch.get_device_module(device)
        self._stream = runtime.Stream(priority=-1) if device.type == "cpu" else runtime.Stream(device, -1)
        # These do the same with a third of the Python, from torch 2.6.
        generic = device.type != "cpu" and hasattr(torch, "accelerator")
        self._streams = torch.accelerator if generic else runtime
        self._new_event = functools.partial(torch.Event, device) if generic else runtime.Event
        self._uploaded: dict[tuple[bytes, bool], Tensor] = {}
        self._driver_copy = _load_driver_copy() if device.type == "cuda" and torch.version.cuda else None
        self.mailboxes: list[_Mailbox] = []  # the idle ones
        self._pinned: list[Tensor] = []  # kept even if `post` is interrupted: torch does not see the driver's copy
        self._aborting, self._aborted = threading.Lock(), False

    def post(self, report: bytes, waits: bool, checksums: Sequence[Tensor], label: str) -> Verdict:
        streams, stream = self._streams, self._stream
        mailbox = self.mailboxes.pop() if self.mailboxes else self._mailbox()
        caller = streams.current_stream(self.device.index)
        # Without this the gather's kernel would start early, and hold a multiprocessor while it waits.
        mailbox.posted.record(caller)
        mailbox.posted.wait(stream)
        streams.set_stream(stream)
        try:
            mine = self._upload(report, waits)
            if checksums:
                checksums = [each.to(self.device, non_blocking=True) for each in checksums]
                mine = torch.cat([mine[:TEXT_BYTES], *checksums, mine[TEXT_BYTES + len(checksums) * CHECKSUM_BYTES :]])
            self._download(self.grid.all_gather(mine, label), mailbox.records)
            mailbox.arrival.record(stream)
        finally:
            streams.set_stream(caller)
        verdict = Verdict(self, mailbox, checksums)
        WATCHDOG.add(Watch(None, str, bool, verdict.see_to, device=self.device))
        return verdict

    def _mailbox(self) -> _Mailbox:
        with torch.inference_mode(False):
            shape, pinned = (self.grid.size, RECORD_BYTES), self.device.type != "cpu"
            records = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._pinned.append(records)
        return _Mailbox(records, telltales(records.numpy().data), self._new_event(), self._new_event())

    def _upload(self, report: bytes, waits: bool) -> Tensor:
        if (record := self._uploaded.get((report, waits))) is None:
            if len(self._uploaded) >= _MOST_RECORDS_KEPT:
                self._uploaded.clear()
            record = torch.frombuffer(record_of(report, waits), dtype=torch.uint8).to(self.device, non_blocking=True)
            self._uploaded[report, waits] = record
        return record

    def _download(self, gathered: Tensor, records: Tensor) -> None:
        size, plain = records.nbytes, type(gathered) is Tensor and gathered.is_cuda and gathered.is_contiguous()
        if self._driver_copy is None or not plain or gathered.nbytes != size:
            records.copy_(gathered, non_blocking=True)
        elif status := self._driver_copy(records.data_ptr(), gathered.data_ptr(), size, self._stream.cuda_stream):
            raise RuntimeError(f"copying the ranks' records to the host failed with CUDA error {status}")

    def abort(self) -> None:
        """Messages of different sizes were posted, on which the device would wait for ever."""
        with self._aborting:
            if not self._aborted:
                time.sleep(SECONDS_BEFORE_ABORT)
                self.grid.abort()
                self._aborted = True


def _load_driver_copy() -> Callable[[int, int, int, int], int]:
    """To the host, on a stream. `Tensor.copy_` would add a third to a comparison's time."""
    copy = ctypes.CDLL("libcuda.so.1").cuMemcpyDtoHAsync_v2
    copy.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    return copy


class Verdict:
    def __init__(self, carrier: Carrier, mailbox: _Mailbox, checksums: Sequence[Tensor]) -> None:
        self.carrier, self.arrival, self._mailbox = carrier, mailbox.arrival, mailbox
        self._checksums = checksums  # kept alive, since another stream reads them
        self.taken = False  # by the program, which raises the error if there is one

    def take(self) -> list[bytes]:
        """Once it has arrived: all ranks' records, or none if they are alike."""
        self.taken, outcome = True, self._read()
        self.carrier.mailboxes.append(self._mailbox)
        return outcome

    def _read(self) -> list[bytes]:
        for words in self._mailbox.telltales[: 1 + len(self._checksums)]:
            if words[1:] != words[:-1]:
                break
        else:
            return []
        return [each.tobytes() for each in self._mailbox.records.numpy()]

    def see_to(self) -> bool:
        """From the watchdog's thread, since the program may be stuck behind the device. True when that is done."""
        if not self.arrival.query():
            return self.taken or self.carrier.grid.is_lost
        records = [] if self.taken or self.carrier.grid.is_lost else self._read()
        if not all_waited(records) and not self.taken and (message := differences(records)):
            print(f"ringattn_nn.RankMismatchError: {message}", file=sys.stderr, flush=True)
            self.carrier.abort()
            deadline = time.monotonic() + SECONDS_TO_NOTICE
            while not self.taken:
                if time.monotonic() > deadline or not threading.main_thread().is_alive():
                    end_process("RankMismatchError", f"{message}.")
                time.sleep(0.01)
        return True
