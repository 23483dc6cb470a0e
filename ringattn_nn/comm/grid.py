"""The ranks that share a sequence: a ring of Ulysses groups."""

from __future__ import annotations

import contextlib
import textwrap
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from ringattn_nn.comm.errors import CommunicationError, RankMismatchError
from ringattn_nn.comm.health import GroupHealth
from ringattn_nn.comm.transport import Transport

# How long a rank that fails inside a call waits to see whether all fail there, as when a batch is too large for all.
SECONDS_TO_FAIL_ALIKE = 3.0
_REMEDY = "so the group cannot be used any more. To go on, call SPConfig.from_degrees on all ranks, or make new groups"


class Grid:
    """Collectives over both groups, with no comparison of the ranks' calls. Ranks count by ring rank first."""

    def __init__(self, ring: Transport, ulysses: Transport) -> None:
        self.ring, self.ulysses = ring, ulysses
        self.size, self.rank = ring.size * ulysses.size, ring.rank * ulysses.size + ulysses.rank
        self._hops = [transport for transport in (ulysses, ring) if transport.size > 1]
        self._healths = [transport.health or GroupHealth() for transport in self._hops]

    def all_reduce(self, tensor: Tensor, label: str) -> None:
        """Sum a contiguous tensor over all ranks, in place."""
        for transport in self._hops:
            transport.all_reduce(tensor, label)

    def all_gather(self, tensor: Tensor, label: str) -> Tensor:
        """Every rank's contiguous tensor, as `[size, *tensor.shape]`."""
        gathered = tensor if self._hops else tensor.clone()
        for transport in self._hops:
            gathered = transport.all_gather(gathered, label)
        return gathered if len(self._hops) == 1 else gathered.reshape(self.size, *tensor.shape)

    def all_gather_bytes(self, message: bytes, label: str) -> list[bytes]:
        """Every rank's message. All must have one length."""
        joined, is_grid = message, True
        for transport, other_rank in ((self.ulysses, self.ring.rank), (self.ring, self.ulysses.rank)):
            place = other_rank.to_bytes(4, "little")
            received = transport.all_gather_bytes(place + joined, label)
            is_grid &= all(piece.startswith(place) for piece in received)
            joined = b"".join(piece[len(place) :] for piece in received)
        if not is_grid:
            raise RankMismatchError(
                "ring_group and ulysses_group do not form a grid: the members of a ring group must have the same rank "
                "in their Ulysses groups, and the other way round"
            )
        return [joined[start : start + len(message)] for start in range(0, len(joined), len(message))]

    def carries(self, device: torch.device) -> bool:
        """Whether both groups take tensors on that device."""
        return all(transport.carries(device) for transport in self._hops)

    @property
    def is_lost(self) -> bool:
        """Whether `check` would raise."""
        return any(health.loss for health in self._healths)

    def check(self) -> None:
        """Raise if either group is lost."""
        for health in self._healths:
            health.check()

    def lose(self, error: type[Exception], cause: str) -> None:
        """Have every further use of either group raise that error."""
        for health in self._healths:
            health.loss = health.loss or (error, f"{cause}, {_REMEDY}")

    @contextlib.contextmanager
    def guard(self, operation: str) -> Iterator[None]:
        """Around messages that the other ranks count on. If this rank alone fails inside, they are not left waiting."""
        self.check()
        try:
            yield
        except RankMismatchError:  # all ranks raise it
            raise
        except CommunicationError as error:
            self.lose(CommunicationError, f"{error} It happened in an earlier call")
            self.abort()
            raise
        except BaseException as error:
            if not (isinstance(error, Exception) and self._all_stop_here()):
                summary = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
                cause = f"rank {self.rank} of the group failed inside {operation} ({summary})"
                self.lose(CommunicationError, f"{cause}. Messages were left unanswered")
                for health in self._healths:
                    health.report_loss(cause)
                self.abort()
            raise

    def _all_stop_here(self) -> bool:
        deadline = time.monotonic() + SECONDS_TO_FAIL_ALIKE
        try:
            for health in self._healths:
                health.report_stop()
            if not all(health.all_stop_here(deadline) for health in self._healths):
                return False
            for health in self._healths:
                health.resume()
        except RuntimeError:  # of the store, or of an exchange
            return False
        return True

    def abort(self) -> None:
        """Give up the exchanges that are under way."""
        for transport in self._hops:
            transport.abort()
