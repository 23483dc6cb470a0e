"""Wires over a `torch.distributed` process group, one for each backend's ordering rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ringattn_nn.comm.wire import Message, Request, Wire


class BatchedWire(Wire):
    """xccl, and any backend that runs a batch's sends and receives together."""

    def __init__(self, group: dist.ProcessGroup, backend: str) -> None:
        self.group, self.backend = group, backend
        self.world_ranks = dist.get_process_group_ranks(group)
        self.chains_all_to_all = backend == "xccl" and torch.__version__ >= "2.11"
        # oneCCL's sends are reported to hang, so they are avoided while its all-to-all is not made of them too.
        self.shifts_by_collective = backend in ("ccl", "xccl") and not self.chains_all_to_all

    def send_and_receive(self, send: Message, receive: Message, label: str) -> list[Request]:
        # xccl needs every send listed before any receive.
        batch = [
            dist.P2POp(operation, message.tensor, self.world_ranks[message.peer], self.group)
            for operation, message in ((dist.isend, send), (dist.irecv, receive))
            if message.tensor.numel()
        ]
        return [Request(work) for work in dist.batch_isend_irecv(batch)]

    def all_to_all(
        self, send: Tensor, send_counts: Sequence[int], receive: Tensor, receive_counts: Sequence[int], label: str
    ) -> list[Request]:
        work = dist.all_to_all_single(receive, send, list(receive_counts), list(send_counts), self.group, async_op=True)
        return [Request(work)]

    def even_all_to_all(self, send: Tensor, receive: Tensor, size: int, label: str) -> list[Request]:
        # With counts, oneCCL would take the algorithm that is safe for empty pieces, which stages through the host.
        return [Request(dist.all_to_all_single(receive, send, group=self.group, async_op=True))]

    def all_gather(self, send: Tensor, receive: Tensor, label: str) -> list[Request]:
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13
        return [Request(gather(receive, send, self.group, async_op=True))]

    def all_reduce_rounds(self, tensor: Tensor, label: str) -> list[Callable[[], list[Request]]]:
        return [lambda: [Request(dist.all_reduce(tensor, group=self.group, async_op=True))]]


class CclWire(BatchedWire):
    """The older oneCCL bindings, which run operations one by one: a send blocks until it is matched."""

    why_no_sends = "ccl cannot send CPU tensors"

    def send_and_receive(self, send: Message, receive: Message, label: str) -> list[Request]:
        operations = [(self.group.send, send), (self.group.recv, receive)]
        if not _sends_first(self.group.rank(), send.peer, self.group.size()):
            operations.reverse()
        return [
            Request(operation([message.tensor], message.peer, 0), message.peer)
            for operation, message in operations
            if message.tensor.numel()
        ]


def _sends_first(rank: int, destination: int, size: int) -> bool:
    """True for every other rank along a shift's cycle. A rank's own parity would deadlock at even distances."""
    distance = (destination - rank) % size
    cycles = math.gcd(distance, size)
    length = size // cycles
    place_in_cycle = rank // cycles * pow(distance // cycles, -1, length) % length
    return place_in_cycle % 2 == 0
