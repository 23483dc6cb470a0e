"""NVIDIA's Hopper GPUs (H100, H200): SYCL kernels built to cubins, launched by the CUDA driver on torch's stream."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from ringattn_nn import upstream
from ringattn_nn.backends import abi
from ringattn_nn.backends.contract import Intervals, RowGroups
from ringattn_nn.backends.library import Unavailable, library_path, open_library
from ringattn_nn.backends.native import NativeBackend
from ringattn_nn.backends.tile_mask import TileMask
from ringattn_nn.backends.tile_schedule import backward_schedule, deterministic_schedule, forward_schedule

CAPABILITY = (9, 0)
MAX_HEAD_DIM = 256
# TMA wants addresses and strides in multiples of 16 bytes.
ALIGNMENT_BYTES = 16
ALIGNMENT_ELEMENTS = 8
_write_rows, _ = abi.writer(abi.RowsArgs, "batch", "device")


class HopperBackend(NativeBackend):
    name = "hopper"
    takes_tile_masks = True

    def load(self) -> ctypes.CDLL:
        if torch.version.cuda is None or not torch.cuda.is_available():
            raise Unavailable("torch sees no NVIDIA GPU")
        if not _hopper_devices():
            raise Unavailable(f"it needs an H100 or H200, and this GPU is {torch.cuda.get_device_name(0)}")
        return open_library(library_path("hopper", self.name))

    def why_unsuited(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        if device.type != "cuda":
            return f"it runs on NVIDIA GPUs, and the tensors are on {device}"
        if dtype not in (torch.bfloat16, torch.float16):
            return f"it takes bfloat16 and float16, not {dtype}"
        if head_dim % ALIGNMENT_ELEMENTS or head_dim > MAX_HEAD_DIM:
            return f"it takes head sizes in multiples of {ALIGNMENT_ELEMENTS} up to {MAX_HEAD_DIM}, not {head_dim}"
        if (device.index or 0) not in _hopper_devices():
            return f"it needs an H100 or H200, and {device} is not one"
        return None

    def takes_value_dim(self, head_dim: int, value_dim: int) -> bool:
        return all(size % ALIGNMENT_ELEMENTS == 0 and size <= MAX_HEAD_DIM for size in (head_dim, value_dim))

    def describe(self) -> str:
        return torch.cuda.get_device_name(_hopper_devices()[0])

    def place(self, q: Tensor) -> tuple[int, int, int]:
        return upstream.current_cuda_stream(index := q.get_device()), index, 1

    def key_order(self, queries_of_key: Intervals, batch: int) -> Tensor | None:
        table = queries_of_key.table
        return queries_of_key.longest_first if table is not None and table.shape[1] == batch else None

    def schedule(self, tiles: TileMask, backward: bool, deterministic: bool = False) -> tuple[int, ...]:
        of_backward = deterministic_schedule if deterministic else backward_schedule
        return tiles.derived(of_backward if backward else forward_schedule).abi_fields

    def readable(self, tensor: Tensor) -> Tensor:
        return tensor if _suits_tma(tensor) else tensor.clone(memory_format=torch.contiguous_format)

    def gather_rows(self, parts: Sequence[Tensor], rows: Tensor) -> Tensor:
        first, count = parts[0], rows.shape[0]
        (batch, tokens, heads, first_dim), second_dim = first.shape, parts[1].shape[3] if len(parts) > 1 else 0
        if (first_dim | second_dim) % ALIGNMENT_ELEMENTS or first.dtype not in abi.DTYPES:
            return super().gather_rows(parts, rows)
        message = first.new_empty(count * heads * (first_dim + second_dim))
        if count and heads:
            first, first_fields = self.operand(first)
            _second, second_fields = self.operand(parts[1]) if second_dim else (None, first_fields)
            args, (stream, device, _) = abi.RowsArgs(), self.place(first)
            # fmt: off
            _write_rows(
                args, 0, batch, tokens, heads, first_dim, second_dim, count, count, *first_fields, *second_fields,
                *_message(message, heads, first_dim + second_dim), _indices(rows), 0, 0, stream, device,
            )
            # fmt: on
            self.check(self.library.ra_gather_rows(args), args)
        return message

    def add_rows(self, dk: Tensor, dv: Tensor, terms: Tensor, groups: RowGroups) -> None:
        (keys, key_fields), (values, value_fields) = self.operand(dk), self.operand(dv)
        (batch, tokens, heads, head_dim), value_dim = dk.shape, dv.shape[3]
        if keys is not dk or values is not dv or (head_dim | value_dim) % ALIGNMENT_ELEMENTS:
            super().add_rows(dk, dv, terms, groups)
        elif size := terms.numel():
            args, (stream, device, _), width = abi.RowsArgs(), self.place(dk), head_dim + value_dim
            # fmt: off
            _write_rows(
                args, 0, batch, tokens, heads, head_dim, value_dim, groups.targets.shape[0], size // (heads * width),
                *key_fields, *value_fields, *_message(terms, heads, width), *map(_indices, groups), stream, device,
            )
            # fmt: on
            self.check(self.library.ra_add_rows(args), args)


def _message(flat: Tensor, heads: int, width: int) -> tuple[int, ...]:
    return flat.data_ptr(), 0, heads * width, width, abi.DTYPES[flat.dtype]


def _indices(tensor: Tensor) -> int:
    if tensor.dtype != torch.int32 or not tensor.is_contiguous():
        raise ValueError(f"row indices must be contiguous int32, not {tensor.dtype} with strides {tensor.stride()}")
    return tensor.data_ptr()


def _suits_tma(tensor: Tensor) -> bool:
    if tensor.data_ptr() % ALIGNMENT_BYTES:
        return False
    if tensor.is_contiguous():
        return True
    *strides, element_stride = tensor.stride()
    for size, stride in zip(tensor.shape, strides, strict=False):
        if size > 1 and (not stride or stride % ALIGNMENT_ELEMENTS):
            return False
    return element_stride == 1


@cache
def _hopper_devices() -> list[int]:
    count = 0 if torch.version.cuda is None else torch.cuda.device_count()
    return [index for index in range(count) if torch.cuda.get_device_capability(index) == CAPABILITY]
