"""The ranks that share a sequence: a ring of Ulysses groups."""

from __future__ import annotations

import torch
from torch import Tensor

from ringattn_nn.comm.errors import RankMismatchError
from ringattn_nn.comm.transport import Transport


class Grid:
    """Collectives over both groups, with no comparison of the ranks' calls."""

    def __init__(self, ring: Transport, ulysses: Transport) -> None:
        self.ring, self.ulysses = ring, ulysses
        self.size, self.rank = ring.size * ulysses.size, ring.rank * ulysses.size + ulysses.rank
        self._hops = [each for each in (ulysses, ring) if each.size > 1]

    def all_reduce(self, tensor: Tensor, label: str) -> None:
        for transport in self._hops:
            transport.all_reduce(tensor, label)

    def all_gather(self, tensor: Tensor, label: str) -> Tensor:
        gathered = tensor if self._hops else tensor.clone()
        for transport in self._hops:
            gathered = transport.all_gather(gathered, label)
        return gathered if len(self._hops) == 1 else gathered.reshape(self.size, *tensor.shape)

    def all_gather_bytes(self, message: bytes, label: str) -> list[bytes]:
        joined, is_grid = message, True
        for transport, other_rank in ((self.ulysses, self.ring.rank), (self.ring, self.ulysses.rank)):
            place = other_rank.to_bytes(4, "little")
            received = transport.all_gather_bytes(place + joined, label)
            is_grid &= all(each.startswith(place) for each in received)
            joined = b"".join(each[len(place) :] for each in received)
        if not is_grid:
            raise RankMismatchError(
                "ring_group and ulysses_group do not form a grid: the members of a ring group must have the same rank "
                "in their Ulysses groups, and the other way round"
            )
        return [joined[start : start + len(message)] for start in range(0, len(joined), len(message))]

    def carries(self, device: torch.device) -> bool:
        return all(transport.carries(device) for transport in self._hops)

    def abort(self) -> None:
        for transport in self._hops:
            transport.abort()
