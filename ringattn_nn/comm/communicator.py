"""A wire over a torchcomms communicator."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ringattn_nn import upstream
from ringattn_nn.comm.wire import Message, Request, Wire


def is_communicator(group: object) -> bool:
    """Whoever made a communicator has imported torchcomms, so this package never does."""
    return isinstance(group, getattr(sys.modules.get("torchcomms"), "TorchComm", ()))


def wrapped_communicator(group: dist.ProcessGroup, device_type: str) -> Any:
    """Under TORCH_DISTRIBUTED_USE_TORCHCOMMS=1, the communicator that a process group wraps; else None.

    The wrapper goes by the library's name, but ignores tags and timed waits.
    """
    get_comm = getattr(upstream.backend_of(group, device_type), "get_comm", None)
    return get_comm and get_comm()


class CommunicatorWire(Wire):
    """Any backend of torchcomms."""

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self.backend = communicator.get_backend()
        if self.backend == "gloo":  # which tags each batch from one counter
            self.why_no_sends = "torchcomms' gloo hangs if a rank has nothing to send"
        self.shifts_by_collective = self.backend == "gloo"
        self.chains_all_to_all = not self.shifts_by_collective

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
