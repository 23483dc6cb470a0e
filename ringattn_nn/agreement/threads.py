"""Telling apart threads that share a config, whose calls the ranks might make in different orders."""

from __future__ import annotations

import re
import threading
from weakref import WeakKeyDictionary

from ringattn_nn.agreement.reports import report_of

_NUMBER = re.compile(r"\d+")


class ThreadMarks:
    """A thread is known by its name and its place among its like: the numbers in names differ from rank to rank."""

    def __init__(self) -> None:
        self._marks: WeakKeyDictionary[threading.Thread, bytes] = WeakKeyDictionary()

    def of_this_thread(self) -> bytes:
        thread = threading.current_thread()
        if thread not in self._marks:
            self._mark(thread)
        return self._marks[thread]

    def _mark(self, thread: threading.Thread) -> None:
        if thread is threading.main_thread() or isinstance(thread, threading._DummyThread):  # as autograd's are
            self._marks[thread] = b""
            return
        kind = _NUMBER.sub("N", thread.name)
        alike = [each for each in threading.enumerate() if _NUMBER.sub("N", each.name) == kind]
        alike.sort(key=lambda each: [int(number) for number in _NUMBER.findall(each.name)])
        for place, each in enumerate(alike):  # all at once, so that a place does not change when another thread ends
            self._marks.setdefault(each, report_of({"the calling thread": f"{kind}, number {place + 1} of its kind,"}))
