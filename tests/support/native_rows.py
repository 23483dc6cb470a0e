"""A CPU backend that packs and sums messages through the C ABI, as "hopper" does, so that a ring has command lists."""

import ctypes

import torch

from ringattn_nn.backends import abi
from ringattn_nn.backends.cpu import OpenMpBackend
from ringattn_nn.backends.hopper import HopperBackend

DTYPES = {code: dtype for dtype, code in abi.DTYPES.items()}
ROWS_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(abi.RowsArgs))


def memory_at(address, count, dtype=torch.int32):
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)


def view_of(tensor, shape):
    strides = tensor.batch_stride, tensor.token_stride, tensor.head_stride, 1
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return memory_at(tensor.data, extent, DTYPES[tensor.dtype]).as_strided(shape, strides)


def parts_of(args):
    """Each tensor, the places of the rows in it, and its columns of the message."""
    rows, dims = memory_at(args.rows, args.count), (args.first_dim, args.second_dim)
    message = view_of(args.message, (1, args.message_rows, args.heads, sum(dims)))[0]
    for tensor, columns in zip((args.first, args.second), message.split(dims, 2), strict=True):
        if dim := columns.shape[2]:
            whole = view_of(tensor, (args.batch, args.tokens, args.heads, dim))
            yield whole, (rows // args.tokens, rows % args.tokens), columns


@ROWS_ENTRY
def gather_rows(args):
    for whole, places, columns in parts_of(args[0]):
        columns.copy_(whole[places])
    return 0


@ROWS_ENTRY
def add_rows(args):
    starts = memory_at(args[0].starts, args[0].count + 1)
    order, targets = memory_at(args[0].order, int(starts[-1])), torch.repeat_interleave(starts.diff())
    for whole, places, columns in parts_of(args[0]):
        whole[places] = whole[places].float().index_add(0, targets, columns[order].float()).to(whole.dtype)
    return 0


class OpenMpWithRows(HopperBackend, OpenMpBackend, takes_command_lists=True):
    name = "openmp-with-rows"
    why_unsuited, takes_value_dim = OpenMpBackend.why_unsuited, OpenMpBackend.takes_value_dim
    describe, place, allocator = OpenMpBackend.describe, OpenMpBackend.place, OpenMpBackend.allocator
    context = OpenMpBackend.context

    def load(self):
        library = OpenMpBackend.load(self)
        library.ra_gather_rows, library.ra_add_rows = gather_rows, add_rows
        return library
