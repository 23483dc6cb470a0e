"""Kernels that pack rows into a message, and sum those that come back. A program takes one row, with all its heads."""

from __future__ import annotations

import triton
import triton.language as tl

from ringattn_nn.backends.triton import tiling
from ringattn_nn.backends.triton.arguments import Groups, Message, Operand, Result


@triton.jit
def copy_part(part: Operand, message: Message, skip: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    row, place = tl.load(message.rows + tl.program_id(0)), tl.program_id(0).to(tl.int64)
    batch, token = (row // message.tokens).to(tl.int64), row % message.tokens + tl.zeros([HEADS], tl.int32)
    for first_head in range(0, message.heads, HEADS):
        head = first_head + tl.arange(0, HEADS)
        source = tiling.tile_at(part, batch, token, tl.minimum(head, message.heads - 1))
        target = message.data + (place * message.heads + head)[:, None] * message.dim + skip
        for start in range(0, part.dim, WIDTH):
            element = tl.multiple_of(start, WIDTH) + tl.arange(0, WIDTH)
            mask = (head < message.heads)[:, None] & (element < part.dim)[None, :]
            tl.store(target + element[None, :], tiling.load(source, element), mask)


@triton.jit
def gather_rows(first: Operand, second: Operand, message: Message, HEADS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    copy_part(first, message, 0, HEADS, WIDTH)
    copy_part(second, message, first.dim, HEADS, WIDTH)


@triton.jit
def read(tensor: Result, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if tensor.is_narrow != 0:
        values = tl.load(tensor.narrow + offsets, mask).to(tl.float32)
    else:
        values = tl.load(tensor.wide + offsets, mask)
    return values


@triton.jit
def add_part(
    sums: Result, terms: Result, groups: Groups, skip: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    target = tl.load(groups.targets + tl.program_id(0)).to(tl.int64)
    begin, end = tl.load(groups.starts + tl.program_id(0)), tl.load(groups.starts + tl.program_id(0) + 1)
    for first_head in range(0, groups.heads, HEADS):
        head = first_head + tl.arange(0, HEADS)
        row, exists = target * groups.heads + head, head < groups.heads
        for start in range(0, sums.dim, WIDTH):
            element = tl.multiple_of(start, WIDTH) + tl.arange(0, WIDTH)
            offsets, mask = tiling.result_offsets(sums, row, exists, element)
            total = read(sums, offsets, mask)
            for index in range(begin, end):
                term = tl.load(groups.order + index).to(tl.int64) * groups.heads + head
                total += read(terms, term[:, None] * terms.dim + skip + element[None, :], mask)
            tiling.store(sums, row, exists, element, total, 0)


@triton.jit
def add_rows(dk: Result, dv: Result, terms: Result, groups: Groups, HEADS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    add_part(dk, terms, groups, 0, HEADS, WIDTH)
    add_part(dv, terms, groups, dk.dim, HEADS, WIDTH)
