"""A pass as a flat list of allocations, launches and messages, written out as a function with no loop.

On a short shard the executor's Python takes longer than its kernels, and even a loop over the list would show.
Buffer n is `bn` and its address `an`, the inputs first. Constants are `cn`. One step on one device reads:

    def commands(b0, b1, b2):
        if not (type(b0) is c0 and b0.dtype is c1 and b0.shape == c2 and b0.is_contiguous() and ...): return None
        b3 = c9(c10, c11, c12); a3 = b3.data_ptr()
        words = c13[:]; words[9] = a0; ...
        if status := c14(words.buffer_info()[0]): raise c15(status)
        return (b3, b4, b0, b1, b2, b3, b4, None, None)
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from ringattn_nn.backends.native import NativeBackend
from ringattn_nn.comm import Transport

# Takes the pass's tensors and returns its results. For tensors that it was not made for, it returns None at once.
CommandList = Callable[..., Sequence[Any] | None]
_Namer = Callable[[object], str]  # gives a constant its name in the source
_ALIGNMENT = 16  # bytes; the most that a backend asks for


class Launch(NamedTuple):
    backend: NativeBackend
    entry: str
    words: array[int]  # the arguments
    pointers: Sequence[tuple[int, int, int]]  # a word, the buffer that it points into, and the offset in bytes

    @property
    def buffers(self) -> set[int]:
        return {buffer for _, buffer, _ in self.pointers}

    def lines(self, name: _Namer) -> list[str]:
        kernel, error = name(self.backend.by_address(self.entry)), name(self.backend.error)
        lines = [f"words = {name(self.words)}[:]"]  # another thread may be running the same list
        for word, buffer, offset in self.pointers:
            lines.append(f"words[{word}] = a{buffer} + {name(offset)}" if offset else f"words[{word}] = a{buffer}")
        return [*lines, f"if status := {kernel}(words.buffer_info()[0]): raise {error}(status)"]


class Post(NamedTuple):
    transport: Transport
    send: int
    send_counts: Sequence[int]
    receive: int
    receive_counts: Sequence[int]
    label: str

    @property
    def buffers(self) -> set[int]:
        return {self.send, self.receive}

    def lines(self, name: _Namer) -> list[str]:
        sides = f"b{self.send}, {name(self.send_counts)}, b{self.receive}, {name(self.receive_counts)}"
        return [f"pending{self.receive} = {name(self.transport)}.all_to_all({sides}, {name(self.label)})"]


class Wait(NamedTuple):
    receive: int

    @property
    def buffers(self) -> set[int]:
        return {self.receive}

    def lines(self, name: _Namer) -> list[str]:
        number = self.receive  # to which a transport may have given other memory
        return [f"pending{number}.wait(); del pending{number}; a{number} = b{number}.data_ptr()"]


Command = Launch | Post | Wait


def write(
    backend: NativeBackend,
    inputs: Sequence[Any],
    allocated: Sequence[Tensor],
    commands: Sequence[Command],
    results: Sequence[int | None],
    tables: Sequence[Tensor],
) -> CommandList:
    """Only the layouts of `inputs` and `allocated` count. `tables` are the plan's tensors that launches point into.

    A buffer lives from the first command that uses it to the last.
    """
    constants: dict[str, Any] = {"tables": tables}

    def name(value: object) -> str:
        constants[key := f"c{len(constants)}"] = value
        return key

    lines, empty = _guards(backend, inputs, name), name(backend.allocator(inputs[0].device))
    unborn = dict(enumerate(allocated, len(inputs)))
    last_use = {buffer: command for command in commands for buffer in command.buffers & unborn.keys() - {*results}}
    for command in commands:
        for buffer in sorted(command.buffers & unborn.keys()):
            like = unborn.pop(buffer)
            layout = ", ".join(map(name, (tuple(like.shape), like.stride(), like.dtype)))
            lines.append(f"b{buffer} = {empty}({layout}); a{buffer} = b{buffer}.data_ptr()")
        lines += command.lines(name)
        lines += [f"del b{buffer}" for buffer in command.buffers if last_use.get(buffer) is command]
    lines.append("return " + ", ".join("None" if buffer is None else f"b{buffer}" for buffer in results))
    heading = f"def commands({', '.join(f'b{buffer}' for buffer in range(len(inputs)))}):"
    exec(_compiled("\n    ".join([heading, *lines])), constants)
    return constants.pop("commands")  # or else a cycle would keep the tables


@functools.lru_cache(64)
def _compiled(source: str) -> CodeType:
    """Batches differ only in their constants."""
    return compile(source, "<command list>", "exec")


def _guards(backend: NativeBackend, inputs: Sequence[Any], name: _Namer) -> list[str]:
    """All that the executor's choices depend on, besides the spec. An empty tensor, or a wrapper, has address 0."""
    tests, plain = [], name(Tensor)
    for buffer, each in enumerate(inputs):
        if each is None:
            tests.append(f"b{buffer} is None")
            continue
        tensor = f"b{buffer}"
        tests += [
            f"type({tensor}) is {plain}",
            f"{tensor}.dtype is {name(each.dtype)} and {tensor}.shape == {name(each.shape)}",
            f"{tensor}.is_contiguous()" if each.is_contiguous() else f"{tensor}.stride() == {name(each.stride())}",
            f"(a{buffer} := {tensor}.data_ptr()) and not a{buffer} % {_ALIGNMENT}",
        ]
    tests.append(f"{name(backend.context)}(b0) == {name(backend.context(inputs[0]))}")
    return [f"if not ({' and '.join(tests)}): return None"]
