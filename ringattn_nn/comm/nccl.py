"""NCCL's transfers are kernels, which must find multiprocessors beside attention's. These are the settings for that.

A channel is one work-group, and takes a whole multiprocessor. The rules for channels are those of NCCL 2.29's
`graph/paths.cc` and `enqueue.cc`, on H100s with NVSwitch in a node and one adapter of 50 GB/s each between nodes.
"""

from __future__ import annotations

import os
import socket
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import dlpack

from ringattn_nn import upstream
from ringattn_nn.comm.process_group import BatchedWire
from ringattn_nn.comm.wire import Message, Request

# Bytes a second that NCCL expects of a channel.
NVLINK_CHANNEL_BANDWIDTH, NETWORK_CHANNEL_BANDWIDTH = 10.3e9, 14e9
MOST_CHANNELS, NETWORK_CHANNELS = 32, 4  # of a communicator, and to one peer on another node
_LARGEST_NODE = 16
_LARGEST_PIECE_IN_NODE, _SMALLEST_PIECE = 16 << 20, 64 << 10  # bytes on one channel

_own_communicators: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()


def channels(sizes: Sequence[int], ranks: int, within_node: bool) -> list[int]:
    """How many channels carry each of the messages of one exchange. `sizes` are in bytes, one for each peer."""

    def of_message(size: int) -> int:
        most_at_first = 1 << max(0, (MOST_CHANNELS // ranks).bit_length() - 1) if within_node else NETWORK_CHANNELS
        count = min(most_at_first, -(-size // _SMALLEST_PIECE))
        while within_node and size > count * _LARGEST_PIECE_IN_NODE and 2 * count <= MOST_CHANNELS:
            count *= 2
        return count

    return [of_message(size) for size in sizes]


def options_for(ranks: int, is_ring: bool, within_node: bool, timeout: timedelta | None) -> Any:
    """A `ProcessGroupNCCL.Options`. NCCL's own variables, such as NCCL_MAX_CTAS, override it."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.cga_cluster_size = 1  # a cluster needs its multiprocessors in one GPC, and the free ones are not
    # Within a node, a message gets only a rank's share of the channels, so a cap would starve it. Nothing hides
    # Ulysses' first and last all-to-all. But between nodes a few channels fill the link, and 8 peers can share them.
    if is_ring and not within_node:
        # The least too: with one rank a node NCCL would open only 4, and halve each peer's share in a longer ring.
        count = min(MOST_CHANNELS, NETWORK_CHANNELS << (-(-ranks // 8) - 1).bit_length())
        options.config.min_ctas = options.config.max_ctas = count
    if timeout is not None:
        upstream.set_timeout(options, timeout)  # torch warns if the two differ
    return options


def are_within_node(members: Sequence[int]) -> bool:
    """Whether these ranks of the world share a host, as NCCL sees it. All of them must ask."""
    if len(members) > _LARGEST_NODE:
        return False
    store, host = upstream.store_of(dist.group.WORLD), os.environ.get("NCCL_HOSTID") or socket.gethostname()
    store.set(f"ringattn_nn/host of {dist.get_rank()}", host)
    return all(store.get(f"ringattn_nn/host of {rank}").decode() == host for rank in members)


def wire_for(group: dist.ProcessGroup, is_ring: bool) -> NcclWire:
    """Over the group itself if it has our settings, and else over a communicator of our own."""
    config = getattr(getattr(upstream.backend_of(group, "cuda"), "options", None), "config", None)
    # RCCL goes by NCCL's name. Before torch 2.7, a communicator that is in no group cannot be shut down.
    if config is None or config.cga_cluster_size == 1 or torch.version.hip or torch.__version__ < "2.7":
        return NcclWire(group)
    return OwnCommunicatorWire(group, is_ring)


class NcclWire(BatchedWire):
    """NCCL, which reports errors in the background and can be aborted."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group, "nccl")
        self._within_node: bool | None = None

    def send_and_receive(self, send: Message, receive: Message, label: str) -> list[Request]:
        return super().send_and_receive(_unrecorded(send), _unrecorded(receive), label)

    def is_within_node(self) -> bool:
        if self._within_node is None:
            self._within_node = are_within_node(self.world_ranks)
        return self._within_node

    def has_failed(self) -> bool:
        get_error = getattr(self._started(), "get_error", None)  # from torch 2.7
        return get_error is not None and get_error().name != "SUCCESS"

    def abort(self) -> None:
        if abort := getattr(self._started(), "abort", None):  # from torch 2.6
            abort()

    def _started(self) -> Any:
        return upstream.backend_of(self.group, "cuda")


class OwnCommunicatorWire(NcclWire):
    """Over the ranks of a user's group, whose settings must stay as they are for the user's own collectives.

    `new_group` would need every rank of the world. This needs only the members, at their first exchange.
    """

    def __init__(self, group: dist.ProcessGroup, is_ring: bool) -> None:
        super().__init__(group)
        self._is_ring = is_ring

    def send_and_receive(self, send: Message, receive: Message, label: str) -> list[Request]:
        communicator = self._communicator()

        def post() -> None:
            for operation, message in ((communicator.send, send), (communicator.recv, receive)):
                if message.tensor.numel():
                    operation([_unrecorded(message).tensor], message.peer, 0)

        return [Request(upstream.post_together(communicator, post))]

    def all_to_all(
        self, send: Tensor, send_counts: Sequence[int], receive: Tensor, receive_counts: Sequence[int], label: str
    ) -> list[Request]:
        counts = list(receive_counts), list(send_counts)
        return [Request(self._communicator().alltoall_base(receive, send, *counts, dist.AllToAllOptions()))]

    def even_all_to_all(self, send: Tensor, receive: Tensor, size: int, label: str) -> list[Request]:
        return self.all_to_all(send, [], receive, [], label)

    def all_gather(self, send: Tensor, receive: Tensor, label: str) -> list[Request]:
        return [Request(upstream.all_gather_on(self._communicator(), receive, send))]

    def all_reduce_rounds(self, tensor: Tensor, label: str) -> list[Callable[[], list[Request]]]:
        return [lambda: [Request(self._communicator().allreduce([tensor], dist.AllreduceOptions()))]]

    def _communicator(self) -> Any:
        group = self.group
        if (communicator := self._started()) is None:
            options = options_for(group.size(), self._is_ring, self.is_within_node(), upstream.timeout_of(group))
            options.global_ranks_in_group = self.world_ranks
            store = dist.PrefixStore("ringattn_nn", upstream.store_of(group))
            communicator = _own_communicators[group] = dist.ProcessGroupNCCL(store, group.rank(), group.size(), options)
            close_with(group, communicator)
        return communicator

    def _started(self) -> Any:
        return _own_communicators.get(self.group)


def close_with(owner: object, communicator: Any) -> None:
    """Close a communicator that is in no process group, when its owner goes or the program ends."""

    def close() -> None:
        # In good order if the program has ended its world so. Otherwise it may have failed, and must wait for no rank.
        (communicator.abort if dist.is_initialized() else communicator.shutdown)()

    weakref.finalize(owner, close)


def _unrecorded(message: Message) -> Message:
    """The same memory, in a tensor that torch's allocator does not take for its own.

    torch keeps the buffer of a send or receive from reuse until the device has caught up with the host, which may be
    many layers ahead. Ours need no such care: each is held until the compute stream has waited for its exchange.
    """
    if not message.tensor.is_cuda or not message.tensor.numel() or torch.cuda.get_allocator_backend() != "native":
        return message
    return Message(dlpack.from_dlpack(dlpack.to_dlpack(message.tensor)), message.peer)
