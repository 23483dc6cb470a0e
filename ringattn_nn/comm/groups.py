"""From what a user calls a group to a transport, and from degrees to groups."""

from __future__ import annotations

import math
from datetime import timedelta
from numbers import Integral, Real
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ringattn_nn import upstream
from ringattn_nn.comm import nccl, one_ccl
from ringattn_nn.comm.communicator import CommunicatorWire, is_communicator, wrapped_communicator
from ringattn_nn.comm.gloo import GlooCollectivesWire, GlooWire
from ringattn_nn.comm.group_transport import GroupTransport
from ringattn_nn.comm.health import GroupHealth
from ringattn_nn.comm.pending import Route
from ringattn_nn.comm.process_group import BatchedWire, CclWire
from ringattn_nn.comm.solo import SoloTransport
from ringattn_nn.comm.transport import Transport
from ringattn_nn.comm.wire import Wire

RING_EXCHANGES = ("auto", "send_recv", "all_to_all")
LONGEST_TIMEOUT_SECONDS = 20 * 24 * 3600  # the libraries count milliseconds in 32 bits

_Groups = tuple[dist.ProcessGroup | None, dist.ProcessGroup | None]
_healths: WeakKeyDictionary[object, GroupHealth] = WeakKeyDictionary()
# By world, and then by the arguments of `make_groups`. torch keeps a group's threads and sockets until the world ends.
_made_groups: WeakKeyDictionary[object, dict[object, _Groups]] = WeakKeyDictionary()


def check_timeout(timeout: float | None) -> None:
    """Refuse anything but None and a number of seconds that the libraries can count."""
    if timeout is None:
        return
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds or None, got {timeout!r}")
    if math.isnan(timeout) or not 0 < timeout <= LONGEST_TIMEOUT_SECONDS:
        raise ValueError(f"timeout must be above 0 and at most {LONGEST_TIMEOUT_SECONDS} seconds, got {timeout!r}")


def transport_for(group: Any, *, timeout: float | None, ring_exchange: str = "auto", is_ring: bool = True) -> Transport:
    """The transport over a group. Sends nothing.

    Args:
        group: None for a group of one, a process group, a torchcomms communicator, or a `Transport` to return as it is.
        timeout: seconds to wait for another rank. None leaves the group's own.
        ring_exchange: one of `RING_EXCHANGES`.
        is_ring: False for a Ulysses group.
    """
    check_timeout(timeout)
    if ring_exchange not in RING_EXCHANGES:
        raise ValueError(f"ring_exchange must be one of {', '.join(map(repr, RING_EXCHANGES))}, got {ring_exchange!r}")
    if isinstance(group, Transport):
        return group
    if group is None:
        return SoloTransport()
    if is_communicator(group):
        home, health = torch.device(group.get_device()), _healths.setdefault(group, GroupHealth())
        routes = {home.type: Route(CommunicatorWire(group), group.get_rank(), range(group.get_size()), timeout, health)}
    elif isinstance(group, dist.ProcessGroup):
        rank_names = dist.get_process_group_ranks(group)
        health = _healths.setdefault(group, GroupHealth(upstream.store_of(group), group.rank(), group.size()))
        routes = {
            device_type: Route(
                _wire(group, device_type, backend, timeout, ring_exchange, is_ring),
                group.rank(),
                rank_names,
                _watched_for(group, backend, timeout),
                health,
            )
            for device_type, backend in backends_of(group).items()
        }
        home = torch.device("cpu") if "cpu" in routes else group.bound_device_id or torch.device(next(iter(routes)))
    elif isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of the group: give each rank the group that it belongs to")
    else:
        raise TypeError(
            "a group must be None, a torch.distributed.ProcessGroup or a torchcomms communicator, got "
            f"{type(group).__name__} (for degrees use SPConfig.from_degrees, for a DeviceMesh SPConfig.from_mesh)"
        )
    if any(route.wire.backend in one_ccl.BACKENDS for route in routes.values()):
        one_ccl.choose_safe_all_to_all()
    transport = GroupTransport(routes, home, ring_exchange, is_ring)
    return transport if transport.size > 1 else SoloTransport()


def backends_of(group: Any) -> dict[str, str]:
    """The backend for each device type, but for gloo on an accelerator, which would stage through the host."""
    pairs = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
    backends = {device_type: name for device_type, name in pairs if name != "gloo" or device_type == "cpu"}
    if not backends:
        raise ValueError("gloo would stage this group's tensors through the host: use nccl for cuda, xccl for xpu")
    return backends


def _wire(
    group: dist.ProcessGroup, device_type: str, backend: str, timeout: float | None, ring_exchange: str, is_ring: bool
) -> Wire:
    if (communicator := wrapped_communicator(group, device_type)) is not None:
        return CommunicatorWire(communicator)
    if backend == "gloo":
        return GlooCollectivesWire(group, timeout) if ring_exchange == "all_to_all" else GlooWire(group)
    if backend == "nccl":
        return nccl.wire_for(group, is_ring)
    return (CclWire if backend == "ccl" else BatchedWire)(group, backend)


def _watched_for(group: dist.ProcessGroup, backend: str, timeout: float | None) -> float | None:
    """xccl has no watchdog to keep the group's own timeout, so ours does."""
    if timeout is None and backend == "xccl":
        return (upstream.timeout_of(group) or dist.default_pg_timeout).total_seconds()
    return timeout


def make_groups(ring: int, ulysses: int, timeout: float | None, *, ulysses_neighbours: bool = True) -> _Groups:
    """This rank's ring and Ulysses groups, None for a degree of 1. Every rank of the world must call it.

    Ulysses ranks are neighbours (or else the ring's are), and what is left of the world is data parallel. Without
    `timeout` the groups take the world's. The same arguments give the same groups, unless a rank has lost its own.
    """
    check_timeout(timeout)
    for name, degree in (("ring", ring), ("ulysses", ulysses)):
        if isinstance(degree, bool) or not isinstance(degree, Integral):
            raise TypeError(f"{name} must be a whole number of ranks, got {degree!r}")
        if degree < 1:
            raise ValueError(f"{name} must be at least 1, got {degree}")
    if ring * ulysses == 1:
        return None, None
    needs = f"ring={ring} x ulysses={ulysses} needs {ring * ulysses} ranks"
    if not dist.is_initialized():
        raise RuntimeError(f"{needs}, but torch.distributed is not initialised: call ringattn_nn.init_distributed()")
    world_size = dist.get_world_size()
    if world_size % (ring * ulysses):
        raise ValueError(f"{needs} or a multiple of that, but the world has {world_size}")
    made, arguments = _made_groups.setdefault(dist.group.WORLD, {}), (ring, ulysses, timeout, ulysses_neighbours)
    if arguments not in made or not _are_usable_on_all_ranks(made[arguments]):
        made[arguments] = _new_groups(*arguments)
    return made[arguments]


def _are_usable_on_all_ranks(groups: _Groups) -> bool:
    def is_usable(group: dist.ProcessGroup) -> bool:
        is_destroyed = upstream.store_of(group) is None
        return not is_destroyed and not _healths.get(group, GroupHealth()).loss

    world: Any = dist.group.WORLD
    device_types = backends_of(world)
    device = "cpu" if "cpu" in device_types else world.bound_device_id or next(iter(device_types))
    unusable = torch.tensor([sum(not is_usable(group) for group in groups if group is not None)], device=device)
    dist.all_reduce(unusable)
    return not unusable.item()


def _new_groups(ring: int, ulysses: int, timeout: float | None, ulysses_neighbours: bool) -> _Groups:
    ranks = torch.arange(dist.get_world_size(), device="cpu")
    ranks = ranks.view(-1, ring, ulysses) if ulysses_neighbours else ranks.view(-1, ulysses, ring).mT
    # torch gives a new group its default, however short the world's timeout is.
    limit = upstream.timeout_of(dist.group.WORLD) if timeout is None else timedelta(seconds=timeout)
    return (
        _own_group(ranks.mT.reshape(-1, ring), limit, is_ring=True),
        _own_group(ranks.reshape(-1, ulysses), limit, is_ring=False),
    )


def _own_group(members: torch.Tensor, timeout: timedelta | None, is_ring: bool) -> dist.ProcessGroup | None:
    if members.shape[1] == 1:
        return None
    world: Any = dist.group.WORLD
    on_nccl = "nccl" in backends_of(world).values() and not torch.version.hip  # RCCL goes by that name too
    options = None
    if on_nccl and wrapped_communicator(world, "cuda") is None:
        (mine,) = (ranks for ranks in members.tolist() if dist.get_rank() in ranks)
        options = nccl.options_for(len(mine), is_ring, nccl.are_within_node(mine), timeout)
    own, _ = dist.new_subgroups_by_enumeration(members.tolist(), timeout=timeout, pg_options=options)
    return own
