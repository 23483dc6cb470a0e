"""Comparing a call across the group."""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeVar
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from ringattn_nn import upstream
from ringattn_nn.comm.agreement import reports
from ringattn_nn.comm.agreement.late import GatherStream, Verdict
from ringattn_nn.comm.agreement.reports import report_of
from ringattn_nn.comm.agreement.threads import ThreadMarks
from ringattn_nn.comm.errors import RankMismatchError
from ringattn_nn.comm.grid import Grid
from ringattn_nn.comm.pending import is_capturing
from ringattn_nn.modes import unobserved

_Answer = TypeVar("_Answer")
_MOST_CALLS_REMEMBERED = 1024
COMPARING = "comparing the arguments"  # how the label of a comparison's exchange begins


class _History:
    """What the ranks of a grid have been through together, under any config."""

    def __init__(self, threads: ThreadMarks | None) -> None:
        self.turn, self.threads, self.calls = threading.RLock(), threads, 0
        self.accelerator: torch.device | None = None
        self.open: deque[Verdict] = deque()
        self.settling: Callable[[], object] = lambda: None
        self.decisions: dict[object, Any] = {}


# By ring and Ulysses group, since ranks that use different configs over the same groups must still meet.
_histories: WeakKeyDictionary[object, WeakKeyDictionary[object, _History]] = WeakKeyDictionary()


class Agreement:
    """The comparisons of one config.

    They run on the host, before any tensor moves, until the ranks have agreed on a call with tensors on an accelerator.
    From then on they run there, and the host waits only for a call that is new to this rank.
    """

    def __init__(self, grid: Grid, groups: tuple[object, object] | None) -> None:
        """`groups` is None for a custom transport, whose ranks might be threads."""
        self.grid, self._history = grid, _History(None)
        if groups is not None:
            ring, ulysses = (Grid if group is None else group for group in groups)  # None takes no weak reference
            self._history = _histories.setdefault(ring, WeakKeyDictionary()).setdefault(
                ulysses, _History(ThreadMarks())
            )
        self.turn = self._history.turn  # held from a comparison to the end of the call's exchanges
        self.agreed: set[tuple[str, bytes]] = set()  # the calls of `agree` that are no longer new
        self._stream: GatherStream | None = None

    @property
    def calls(self) -> int:
        """How many comparisons these ranks have made."""
        return self._history.calls

    @unobserved
    def compare(
        self,
        operation: str,
        report: bytes,
        device: torch.device | None = None,
        tensors: Sequence[Tensor] = (),
        may_be_late: bool = False,
    ) -> None:
        """Raise `RankMismatchError` on all ranks if their reports differ.

        Args:
            operation: the call's name, for the message.
            report: from `report_of`. It must name the type of `device`.
            device: that of the call's tensors.
            tensors: small ones to compare by value. The report has a `CHECKSUM` for each.
            may_be_late: this rank has made such a call before, so on an accelerator it need not wait for the verdict.
        """
        history = self._history
        if device is not None and is_capturing(device):
            return
        self.settle(wait=False)
        history.calls += 1
        late = may_be_late and device is not None and device == history.accelerator
        mark = b"" if history.threads is None else history.threads.of_this_thread()
        heading, label = _heading(operation, upstream.is_in_backward())
        report = heading + mark + report
        checksums = [*map(reports.checksum, tensors)]
        if history.accelerator is None:
            self._compare_on_host(reports.record_of(report, waits=True), checksums, label)
            if device is not None and device.type != "cpu" and self.grid.carries(device):
                history.accelerator = device
            return
        self._stream = self._stream or GatherStream(self.grid, history.accelerator)
        with self.grid.guard(label):
            history.open.append(self._stream.post(report, not late, checksums, label))
        if late:
            self._settle_after_backward()
        else:
            self.settle()

    def once(self, question: object, decide: Callable[[], _Answer]) -> _Answer:
        """For a decision that takes an exchange, which no rank may repeat alone."""
        if question not in self._history.decisions:
            self._history.decisions[question] = decide()
        return self._history.decisions[question]

    def fail(self, operation: str, error: Exception) -> NoReturn:
        """Raise this rank's error on all ranks."""
        try:
            self.compare(operation, report_of({reports.ERROR: f"{type(error).__name__}: {error}"}))
        except RankMismatchError as mismatch:
            raise mismatch from error
        raise error

    def settle(self, wait: bool = True) -> None:
        """Take the verdicts: all of them, or those that are there."""
        history = self._history
        self.grid.check()
        while history.open:
            verdict = history.open[0]
            if wait:
                verdict.arrival.synchronize()
            elif not verdict.arrival.query():
                return
            if records := history.open.popleft().take():
                self._judge(records, verdict.stream.abort)

    def _judge(self, records: Sequence[bytes], abort: Callable[[], None]) -> None:
        if (message := reports.differences(records)) is None:
            return
        if not reports.all_waited(records):
            self.grid.lose(RankMismatchError, f"{message}. Tensors had already moved")
            abort()
        elif reports.are_out_of_step(records):
            self.grid.lose(RankMismatchError, f"{message}. The ranks are out of step, and would mix their batches")
        self.grid.check()
        raise RankMismatchError(message)

    def _compare_on_host(self, record: bytearray, checksums: Sequence[Tensor], label: str) -> None:
        joined = b"".join(bytes(checksum.tolist()) for checksum in checksums)
        record[reports.TEXT_BYTES : reports.TEXT_BYTES + len(joined)] = joined
        with self.grid.guard(label):
            records = self.grid.all_gather_bytes(bytes(record), label)
        self._judge(records, self.grid.abort)

    def _settle_after_backward(self) -> None:
        """Once, however backward passes nest: the outermost holds the callback for as long as it runs."""
        if self._history.settling() is None and upstream.is_in_backward():

            def settle() -> None:
                self._history.settling = lambda: None
                with self.turn:
                    self.settle()

            self._history.settling = ref(settle)
            upstream.call_after_backward(settle)


@functools.cache
def _heading(operation: str, in_backward: bool) -> tuple[bytes, str]:
    """The report's first fields, and the label, in whose brackets ranks in different operations may differ."""
    fields = {"operation": operation, reports.PASS: "backward" if in_backward else "forward"}
    return report_of(fields), f"{COMPARING} (of {operation})"


class _Config(Protocol):
    @property
    def agreement(self) -> Agreement | None: ...


def agree(
    config: _Config, operation: str, describe: Callable[[], Mapping[str, object]], on: Tensor | None = None
) -> None:
    """Run `describe`, which checks this rank's arguments, and compare its fields or its error across the group.

    `on` is the tensor of a call that every layer or token makes. If it is on an accelerator, the host waits only
    for a call that is new.
    """
    if (agreement := config.agreement) is None:
        describe()
        return
    with agreement.turn:
        try:
            fields = {**describe()}
            device = None if on is None else on.device
        except Exception as error:
            agreement.fail(operation, error)
        if device is None:
            agreement.compare(operation, report_of(fields))
        elif device.type != "meta":
            report = report_of(fields | {"device type": device.type})
            agreement.compare(operation, report, device, may_be_late=(operation, report) in agreement.agreed)
            if len(agreement.agreed) >= _MOST_CALLS_REMEMBERED:
                agreement.agreed.clear()
            agreement.agreed.add((operation, report))


def wants_gradient(*tensors: Tensor | None) -> bool:
    """Whether this rank will run the backward pass, in which the others would wait for it."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
