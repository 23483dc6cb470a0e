"""What a transport asks of one communication library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Message(NamedTuple):
    """A tensor to send or to fill, and the other rank's number in the group."""

    tensor: Tensor
    peer: int


class Request(NamedTuple):
    """The library's handle on something posted, and the one peer that it depends on, if there is just one."""

    work: Any
    peer: int | None = None


class PeerLost(RuntimeError):
    """The library refused to post a message for this peer."""

    def __init__(self, peer: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.peer = peer


class Wire(ABC):
    """Posts operations in the order that its library needs, and never waits. Tensors are flat."""

    backend: str
    # Whether `work.wait(timeout)` blocks the host and raises when time is up. Otherwise the watchdog keeps the time.
    waits_on_host = False
    # These libraries connect at a group's first call, which must be a collective.
    needs_warm_up = True
    shifts_by_collective = False  # under `ring_exchange="auto"`
    why_no_sends: str | None = None  # if it cannot honour `ring_exchange="send_recv"` for CPU tensors
    # Its uneven all-to-all is sends and receives in rank order, so that posting becomes a chain round the ring.
    chains_all_to_all = False

    @abstractmethod
    def send_and_receive(self, send: Message, receive: Message, label: str) -> list[Request]:
        """An empty message is left out, as it is by the peer. One of the two is not empty."""

    @abstractmethod
    def all_to_all(
        self, send: Tensor, send_counts: Sequence[int], receive: Tensor, receive_counts: Sequence[int], label: str
    ) -> list[Request]:
        """See `Transport.all_to_all`."""

    def even_all_to_all(self, send: Tensor, receive: Tensor, size: int, label: str) -> list[Request]:
        """Where all ranks know that all pieces are equal."""
        return self.all_to_all(send, [len(send) // size] * size, receive, [len(receive) // size] * size, label)

    @abstractmethod
    def all_gather(self, send: Tensor, receive: Tensor, label: str) -> list[Request]:
        """`receive` gets every rank's `send`, end to end."""

    @abstractmethod
    def all_reduce_rounds(self, tensor: Tensor, label: str) -> list[Callable[[], list[Request]]]:
        """Functions that post the sum's rounds. Each round is waited for before the next is posted."""

    def is_within_node(self) -> bool:
        """See `Transport.is_within_node`."""
        return False

    def has_failed(self) -> bool:
        """Whether the library has met an error in the background. Asked from the watchdog's thread."""
        return False

    def abort(self) -> None:  # noqa: B027
        """See `Transport.abort`."""
