"""Making a command list: the executor runs on meta tensors, and what it would allocate, launch and send is noted."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ringattn_nn.attention.commands import Command, CommandList, Launch, Post, Wait, write
from ringattn_nn.attention.spec import Spec
from ringattn_nn.backends import abi
from ringattn_nn.backends.native import NativeBackend
from ringattn_nn.comm.transport import Deferred, Pending, Transport
from ringattn_nn.exchange.planned import PlannedExchange

Pass = Callable[..., Sequence[Tensor | None]]  # takes a spec, its scores, and tensors
# Buffer n gets the address `_FIRST_ADDRESS + n * _ROOM`, above any of a CPU or an NVIDIA GPU.
_FIRST_ADDRESS, _ROOM = 1 << 60, 1 << 44
# These neither read nor write a tensor's elements, and allocate nothing.
_HARMLESS: set[object] = {vars(torch._C.TensorBase)[name].__get__ for name in ("shape", "dtype")}
_HARMLESS |= {Tensor.stride, Tensor.numel, Tensor.element_size, Tensor.is_contiguous, Tensor.storage_offset}
_HARMLESS |= {Tensor.view, Tensor.as_strided}


class _NoSuchCommand(Exception):
    """The pass does something that a command list cannot."""


def command_list(run: Pass, spec: Spec, inputs: Sequence[Tensor | None]) -> CommandList | None:
    """For tensors like `inputs`. None if the pass needs an operator of torch's."""
    backend, exchange, first = spec.backend, spec.exchange, inputs[0]
    assert isinstance(backend, NativeBackend) and isinstance(exchange, PlannedExchange) and first is not None
    notes = _Notes(backend, exchange.transport, inputs)
    dry = backend.without_kernels(backend.place(first), notes.launch)
    spec = spec._replace(backend=dry, exchange=PlannedExchange(notes, exchange.steps, dry))
    try:
        with notes:
            if notes.buffers[0].data_ptr() != _FIRST_ADDRESS:  # the caller has switched function modes off
                return None
            results = run(spec, spec.scores, *notes.buffers)
        with torch._C.DisableTorchFunction():
            return notes.command_list(inputs, results)
    except _NoSuchCommand:
        return None


class _Notes(TorchFunctionMode, Transport):
    """Sees every use of a tensor, and lets through only those that it can account for."""

    def __init__(self, backend: NativeBackend, transport: Transport, inputs: Sequence[Tensor | None]) -> None:
        super().__init__()
        self._backend, self._transport = backend, transport
        self._commands: list[Command] = []
        self._numbers: dict[int, int] = {}  # of the buffers, by their storage
        self._tables: list[Tensor] = []
        self.buffers: list[Any] = []
        self._is_complete = True
        with torch._C.DisableTorchFunction():
            for each in inputs:
                if each is None:
                    self.buffers.append(None)
                else:
                    self._add(torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta"))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # the caller's own modes must not meet a meta tensor
            if function in _HARMLESS or (function is Tensor.contiguous and not kwargs and args[0].is_contiguous()):
                return function(*args, **kwargs or {})
            if function is Tensor.new_empty and args[0].is_meta:
                return self._add(function(*args, **kwargs or {}))
            if function is Tensor.data_ptr:
                return self._address(args[0])
            if any(isinstance(each, Tensor) and each.is_meta for each in tree_leaves((args, kwargs))):
                raise _NoSuchCommand
        # A signal handler or a finalizer may be calling, and must get to its end.
        self._is_complete = False
        return function(*args, **kwargs or {})

    def launch(self, entry: str, args: ctypes.Structure) -> None:
        words = array("Q", bytes(args))
        in_buffers = (word for word in abi.pointer_words(type(args)) if words[word] >= _FIRST_ADDRESS)
        pointers = tuple((word, *divmod(words[word] - _FIRST_ADDRESS, _ROOM)) for word in in_buffers)
        self._commands.append(Launch(self._backend, entry, words, pointers))

    def all_to_all(
        self, send: Tensor, send_counts: Sequence[int], receive: Tensor, receive_counts: Sequence[int], label: str
    ) -> Pending:
        sent, received = self._number(send), self._number(receive)
        self._commands.append(Post(self._transport, sent, send_counts, received, receive_counts, label))
        return Deferred(lambda: self._commands.append(Wait(received)))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise _NoSuchCommand

    shift = all_gather = all_reduce = all_gather_bytes = _refuse

    def command_list(self, inputs: Sequence[Tensor | None], results: Sequence[Tensor | None]) -> CommandList:
        returned = [None if each is None else self._number(each) for each in results]
        used = {buffer for command in self._commands for buffer in command.buffers}
        if not self._is_complete or not used >= {*range(len(inputs), len(self.buffers))}:
            raise _NoSuchCommand
        return write(self._backend, inputs, self.buffers[len(inputs) :], self._commands, returned, self._tables)

    def _add(self, buffer: Tensor) -> Tensor:
        self._numbers[buffer.untyped_storage()._cdata] = len(self.buffers)
        self.buffers.append(buffer)
        return buffer

    def _address(self, tensor: Tensor) -> int:
        if not tensor.is_meta:
            self._tables.append(tensor)
            return tensor.data_ptr()
        number = self._numbers[tensor.untyped_storage()._cdata]
        return _FIRST_ADDRESS + number * _ROOM + int(tensor.storage_offset()) * tensor.element_size()

    def _number(self, tensor: Tensor) -> int:
        """Of a whole buffer. A list makes no views."""
        for number in reversed(range(len(self.buffers))):
            if self.buffers[number] is tensor:
                return number
        raise _NoSuchCommand
