"""Hypothesis strategies for `Case`."""

import os
from dataclasses import replace
from itertools import pairwise

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from tests.support.cases import STRIDES, Case
from tests.support.masks import FORMS, PATTERNS, MaskCase

# Around the edges of the backends' tiles.
TILE_EDGES = (15, 16, 17, 63, 64, 65, 127, 128, 129, 191, 256, 257, 385)
HEAD_DIMS = (1, 3, 8, 16, 24, 33, 64, 72, 96, 128, 136, 200, 255, 256)


def examples(count):
    """Always the same `count` examples, or as many fresh ones as RINGATTN_EXAMPLES asks for."""
    asked = os.environ.get("RINGATTN_EXAMPLES")
    return settings(
        max_examples=int(asked or count),
        derandomize=not asked,
        deadline=None,
        database=None,
        phases=[Phase.explicit, Phase.generate],  # shrinking would restart the ranks at every failure
        suppress_health_check=list(HealthCheck),
    )


def lengths(longest):
    return st.integers(1, 12) | st.integers(1, longest) | st.sampled_from([n for n in (1, *TILE_EDGES) if n <= longest])


def sometimes(strategy, otherwise=None):
    return st.integers(0, 2).flatmap(lambda die: strategy if die == 2 else st.just(otherwise))


def windows(longest):
    side = st.none() | st.integers(0, 5) | st.integers(0, longest)
    return sometimes(st.tuples(side, side))


def paddings(batch, length):
    side = st.just(0) | st.integers(0, length // 2) | st.integers(0, length)
    return sometimes(st.tuples(*[st.tuples(side, side)] * batch))


def documents(batch, length):
    cuts = st.lists(st.integers(0, length), max_size=5)
    row = cuts.map(lambda at: tuple(end - begin for begin, end in pairwise([0, *sorted(at), length])))
    return sometimes(st.tuples(*[row] * batch))


def stretches(batch, length):
    stretch = st.tuples(st.integers(0, length), st.integers(1, 3) | st.integers(1, length)).map(
        lambda x: (x[0], sum(x))
    )
    return sometimes(st.tuples(*[st.lists(stretch, max_size=3).map(tuple)] * batch))


general_masks = st.builds(
    MaskCase, st.sampled_from(PATTERNS), st.sampled_from(FORMS), st.booleans(), st.integers(0, 999)
)


@st.composite
def full_cases(draw, dtypes, head_dims, longest, pad_cross_queries=False, with_masks=True):
    """Also with the options that the engine deals with above the kernels."""
    case = draw(cases(dtypes, head_dims, longest, pad_cross_queries))
    holes, unpadded = draw(stretches(case.batch, max(case.queries, case.key_count))), ((0, 0),) * case.batch
    if holes and (case.keys is None or pad_cross_queries):
        case = replace(case, padding=case.padding or unpadded)
    if holes and case.keys is not None:
        case = replace(case, key_padding=case.key_padding or unpadded)
    return replace(
        case,
        holes=holes,
        mask=draw(st.none() | general_masks) if with_masks else None,
        top_k=draw(st.sampled_from([None, None, None, None, 1, 9, 200])) if with_masks else None,
        blocks=draw(stretches(case.batch, case.queries)) if case.keys is None else None,
        value_dim=draw(sometimes(st.sampled_from(head_dims))),
        alibi=case.alibi and draw(st.sampled_from([True, "per row"])),
        heads_first=draw(sometimes(st.just(True), False)),
    )


@st.composite
def cases(draw, dtypes, head_dims, longest, pad_cross_queries=False):
    batch, queries, keys = draw(st.integers(1, 3)), draw(lengths(longest)), draw(sometimes(lengths(longest)))
    if keys == queries and not pad_cross_queries:
        keys = None  # on one device, equal lengths mean self-attention
    key_heads, head_dim = draw(st.integers(1, 4)), draw(st.sampled_from(head_dims))
    # Half of the cases keep to the kernels' plain variant.
    scores = {}
    if draw(st.booleans()):
        scores = {
            "softcap": draw(st.sampled_from([None, 1.5, 30.0])),
            "dropout": draw(st.sampled_from([0.0, 0.1, 0.5])),
            "alibi": draw(st.booleans()),
        }
    relative_scale = draw(sometimes(st.sampled_from([0.5, 2.0, -1.0, 0.0])))
    return Case(
        queries=queries,
        keys=keys,
        batch=batch,
        heads=key_heads * draw(st.sampled_from([1, 2, 3, 4, 7][: 5 if key_heads < 3 else 3])),
        key_heads=key_heads,
        head_dim=head_dim,
        dtype=draw(st.sampled_from(dtypes)),
        causal=draw(st.booleans()),
        window=draw(windows(longest)),
        padding=draw(paddings(batch, queries)) if keys is None or pad_cross_queries else None,
        key_padding=None if keys is None else draw(paddings(batch, keys)),
        documents=draw(documents(batch, queries)) if keys is None else None,
        as_cu_seqlens=draw(st.booleans()),
        scale=None if relative_scale is None else relative_scale * head_dim**-0.5,
        sinks=draw(sometimes(st.just(True), False)),
        lse_gradient=draw(st.booleans()),
        strides=draw(st.sampled_from(STRIDES)),
        seed=draw(st.integers(0, 2**16)),
        **scores,
    )
