"""Layouts, intervals and schedules against dense masks, with no other rank."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ringattn_nn as ra
from ringattn_nn.bench.cases import random_documents
from ringattn_nn.bench.meters import peak_bytes
from ringattn_nn.bench.stand_ins import Replay
from ringattn_nn.engine.heads import split_heads
from ringattn_nn.plan.estimate import Shape, estimate
from ringattn_nn.plan.layouts import LAYOUTS, deal
from ringattn_nn.plan.masks import Tokens, key_bounds, read_window
from ringattn_nn.reference import visible_pairs
from tests.support.cases import padding_mask
from tests.support.strategies import cases, examples

CPU = torch.device("cpu")


def config_at(rank, ring, ulysses=1):
    return ra.SPConfig(Replay(rank // ulysses, ring), Replay(rank % ulysses, ulysses))


def dense(intervals):
    lo, hi = intervals.bounds(CPU)
    assert (lo <= hi).all() and (lo.diff() >= 0).all() and (hi.diff() >= 0).all()
    assert lo.min() >= 0 and hi.max() <= intervals.columns
    column = torch.arange(intervals.columns)
    return (lo[..., None] <= column) & (column < hi[..., None])


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("contiguous", [[0, 1, 2, 3], [4, 5, 6, -1]]),
        ("zigzag", [[0, 1, 6, -1], [2, 3, 4, 5]]),
        ("balanced", [[0, 1, 6, -1], [2, 3, 4, 5]]),
        ("striped", [[0, 2, 4, 6], [1, 3, 5, -1]]),
    ],
)
def test_indices(layout, expected):
    assert [config_at(rank, 2).plan(7, layout=layout).indices.tolist() for rank in range(2)] == expected


def test_ulysses_ranks_take_consecutive_pieces_of_a_ring_shard():
    indices = [config_at(rank, 2, 2).plan(8, layout="zigzag").indices.tolist() for rank in range(4)]
    assert indices == [[0, 1], [6, 7], [2, 3], [4, 5]]


@examples(100)
@given(st.sampled_from(LAYOUTS), st.integers(1, 9), st.integers(1, 700))
def test_every_position_is_dealt_once_in_order(layout, ranks, slots):
    positions = deal(layout, ranks, slots)
    assert positions.flatten().sort().values.tolist() == list(range(ranks * slots))
    assert (positions.diff() > 0).all()


@examples(200)
@given(cases([torch.float32], [1], 300, pad_cross_queries=True), st.sampled_from(LAYOUTS), st.integers(1, 5))
def test_schedules_cover_the_mask_with_no_idle_launch_or_step(case, layout, ring):
    slots, key_slots = -(-case.queries // ring), -(-case.key_count // ring)
    visible = torch.zeros(case.batch, slots * ring, key_slots * ring, dtype=torch.bool)
    visible[:, : case.queries, : case.key_count] = case.visible()
    queries, keys = deal(layout, ring, slots), deal(layout, ring, key_slots)
    lengths, last_needed = set(), 0
    for rank in range(ring):
        config = config_at(rank, ring)
        plan = config.plan(case.queries, layout=layout, **case.masks())
        key_mask = padding_mask(case.key_padding, case.keys)
        kv_plan = case.keys and config.plan(case.keys, layout=layout, attention_mask=key_mask)
        schedule = plan.schedule(read_window(case.causal, case.window), kv_plan, CPU, False)
        lengths.add(len(schedule))
        for step in range(ring):
            expected = visible[:, queries[rank]][:, :, keys[(rank - step) % ring]]
            block = schedule[step] if step < len(schedule) else None
            assert (block is not None) == bool(expected.any())
            if block is not None:
                last_needed = max(last_needed, step)
                assert (dense(block.keys_of_query) == expected).all()
                assert (dense(block.keys_of_query.transposed) == expected.mT).all()
                if block.keys_of_query.table is not None:
                    assert block.keys_of_query.typical_size == expected.sum() // expected.any(-1).sum()
    assert lengths == {last_needed + 1}


def test_padding_between_documents_is_no_hole():
    mask, ids = torch.tensor([[1, 1, 0, 0, 1, 0, 1]]), torch.tensor([[0, 0, 0, 1, 1, 1, 2]])
    plan = ra.SPConfig().plan(7, attention_mask=mask, document_ids=ids)
    (block,) = plan.schedule(read_window(False, None), None, CPU, False)
    assert torch.equal(
        dense(block.keys_of_query), visible_pairs(7, 7, query_mask=mask, key_mask=mask, document_ids=ids)
    )


@pytest.mark.parametrize(
    ("window", "costs"),
    [
        (None, {"contiguous": 1.88, "zigzag": 1.00, "balanced": 1.00, "striped": 1.02}),
        ((4096, 0), {"contiguous": 1.06, "zigzag": 1.33, "balanced": 1.03, "striped": 1.25}),
    ],
)
def test_counted_costs(window, costs):
    bounds = key_bounds(read_window(True, window), Tokens(65536), None, 65536, CPU)
    assert {name: round(estimate(bounds, name, 8, 1, Shape(1, 1, 1, 1, 2)).cost, 2) for name in costs} == costs


@pytest.mark.parametrize(
    ("hints", "layout"),
    [
        ({}, "zigzag"),
        ({"window": (4096, 0)}, "balanced"),
        ({"window": (20, 0)}, "contiguous"),
        ({"cu_seqlens": torch.tensor([0, *random_documents(16, 65536)]).cumsum(0)}, "balanced"),
        ({"cu_seqlens": range(0, 65537, 512)}, "zigzag"),
    ],
)
def test_auto_takes_the_cheapest(hints, layout):
    assert {config_at(rank, 8).plan(65536, **hints).layout for rank in (0, 5)} == {layout}


def test_planning_memory_is_linear_in_the_tokens():
    def peak(tokens, ranks):
        def plan_and_schedule():
            plan = config_at(3, ranks).plan(tokens, document_ids=torch.arange(tokens)[None] // 1000)
            plan.schedule(read_window(True, None), None, CPU, False)

        return peak_bytes(plan_and_schedule, CPU)

    assert peak(1 << 17, 64) < 2.2 * peak(1 << 16, 64) < 3 * peak(1 << 16, 4)


def test_shard_fills_spare_slots_and_has_a_local_gradient():
    plan, x = config_at(0, 2).plan(7, layout="zigzag"), torch.arange(7.0, requires_grad=True)
    assert plan.shard(torch.arange(7)[None], fill=-100).tolist() == [[0, 1, 6, -100]]
    plan.shard(x, dim=-1).sum().backward()
    assert x.grad.tolist() == [1, 1, 0, 0, 0, 0, 1]


@examples(200)
@given(st.integers(1, 9), st.integers(1, 7), st.integers(1, 9), st.integers(1, 4))
def test_ranks_get_each_head_once_and_only_the_key_heads_that_they_use(key_heads, group, ranks, stages):
    heads = key_heads * group
    split = split_heads(heads, key_heads, ranks, stages)
    queries, keys = (
        [[head for stage in split for head in stage[kind][rank]] for rank in range(ranks)] for kind in (0, 1)
    )
    assert [head for share in queries for head in share] == list(range(heads))
    assert max(map(len, queries)) == -(-heads // ranks)
    assert keys == [sorted({head // group for head in share}) for share in queries]
