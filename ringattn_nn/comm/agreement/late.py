"""A comparison on an accelerator, whose verdict the host reads when it is there."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.comm.agreement import reports
from ringattn_nn.comm.agreement.reports import CHECKSUM_BYTES, RECORD_BYTES, TEXT_BYTES
from ringattn_nn.comm.grid import Grid
from ringattn_nn.comm.watchdog import WATCHDOG, Watch, end_process

# After a mismatch: for the other ranks to read theirs before their connections go, and for the program to notice.
SECONDS_BEFORE_ABORT, SECONDS_TO_NOTICE = 1.0, 20.0
_MOST_RECORDS_KEPT = 1024


class _HostBuffer(NamedTuple):
    """For one comparison at a time. They are reused, since each layer pays twice for all that a comparison does."""

    records: Tensor  # `[ranks, RECORD_BYTES]`
    digests: list[memoryview]
    posted: torch.Event
    arrival: torch.Event


class GatherStream:
    """Gathers the ranks' records on a stream of its own, so that the compute stream waits for no other rank."""

    def __init__(self, grid: Grid, device: torch.device) -> None:
        self.grid, self.device, runtime = grid, device, torch.get_device_module(device)
        self._stream = runtime.Stream(priority=-1) if device.type == "cpu" else runtime.Stream(device, -1)
        # These do the same with a third of the Python, from torch 2.6.
        generic = device.type != "cpu" and hasattr(torch, "accelerator")
        self._streams = torch.accelerator if generic else runtime
        self._new_event = functools.partial(torch.Event, device) if generic else runtime.Event
        self._uploaded: dict[tuple[bytes, bool], Tensor] = {}
        self.idle_buffers: list[_HostBuffer] = []
        self._aborting, self._aborted = threading.Lock(), False

    def post(self, report: bytes, waits: bool, checksums: Sequence[Tensor], label: str) -> Verdict:
        """Start the gather behind the work that is queued so far. `waits` tells the others that this rank does."""
        streams, stream = self._streams, self._stream
        buffer = self.idle_buffers.pop() if self.idle_buffers else self._new_buffer()
        caller = streams.current_stream(self.device.index)
        # Without this the gather's kernel would start early, and hold a multiprocessor while it waits.
        buffer.posted.record(caller)
        buffer.posted.wait(stream)
        streams.set_stream(stream)
        try:
            mine = self._upload(report, waits)
            if checksums:
                checksums = [checksum.to(self.device, non_blocking=True) for checksum in checksums]
                mine = torch.cat([mine[:TEXT_BYTES], *checksums, mine[TEXT_BYTES + len(checksums) * CHECKSUM_BYTES :]])
            buffer.records.copy_(self.grid.all_gather(mine, label), non_blocking=True)
            buffer.arrival.record(stream)
        finally:
            streams.set_stream(caller)
        verdict = Verdict(self, buffer, checksums)
        WATCHDOG.add(Watch(has_ended=verdict.poll, device=self.device))
        return verdict

    def abort(self) -> None:
        """Messages of different sizes were posted, on which the device would wait for ever."""
        with self._aborting:
            if not self._aborted:
                time.sleep(SECONDS_BEFORE_ABORT)
                self.grid.abort()
                self._aborted = True

    def _new_buffer(self) -> _HostBuffer:
        with torch.inference_mode(False):
            shape, pinned = (self.grid.size, RECORD_BYTES), self.device.type != "cpu"
            records = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        return _HostBuffer(records, reports.digests(records.numpy().data), self._new_event(), self._new_event())

    def _upload(self, report: bytes, waits: bool) -> Tensor:
        if (record := self._uploaded.get((report, waits))) is None:
            if len(self._uploaded) >= _MOST_RECORDS_KEPT:
                self._uploaded.clear()
            on_host = torch.frombuffer(reports.record_of(report, waits), dtype=torch.uint8)
            record = self._uploaded[report, waits] = on_host.to(self.device, non_blocking=True)
        return record


class Verdict:
    """The outcome of one comparison, which is there once `arrival` has happened."""

    def __init__(self, stream: GatherStream, buffer: _HostBuffer, checksums: Sequence[Tensor]) -> None:
        self.stream, self.arrival, self._buffer = stream, buffer.arrival, buffer
        self._checksums = checksums  # kept alive, since another stream reads them
        self.taken = False  # by the program, which raises the error if there is one

    def take(self) -> list[bytes]:
        """Once it has arrived: all ranks' records, or none if they are alike."""
        self.taken, records = True, self._read()
        self.stream.idle_buffers.append(self._buffer)
        return records

    def poll(self) -> bool:
        """From the watchdog's thread, since the program may be stuck behind the device. True when that is done."""
        if self.taken or self.stream.grid.is_lost:
            return True
        if not self.arrival.query():
            return False
        records = self._read()
        if not reports.all_waited(records) and (message := reports.differences(records)) and not self.taken:
            print(f"ringattn_nn.RankMismatchError: {message}", file=sys.stderr, flush=True)
            self.stream.abort()
            deadline = time.monotonic() + SECONDS_TO_NOTICE
            while not self.taken:
                if time.monotonic() > deadline or not threading.main_thread().is_alive():
                    end_process("RankMismatchError", f"{message}.")
                time.sleep(0.01)
        return True

    def _read(self) -> list[bytes]:
        if all(words[1:] == words[:-1] for words in self._buffer.digests[: 1 + len(self._checksums)]):
            return []
        return [row.tobytes() for row in self._buffer.records.numpy()]
