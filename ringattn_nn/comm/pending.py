"""One exchange from posting to waiting, with its time limit and its error message."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.comm.errors import CommunicationError
from ringattn_nn.comm.health import GroupHealth
from ringattn_nn.comm.watchdog import WATCHDOG, Watch
from ringattn_nn.comm.wire import PeerLost, Request, Wire

SHORTEST_WAIT_SECONDS = 0.001  # to torch, 0 means no limit
MOST_PEERS_NAMED = 8


class Route(NamedTuple):
    """How this rank reaches its group from one kind of device."""

    wire: Wire
    rank: int
    rank_names: Sequence[int]  # the number by which the user knows each rank of the group
    timeout: float | None
    health: GroupHealth


class Purpose(NamedTuple):
    """What an exchange is for, and with whom, for its error message."""

    operation: str
    label: str
    peers: Sequence[int]


class PendingWork:
    """Calls `post` at once, and holds `tensors` until the wait. Failures are raised as `CommunicationError`."""

    def __init__(
        self, route: Route, purpose: Purpose, tensors: Sequence[Tensor], post: Callable[[], list[Request]]
    ) -> None:
        self._route, self._tensors, self._status = route, tensors, _Status(route, purpose)
        self._requests: list[Request] = []
        self._watch = None if route.wire.waits_on_host else self._start_watch()
        try:
            self._requests = requests = post()
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            self._status.peer = error.peer if isinstance(error, PeerLost) else None
            raise CommunicationError(self._status.explain(str(error))) from error
        finally:
            self.stop_watch()
        route.health.posted += 1
        route.health.under_way[self] = None
        if not route.wire.waits_on_host:
            self._watch = self._start_watch(lambda: all(request.work.is_completed() for request in requests))

    def wait(self) -> None:
        """See `Pending.wait`."""
        self._route.health.under_way.pop(self, None)
        if not self._requests:
            return self.stop_watch()
        self.stop_watch()
        self._watch = self._start_watch()
        try:
            self._wait_for_requests()
            device = self._tensors[0].device
            if self._watch and device.type != "cpu":
                # An event, unlike the library's handle, keeps no tensor alive while the device catches up.
                self._start_watch(torch.get_device_module(device).current_stream(device).record_event().query)
        finally:
            self.stop_watch()
            self._requests, self._tensors = [], ()

    def _wait_for_requests(self) -> None:
        timeout, start = self._route.timeout, time.monotonic()
        for work, peer in self._requests:
            self._status.peer = peer
            try:
                if timeout is not None and self._route.wire.waits_on_host:
                    work.wait(timedelta(seconds=max(start + timeout - time.monotonic(), SHORTEST_WAIT_SECONDS)))
                else:
                    work.wait()
            except RuntimeError as error:
                timed_out = timeout is not None and "timed out" in str(error).lower()
                cause = f"no answer within {timeout:g} s" if timed_out else str(error)
                raise CommunicationError(self._status.explain(cause)) from error
        self._status.peer = None

    def _start_watch(self, has_ended: Callable[[], bool] = lambda: False) -> Watch | None:
        wire, status, device = self._route.wire, self._status, self._tensors[0].device
        if is_capturing(device):
            return None
        timeout = None if wire.waits_on_host else self._route.timeout
        watch = Watch(timeout, status.explain, wire.has_failed, has_ended, status.describe, device)
        if not wire.waits_on_host:  # or else the wait itself raises, when the other rank closes its connections
            watch.reported_loss = self._route.health.reported_loss
        return WATCHDOG.add(watch)

    def stop_watch(self) -> None:
        """Have the watchdog stop keeping its time."""
        if watch := self._watch:
            watch.cancel()
            self._watch = None


class _Status:
    """What an exchange waits for. It is apart so that a watch keeps no tensor alive."""

    _WHY = "That rank has died, failed or stalled, is making another call, or is itself waiting for such a rank."

    def __init__(self, route: Route, purpose: Purpose) -> None:
        self._route, self._purpose = route, purpose
        self.peer: int | None = None

    def explain(self, cause: str) -> str:
        wire, rank, names, *_ = self._route
        operation, label, _ = self._purpose
        return (
            f"{label}: the {operation} over {wire.backend} failed on rank {names[rank]}, waiting for "
            f"{self._suspects()}: {cause.strip().rstrip('.')}. {self._WHY}"
        )

    def describe(self) -> str:
        wire, rank, names, *_ = self._route
        operation, label, _ = self._purpose
        return (
            f"rank {names[rank]} is still waiting for {self._suspects()} in {label}, the {operation} over "
            f"{wire.backend}. That is harmless if that rank is only busy, say with saving or compiling."
        )

    def _suspects(self) -> str:
        _, rank, names, *_ = self._route
        peers = self._purpose.peers if self.peer is None else [self.peer]
        return _one_of(sorted({names[other] for other in peers if other != rank}))


def is_capturing(device: torch.device) -> bool:
    """Work that is being recorded into a CUDA graph does not run, so it can be neither timed nor waited for."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _one_of(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    shown = ranks if len(ranks) <= MOST_PEERS_NAMED else [*ranks[:2], "...", ranks[-1]]
    return f"one of ranks {', '.join(map(str, shown))}"
