"""The few operations that the package needs from other ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ringattn_nn.comm.health import GroupHealth


class Pending(Protocol):
    """An exchange under way. It keeps its tensors alive, and must be waited for exactly once."""

    def wait(self) -> None:
        """Return when later work on the current stream may read what came and overwrite what went."""


class Done:
    """An exchange that has already ended."""

    def wait(self) -> None:
        pass


class Deferred(NamedTuple):
    """An exchange that a function ends."""

    wait: Callable[[], None]


class Transport(ABC):
    """A group of ranks, numbered from 0. All of them make the same calls in the same order, with contiguous tensors.

    Several exchanges may be under way at once. `label` names the operation and step in the error that a dead or
    stalled peer causes. It is the same on all ranks, apart from a remark in brackets at its end.
    """

    rank: int
    size: int
    health: GroupHealth | None = None  # of the package's own transports

    @abstractmethod
    def shift(self, send: Tensor, receive: Tensor, distance: int, label: str) -> Pending:
        """Send to `rank + distance` and receive from `rank - distance`, around the ring. Never to itself."""

    @abstractmethod
    def all_to_all(
        self, send: Tensor, send_counts: Sequence[int], receive: Tensor, receive_counts: Sequence[int], label: str
    ) -> Pending:
        """Exchange consecutive pieces of two flat tensors. Counts are in elements, and may be 0."""

    @abstractmethod
    def all_gather(self, tensor: Tensor, label: str) -> Tensor:
        """Every rank's tensor, as `[size, *tensor.shape]`."""

    @abstractmethod
    def all_reduce(self, tensor: Tensor, label: str) -> None:
        """Sum over the ranks, in place."""

    @abstractmethod
    def all_gather_bytes(self, message: bytes, label: str) -> list[bytes]:
        """Every rank's message, all of one length, on the host. The transport picks the device that carries them."""

    def carries(self, device: torch.device) -> bool:
        """Whether it takes tensors on that device."""
        return True

    def is_within_node(self) -> bool:
        """Whether its messages are NCCL's, between the GPUs of one host. It only steers speed. All ranks must ask."""
        return False

    def abort(self) -> None:  # noqa: B027
        """Give up exchanges that can never end, if the library can. The group is of no use afterwards."""
