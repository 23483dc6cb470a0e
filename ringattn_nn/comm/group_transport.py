"""The transport over real ranks. It checks the tensors, and picks the wire for their device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringattn_nn.comm import one_ccl
from ringattn_nn.comm.errors import CommunicationError
from ringattn_nn.comm.health import GroupHealth
from ringattn_nn.comm.pending import PendingWork, Purpose, Route
from ringattn_nn.comm.transport import Done, Pending, Transport
from ringattn_nn.comm.wire import Message, Request
from ringattn_nn.modes import unobserved

VERIFIED_ELEMENTS = 1 << 18  # enough to take the library's path for bulk data


class GroupTransport(Transport):
    """Over a process group or a torchcomms communicator. `transport_for` makes one."""

    health: GroupHealth

    def __init__(self, routes: Mapping[str, Route], home: torch.device, ring_exchange: str, is_ring: bool) -> None:
        """`routes` is keyed by device type. `home` carries what starts on the host."""
        self.rank, self.size = routes[home.type].rank, len(routes[home.type].rank_names)
        self._routes, self._home, self._ring_exchange, self._is_ring = routes, home, ring_exchange, is_ring
        self.health = routes[home.type].health
        self._home = self._own_device()

    def __deepcopy__(self, memo: dict[int, Any]) -> GroupTransport:
        return self

    def shift(self, send: Tensor, receive: Tensor, distance: int, label: str) -> Pending:
        if distance % self.size == 0:
            raise ValueError(f"{label}: a shift by {distance} in a group of {self.size} would go to the sender")
        send, receive = _flat(send, label), _flat(receive, label)
        if send.is_meta:
            return Done()
        route = self._route(send.device, label)
        destination, source = (self.rank + distance) % self.size, (self.rank - distance) % self.size
        post: Callable[[], list[Request]]
        if self._shifts_by_collective(route, send.device):
            post = self._shift_by_collective(route, Message(send, destination), Message(receive, source), label)
        elif len(send) or len(receive):
            post = partial(route.wire.send_and_receive, Message(send, destination), Message(receive, source), label)
        else:
            self.health.posted += 1
            return Done()
        return PendingWork(route, Purpose("ring shift", label, (source, destination)), (send, receive), post)

    def all_to_all(
        self, send: Tensor, send_counts: Sequence[int], receive: Tensor, receive_counts: Sequence[int], label: str
    ) -> Pending:
        send, receive = _flat(send, label), _flat(receive, label)
        for tensor, counts in ((send, send_counts), (receive, receive_counts)):
            if len(counts) != self.size or sum(counts) != len(tensor):
                raise ValueError(f"{label}: want {self.size} counts that sum to {len(tensor)}, got {list(counts)}")
        if send.is_meta:
            return Done()
        route = self._route(send.device, label)
        post: Callable[[], list[Request]] = partial(
            route.wire.all_to_all, send, send_counts, receive, receive_counts, label
        )
        if not self._is_ring and len({*send_counts, *receive_counts}) == 1:
            # Ulysses' ranks all send alike or all receive alike, so what is equal here is equal everywhere.
            post = partial(route.wire.even_all_to_all, send, receive, self.size, label)
        elif self._sends_pieces(route, send.device):
            post = partial(
                self._shift_pieces, route, send.split(list(send_counts)), receive.split(list(receive_counts)), label
            )
        return PendingWork(route, Purpose("all-to-all", label, range(self.size)), (send, receive), post)

    def all_gather(self, tensor: Tensor, label: str) -> Tensor:
        gathered = tensor.new_empty((self.size, *tensor.shape))
        send, receive = _flat(tensor, label), _flat(gathered, label)
        if len(send) and not send.is_meta:
            route = self._route(send.device, label)
            post = partial(route.wire.all_gather, send, receive, label)
            PendingWork(route, Purpose("all-gather", label, range(self.size)), (send, receive), post).wait()
        return gathered

    def all_reduce(self, tensor: Tensor, label: str) -> None:
        tensor = _flat(tensor, label)
        if len(tensor) and not tensor.is_meta:
            self._sum(self._route(tensor.device, label), tensor, "all-reduce", label)

    def all_gather_bytes(self, message: bytes, label: str) -> list[bytes]:
        mine = torch.from_numpy(np.frombuffer(message, np.uint8).copy()).to(self._own_device())
        return [row.tobytes() for row in self.all_gather(mine, label).cpu().numpy()]

    def carries(self, device: torch.device) -> bool:
        return device.type in self._routes

    def is_within_node(self) -> bool:
        return any(route.wire.is_within_node() for route in self._routes.values())

    def abort(self) -> None:
        for pending in list(self.health.under_way):  # first, or else the watchdog would take the abort for a failure
            pending.stop_watch()
        for route in self._routes.values():
            route.wire.abort()
        self.health.under_way.clear()

    def _own_device(self) -> torch.device:
        """A new thread starts on device 0, as does a program that has chosen none yet. So any other one is kept."""
        if self._home.type == "cpu" or self._home.index:
            return self._home
        return torch.device(self._home.type, torch.get_device_module(self._home).current_device())

    def _shift_pieces(
        self, route: Route, sends: Sequence[Tensor], receives: Sequence[Tensor], label: str
    ) -> list[Request]:
        """An all-to-all with no collective."""
        receives[self.rank].copy_(sends[self.rank])
        requests = []
        for distance in range(1, self.size):
            destination, source = (self.rank + distance) % self.size, (self.rank - distance) % self.size
            if len(sends[destination]) or len(receives[source]):
                messages = Message(sends[destination], destination), Message(receives[source], source)
                requests += route.wire.send_and_receive(*messages, label)
        return requests

    def _sum(self, route: Route, tensor: Tensor, operation: str, label: str) -> None:
        for post in route.wire.all_reduce_rounds(tensor, label):
            PendingWork(route, Purpose(operation, label, range(self.size)), (tensor,), post).wait()

    def _route(self, device: torch.device, label: str) -> Route:
        self.health.check()
        route = self._routes.get(device.type)
        if route is None:
            carried = " and ".join(f"{kind} tensors ({route.wire.backend})" for kind, route in self._routes.items())
            raise ValueError(
                f"{label}: the tensors are on {device}, but the group carries only {carried}. Move them, or make the "
                "group with their device's backend (gloo for cpu, nccl for cuda, xccl for xpu)"
            )
        if route.wire.needs_warm_up and device.type not in self.health.warmed_up:
            self._warm_up(route, device, label)
        return route

    @unobserved
    def _warm_up(self, route: Route, device: torch.device, label: str) -> None:
        self.health.forget_reported_loss()
        self._sum(route, torch.zeros(1, dtype=torch.float32, device=device), "group's first all-reduce", label)
        if route.wire.backend in one_ccl.BACKENDS:
            self._verify_empty_pieces(route, device, label)
        self.health.warmed_up.add(device.type)

    def _verify_empty_pieces(self, route: Route, device: torch.device, label: str) -> None:
        """A shift, and then one message from the first rank to the last, with none coming back."""
        numbers = torch.arange(VERIFIED_ELEMENTS, dtype=torch.float32, device=device)
        wrong = numbers.new_zeros(1)
        for distance, senders in ((1, range(self.size)), (-1, range(1))):
            destination, source = (self.rank + distance) % self.size, (self.rank - distance) % self.size
            send = (numbers + self.rank)[: VERIFIED_ELEMENTS * (self.rank in senders)]
            expected = (numbers + source)[: VERIFIED_ELEMENTS * (source in senders)]
            receive = torch.zeros_like(expected)
            post = self._shift_by_collective(route, Message(send, destination), Message(receive, source), label)
            PendingWork(
                route, Purpose("group's first all-to-all", label, range(self.size)), (send, receive), post
            ).wait()
            wrong += (receive != expected).sum()
        self._sum(route, wrong, "group's first all-to-all", label)
        if wrong.item():
            raise CommunicationError(one_ccl.WRONG_ALL_TO_ALL)

    def _shift_by_collective(
        self, route: Route, send: Message, receive: Message, label: str
    ) -> Callable[[], list[Request]]:
        send_counts, receive_counts = [0] * self.size, [0] * self.size
        send_counts[send.peer], receive_counts[receive.peer] = len(send.tensor), len(receive.tensor)
        return partial(route.wire.all_to_all, send.tensor, send_counts, receive.tensor, receive_counts, label)

    def _sends_pieces(self, route: Route, device: torch.device) -> bool:
        if self._ring_exchange == "auto":
            return self._is_ring and route.wire.chains_all_to_all  # Ulysses has data for every peer at once
        return not self._shifts_by_collective(route, device)

    def _shifts_by_collective(self, route: Route, device: torch.device) -> bool:
        if self._ring_exchange == "auto":
            return route.wire.shifts_by_collective
        if self._ring_exchange == "send_recv" and route.wire.why_no_sends and device.type == "cpu":
            raise ValueError(f'ring_exchange="send_recv": {route.wire.why_no_sends}; use "auto" or "all_to_all"')
        return self._ring_exchange == "all_to_all"


def _flat(tensor: Tensor, label: str) -> Tensor:
    # gloo would silently fill a strided tensor in the wrong order.
    if not tensor.is_contiguous():
        raise ValueError(f"{label}: want a contiguous tensor, got shape {tuple(tensor.shape)} with {tensor.stride()}")
    return tensor if tensor.ndim == 1 and not tensor.requires_grad else tensor.detach().view(-1)
