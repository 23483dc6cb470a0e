"""A group of one, which needs no `torch.distributed`."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ringattn_nn.comm.transport import Done, Pending, Transport


class SoloTransport(Transport):
    """Every collective is a copy."""

    rank = 0
    size = 1

    def shift(self, send: Tensor, receive: Tensor, distance: int, label: str) -> Pending:
        raise ValueError(f"{label}: a group of one has no rank to shift to")

    def all_to_all(
        self, send: Tensor, send_counts: Sequence[int], receive: Tensor, receive_counts: Sequence[int], label: str
    ) -> Pending:
        receive.detach().copy_(send.detach())
        return Done()

    def all_gather(self, tensor: Tensor, label: str) -> Tensor:
        return tensor.detach()[None].clone()

    def all_reduce(self, tensor: Tensor, label: str) -> None:
        pass

    def all_gather_bytes(self, message: bytes, label: str) -> list[bytes]:
        return [message]
