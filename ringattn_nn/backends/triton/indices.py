"""Kernels that turn a call's indices into places in a block of keys, and those into the bits of a tile mask."""

from __future__ import annotations

import triton
import triton.language as tl

from ringattn_nn.backends.triton import tiling
from ringattn_nn.backends.triton.arguments import Bits, Bounds, Lists, Positions
from ringattn_nn.backends.triton.tiling import MASK_TILE, MASK_WORDS, WORD_BITS


@triton.jit
def some_of_a_query(lists: Lists, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's batch row and query, and `WIDTH` places of its list."""
    row, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    return row // lists.queries, (row % lists.queries).to(tl.int32), row * lists.length + place, place


@triton.jit
def find_slots(indices: Lists, keys: Positions, bounds: Bounds, slots: Lists, WIDTH: tl.constexpr) -> None:
    """The key of each index. It is -1 if the block lacks it, the interval hides it, or it follows its like."""
    batch, query, offsets, place = some_of_a_query(indices, WIDTH)
    index = tl.load(indices.data + offsets, place < indices.length, -1)
    before = tl.load(indices.data + offsets - 1, (place > 0) & (place < indices.length), -1)
    positions = keys.data + batch * keys.batch_stride
    slot, step = tl.zeros([WIDTH], tl.int32), keys.first_step
    while step > 0:
        smaller = tl.load(positions + tl.minimum(slot + step, bounds.columns) - 1) < index
        slot, step = tl.where(smaller, tl.minimum(slot + step, bounds.columns - 1), slot), step // 2
    lo, hi = tiling.interval(bounds, batch, query)
    seen = (tl.load(positions + slot) == index) & (index >= 0) & (index != before) & (slot >= lo) & (slot < hi)
    tl.store(slots.data + offsets, tl.where(seen, slot, -1), place < indices.length)


@triton.jit
def set_bits(slots: Lists, bits: Bits, WIDTH: tl.constexpr) -> None:
    batch, query, offsets, place = some_of_a_query(slots, WIDTH)
    key = tl.load(slots.data + offsets, place < slots.length, -1) - bits.first_key
    row_tile = batch * tl.cdiv(slots.queries, MASK_TILE) + query // MASK_TILE
    pattern = key // MASK_TILE + row_tile * tl.cdiv(bits.keys, MASK_TILE)
    word = (pattern * MASK_TILE + query % MASK_TILE) * MASK_WORDS + key % MASK_TILE // WORD_BITS
    tl.atomic_or(bits.data + word, 1 << (key & (WORD_BITS - 1)), (key >= 0) & (key < bits.keys), sem="relaxed")
