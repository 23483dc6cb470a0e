"""The backward kernels. dq comes from one of its own, or from atomic sums in the kernel of dk and dv."""

from __future__ import annotations

import triton
import triton.language as tl

from ringattn_nn.backends.triton import scores, tiling
from ringattn_nn.backends.triton.arguments import Bounds, Lse, Operand, Result, Rules, Sizes, Statistics, Sums
from ringattn_nn.backends.triton.scores import LOG2_E, Pairs
from ringattn_nn.backends.triton.tiling import VECTOR_ELEMENTS, Seen, Span

# The parts of a sweep: the tiles that need the mask, those that do not, or both in one loop.
EDGES, INNER, WHOLE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def row_statistics(
    out: Operand,
    dout: Operand,
    lse: Lse,
    dlse: Lse,
    sizes: Sizes,
    statistics: Statistics,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tiles, program = tl.cdiv(sizes.queries, ROWS), tl.program_id(0)
    head, tile, batch = program % sizes.heads, program // sizes.heads % tiles, program // sizes.heads // tiles
    batch, query = batch.to(tl.int64), tile * ROWS + tl.arange(0, ROWS)
    exists, query = query < sizes.queries, tl.minimum(query, sizes.queries - 1)
    out_at, dout_at = tiling.tile_at(out, batch, query, head), tiling.tile_at(dout, batch, query, head)
    terms = tl.zeros([ROWS, WIDTH], tl.float32)
    for start in range(0, out.dim, WIDTH):
        element = tl.multiple_of(start, WIDTH) + tl.arange(0, WIDTH)
        terms += tiling.load(out_at, element).to(tl.float32) * tiling.load(dout_at, element).to(tl.float32)
    delta, lane = tl.sum(terms, 1), batch * sizes.heads + head
    if dlse.splits != 0:
        delta -= tl.load(dlse.data + lane * sizes.queries + query)
    row = lane * statistics.stride + query
    tl.store(statistics.delta + row, delta, exists)
    tl.store(statistics.lse + row, tl.load(lse.data + lane * sizes.queries + query) * LOG2_E, exists)


@triton.jit
def weights_and_gradients(
    rules: Rules,
    sizes: Sizes,
    pairs: Pairs,
    products: tl.tensor,
    dweights: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    GENERAL: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The weights that dropout keeps, and the gradients of the products but for the scale. Neither is masked yet."""
    if GENERAL:
        capped = scores.capped(rules, products)
        weights = tl.exp2(scores.biased(rules, pairs, capped) - lse)
        kept = scores.dropped(rules, sizes, pairs, weights)
        dproducts = scores.through_cap(rules, capped, kept * rules.kept_scale * dweights - weights * delta)
    else:
        kept = tl.exp2(products * (rules.scale * LOG2_E) - lse)
        dproducts = kept * (dweights - delta)
    return kept, dproducts


@triton.jit
def query_gradient(
    q: Operand,
    k: Operand,
    v: Operand,
    dout: Operand,
    statistics: Statistics,
    bounds: Bounds,
    rules: Rules,
    sizes: Sizes,
    dq: Result,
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
        return

    qk_element, v_element = tiling.slice_of_head(QK_WIDTH, CHUNK), tl.arange(0, V_WIDTH)
    q_at = tiling.tile_at(q, batch, rows.query, rows.head)
    dout_at = tiling.tile_at(dout, batch, rows.query, rows.head)
    q_tile, dout_tile = tiling.load(q_at, qk_element), tiling.load(dout_at, v_element)
    row = (batch * sizes.heads + rows.head) * statistics.stride + rows.query
    lse, delta = tl.load(statistics.lse + row)[:, None], tl.load(statistics.delta + row)[:, None]
    seen = tiling.seen_by(bounds, span, batch, rows.query, TILED)
    total = tl.zeros([ROWS, QK_WIDTH], tl.float32)
    listed = tiling.listed_tile(bounds, span, span.begin, TILED)
    for step in range(span.begin, span.end, COLUMNS):
        key = tiling.columns_from(bounds, span, tiling.column_at(step, listed, TILED), COLUMNS, TILED)
        listed = tiling.listed_tile(bounds, span, step + COLUMNS, TILED)
        k_at, v_at = tiling.tile_at(k, batch, key, kv_head), tiling.tile_at(v, batch, key, kv_head)
        k_tile = tiling.load(k_at, qk_element)
        products = tiling.products(q_tile, k_tile, q_at, k_at, CHUNK, PRECISION)
        dweights = tiling.products(dout_tile, tiling.load(v_at, v_element), dout_at, v_at, CHUNK, PRECISION)
        pairs = Pairs(batch, rows.head[:, None], rows.query[:, None], key[None, :])
        dproducts = weights_and_gradients(rules, sizes, pairs, products, dweights, lse, delta, GENERAL)[1]
        dproducts = tiling.masked(dproducts, 0.0, seen, span, step, TILED)
        total = tl.dot(dproducts.to(k_tile.dtype), k_tile, total, input_precision=PRECISION)
    dq_row = ((tl.program_id(1) * sizes.batch + batch) * sizes.queries + rows.query) * sizes.heads + rows.head
    tiling.store(dq, dq_row, rows.exists, qk_element, total * rules.scale, sizes.accumulate)


@triton.jit
def tiles_in(span: Span, PART: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    count = tl.cdiv(span.end - span.begin, COLUMNS)
    if PART == INNER:
        count = (span.inner_end - span.inner_begin) // COLUMNS
    elif PART == EDGES:
        count -= (span.inner_end - span.inner_begin) // COLUMNS
    return count


@triton.jit
def step_at(span: Span, index: tl.tensor, PART: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    start = span.begin + index * COLUMNS
    if PART == INNER:
        start = span.inner_begin + index * COLUMNS
    elif PART == EDGES:
        start += tl.where(start < span.inner_begin, 0, span.inner_end - span.inner_begin)
    return start


@triton.jit
def key_gradients(
    q: Operand,
    k: Operand,
    v: Operand,
    dout: Operand,
    statistics: Statistics,
    bounds: Bounds,
    rules: Rules,
    sizes: Sizes,
    dk: Result,
    dv: Result,
    dq: Sums,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    QK_WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    GENERAL: tl.constexpr,
    TILED: tl.constexpr,
    PRECISION: tl.constexpr,
    TWO_LOOPS: tl.constexpr,
    WITH_DQ: tl.constexpr,
) -> None:
    """A tile of keys against all heads of its group. `bounds` gives the queries of each key."""
    tile, batch, kv_head = tiling.place(sizes, bounds, ROWS, False, TILED)
    if tile * ROWS >= sizes.keys if TILED else False:
        return
    last = tl.minimum(tile * ROWS + ROWS, sizes.keys) - 1
    span = tiling.span_of(bounds, batch, tile * ROWS, last, COLUMNS, VECTOR_ELEMENTS, TILED)
    if (sizes.accumulate != 0) & (span.begin == span.end):
        return

    key = tile * ROWS + tl.arange(0, ROWS)
    exists, key = key <= last, tl.minimum(key, last)
    qk_element, v_element = tiling.slice_of_head(QK_WIDTH, CHUNK), tiling.slice_of_head(V_WIDTH, CHUNK)
    k_at, v_at = tiling.tile_at(k, batch, key, kv_head), tiling.tile_at(v, batch, key, kv_head)
    k_tile, v_tile = tiling.load(k_at, qk_element), tiling.load(v_at, v_element)
    # Rows past the last key repeat it, and must add nothing to dq. A tile mask has no bits for them.
    seen = tiling.seen_by(bounds, span, batch, tile * ROWS + tl.arange(0, ROWS) if TILED else key, TILED)
    if WITH_DQ and not TILED:
        seen = Seen(seen.lo, tl.where(exists[:, None], seen.count, 0))
        inner_end = tl.where(last == tile * ROWS + ROWS - 1, span.inner_end, span.inner_begin)
        span = Span(span.begin, span.inner_begin, inner_end, span.end, span.first_entry)
    first_head, heads = tiling.heads_of(sizes, kv_head)
    dk_total, dv_total = tl.zeros([ROWS, QK_WIDTH], tl.float32), tl.zeros([ROWS, V_WIDTH], tl.float32)
    for PART in tl.static_range(EDGES if TWO_LOOPS else WHOLE, WHOLE if TWO_LOOPS else WHOLE + 1):
        # One loop over tiles and heads, so that the pipeline of loads fills once.
        index, head = 0, first_head
        listed = tiling.listed_tile(bounds, span, step_at(span, index, PART, COLUMNS), TILED)
        for _ in range(tiles_in(span, PART, COLUMNS) * heads):
            step = step_at(span, index, PART, COLUMNS)
            first_query = tl.multiple_of(tiling.column_at(step, listed, TILED), VECTOR_ELEMENTS)
            query = tiling.columns_from(bounds, span, first_query, COLUMNS, TILED)
            q_at, dout_at = tiling.tile_at(q, batch, query, head), tiling.tile_at(dout, batch, query, head)
            q_tile, dout_tile = tiling.load(q_at, qk_element), tiling.load(dout_at, v_element)
            products = tiling.products(k_tile, q_tile, k_at, q_at, CHUNK, PRECISION)
            dweights = tiling.products(v_tile, dout_tile, v_at, dout_at, CHUNK, PRECISION)
            row = (batch * sizes.heads + head) * statistics.stride + first_query
            lse = tl.load(statistics.lse + row + tl.arange(0, COLUMNS))[None, :]
            delta = tl.load(statistics.delta + row + tl.arange(0, COLUMNS))[None, :]
            pairs = Pairs(batch, head, query[None, :], key[:, None])
            # Each arm does all the work on the scores, so that none joins the first products to the last; see `Tile`.
            if tiling.at_edge(span, step) if PART == WHOLE and not GENERAL else PART != INNER:
                weights, dproducts = weights_and_gradients(rules, sizes, pairs, products, dweights, lse, delta, GENERAL)
                visible = tiling.visible(seen, step, COLUMNS, TILED)
                weights = tl.where(visible, weights, 0.0).to(q_tile.dtype)
                dproducts = tl.where(visible, dproducts, 0.0).to(q_tile.dtype)
            else:
                weights, dproducts = weights_and_gradients(rules, sizes, pairs, products, dweights, lse, delta, GENERAL)
                weights, dproducts = weights.to(q_tile.dtype), dproducts.to(q_tile.dtype)
            dv_total = tl.dot(weights, dout_tile, dv_total, input_precision=PRECISION)
            # In a branch, though it is always taken, a product is laid out for its own shape, not like its neighbours.
            if sizes.keys > 0 if WITH_DQ else True:
                dk_total = tl.dot(dproducts, q_tile, dk_total, input_precision=PRECISION)
            if sizes.queries > 0 if WITH_DQ else False:
                part = tl.dot(tl.trans(dproducts), k_tile, input_precision=PRECISION) * rules.scale
                offsets = tl.arange(0, COLUMNS)[:, None] * QK_WIDTH + qk_element[None, :]
                tl.atomic_add(dq.data + row * QK_WIDTH + offsets, part, sem="relaxed")
            wraps = head + 1 == first_head + heads
            index, head = index + wraps.to(tl.int32), tl.where(wraps, first_head, head + 1)
            listed = tiling.listed_tile(bounds, span, step_at(span, index, PART, COLUMNS), TILED)
    row = ((tl.program_id(1) * sizes.batch + batch) * sizes.keys + key) * sizes.kv_heads + kv_head
    tiling.store(dk, row, exists, qk_element, dk_total * rules.scale, sizes.accumulate)
    tiling.store(dv, row, exists, v_element, dv_total * rules.kept_scale, sizes.accumulate)
