"""Device code that all kernels share: which tile a program takes, which columns it sees, and loads and products.

A program holds a tile of rows and sweeps the columns that they see. Rows are queries, but for dk and dv, where they
are keys. With a tile mask (`TILED`), a sweep counts along the row's listed tiles as if they lay side by side.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ringattn_nn.backends import tile_mask
from ringattn_nn.backends.triton import tile_lists
from ringattn_nn.backends.triton.arguments import ALIGNMENT_BYTES, ALIGNMENT_ELEMENTS, Bounds, Operand, Result, Sizes

VECTOR_BYTES, VECTOR_ELEMENTS = tl.constexpr(ALIGNMENT_BYTES), tl.constexpr(ALIGNMENT_ELEMENTS)
# Neighbouring programs work on this many KV heads: few enough to share tiles in L2, and enough to level the last wave.
HEADS_AT_ONCE = tl.constexpr(8)
MASK_TILE, MASK_WORDS = tl.constexpr(tile_mask.TILE), tl.constexpr(tile_mask.TILE_WORDS)
WORD_BITS, TABLE_FIELDS = tl.constexpr(tile_mask.WORD_BITS), tl.constexpr(tile_lists.TABLE_FIELDS)


class Span(NamedTuple):
    """The rows see nothing outside `[begin, end)`, and each sees all of the whole tiles `[inner_begin, inner_end)`."""

    begin: tl.tensor
    inner_begin: tl.tensor
    inner_end: tl.tensor
    end: tl.tensor
    first_entry: tl.tensor  # of a tile mask


class Seen(NamedTuple):
    """The columns of each row, as `[rows, 1]`."""

    lo: tl.tensor
    count: tl.tensor


class SeenBits(NamedTuple):
    """The same with a tile mask: the patterns of the sweep, and each row's place in a pattern, as `[rows]`."""

    patterns: tl.tensor
    bits: tl.tensor
    first_word: tl.tensor


class Tile(NamedTuple):
    """Some rows of an operand, each at `base` plus its offset in bytes."""

    base: tl.tensor
    offsets: tl.tensor
    dim: tl.tensor


class Queries(NamedTuple):
    """The rows of a tile in which the heads that share a KV head alternate. Rows past the end repeat the last query."""

    query: tl.tensor
    head: tl.tensor
    exists: tl.tensor
    first: tl.tensor
    last: tl.tensor


@triton.jit
def place(
    sizes: Sizes, bounds: Bounds, ROWS: tl.constexpr, OF_QUERIES: tl.constexpr, TILED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's tile of rows, batch row and KV head. The longest sweeps of a causal or tile mask start first."""
    lanes = sizes.batch * sizes.kv_heads
    tiles = tl.num_programs(0) // lanes
    first_lane = tl.program_id(0) // tiles // HEADS_AT_ONCE * HEADS_AT_ONCE
    index, width = tl.program_id(0) - first_lane * tiles, tl.minimum(lanes - first_lane, HEADS_AT_ONCE)
    tile, lane = index // width, first_lane + index % width
    batch, kv_head = (lane // sizes.kv_heads).to(tl.int64), lane % sizes.kv_heads
    if TILED:
        per_mask_tile = (heads_of(sizes, kv_head)[1] if OF_QUERIES else 1) * (MASK_TILE // ROWS)
        turn = tile // per_mask_tile
        exists = turn < tl.cdiv(sizes.queries if OF_QUERIES else sizes.keys, MASK_TILE)
        mask_tile = tl.load(bounds.table + batch * bounds.batch_stride + turn * TABLE_FIELDS + 3, exists, turn)
        tile += (mask_tile - turn) * per_mask_tile
    elif OF_QUERIES:
        tile = tiles - 1 - tile
    return tile, batch, kv_head


@triton.jit
def heads_of(sizes: Sizes, kv_head: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first query head of a KV head, and their number. A Ulysses rank may hold only a part of a group."""
    begin = kv_head * sizes.group - sizes.first_head % sizes.group
    first = tl.maximum(begin, 0)
    return first, tl.minimum(begin + sizes.group, sizes.heads) - first


@triton.jit
def packed_queries(sizes: Sizes, tile: tl.tensor, kv_head: tl.tensor, ROWS: tl.constexpr) -> Queries:
    first_head, heads = heads_of(sizes, kv_head)
    first_row = tile.to(tl.int64) * ROWS
    first = first_row // heads
    skipped, first = (first_row - first * heads).to(tl.int32), tl.minimum(first, sizes.queries).to(tl.int32)
    row = skipped + tl.arange(0, ROWS)
    query, last = first + row // heads, tl.minimum(first + (skipped + ROWS - 1) // heads, sizes.queries - 1)
    return Queries(tl.minimum(query, last), first_head + row % heads, query <= last, first, last)


@triton.jit
def interval(bounds: Bounds, batch: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, ...]:
    if bounds.has_table != 0:
        entry = bounds.table + batch * bounds.batch_stride + row
        lo, hi = tl.load(entry), tl.load(entry + bounds.hi_offset)
    else:
        lo = tl.minimum(tl.maximum(row + bounds.lo_shift, 0), bounds.columns)
        hi = tl.minimum(tl.maximum(row + bounds.hi_shift, 0), bounds.columns)
    return lo, hi


@triton.jit
def seen_columns(bounds: Bounds, batch: tl.tensor, row: tl.tensor) -> Seen:
    lo, hi = interval(bounds, batch, row)
    return Seen(lo[:, None], tl.maximum(hi - lo, 0).to(tl.uint32)[:, None])


@triton.jit
def seen_bits(bounds: Bounds, span: Span, row: tl.tensor) -> SeenBits:
    return SeenBits(bounds.patterns + span.first_entry, bounds.bits, row % MASK_TILE * MASK_WORDS)


@triton.jit
def seen_by(bounds: Bounds, span: Span, batch: tl.tensor, row: tl.tensor, TILED: tl.constexpr) -> Seen | SeenBits:
    return seen_bits(bounds, span, row) if TILED else seen_columns(bounds, batch, row)


@triton.jit
def span_of(
    bounds: Bounds,
    batch: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
    TILED: tl.constexpr,
) -> Span:
    """This split's share of what the rows from `first` to `last` see. It begins at a multiple of `ALIGN`."""
    if TILED:
        fields = bounds.table + batch * bounds.batch_stride + first // MASK_TILE * TABLE_FIELDS
        first_entry = tl.load(fields)
        first_lo, last_lo = 0, (tl.load(fields + 1) - first_entry) * MASK_TILE
        last_hi = (tl.load(fields + 2) - first_entry) * MASK_TILE
        first_hi = last_hi
    else:
        first_entry = 0
        first_lo, first_hi = interval(bounds, batch, first)
        last_lo, last_hi = interval(bounds, batch, last)
    begin = first_lo // ALIGN * ALIGN
    length = tl.where(last_hi > first_lo, last_hi - begin, 0)
    share = tl.cdiv(length, COLUMNS * tl.num_programs(1)) * COLUMNS
    end = begin + tl.minimum(length, (tl.program_id(1) + 1) * share)
    begin += tl.program_id(1) * share
    end = tl.maximum(begin, end)
    inner_begin = begin + tl.cdiv(tl.maximum(tl.minimum(last_lo, end) - begin, 0), COLUMNS) * COLUMNS
    inner_end = inner_begin + tl.maximum(tl.minimum(first_hi, end) - inner_begin, 0) // COLUMNS * COLUMNS
    return Span(begin, inner_begin, inner_end, end, first_entry)


@triton.jit
def listed_tile(bounds: Bounds, span: Span, start: tl.tensor, TILED: tl.constexpr) -> tl.tensor:
    """The tile mask's column tile at this point of the sweep.

    Loops fetch it one step early. A load in the same step would take stages of the pipeline from the operands' loads.
    """
    return tl.load(bounds.tiles + span.first_entry + start // MASK_TILE, start < span.end, 0) if TILED else 0


@triton.jit
def within_tile(start: tl.tensor) -> tl.tensor:
    return tl.cast(start, tl.int32) & (MASK_TILE - 1)


@triton.jit
def column_at(start: tl.tensor, listed: tl.tensor, TILED: tl.constexpr) -> tl.tensor:
    return listed * MASK_TILE + within_tile(start) if TILED else start


@triton.jit
def columns_from(bounds: Bounds, span: Span, first: tl.tensor, COLUMNS: tl.constexpr, TILED: tl.constexpr) -> tl.tensor:
    """Those past the end repeat the last, so that no load needs a mask for them."""
    return tl.minimum(first + tl.arange(0, COLUMNS), (bounds.columns if TILED else span.end) - 1)


@triton.jit
def at_edge(span: Span, start: tl.tensor) -> tl.tensor:
    return (start < span.inner_begin) | (start >= span.inner_end)


@triton.jit
def in_interval(seen: Seen, start: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """One comparison tests both bounds, as a column before `lo` wraps round."""
    return (tl.arange(0, COLUMNS)[None, :] + (start - seen.lo)).to(tl.uint32) < seen.count


@triton.jit
def in_bits(seen: SeenBits, start: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    pattern, column = tl.load(seen.patterns + start // MASK_TILE), tl.arange(0, COLUMNS)[None, :]
    words = pattern.to(tl.int64) * (MASK_TILE * MASK_WORDS) + (seen.first_word + within_tile(start) // WORD_BITS)
    partial = words >= 0
    word = tl.load(seen.bits + words, partial, -1)[:, None]
    if COLUMNS < WORD_BITS:
        word >>= within_tile(start) % WORD_BITS
    # Each register's column is known to be in one word, so these choices cost nothing.
    for index in tl.static_range(1, COLUMNS // WORD_BITS):
        later = tl.load(seen.bits + words + index, partial, -1)[:, None]
        word = tl.where(column >= index * WORD_BITS, later, word)
    return (word & (1 << (column & (WORD_BITS - 1)))) != 0


@triton.jit
def visible(seen: Seen | SeenBits, start: tl.tensor, COLUMNS: tl.constexpr, TILED: tl.constexpr) -> tl.tensor:
    return in_bits(seen, start, COLUMNS) if TILED else in_interval(seen, start, COLUMNS)


@triton.jit
def masked(
    values: tl.tensor, fill: tl.constexpr, seen: Seen | SeenBits, span: Span, start: tl.tensor, TILED: tl.constexpr
) -> tl.tensor:
    changed, needs_mask = values, at_edge(span, start)
    if needs_mask:
        changed = tl.where(visible(seen, start, values.shape[1], TILED), values, fill)
    return after_branch(needs_mask, changed, values)


@triton.jit
def after_branch(taken: tl.tensor, changed: tl.tensor, unchanged: tl.tensor) -> tl.tensor:
    """`changed`, which a branch may have left as it was.

    Triton keeps scores in registers between two products only if it sees the second depend on the first, and it does
    not look into branches. This shows it the dependence, and is folded into the branch afterwards.
    """
    return tl.where(taken, changed, unchanged)


@triton.jit
def tile_at(operand: Operand, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> Tile:
    """`head` is one for all rows, or one for each."""
    # Unsigned factors of 32 bits make each row's address a single instruction, which then needs no register.
    offsets = token.to(tl.uint32).to(tl.int64) * operand.token_bytes.to(tl.uint32).to(tl.int64)
    base = operand.data + batch * operand.batch_stride
    if len(head.shape) == 0:
        base += head * operand.head_stride
    else:
        offsets += head * operand.head_stride * (operand.data.dtype.element_ty.primitive_bitwidth // 8)
    return Tile(base, offsets, operand.dim)


@triton.jit
def slice_of_head(WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """The elements of a head for which this program makes results: all, unless the products go by chunks."""
    element = tl.arange(0, WIDTH)
    if CHUNK > 0:
        element += tl.program_id(2) * WIDTH
    return element


@triton.jit
def load(tile: Tile, element: tl.tensor, wanted: tl.tensor | None = None) -> tl.tensor:
    """Elements past the head's size are 0, as are rows that are not `wanted`."""
    addresses = (tile.base + element).to(tl.int64)[None, :] + tile.offsets[:, None]
    pointers = tl.multiple_of(addresses.to(tile.base.dtype), [VECTOR_BYTES, VECTOR_BYTES])
    mask = (element < tile.dim)[None, :]
    if wanted is not None:
        mask &= wanted[:, None]
    return tl.load(tl.max_contiguous(pointers, [1, VECTOR_ELEMENTS]), mask, other=0.0)


@triton.jit
def products(
    rows: tl.tensor, columns: tl.tensor, row_at: Tile, column_at: Tile, CHUNK: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """`rows @ columns.T` over whole heads. Those too large to hold are read again, `CHUNK` elements at a time."""
    if CHUNK == 0:
        total = tl.dot(rows, tl.trans(columns), input_precision=PRECISION)
    else:
        total = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
        for start in range(0, row_at.dim, CHUNK):
            element = tl.multiple_of(start, CHUNK) + tl.arange(0, CHUNK)
            total = tl.dot(load(row_at, element), tl.trans(load(column_at, element)), total, input_precision=PRECISION)
    return total


@triton.jit
def result_offsets(result: Result, row: tl.tensor, exists: tl.tensor, element: tl.tensor) -> tuple[tl.tensor, ...]:
    """Offsets and their mask. `row` counts over all dimensions but the last."""
    return row[:, None] * result.dim + element[None, :], exists[:, None] & (element < result.dim)[None, :]


@triton.jit
def store(
    result: Result, row: tl.tensor, exists: tl.tensor, element: tl.tensor, values: tl.tensor, accumulate: tl.tensor
) -> None:
    offsets, mask = result_offsets(result, row, exists, element)
    if result.is_narrow != 0:
        tl.store(result.narrow + offsets, values.to(result.narrow.dtype.element_ty), mask)
    else:
        if accumulate != 0:
            values += tl.load(result.wide + offsets, mask)
        tl.store(result.wide + offsets, values, mask)
