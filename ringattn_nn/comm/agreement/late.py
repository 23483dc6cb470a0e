"""A comparison on an accelerator, whose verdict the host reads when it is there."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from ringattn_nn.comm.agreement import reports
from ringattn_nn.comm.agreement.reports import CHECKSUM_BYTES, TEXT_BYTES
from ringattn_nn.comm.grid import Grid
from ringattn_nn.comm.watchdog import WATCHDOG, Watch, end_process

# After a mismatch: for the other ranks to read theirs before their connections go, and for the program to notice.
SECONDS_BEFORE_ABORT, SECONDS_TO_NOTICE = 1.0, 20.0
_MOST_RECORDS_KEPT = 1024


class GatherStream:
    """Gathers the ranks' records on a stream of its own, so that the compute stream waits for no other rank."""

    def __init__(self, grid: Grid, device: torch.device) -> None:
        self.grid, self.device, runtime = grid, device, torch.get_device_module(device)
        self._stream = runtime.Stream(priority=-1) if device.type == "cpu" else runtime.Stream(device, -1)
        # These do the same with a third of the Python, from torch 2.6.
        generic = device.type != "cpu" and hasattr(torch, "accelerator")
        self._streams = torch.accelerator if generic else runtime
        self._new_event = functools.partial(torch.Event, device) if generic else runtime.Event
        self._posted = self._new_event()
        self._uploaded: dict[tuple[bytes, bool], Tensor] = {}
        self._aborting, self._aborted = threading.Lock(), False

    def post(self, report: bytes, waits: bool, checksums: Sequence[Tensor], label: str) -> Verdict:
        """Start the gather behind the work that is queued so far. `waits` tells the others that this rank does."""
        streams, stream = self._streams, self._stream
        caller, arrival = streams.current_stream(self.device.index), self._new_event()
        # Without this the gather's kernel would start early, and hold a multiprocessor while it waits.
        self._posted.record(caller)
        self._posted.wait(stream)
        streams.set_stream(stream)
        try:
            mine = self._upload(report, waits)
            if checksums:
                checksums = [checksum.to(self.device, non_blocking=True) for checksum in checksums]
                mine = torch.cat([mine[:TEXT_BYTES], *checksums, mine[TEXT_BYTES + len(checksums) * CHECKSUM_BYTES :]])
            records = self.grid.all_gather(mine, label).to("cpu", non_blocking=True)  # into pinned memory
            arrival.record(stream)
        finally:
            streams.set_stream(caller)
        verdict = Verdict(self, records, arrival, checksums)
        WATCHDOG.add(Watch(has_ended=verdict.poll, device=self.device))
        return verdict

    def abort(self) -> None:
        """Messages of different sizes were posted, on which the device would wait for ever."""
        with self._aborting:
            if not self._aborted:
                time.sleep(SECONDS_BEFORE_ABORT)
                self.grid.abort()
                self._aborted = True

    def _upload(self, report: bytes, waits: bool) -> Tensor:
        if (record := self._uploaded.get((report, waits))) is None:
            if len(self._uploaded) >= _MOST_RECORDS_KEPT:
                self._uploaded.clear()
            on_host = torch.frombuffer(reports.record_of(report, waits), dtype=torch.uint8)
            record = self._uploaded[report, waits] = on_host.to(self.device, non_blocking=True)
        return record


class Verdict:
    """The outcome of one comparison, which is there once `arrival` has happened."""

    def __init__(
        self, stream: GatherStream, records: Tensor, arrival: torch.Event, checksums: Sequence[Tensor]
    ) -> None:
        self.stream, self.arrival, self._records = stream, arrival, records  # `[ranks, RECORD_BYTES]`, on the host
        self._checksums = checksums  # kept alive, since another stream reads them
        self.taken = False  # by the program, which raises the error if there is one

    def take(self) -> list[bytes]:
        """Once it has arrived: all ranks' records, or none if they are alike."""
        self.taken = True
        return self._read()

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
        records = self._records.numpy()
        return [] if records.tobytes() == records[0].tobytes() * len(records) else [row.tobytes() for row in records]
