"""One exchange from posting to waiting, with its time limit and its error message."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.comm.errors import CommunicationError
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


class Purpose(NamedTuple):
    operation: str
    label: str
    peers: Sequence[int]


class Exchange:
    def __init__(
        self, route: Route, purpose: Purpose, tensors: Sequence[Tensor], post: Callable[[], list[Request]]
    ) -> None:
        self._route, self._purpose, self._tensors = route, purpose, tensors
        self._requests: list[Request] = []
        self._watch = self._start_watch()
        try:
            self._requests = requests = post()
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            peer = error.peer if isinstance(error, PeerLost) else None
            raise CommunicationError(self._explain(str(error), peer)) from error
        finally:
            self._stop_watch()
        self._watch = self._start_watch(lambda: all(request.work.is_completed() for request in requests))

    def wait(self) -> None:
        if not self._requests:
            return
        self._stop_watch()
        self._watch = self._start_watch()
        try:
            self._wait_for_requests()
            device = self._tensors[0].device
            if self._watch and device.type != "cpu":
                # An event, unlike the library's handle, keeps no tensor alive while the device catches up.
                self._start_watch(torch.get_device_module(device).current_stream(device).record_event().query)
        finally:
            self._stop_watch()
            self._requests, self._tensors = [], ()

    def _wait_for_requests(self) -> None:
        timeout, start = self._route.timeout, time.monotonic()
        for work, peer in self._requests:
            try:
                if timeout is not None and self._route.wire.waits_on_host:
                    work.wait(timedelta(seconds=max(start + timeout - time.monotonic(), SHORTEST_WAIT_SECONDS)))
                else:
                    work.wait()
            except RuntimeError as error:
                timed_out = timeout is not None and "timed out" in str(error).lower()
                cause = f"no answer within {timeout:g} s" if timed_out else str(error)
                raise CommunicationError(self._explain(cause, peer)) from error

    def _start_watch(self, has_ended: Callable[[], bool] = lambda: False) -> Watch | None:
        wire, _, _, timeout = self._route
        if timeout is None or wire.waits_on_host or _is_capturing(self._tensors[0]):
            return None
        has_ended = partial(_ask_on, self._tensors[0].device, has_ended)
        return WATCHDOG.add(Watch(timeout, self._explain, wire.has_failed, has_ended))

    def _stop_watch(self) -> None:
        if self._watch:
            self._watch.cancel()
            self._watch = None

    def _explain(self, cause: str, peer: int | None = None) -> str:
        wire, rank, names, _ = self._route
        operation, label, peers = self._purpose
        suspects = sorted({names[other] for other in (peers if peer is None else [peer]) if other != rank})
        return (
            f"{label}: the {operation} over {wire.backend} failed on rank {names[rank]}, waiting for "
            f"{_one_of(suspects)}: {cause.strip().rstrip('.')}. That rank has died, has stalled, is making another "
            "call, or is itself waiting for such a rank."
        )


def _ask_on(device: torch.device, question: Callable[[], bool]) -> bool:
    """A new thread starts on device 0, where a query would make every rank open a context."""
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    return question()


def _is_capturing(tensor: Tensor) -> bool:
    """Work that is being recorded into a CUDA graph does not run, so it cannot be timed."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _one_of(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    shown = ranks if len(ranks) <= MOST_PEERS_NAMED else [*ranks[:2], "...", ranks[-1]]
    return f"one of ranks {', '.join(map(str, shown))}"
