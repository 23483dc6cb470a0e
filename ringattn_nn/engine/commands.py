"""A pass as a flat list of allocations, launches and messages, which a repeated call runs in place of the loops.

On a short shard the executor's Python takes longer than its kernels, and does the same in every layer.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn_nn.backends.native import Allocator
from ringattn_nn.comm import Pending, Transport

# The state of one run. Buffers go by number, the inputs first.
Buffers = list[Any]
Addresses = list[int]
UnderWay = dict[int, Pending]  # by the buffer that receives


class Launch(NamedTuple):
    kernel: Callable[[int], int]  # from the address of its arguments to a status
    words: array[int]  # the arguments
    pointers: tuple[tuple[int, int, int], ...]  # a word, the buffer that it points into, and the offset in bytes
    error: Callable[[int], Exception]

    def run(self, buffers: Buffers, addresses: Addresses, under_way: UnderWay) -> None:
        kernel, template, pointers, error = self
        words = template[:]  # another thread may be running the same list
        for word, buffer, offset in pointers:
            words[word] = addresses[buffer] + offset
        if status := kernel(words.buffer_info()[0]):
            raise error(status)


class Post(NamedTuple):
    transport: Transport
    send: int
    send_counts: Sequence[int]
    receive: int
    receive_counts: Sequence[int]
    label: str

    def run(self, buffers: Buffers, addresses: Addresses, under_way: UnderWay) -> None:
        transport, send, send_counts, receive, receive_counts, label = self
        under_way[receive] = transport.all_to_all(buffers[send], send_counts, buffers[receive], receive_counts, label)


class Wait(NamedTuple):
    receive: int

    def run(self, buffers: Buffers, addresses: Addresses, under_way: UnderWay) -> None:
        under_way.pop(self.receive).wait()
        addresses[self.receive] = buffers[self.receive].data_ptr()  # a transport may give the tensor other memory


class Command(NamedTuple):
    """A buffer lives from the first command that uses it to the last."""

    allocations: Sequence[tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype]]  # buffer, shape, strides, dtype
    run: Callable[[Buffers, Addresses, UnderWay], None]
    releases: Sequence[int]


class CommandList(NamedTuple):
    commands: tuple[Command, ...]
    unallocated: tuple[Any, ...]  # None for each buffer besides the inputs, and once more for a result that is None
    results: Callable[[Buffers], Sequence[Any]]
    tables: Sequence[Tensor]  # the plan's tensors, whose addresses are in the launches

    def run(self, inputs: Sequence[Tensor | None], addresses: Addresses, empty: Allocator) -> Sequence[Any]:
        """`addresses` are those of `inputs`."""
        commands, unallocated, results, _ = self
        buffers: Buffers = [*inputs, *unallocated]
        addresses += unallocated
        under_way: UnderWay = {}
        for allocations, run, releases in commands:
            for buffer, shape, strides, dtype in allocations:
                buffers[buffer] = empty(shape, strides, dtype)
                addresses[buffer] = buffers[buffer].data_ptr()
            run(buffers, addresses, under_way)
            for buffer in releases:
                buffers[buffer] = None
        return results(buffers)
