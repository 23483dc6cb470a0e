"""Device code for the general kernels' scores: softcap, ALiBi and dropout, each skipped when it is off.

Scores are in base 2. Queries and keys come shaped to broadcast against the tile, whichever of them its rows are.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ringattn_nn.backends.triton.arguments import Rules, Sizes
from ringattn_nn.backends.triton.tiling import after_branch

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
TANH_SERIES_LIMIT = tl.constexpr(0.05)


class Pairs(NamedTuple):
    """Local indices, all within their tensors."""

    batch: tl.tensor
    head: tl.tensor
    query: tl.tensor
    key: tl.tensor


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Off by 2e-7, and less near 0. The hardware's is off by 5e-4, which the cap would multiply."""
    closed = 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)
    return tl.where(tl.abs(x) < TANH_SERIES_LIMIT, x - x * x * x * (1 / 3), closed)


@triton.jit
def positions(rules: Rules, pairs: Pairs) -> tuple[tl.tensor, ...]:
    key_positions = rules.key_positions + pairs.batch * rules.key_positions_batch_stride
    return tl.load(rules.query_positions + pairs.query), tl.load(key_positions + pairs.key)


@triton.jit
def capped(rules: Rules, products: tl.tensor) -> tl.tensor:
    scores = products * (rules.scale * LOG2_E)
    changed, has_cap = scores, rules.inverse_softcap != 0
    if has_cap:
        changed = tanh(scores * (LN_2 * rules.inverse_softcap)) * (rules.softcap * LOG2_E)
    return after_branch(has_cap, changed, scores)


@triton.jit
def through_cap(rules: Rules, capped_scores: tl.tensor, gradients: tl.tensor) -> tl.tensor:
    squashed = capped_scores * (LN_2 * rules.inverse_softcap)
    return gradients * (1 - squashed * squashed)


@triton.jit
def biased(rules: Rules, pairs: Pairs, scores: tl.tensor) -> tl.tensor:
    changed, has_slopes = scores, rules.has_slopes != 0
    if has_slopes:
        query_at, key_at = positions(rules, pairs)
        slope = tl.load(rules.slopes + pairs.batch * rules.slopes_batch_stride + pairs.head)
        changed = scores - slope * LOG2_E * tl.abs(query_at - key_at).to(tl.float32)
    return after_branch(has_slopes, changed, scores)


@triton.jit
def mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@triton.jit
def kept(rules: Rules, sizes: Sizes, pairs: Pairs) -> tl.tensor:
    """The generator of kernels/common/dropout.h."""
    query_at, key_at = positions(rules, pairs)
    seed = tl.load(rules.seed)
    of_batch = mix((seed ^ pairs.batch).to(tl.uint32))
    of_head = mix(mix(of_batch + (sizes.first_head + pairs.head).to(tl.uint32)) ^ (seed >> 32).to(tl.uint32))
    of_query = mix(mix(query_at.to(tl.uint32)) + of_head)
    return mix(of_query + key_at.to(tl.uint32) * 0x9E3779B9) >= rules.drop_threshold.to(tl.uint32)


@triton.jit
def dropped(rules: Rules, sizes: Sizes, pairs: Pairs, weights: tl.tensor) -> tl.tensor:
    """The weights that dropout keeps, and 0 elsewhere. Its scale is left for the sums."""
    changed, drops = weights, rules.drop_threshold != 0
    if drops:
        changed = tl.where(kept(rules, sizes, pairs), weights, 0.0)
    return after_branch(drops, changed, weights)
