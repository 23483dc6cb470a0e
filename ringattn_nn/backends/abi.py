"""The structures and entry points of kernels/ringattn_kernels.h, for ctypes."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from ctypes import c_double, c_int64, c_void_p

import torch

VERSION = 4
MAX_TOKENS, MAX_BATCH, MAX_HEADS = 1 << 28, 65535, 4096
KEY_CHUNK = 128
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
ERRORS: dict[int, type[Exception]] = {1: ValueError, 2: MemoryError, 3: RuntimeError}
_STRUCT_CODES: dict[type, str] = {c_int64: "q", c_void_p: "P", c_double: "d"}


def _fields(*groups: tuple[str, type]) -> list[tuple[str, type]]:
    return [(name, kind) for names, kind in groups for name in names.split()]


class Tensor(ctypes.Structure):
    _fields_ = _fields(("data", c_void_p), ("batch_stride token_stride head_stride dtype", c_int64))


class Intervals(ctypes.Structure):
    _fields_ = _fields(("lo hi", c_void_p), ("batch_stride lo_shift hi_shift typical_size", c_int64))


class TileMask(ctypes.Structure):
    _fields_ = _fields(("starts tiles patterns bits", c_void_p), ("batch_stride", c_int64))


class TileSchedule(ctypes.Structure):
    _fields_ = _fields(("lists tiles patterns turns", c_void_p), ("entry_count pattern_count", c_int64))


class Scores(ctypes.Structure):
    _fields_ = _fields(
        ("scale softcap dropout", c_double),
        ("slopes sinks seed query_positions key_positions", c_void_p),
        ("slopes_batch_stride key_positions_batch_stride", c_int64),
    )


class Block(ctypes.Structure):
    _fields_ = _fields(
        ("batch queries keys heads kv_heads head_dim value_dim group first_head", c_int64),
        ("q k v", Tensor),
        ("keys_of_query", Intervals),
        ("scores", Scores),
        ("scratch stream", c_void_p),
        ("device threads beside_transfers", c_int64),
    )


class ForwardArgs(ctypes.Structure):
    _fields_ = _fields(
        ("block", Block),
        ("previous out", Tensor),
        ("lse", c_void_p),
        ("key_tiles", TileMask),
        ("schedule", TileSchedule),
    )


class BackwardArgs(ctypes.Structure):
    _fields_ = _fields(
        ("block", Block),
        ("queries_of_key", Intervals),
        ("key_order", c_void_p),
        ("out dout", Tensor),
        ("lse dlse delta query_state", c_void_p),
        ("dk dv", Tensor),
        ("accumulate", c_int64),
        ("dq", Tensor),
        ("deterministic", c_int64),
        ("key_tiles query_tiles", TileMask),
        ("schedule", TileSchedule),
    )


class RowsArgs(ctypes.Structure):
    _fields_ = _fields(
        ("batch tokens heads first_dim second_dim count message_rows", c_int64),
        ("first second message", Tensor),
        ("rows starts order stream", c_void_p),
        ("device", c_int64),
    )


def _codes(kind: type) -> str:
    if issubclass(kind, ctypes.Structure):
        return "".join(_codes(field[1]) for field in kind._fields_)
    return _STRUCT_CODES[kind]


def writer(kind: type[ctypes.Structure], first: str, last: str) -> tuple[Callable[..., None], int]:
    """`write(structure, offset, *numbers)`, and the offset at which it fills the fields from `first` to `last`.

    Nested fields are spelled out, and null is 0. Setting them one by one takes longer than a short kernel runs.
    """
    names = [field[0] for field in kind._fields_]
    fields = kind._fields_[names.index(first) : names.index(last) + 1]
    return struct.Struct("".join(_codes(field[1]) for field in fields)).pack_into, getattr(kind, first).offset


def declare(library: ctypes.CDLL) -> None:
    """Give the entry points their types."""
    library.ra_last_error.restype = ctypes.c_char_p
    for args, sizes, launches in (
        (ForwardArgs, ["forward_scratch"], ["forward"]),
        (BackwardArgs, ["query_state", "backward_scratch"], ["backward_start", "backward", "backward_finish"]),
    ):
        results = {f"ra_{name}_bytes": c_int64 for name in sizes} | {f"ra_{name}": ctypes.c_int for name in launches}
        for name, result in results.items():
            function = getattr(library, name)
            function.argtypes, function.restype = [ctypes.POINTER(args)], result
    if hasattr(library, "ra_gather_rows"):
        library.ra_gather_rows.argtypes = library.ra_add_rows.argtypes = [ctypes.POINTER(RowsArgs)]
