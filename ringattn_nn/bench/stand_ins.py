"""Ranks that are not there and a kernel that costs nothing, to time each side without the other."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from ringattn_nn.backends.contract import BackwardPass, Block, OutAndLse, ScoreParams, nothing_seen
from ringattn_nn.backends.tiled import TorchBackend
from ringattn_nn.bench.link import Link
from ringattn_nn.comm.agreement.comparison import COMPARING
from ringattn_nn.comm.transport import Deferred, Done, Pending, Transport

_NOISE_PERIOD = 65537


class Replay(Transport):
    """One rank of a group whose other ranks all hold the same data. Without a link, messages take no time.

    A shift hands back what was sent. An all-to-all delivers the next of `incoming`, and noise when there is none.
    Without `copies` the receiver gets the noise's own memory, which takes no time but hides the buffer from a meter.
    """

    def __init__(self, rank: int, size: int, link: Link | None = None, copies: bool = True) -> None:
        self.rank, self.size, self.link, self.copies = rank, size, link, copies
        self.incoming: deque[Tensor] = deque()
        self._noise: dict[tuple[torch.dtype, int], Tensor] = {}

    def shift(self, send: Tensor, receive: Tensor, distance: int, label: str) -> Pending:
        sizes = [send.nbytes * (ahead == distance % self.size) for ahead in range(1, self.size)]
        under_way = self.link and self.link.carry(sizes, sizes)

        def arrive() -> None:
            if under_way:
                under_way()
            send.data, receive.data = receive.data, send.data  # what went may be overwritten, so no copy is needed

        return Deferred(arrive)

    def all_to_all(
        self, send: Tensor, send_counts: Sequence[int], receive: Tensor, receive_counts: Sequence[int], label: str
    ) -> Pending:
        if self.incoming:
            receive.copy_(self.incoming.popleft())
        elif not self.copies and receive._base is None:
            receive.data = self._noise_for(receive)
        else:
            receive.copy_(self._noise_for(receive))
        if self.link is None:
            return Done()
        distances, width = range(1, self.size), send.itemsize
        sends = [send_counts[(self.rank + distance) % self.size] * width for distance in distances]
        receives = [receive_counts[self.rank - distance] * width for distance in distances]
        return Deferred(self.link.carry(sends, receives))

    def all_gather(self, tensor: Tensor, label: str) -> Tensor:
        is_record, size = label.startswith(COMPARING), tensor.nbytes * (self.size - 1)
        if self.link is not None and is_record:
            self.link.carry_unnoticed(size)
        elif self.link is not None:
            self.link.carry(*[[tensor.nbytes] * (self.size - 1)] * 2)()
        return tensor.expand(self.size, *tensor.shape).clone(memory_format=torch.contiguous_format)

    def all_reduce(self, tensor: Tensor, label: str) -> None:
        tensor *= self.size

    def all_gather_bytes(self, message: bytes, label: str) -> list[bytes]:
        return [message] * self.size

    def is_within_node(self) -> bool:
        return self.link is not None and self.link.within_node

    def _noise_for(self, like: Tensor) -> Tensor:
        """Not zeros or stale memory, on which a GPU draws less power and so runs faster."""
        dtype, size = key = like.dtype, like.numel()
        if key not in self._noise:
            longer = [noise for (kind, length), noise in self._noise.items() if kind == dtype and length > size]
            if not longer:
                generator = torch.Generator(like.device).manual_seed(0)
                piece = torch.randn(_NOISE_PERIOD, generator=generator, device=like.device).to(dtype)
                longer = [piece.repeat(-(-size // _NOISE_PERIOD))]
            self._noise[key] = longer[0][:size]
        return self._noise[key]


class Eavesdropper(Replay):
    """Another rank of `listener`'s group. It notes what it would send to that rank in each all-to-all."""

    def __init__(self, rank: int, listener: Replay) -> None:
        super().__init__(rank, listener.size)
        self.listener = listener
        self.heard: list[Tensor] = []

    def all_to_all(
        self, send: Tensor, send_counts: Sequence[int], receive: Tensor, receive_counts: Sequence[int], label: str
    ) -> Pending:
        self.heard.append(send.split(list(send_counts))[self.listener.rank].clone())
        return Done()

    def is_within_node(self) -> bool:
        return self.listener.is_within_node()


class IdleBackend(TorchBackend):
    """Computes nothing, so that a pass is its exchanges alone."""

    name = "idle"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
    ) -> OutAndLse:
        return so_far or nothing_seen(q, None, q.dtype, v.shape[3])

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
