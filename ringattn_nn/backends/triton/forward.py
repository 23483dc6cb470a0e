"""The forward kernels."""

from __future__ import annotations

import triton
import triton.language as tl

from ringattn_nn.backends.triton import scores, tiling
from ringattn_nn.backends.triton.arguments import Bounds, Lse, Operand, Result, Rules, Sizes, Start
from ringattn_nn.backends.triton.scores import LN_2, LOG2_E, Pairs
from ringattn_nn.backends.triton.tiling import Queries

NOTHING = tl.constexpr(float("-inf"))


@triton.jit
def finite(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from a row's scores. One that has seen nothing would give inf - inf."""
    return tl.where(row_max == NOTHING, 0.0, row_max)


@triton.jit
def softmax_step(score: tl.tensor, scale: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tuple[tl.tensor, ...]:
    """The weights, the factor by which earlier sums shrink, and the rows' new maximum and sum."""
    new_max = tl.maximum(row_max, tl.max(score, 1) * scale)
    weights, fade = tl.exp2(score * scale - finite(new_max)[:, None]), tl.exp2(row_max - finite(new_max))
    return weights, fade, new_max, row_sum * fade + tl.sum(weights, 1)


@triton.jit
def keep_lse(sizes: Sizes, start: Start, lse: Lse, batch: tl.tensor, rows: Queries) -> None:
    """For rows that see nothing, and whose output stays where it is."""
    lse_row = (batch * sizes.heads + rows.head) * sizes.queries + rows.query
    tl.store(lse.data + lse_row, tl.load(start.lse + lse_row), rows.exists)


@triton.jit
def finish(
    rules: Rules,
    sizes: Sizes,
    start: Start,
    out: Result,
    lse: Lse,
    batch: tl.tensor,
    rows: Queries,
    v_element: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    total: tl.tensor,
) -> None:
    """Normalise a sweep's sums, and store them."""
    split_batch = tl.program_id(1) * sizes.batch + batch
    lse_row = (split_batch * sizes.heads + rows.head) * sizes.queries + rows.query
    # The first split takes in what came before.
    has_state = (start.has_state != 0) & (tl.program_id(1) == 0)
    earlier = tl.full(row_max.shape, NOTHING, tl.float32)
    if has_state:
        earlier = tl.load(start.lse + lse_row)
    elif (start.has_sinks != 0) & (tl.program_id(1) == 0):
        earlier = tl.load(start.sinks + rows.head)
    row_max *= LN_2
    shift = finite(tl.maximum(row_max, earlier))
    fade, earlier_weight = tl.exp(row_max - shift), tl.exp(earlier - shift)
    row_sum = row_sum * fade + earlier_weight
    if tl.program_id(2) == 0:
        tl.store(lse.data + lse_row, shift + tl.log(row_sum), rows.exists)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    total *= (fade * rules.kept_scale / row_sum)[:, None]
    out_row = (split_batch * sizes.queries + rows.query) * sizes.heads + rows.head
    if has_state:
        offsets, mask = tiling.result_offsets(out, out_row, rows.exists, v_element)
        total += tl.load(start.out + offsets, mask, 0.0) * (earlier_weight / row_sum)[:, None]
    tiling.store(out, out_row, rows.exists, v_element, total, 0)


@triton.jit
def attend(
    q: Operand,
    k: Operand,
    v: Operand,
    bounds: Bounds,
    rules: Rules,
    sizes: Sizes,
    start: Start,
    out: Result,
    lse: Lse,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    QK_WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    GENERAL: tl.constexpr,
    TILED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    tile, batch, kv_head = tiling.place(sizes, bounds, ROWS, True, TILED)
    rows = tiling.packed_queries(sizes, tile, kv_head, ROWS)
    if rows.first > rows.last:
        return
    span = tiling.span_of(bounds, batch, rows.first, rows.last, COLUMNS, 1, TILED)
    if (sizes.accumulate != 0) & (span.begin == span.end):
        keep_lse(sizes, start, lse, batch, rows)
        return

    qk_element, v_element = tl.arange(0, QK_WIDTH), tiling.slice_of_head(V_WIDTH, CHUNK)
    q_at = tiling.tile_at(q, batch, rows.query, rows.head)
    q_tile = tiling.load(q_at, qk_element)
    seen = tiling.seen_by(bounds, span, batch, rows.query, TILED)
    # A positive scale can wait until after the maximum, and then shares an instruction with the subtraction.
    late_scale = 1.0 if GENERAL else rules.scale * LOG2_E
    row_max, row_sum = tl.full([ROWS], NOTHING, tl.float32), tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, V_WIDTH], tl.float32)
    listed = tiling.listed_tile(bounds, span, span.begin, TILED)
    for step in range(span.begin, span.end, COLUMNS):
        key = tiling.columns_from(bounds, span, tiling.column_at(step, listed, TILED), COLUMNS, TILED)
        listed = tiling.listed_tile(bounds, span, step + COLUMNS, TILED)
        k_at = tiling.tile_at(k, batch, key, kv_head)
        score = tiling.products(q_tile, tiling.load(k_at, qk_element), q_at, k_at, CHUNK, PRECISION)
        if GENERAL:
            pairs = Pairs(batch, rows.head[:, None], rows.query[:, None], key[None, :])
            score = scores.biased(rules, pairs, scores.capped(rules, score))
        score = tiling.masked(score, NOTHING, seen, span, step, TILED)
        weights, fade, row_max, row_sum = softmax_step(score, late_scale, row_max, row_sum)
        if GENERAL:
            weights = scores.dropped(rules, sizes, pairs, weights)
        v_tile = tiling.load(tiling.tile_at(v, batch, key, kv_head), v_element)
        total = tl.dot(weights.to(v_tile.dtype), v_tile, total * fade[:, None], input_precision=PRECISION)

    finish(rules, sizes, start, out, lse, batch, rows, v_element, row_max, row_sum, total)


@triton.jit
def merge_splits(
    parts: Result, part_lse: Lse, sizes: Sizes, out: Result, lse: Lse, SPLITS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """One program for each query, head and `WIDTH` elements."""
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    batch, query, head = row // sizes.heads // sizes.queries, row // sizes.heads % sizes.queries, row % sizes.heads
    lse_row = (batch * sizes.heads + head) * sizes.queries + query
    split, element = tl.arange(0, SPLITS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    exists = split < part_lse.splits
    split_lse = tl.load(part_lse.data + split * rows + lse_row, exists, NOTHING)
    shift = finite(tl.max(split_lse, 0))
    weights = tl.exp(split_lse - shift)
    row_sum = tl.sum(weights, 0)
    tl.store(lse.data + lse_row, shift + tl.log(row_sum), tl.program_id(1) == 0)
    offsets, mask = tiling.result_offsets(parts, split * rows + row, exists, element)
    total = tl.sum(tl.load(parts.wide + offsets, mask, 0.0) * weights[:, None], 0, keep_dims=True)
    total /= tl.where(row_sum == 0, 1.0, row_sum)
    tiling.store(out, row + tl.arange(0, 1), tl.full([1], 1, tl.int1), element, total, 0)
