"""A wire that costs nothing and a kernel that costs nothing, to time each without the other."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.backends.contract import BackwardPass, Block, OutAndLse, ScoreParams, nothing_seen
from ringattn_nn.backends.tiled import TorchBackend
from ringattn_nn.comm.transport import Done, Pending, Transport


class _Arrival(NamedTuple):
    wait: Callable[[], None]


class Replay(Transport):
    """One rank of a group whose other ranks all hold the same data: what it sends comes back."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.forward_delay = self.backward_delay = 0.0  # seconds per message

    def shift(self, send: Tensor, receive: Tensor, distance: int, label: str) -> Pending:
        delay = self.forward_delay if distance > 0 else self.backward_delay
        pause = _start_pause(delay, send.device, send.dtype) if delay else None

        def arrive() -> None:
            if pause:
                pause()
            send.data, receive.data = receive.data, send.data  # what went may be overwritten, so no copy is needed

        return _Arrival(arrive)

    def all_to_all(
        self, send: Tensor, send_counts: Sequence[int], receive: Tensor, receive_counts: Sequence[int], label: str
    ) -> Pending:
        own = send.split(list(send_counts))[self.rank]
        for piece in receive.split(list(receive_counts)):
            common = min(len(piece), len(own))
            piece[:common], piece[common:] = own[:common], 0
        return Done()

    def all_gather(self, tensor: Tensor, label: str) -> Tensor:
        return torch.stack([tensor] * self.size)

    def all_reduce(self, tensor: Tensor, label: str) -> None:
        tensor *= self.size

    def all_gather_bytes(self, message: bytes, label: str) -> list[bytes]:
        return [message] * self.size


@functools.cache
def _wire(device: torch.device, dtype: torch.dtype) -> torch.cuda.Stream:
    """A stream for each kind of message, so that the delays of keys and of gradients run side by side."""
    return torch.cuda.Stream(device, priority=-1)


def _start_pause(seconds: float, device: torch.device, dtype: torch.dtype) -> Callable[[], None]:
    """Start a clock when the work queued so far has run. The result waits for it, as a transport would."""
    if device.type == "cuda":
        compute, wire = torch.cuda.current_stream(device), _wire(device, dtype)
        wire.wait_stream(compute)
        with torch.cuda.stream(wire):
            torch.cuda._sleep(int(seconds * torch.cuda.get_device_properties(device).clock_rate * 1e3))
        arrival = wire.record_event()
        return lambda: compute.wait_event(arrival)
    if device.type != "cpu":
        raise ValueError(f"messages can be delayed on cpu and cuda, not on {device.type}")
    due = time.perf_counter() + seconds
    return lambda: time.sleep(max(0.0, due - time.perf_counter()))


class IdleBackend(TorchBackend):
    """Computes nothing, so that a pass is its exchanges alone."""

    name = "idle"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
    ) -> OutAndLse:
        return so_far or nothing_seen(q, None, q.dtype)

    def backward(
        self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, deterministic: bool
    ) -> BackwardPass:
        return _IdleBackward(q)


class _IdleBackward(BackwardPass):
    def __init__(self, q: Tensor) -> None:
        self._q = q

    def add_block(self, k: Tensor, v: Tensor, block: Block, dk: Tensor, dv: Tensor, accumulate: bool = False) -> None:
        pass

    def finish(self) -> Tensor:
        return self._q.new_empty(self._q.shape)
