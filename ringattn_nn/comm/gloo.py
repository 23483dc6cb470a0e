"""gloo, with every operation made of sends and receives.

Its collectives would move the same bytes, but cannot say which peer is missing, and one that is given up keeps a
thread blocked, and so the process alive, until the group's own timeout.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from ringattn_nn.comm.wire import Message, PeerLost, Request, Wire

LARGEST_TAG = 2**31 - 1


class GlooWire(Wire):
    """Each message has a handle of its own, on which the host waits."""

    backend = "gloo"
    waits_on_host = True
    needs_warm_up = False

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._rank, self._size = group, group.rank(), group.size()

    def send_and_receive(self, send: Message, receive: Message, label: str) -> list[Request]:
        return self._post([send], [receive], label)

    def all_to_all(
        self, send: Tensor, send_counts: Sequence[int], receive: Tensor, receive_counts: Sequence[int], label: str
    ) -> list[Request]:
        return self._swap(send.split(list(send_counts)), receive.split(list(receive_counts)), label)

    def all_gather(self, send: Tensor, receive: Tensor, label: str) -> list[Request]:
        return self._swap([send] * self._size, receive.tensor_split(self._size), label)

    def all_reduce_rounds(self, tensor: Tensor, label: str) -> list[Callable[[], list[Request]]]:
        # Each rank sums one piece and hands it to the others, so all of them end with the same bits.
        pieces = tensor.tensor_split(self._size)
        terms = tensor.new_empty((self._size, len(pieces[self._rank])))
        return [
            lambda: self._swap(pieces, terms.unbind(), label),
            lambda: self._swap([terms.sum(0, dtype=tensor.dtype)] * self._size, pieces, label),
        ]

    def abort(self) -> None:
        """gloo has no call for it, but closes its connections when a wait times out. The other ranks then raise."""
        for peer in {*range(self._size)} - {self._rank}:
            with contextlib.suppress(RuntimeError):
                self._group.recv([torch.empty(1, device="cpu")], peer, LARGEST_TAG).wait(timedelta(milliseconds=1))

    def _swap(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], label: str) -> list[Request]:
        peers = [(self._rank + distance) % self._size for distance in range(1, self._size)]
        sends = [Message(outgoing[peer], peer) for peer in peers]
        receives = [Message(incoming[peer], peer) for peer in peers]
        requests = self._post(sends, receives, label)
        incoming[self._rank].copy_(outgoing[self._rank])
        return requests

    def _post(self, sends: list[Message], receives: list[Message], label: str) -> list[Request]:
        requests = []
        for operation, messages in ((self._group.recv, receives), (self._group.send, sends)):
            for tensor, peer in messages:
                if tensor.numel():
                    try:
                        requests.append(Request(operation([tensor], peer, _tag(tensor, label)), peer))
                    except RuntimeError as error:
                        raise PeerLost(peer, error) from error
        return requests


class GlooCollectivesWire(GlooWire):
    """gloo's own all-to-all, for a ring of collectives only."""

    def __init__(self, group: dist.ProcessGroup, timeout: float | None) -> None:
        super().__init__(group)
        self._timeout = timeout

    def all_to_all(
        self, send: Tensor, send_counts: Sequence[int], receive: Tensor, receive_counts: Sequence[int], label: str
    ) -> list[Request]:
        options = dist.AllToAllOptions()
        if self._timeout is not None:
            options.timeout = timedelta(seconds=self._timeout)
        return [Request(self._group.alltoall_base(receive, send, list(receive_counts), list(send_counts), options))]


def _tag(tensor: Tensor, label: str) -> int:
    """Ranks that are out of step then time out. Under one tag they would read each other's bytes, or abort."""
    step, _, _remark = label.partition(" (")
    return zlib.crc32(f"{step} {tensor.dtype} {tensor.numel()}".encode()) & LARGEST_TAG
