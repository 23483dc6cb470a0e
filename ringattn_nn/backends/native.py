"""The back-end contract over the C ABI. A subclass says how to load its library, and on which stream to run."""

from __future__ import annotations

import ctypes
import threading
from abc import abstractmethod

import torch
from torch import Tensor

from . import abi
from .contract import Backend, BackwardPass, Block, Intervals, Scores, Softmax
from .library import Unavailable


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

    def _library_or_reason(self) -> ctypes.CDLL | str:
        with self._loading:
            if self._loaded is None:
                try:
                    self._loaded = self.load()
                except Unavailable as reason:
                    self._loaded = str(reason)
            return self._loaded

    @property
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
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, so_far: Softmax | None, final: bool
    ) -> Softmax:
        q, k, v = self.readable(q), self.readable(k), self.readable(v)
        batch, queries, heads, _ = q.shape
        dtype = q.dtype if final else torch.float32
        out = so_far.out if so_far and so_far.out.dtype == dtype else q.new_empty(q.shape, dtype=dtype)
        lse = so_far.lse if so_far else q.new_empty((batch, heads, queries), dtype=torch.float32)
        args = abi.ForwardArgs(self.query_side(q, scores), out=_tensor(out), lse=lse.data_ptr())
        _set_keys(args.block, k, v, block)
        if so_far:
            args.previous = _tensor(so_far.out)
        scratch = _memory(self.library.ra_forward_scratch_bytes(args), q)
        args.block.scratch = _address(scratch)
        self.launch("ra_forward", args)
        return Softmax(out, lse)

    def backward(
        self, q: Tensor, result: Softmax, dout: Tensor, dlse: Tensor | None, scores: Scores, deterministic: bool
    ) -> BackwardPass:
        return _NativeBackward(self, q, result, dout, dlse, scores, deterministic)

    def query_side(self, q: Tensor, scores: Scores) -> abi.Block:
        """The arguments that stay the same from block to block."""
        batch, queries, heads, head_dim = q.shape
        pointers = _address(scores.slopes), _address(scores.sinks), _address(scores.seed)
        return abi.Block(
            batch=batch,
            queries=queries,
            heads=heads,
            head_dim=head_dim,
            group=scores.group,
            first_head=scores.first_head,
            q=_tensor(q),
            scores=abi.Scores(scores.scale, scores.softcap or 0.0, scores.dropout, *pointers),
            stream=self.stream(q.device),
            device=q.device.index or 0,
            threads=torch.get_num_threads(),
        )


class _NativeBackward(BackwardPass):
    def __init__(
        self,
        backend: NativeBackend,
        q: Tensor,
        result: Softmax,
        dout: Tensor,
        dlse: Tensor | None,
        scores: Scores,
        deterministic: bool,
    ) -> None:
        q, out, dout = backend.readable(q), backend.readable(result.out), backend.readable(dout)
        lse, dlse = result.lse.contiguous(), None if dlse is None else dlse.contiguous()
        self.delta = torch.empty_like(lse)
        self._backend, self._q = backend, q
        self._args = abi.BackwardArgs(
            backend.query_side(q, scores),
            out=_tensor(out),
            dout=_tensor(dout),
            lse=lse.data_ptr(),
            dlse=_address(dlse),
            delta=self.delta.data_ptr(),
            deterministic=deterministic,
        )
        query_state = _memory(backend.library.ra_query_state_bytes(self._args), q)
        self._args.query_state = _address(query_state)
        self._pointed_to = (out, dout, lse, dlse, scores, query_state)
        backend.launch("ra_backward_start", self._args)

    def add_block(self, k: Tensor, v: Tensor, block: Block, dk: Tensor, dv: Tensor) -> None:
        backend, args = self._backend, self._args
        k, v = backend.readable(k), backend.readable(v)
        _set_keys(args.block, k, v, block)
        args.queries_of_key = _intervals(block.keys_of_query.transposed)
        args.dk, args.dv = _tensor(dk), _tensor(dv)
        scratch = _memory(backend.library.ra_backward_scratch_bytes(args), k)
        args.block.scratch = _address(scratch)
        backend.launch("ra_backward", args)

    def finish(self) -> Tensor:
        dq = self._q.new_empty(self._q.shape)
        self._args.dq = _tensor(dq)
        self._backend.launch("ra_backward_finish", self._args)
        return dq


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _memory(size: int, beside: Tensor) -> Tensor | None:
    return beside.new_empty(size, dtype=torch.uint8) if size > 0 else None


def _tensor(tensor: Tensor) -> abi.Tensor:
    return abi.Tensor(tensor.data_ptr(), *tensor.stride()[:3], abi.DTYPES[tensor.dtype])


def _intervals(intervals: Intervals) -> abi.Intervals:
    table = intervals.table
    if table is None:
        return abi.Intervals(None, None, 0, *intervals.band)
    lo, batch = table.data_ptr(), table.shape[1]
    return abi.Intervals(lo, lo + batch * intervals.rows * table.element_size(), intervals.rows if batch > 1 else 0)


def _set_keys(args: abi.Block, k: Tensor, v: Tensor, block: Block) -> None:
    args.keys, args.key_heads = k.shape[1:3]
    args.k, args.v = _tensor(k), _tensor(v)
    args.keys_of_query = _intervals(block.keys_of_query)
    args.scores.query_positions = _address(block.query_positions)
    args.scores.key_positions = _address(block.key_positions)
