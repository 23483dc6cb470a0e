"""The backend contract over the C ABI. A subclass says how to load its library, and on which stream to run."""

from __future__ import annotations

import ctypes
import threading
from abc import abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from ringattn_nn.backends import abi
from ringattn_nn.backends.contract import Backend, BackwardPass, Block, Intervals, OutAndLse, ScoreParams, batch_stride
from ringattn_nn.backends.library import Unavailable
from ringattn_nn.backends.tile_mask import TileMask

_write_forward, _ = abi.writer(abi.ForwardArgs, "block", "lse")
_write_backward, _ = abi.writer(abi.BackwardArgs, "block", "deterministic")
_write_keys, _KEYS_AT = abi.writer(abi.Block, "k", "keys_of_query")
_write_transposed, _TRANSPOSED_AT = abi.writer(abi.BackwardArgs, "queries_of_key", "key_order")
_write_key_gradients, _KEY_GRADIENTS_AT = abi.writer(abi.BackwardArgs, "dk", "accumulate")
_write_dq, _DQ_AT = abi.writer(abi.BackwardArgs, "dq", "dq")
_FLOAT_BYTES = 4
_NO_TENSOR, _NO_INTERVALS = (0,) * 5, (0,) * 6
_NO_KEYS = (*_NO_TENSOR, *_NO_TENSOR, *_NO_INTERVALS)
_NO_GRADIENTS = (*_NO_TENSOR, *_NO_TENSOR, False, *_NO_TENSOR)
_NO_BLOCK = Block(Intervals(0, 0))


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

    def schedule(self, tiles: TileMask, backward: bool, deterministic: bool = False) -> tuple[int, ...]:
        """The fields of the ABI's `schedule`, for kernels that use it."""
        return ()

    def place(self, q: Tensor) -> tuple[int, int, int]:
        """The ABI's `stream`, `device` and `threads`."""
        device = q.device
        return self.stream(device) or 0, device.index or 0, torch.get_num_threads()

    def operand(self, tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """The tensor or its readable copy, which must outlive the launch, and its fields in the ABI."""
        # The result of an asynchronous collective has no memory of its own until an operator reads it.
        tensor = self.readable(tensor if tensor.data_ptr() else tensor.clone())
        return tensor, _tensor(tensor)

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

    def check(self, status: int, args: ctypes.Structure) -> None:
        """Follows every launch."""
        if status:
            raise abi.ERRORS[status](f'backend "{self.name}": {self.library.ra_last_error().decode()}')

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
    ) -> OutAndLse:
        (q, q_fields), (k, k_fields), (v, v_fields) = self.operand(q), self.operand(k), self.operand(v)
        (batch, queries, heads, head_dim), (_, keys, kv_heads, value_dim) = q.shape, v.shape
        dtype = q.dtype if final else torch.float32
        if so_far and so_far.out.dtype == dtype:
            out = so_far.out
        else:
            out = q.new_empty(batch, queries, heads, value_dim, dtype=dtype)
        lse = so_far.lse if so_far else q.new_empty(batch, heads, queries, dtype=torch.float32)
        args = abi.ForwardArgs()
        # fmt: off
        _write_forward(
            args, 0, batch, queries, keys, heads, kv_heads, head_dim, value_dim, scores.group, scores.first_head,
            *q_fields, *k_fields, *v_fields, *block.keys_of_query.abi_fields, *_scores(scores, block),
            0, *self.place(q), block.beside_transfers,
            *(_tensor(so_far.out) if so_far else _NO_TENSOR), *_tensor(out), lse.data_ptr(),
        )
        # fmt: on
        if block.tiles is not None:
            args.key_tiles, args.schedule = block.tiles.abi_fields, self.schedule(block.tiles, backward=False)
        if size := self.library.ra_forward_scratch_bytes(args):
            scratch = q.new_empty(size, dtype=torch.uint8)
            args.block.scratch = scratch.data_ptr()
        self.check(self.library.ra_forward(args), args)
        return OutAndLse(out, lse)

    def backward(
        self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, deterministic: bool
    ) -> BackwardPass:
        return _NativeBackward(self, q, result, dout, dlse, scores, deterministic)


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
        (q, q_fields), (out, out_fields), (dout, dout_fields) = map(backend.operand, (q, result.out, dout))
        lse, dlse = result.lse.contiguous(), None if dlse is None else dlse.contiguous()
        batch, queries, heads, head_dim = q.shape
        self._backend, self._q, self._lse = backend, q, lse
        self._args = args = abi.BackwardArgs()
        # fmt: off
        _write_backward(
            args, 0, batch, queries, 0, heads, 0, head_dim, out.shape[3], scores.group, scores.first_head,
            *q_fields, *_NO_KEYS, *_scores(scores, _NO_BLOCK), 0, *backend.place(q), False, *_NO_INTERVALS, 0,
            *out_fields, *dout_fields, lse.data_ptr(), _address(dlse), 0, 0, *_NO_GRADIENTS, deterministic,
        )
        # fmt: on
        # One allocation holds the query state and then delta.
        state_floats = -(-backend.library.ra_query_state_bytes(args) // _FLOAT_BYTES)
        self._memory = lse.new_empty(state_floats + batch * heads * queries)
        args.query_state = address = self._memory.data_ptr()
        args.delta = address + state_floats * _FLOAT_BYTES
        self._pointed_to = out, dout, dlse, scores
        backend.check(backend.library.ra_backward_start(args), args)

    @cached_property
    def delta(self) -> Tensor:  # type: ignore[override]
        return self._memory[-self._lse.numel() :].view_as(self._lse)

    def add_block(self, k: Tensor, v: Tensor, block: Block, dk: Tensor, dv: Tensor, accumulate: bool = False) -> None:
        backend, args = self._backend, self._args
        (k, k_fields), (v, v_fields) = backend.operand(k), backend.operand(v)
        fields = args.block
        batch, fields.keys, fields.kv_heads, _ = k.shape
        _write_keys(args, _KEYS_AT, *k_fields, *v_fields, *block.keys_of_query.abi_fields)
        if fields.scores.key_positions or block.key_positions is not None:
            rules = fields.scores
            rules.query_positions, rules.key_positions, rules.key_positions_batch_stride = _positions(block)
        queries_of_key = block.keys_of_query.transposed
        order = backend.key_order(queries_of_key, batch)
        _write_transposed(args, _TRANSPOSED_AT, *queries_of_key.abi_fields, _address(order))
        _write_key_gradients(args, _KEY_GRADIENTS_AT, *_tensor(dk), *_tensor(dv), accumulate)
        tiles = block.tiles
        args.key_tiles, args.query_tiles = (tiles.abi_fields, tiles.transposed.abi_fields) if tiles else ((), ())
        args.schedule = backend.schedule(tiles, backward=True, deterministic=bool(args.deterministic)) if tiles else ()
        fields.beside_transfers = block.beside_transfers
        if size := backend.library.ra_backward_scratch_bytes(args):
            scratch = k.new_empty(size, dtype=torch.uint8)
            fields.scratch = scratch.data_ptr()
        backend.check(backend.library.ra_backward(args), args)

    def finish(self) -> Tensor:
        dq = self._q.new_empty(*self._q.shape)
        _write_dq(self._args, _DQ_AT, *_tensor(dq))
        self._backend.check(self._backend.library.ra_backward_finish(self._args), self._args)
        return dq


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    if not (address := tensor.data_ptr()):  # which the kernels would take for an absent option
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own; pass plain tensors")
    return address


def _tensor(tensor: Tensor) -> tuple[int, ...]:
    batch_stride, token_stride, head_stride, _ = tensor.stride()
    return tensor.data_ptr(), batch_stride, token_stride, head_stride, abi.DTYPES[tensor.dtype]


def _scores(scores: ScoreParams, block: Block) -> tuple[float, ...]:
    scale, _, _, softcap, dropout, seed, slopes, sinks, _ = scores
    if seed is None and slopes is None and sinks is None:
        return scale, softcap or 0.0, dropout, 0, 0, 0, 0, 0, 0, 0
    query_positions, key_positions, key_stride = _positions(block)
    pointers = _address(slopes), _address(sinks), _address(seed), query_positions, key_positions
    return scale, softcap or 0.0, dropout, *pointers, batch_stride(slopes), key_stride


def _positions(block: Block) -> tuple[int, int, int]:
    return _address(block.query_positions), _address(block.key_positions), batch_stride(block.key_positions)
