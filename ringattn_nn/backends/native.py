"""The back-end contract over the C ABI. A subclass says how to load its library, and on which stream to run."""

from __future__ import annotations

import ctypes
import threading
from abc import abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from ringattn_nn.backends import abi
from ringattn_nn.backends.contract import Backend, BackwardPass, Block, Intervals, OutAndLse, ScoreParams
from ringattn_nn.backends.library import Unavailable

_write_block = abi.writer(abi.Block, "batch", "threads")
_write_keys = abi.writer(abi.Block, "k", "keys_of_query")
_write_state = abi.writer(abi.ForwardArgs, "previous", "lse")
_write_results = abi.writer(abi.BackwardArgs, "out", "delta")
_write_transposed = abi.writer(abi.BackwardArgs, "queries_of_key", "key_order")
_write_key_gradients = abi.writer(abi.BackwardArgs, "dk", "accumulate")
_write_dq = abi.writer(abi.BackwardArgs, "dq", "dq")
_NO_TENSOR, _NO_INTERVALS = (0,) * 5, (0,) * 6


class NativeBackend(Backend):
    def __init__(self) -> None:
        self._loaded: ctypes.CDLL | str | None = None
        self._loading = threading.Lock()

    @abstractmethod
    def load(self) -> ctypes.CDLL:
        """Open the library, or raise `Unavailable`. Called once."""

    def stream(self, device: torch.device) -> int | None:
        return None

    def readable(self, tensor: Tensor) -> Tensor:
        """The tensor itself if the kernels can read its layout, else a copy."""
        return tensor if tensor.stride(3) == 1 or tensor.shape[3] == 1 else tensor.contiguous()

    def key_order(self, queries_of_key: Intervals, batch: int) -> Tensor | None:
        """The ABI's `key_order`, for kernels that use it."""
        return None

    def in_reach(self, tensor: Tensor) -> Tensor:
        # The result of an asynchronous collective has no memory of its own until an operator reads it.
        return self.readable(tensor if tensor.data_ptr() else tensor.clone())

    def _library_or_reason(self) -> ctypes.CDLL | str:
        with self._loading:
            if self._loaded is None:
                try:
                    self._loaded = self.load()
                except Unavailable as reason:
                    self._loaded = str(reason)
            return self._loaded

    @cached_property
    def library(self) -> ctypes.CDLL:
        loaded = self._library_or_reason()
        if isinstance(loaded, str):
            raise Unavailable(loaded)
        return loaded

    def why_unavailable(self) -> str | None:
        loaded = self._library_or_reason()
        return loaded if isinstance(loaded, str) else None

    def launch(self, entry: str, args: ctypes.Structure) -> None:
        library = self.library
        if status := getattr(library, entry)(args):
            raise abi.ERRORS[status](f'back end "{self.name}": {library.ra_last_error().decode()}')

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
    ) -> OutAndLse:
        q, k, v = self.in_reach(q), self.in_reach(k), self.in_reach(v)
        batch, queries, heads, head_dim = q.shape
        dtype = q.dtype if final else torch.float32
        out = (
            so_far.out
            if so_far and so_far.out.dtype == dtype
            else q.new_empty(batch, queries, heads, head_dim, dtype=dtype)
        )
        lse = so_far.lse if so_far else q.new_empty(batch, heads, queries, dtype=torch.float32)
        args = abi.ForwardArgs(self.query_side(q, scores))
        _write_state(args, *(_tensor(so_far.out) if so_far else _NO_TENSOR), *_tensor(out), lse.data_ptr())
        _set_keys(args.block, k, v, block)
        scratch = _memory(self.library.ra_forward_scratch_bytes(args), q)
        args.block.scratch = _address(scratch)
        self.launch("ra_forward", args)
        return OutAndLse(out, lse)

    def backward(
        self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, deterministic: bool
    ) -> BackwardPass:
        return _NativeBackward(self, q, result, dout, dlse, scores, deterministic)

    def query_side(self, q: Tensor, scores: ScoreParams) -> abi.Block:
        """The arguments that stay the same from block to block."""
        batch, queries, heads, head_dim = q.shape
        device, block = q.device, abi.Block()
        sizes = batch, queries, 0, heads, 0, head_dim, scores.group, scores.first_head
        rules = scores.scale, scores.softcap or 0.0, scores.dropout
        pointers = _address(scores.slopes), _address(scores.sinks), _address(scores.seed), 0, 0
        place = 0, self.stream(device) or 0, device.index or 0, torch.get_num_threads()
        _write_block(block, *sizes, *_tensor(q), *_NO_TENSOR * 2, *_NO_INTERVALS, *rules, *pointers, *place)
        return block


class _NativeBackward(BackwardPass):
    def __init__(
        self,
        backend: NativeBackend,
        q: Tensor,
        result: OutAndLse,
        dout: Tensor,
        dlse: Tensor | None,
        scores: ScoreParams,
        deterministic: bool,
    ) -> None:
        q, out, dout = backend.in_reach(q), backend.in_reach(result.out), backend.in_reach(dout)
        lse, dlse = result.lse.contiguous(), None if dlse is None else dlse.contiguous()
        self.delta = torch.empty_like(lse)
        self._backend, self._q = backend, q
        self._args = args = abi.BackwardArgs(backend.query_side(q, scores))
        _write_results(args, *_tensor(out), *_tensor(dout), lse.data_ptr(), _address(dlse), self.delta.data_ptr())
        query_state = _memory(backend.library.ra_query_state_bytes(args), q)
        args.query_state, args.deterministic = _address(query_state), deterministic
        self._pointed_to = (out, dout, lse, dlse, scores, query_state)
        backend.launch("ra_backward_start", args)

    def add_block(self, k: Tensor, v: Tensor, block: Block, dk: Tensor, dv: Tensor, accumulate: bool = False) -> None:
        backend, args = self._backend, self._args
        k, v = backend.in_reach(k), backend.in_reach(v)
        _set_keys(args.block, k, v, block)
        queries_of_key = block.keys_of_query.transposed
        order = backend.key_order(queries_of_key, k.shape[0])
        _write_transposed(args, *_intervals(queries_of_key), _address(order))
        _write_key_gradients(args, *_tensor(dk), *_tensor(dv), accumulate)
        scratch = _memory(backend.library.ra_backward_scratch_bytes(args), k)
        args.block.scratch = _address(scratch)
        backend.launch("ra_backward", args)

    def finish(self) -> Tensor:
        dq = torch.empty_like(self._q, memory_format=torch.contiguous_format)
        _write_dq(self._args, *_tensor(dq))
        self._backend.launch("ra_backward_finish", self._args)
        return dq


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    if not (address := tensor.data_ptr()):  # which the kernels would take for an absent option
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own; pass plain tensors")
    return address


def _memory(size: int, beside: Tensor) -> Tensor | None:
    return beside.new_empty(size, dtype=torch.uint8) if size > 0 else None


def _tensor(tensor: Tensor) -> tuple[int, ...]:
    batch_stride, token_stride, head_stride, _ = tensor.stride()
    return tensor.data_ptr(), batch_stride, token_stride, head_stride, abi.DTYPES[tensor.dtype]


def _intervals(intervals: Intervals) -> tuple[int, ...]:
    table = intervals.table
    if table is None:
        return 0, 0, 0, *intervals.band, 0
    lo, batch = table.data_ptr(), table.shape[1]
    hi = lo + batch * intervals.rows * table.element_size()
    return lo, hi, intervals.rows if batch > 1 else 0, 0, 0, intervals.typical_size


def _set_keys(args: abi.Block, k: Tensor, v: Tensor, block: Block) -> None:
    _, args.keys, args.key_heads, _ = k.shape
    _write_keys(args, *_tensor(k), *_tensor(v), *_intervals(block.keys_of_query))
    args.beside_transfers, scores = block.beside_transfers, args.scores
    scores.query_positions, scores.key_positions = _address(block.query_positions), _address(block.key_positions)
