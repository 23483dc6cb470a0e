"""A wire over a torchcomms communicator."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ringattn_nn.comm.wire import Message, Request, Wire


def is_communicator(group: object) -> bool:
    """Whoever made a communicator has imported torchcomms, so this package never does."""
    return isinstance(group, getattr(sys.modules.get("torchcomms"), "TorchComm", ()))


class CommunicatorWire(Wire):
    chains_all_to_all = True

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self.backend = communicator.get_backend()

    def send_and_receive(self, send: Message, receive: Message, label: str) -> list[Request]:
        batch = self._communicator.batch_op_create()
        for operation, message in ((batch.send, send), (batch.recv, receive)):
            if message.tensor.numel():
                operation(message.tensor, message.peer)
        return [Request(batch.issue(True))]

    def all_to_all(
        self, send: Tensor, send_counts: Sequence[int], receive: Tensor, receive_counts: Sequence[int], label: str
    ) -> list[Request]:
        return [Request(self._communicator.all_to_all_v_single(receive, send, [*receive_counts], [*send_counts], True))]

    def all_gather(self, send: Tensor, receive: Tensor, label: str) -> list[Request]:
        return [Request(self._communicator.all_gather_single(receive, send, True))]

    def all_reduce_rounds(self, tensor: Tensor, label: str) -> list[Callable[[], list[Request]]]:
        add = sys.modules["torchcomms"].ReduceOp.SUM
        return [lambda: [Request(self._communicator.all_reduce(tensor, add, True))]]
