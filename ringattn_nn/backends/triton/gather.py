"""Attention of one query to its own list of keys. A program's rows are the heads that share a KV head."""

from __future__ import annotations

import triton
import triton.language as tl

from ringattn_nn.backends.triton import backward, forward, scores, tiling
from ringattn_nn.backends.triton.arguments import (
    Lists,
    Lse,
    Operand,
    Piece,
    Result,
    Rules,
    Sizes,
    Start,
    Statistics,
)
from ringattn_nn.backends.triton.forward import NOTHING
from ringattn_nn.backends.triton.scores import LOG2_E, Pairs
from ringattn_nn.backends.triton.tiling import Queries


@triton.jit
def place(sizes: Sizes, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's rows, batch row and KV head. One KV head runs at a time, so that its keys stay in L2."""
    parts = tl.cdiv(tl.minimum(sizes.group, sizes.heads), ROWS)
    query, lane = tl.program_id(0) // parts % sizes.queries, tl.program_id(0) // parts // sizes.queries
    kv_head = lane % sizes.kv_heads
    first_head, heads = tiling.heads_of(sizes, kv_head)
    row = tl.program_id(0) % parts * ROWS + tl.arange(0, ROWS)
    rows = Queries(query + 0 * row, first_head + tl.minimum(row, heads - 1), row < heads, query, query)
    return rows, (lane // sizes.kv_heads).to(tl.int64), kv_head


@triton.jit
def part_of_list(slots: Lists, piece: Piece, batch: tl.tensor, query: tl.tensor) -> tuple[tl.tensor, ...]:
    """The query's list, and the places in it from which and up to which its keys lie in this piece."""
    row = batch * slots.queries + query
    cuts = piece.cuts + row * (piece.count + 1) + piece.index
    return slots.data + row * slots.length, tl.load(cuts), tl.load(cuts + 1)


@triton.jit
def next_keys(listed: tl.tensor, step: tl.tensor, end: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    places = step + tl.arange(0, COLUMNS)
    slot = tl.load(listed + places, places < end, -1)
    return tl.maximum(slot, 0), slot >= 0


@triton.jit
def attend(
    q: Operand,
    k: Operand,
    v: Operand,
    slots: Lists,
    piece: Piece,
    rules: Rules,
    sizes: Sizes,
    start: Start,
    out: Result,
    lse: Lse,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    QK_WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    GENERAL: tl.constexpr,
) -> None:
    rows, batch, kv_head = place(sizes, ROWS)
    listed, begin, end = part_of_list(slots, piece, batch, rows.first)
    if (sizes.accumulate != 0) & (begin >= end):
        forward.keep_lse(sizes, start, lse, batch, rows)
        return

    qk_element, v_element = tl.arange(0, QK_WIDTH), tl.arange(0, V_WIDTH)
    q_tile = tiling.load(tiling.tile_at(q, batch, rows.query, rows.head), qk_element, rows.exists)
    late_scale = 1.0 if GENERAL else rules.scale * LOG2_E
    row_max, row_sum = tl.full([ROWS], NOTHING, tl.float32), tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, V_WIDTH], tl.float32)
    for step in range(begin, end, COLUMNS):
        key, seen = next_keys(listed, step, end, COLUMNS)
        score = tl.dot(q_tile, tl.trans(tiling.load(tiling.tile_at(k, batch, key, kv_head), qk_element, seen)))
        if GENERAL:
            pairs = Pairs(batch, rows.head[:, None], rows.query[:, None], key[None, :])
            score = scores.biased(rules, pairs, scores.capped(rules, score))
        score = tl.where(seen[None, :], score, NOTHING)
        weights, fade, row_max, row_sum = forward.softmax_step(score, late_scale, row_max, row_sum)
        if GENERAL:
            weights = scores.dropped(rules, sizes, pairs, weights)
        v_tile = tiling.load(tiling.tile_at(v, batch, key, kv_head), v_element, seen)
        total = tl.dot(weights.to(v_tile.dtype), v_tile, total * fade[:, None])
    forward.finish(rules, sizes, start, out, lse, batch, rows, v_element, row_max, row_sum, total)


@triton.jit
def add_to_keys(sums: Result, row: tl.tensor, seen: tl.tensor, element: tl.tensor, terms: tl.tensor) -> None:
    offsets, mask = tiling.result_offsets(sums, row, seen, element)
    tl.atomic_add(sums.wide + offsets, terms, mask, sem="relaxed")


@triton.jit
def gradients(
    q: Operand,
    k: Operand,
    v: Operand,
    dout: Operand,
    statistics: Statistics,
    slots: Lists,
    piece: Piece,
    rules: Rules,
    sizes: Sizes,
    dq: Result,
    dk: Result,
    dv: Result,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    QK_WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    GENERAL: tl.constexpr,
) -> None:
    """dk and dv are in fp32, and get atomic sums."""
    rows, batch, kv_head = place(sizes, ROWS)
    listed, begin, end = part_of_list(slots, piece, batch, rows.first)
    if (sizes.accumulate != 0) & (begin >= end):
        return

    qk_element, v_element = tl.arange(0, QK_WIDTH), tl.arange(0, V_WIDTH)
    q_tile = tiling.load(tiling.tile_at(q, batch, rows.query, rows.head), qk_element, rows.exists)
    dout_tile = tiling.load(tiling.tile_at(dout, batch, rows.query, rows.head), v_element, rows.exists)
    row = (batch * sizes.heads + rows.head) * statistics.stride + rows.query
    lse, delta = tl.load(statistics.lse + row)[:, None], tl.load(statistics.delta + row)[:, None]
    total = tl.zeros([ROWS, QK_WIDTH], tl.float32)
    for step in range(begin, end, COLUMNS):
        key, seen = next_keys(listed, step, end, COLUMNS)
        k_tile = tiling.load(tiling.tile_at(k, batch, key, kv_head), qk_element, seen)
        v_tile = tiling.load(tiling.tile_at(v, batch, key, kv_head), v_element, seen)
        products, dweights = tl.dot(q_tile, tl.trans(k_tile)), tl.dot(dout_tile, tl.trans(v_tile))
        pairs = Pairs(batch, rows.head[:, None], rows.query[:, None], key[None, :])
        weights, dproducts = backward.weights_and_gradients(
            rules, sizes, pairs, products, dweights, lse, delta, GENERAL
        )
        visible = rows.exists[:, None] & seen[None, :]
        weights = tl.where(visible, weights, 0.0).to(q_tile.dtype)
        dproducts = tl.where(visible, dproducts, 0.0).to(q_tile.dtype)
        total = tl.dot(dproducts, k_tile, total)
        key_row = (batch * sizes.keys + key) * sizes.kv_heads + kv_head
        add_to_keys(dv, key_row, seen, v_element, tl.dot(tl.trans(weights), dout_tile) * rules.kept_scale)
        add_to_keys(dk, key_row, seen, qk_element, tl.dot(tl.trans(dproducts), q_tile) * rules.scale)
    dq_row = (batch * sizes.queries + rows.query) * sizes.heads + rows.head
    tiling.store(dq, dq_row, rows.exists, qk_element, total * rules.scale, sizes.accumulate)
