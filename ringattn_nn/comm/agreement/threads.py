"""Telling apart threads that share a config, whose calls the ranks might make in different orders."""

from __future__ import annotations

import re
import threading
from weakref import WeakKeyDictionary

from ringattn_nn.comm.agreement.reports import THREAD, report_of

_NUMBER = re.compile(r"\d+")


class ThreadMarks:
    """A thread is known by its name and its place among its like: the numbers in names differ from rank to rank.

    A rank gives no mark until it has two threads that could be confused, so that a lone worker on one rank, such as a
    server's, may stand in for the main thread of the others.
    """

    def __init__(self) -> None:
        self._marks: WeakKeyDictionary[threading.Thread, bytes] = WeakKeyDictionary()
        self._several = False

    def of_this_thread(self) -> bytes:
        """A field for the report, or nothing."""
        thread = threading.current_thread()
        if thread not in self._marks:
            if isinstance(thread, threading._DummyThread):  # as autograd's are
                return b""
            self._mark(thread)
        return self._marks[thread] if self._several else b""

    def _mark(self, thread: threading.Thread) -> None:
        kind = _NUMBER.sub("N", thread.name)
        alike = [other for other in threading.enumerate() if _NUMBER.sub("N", other.name) == kind]
        alike.sort(key=lambda other: [int(number) for number in _NUMBER.findall(other.name)])
        for place, other in enumerate(alike):  # all at once, so that a place does not change when another thread ends
            self._marks.setdefault(other, report_of({THREAD: f"{kind}, number {place + 1} of its kind,"}))
        self._several |= sum(other.is_alive() for other in self._marks) > 1
