"""Whether a group can still be used, and how a rank that fails between two messages tells the others.

That news goes through the group's store, since the other ranks may be stuck in the communication library.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Protocol

import torch.distributed as dist

SECONDS_BETWEEN_QUERIES = 1.0
_LOSS = "ringattn_nn/loss"


class _UnderWay(Protocol):
    def wait(self) -> None: ...
    def stop_watch(self) -> None: ...


class GroupHealth:
    """One for each group, whatever the config. Without a `store`, ranks cannot tell each other anything."""

    def __init__(self, store: dist.Store | None = None, rank: int = 0, size: int = 1) -> None:
        self._store, self._rank, self._size = store, rank, size
        self.loss: tuple[type[Exception], str] | None = None  # what every further use raises
        self.warmed_up: set[str] = set()  # the device types on which it has made its first collective
        self.posted = 0  # exchanges so far: the same on ranks that are at the same place
        self.under_way: dict[_UnderWay, None] = {}  # in the order of posting
        self._reported_loss: str | None = None
        self._next_query = 0.0

    def check(self) -> None:
        """Raise if the group is lost."""
        if self.loss is not None:
            error, message = self.loss
            raise error(message)

    def report_stop(self) -> None:
        """Say that this rank has stopped in the middle of a call."""
        if self._store is not None:
            self._store.set(self._stop_of(self._rank), "")

    def all_stop_here(self, deadline: float) -> bool:
        """Whether, by that time, all ranks have stopped after the same exchange. Then every message has its match."""
        stops = [self._stop_of(rank) for rank in range(self._size)]
        while self._store is not None and not self._store.check(stops):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return self._store is not None

    def resume(self) -> None:
        """End the exchanges of a call that all ranks left at the same place."""
        self.posted += 1  # so that another stop has another key
        for pending in list(self.under_way):
            pending.wait()

    def report_loss(self, cause: str) -> None:
        """For the watchdogs of the other ranks."""
        if self._store is not None:
            with contextlib.suppress(RuntimeError):  # the store's own rank may be gone
                self._store.set(_LOSS, cause)

    def forget_reported_loss(self) -> None:
        """A job that torchrun starts again may find the store of the one before."""
        if self._store is not None:
            self._store.delete_key(_LOSS)

    def reported_loss(self) -> str | None:
        """What another rank has reported, as far as is known. Never waits: the store's own rank may have stalled."""
        if self._store is not None and self.warmed_up and time.monotonic() > self._next_query:
            self._next_query = float("inf")
            threading.Thread(target=self._query, args=(self._store,), name="ringattn-store", daemon=True).start()
        return None if self.loss else self._reported_loss  # a rank that knows already goes on living

    def _query(self, store: dist.Store) -> None:
        with contextlib.suppress(RuntimeError):
            if store.check([_LOSS]):
                self._reported_loss = store.get(_LOSS).decode()
            self._next_query = time.monotonic() + SECONDS_BETWEEN_QUERIES

    def _stop_of(self, rank: int) -> str:
        return f"ringattn_nn/stopped after {self.posted}/{rank}"
