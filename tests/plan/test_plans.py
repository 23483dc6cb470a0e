"""Layouts, intervals and schedules against dense masks, with no other rank."""

import tracemalloc
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

import ringattn_nn as ra
from ringattn_nn.attention.heads import split_heads
from ringattn_nn.attention.plan_state import Use
from ringattn_nn.bench.cases import random_documents
from ringattn_nn.bench.stand_ins import Replay
from ringattn_nn.plan.cost import Rates, rows_per_step
from ringattn_nn.plan.estimate import Shape, estimate
from ringattn_nn.plan.layouts import BY_WORK, LAYOUTS, TILE, lay_out
from ringattn_nn.plan.masks import _spans_by_runs, _spans_by_scans, read_window
from ringattn_nn.plan.traffic import VisibleKeys
from tests.support.masks import FINE_PATTERNS, dense_of_tiles
from tests.support.strategies import examples, full_cases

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
def test_every_position_is_placed_once_in_order(layout, ranks, slots):
    positions = torch.from_numpy(lay_out(layout, ranks, slots).positions()).view(ranks, slots)
    assert positions.flatten().sort().values.tolist() == list(range(ranks * slots))
    assert (positions.diff() > 0).all()


def schedules_of(case, layout, ring, bandwidth):
    """Every rank's steps, and the positions of its queries and of its keys."""
    for rank in range(ring):
        config = ra.SPConfig(Replay(rank, ring), link_bandwidth=bandwidth)
        plan = config.plan(case.queries, layout=layout, causal=case.causal, window=case.window, **case.masks())
        kv_plan = case.keys and config.plan(case.keys, layout=layout, attention_mask=case.key_mask())
        job = read_window(case.causal, case.window), case.batch, config.group.rates, CPU, case.seed % 2 == 1
        yield plan.placed.steps(kv_plan and kv_plan.placed, Use(*job)), plan.indices, (kv_plan or plan).indices


def keys_of_steps(schedules, rank, batch):
    """Carry out the exchange on the keys' positions. -1 is filler."""
    shards = [keys.repeat(batch) for _, _, keys in schedules]
    shards = [
        x if each.key_order is None else x[each.key_order] for x, (each, _, _) in zip(shards, schedules, strict=True)
    ]
    for number, step in enumerate(schedules[rank][0].steps):
        if step.transfer is None:
            yield shards[(rank - number) % len(shards)].view(batch, -1), None
            continue
        sent = [each.steps[number].transfer for each, _, _ in schedules]
        assert (
            step.transfer.receive_counts == [each.send_counts[rank] for each in sent]
            and not sent[rank].send_counts[rank]
        )
        came = torch.cat(
            [x[each.send_rows].split(each.send_counts)[rank] for x, each in zip(shards, sent, strict=True)]
        )
        block = (
            came if step.transfer.arrivals is None else torch.cat([came, torch.tensor([-1])])[step.transfer.arrivals]
        )
        assert torch.equal(block[step.transfer.block_rows], came)
        yield block.view(batch, -1), came


@examples(30)
@given(
    full_cases([torch.float32], [1], 300, pad_cross_queries=True),
    st.sampled_from([*LAYOUTS, BY_WORK, "auto"]),
    st.integers(1, 9),
    st.sampled_from([50e9, 1e7, 1e13]),
)
def test_each_visible_pair_is_computed_once_and_only_seen_keys_travel(case, layout, ring, bandwidth):
    case = replace(case, top_k=None)
    schedules = list(schedules_of(case, layout, ring, bandwidth))
    assert len({(len(each.steps), each.relayed) for each, _, _ in schedules}) == 1
    assert sorted(torch.cat([x[x >= 0] for _, x, _ in schedules]).tolist()) == list(range(case.queries))
    computed = torch.zeros(case.batch, case.queries + 1, case.key_count + 1, dtype=torch.int64)  # filler goes last
    row = torch.arange(case.batch)[:, None, None]
    for rank, (steps, queries, own) in enumerate(schedules):
        assert (queries[queries >= 0].diff() > 0).all()
        for step, (keys, came) in zip(steps.steps, keys_of_steps(schedules, rank, case.batch), strict=True):
            assert step.keys <= rows_per_step(len(own), case.batch) + ring * (TILE if case.mask else 1)
            if step.block is None:
                assert came is None or not len(came)
                continue
            general = step.block.tiles
            mask, unfold = (general, dense_of_tiles) if general else (step.block.keys_of_query, dense)
            seen = unfold(mask).expand(case.batch, -1, -1)
            assert seen.any() or general or ring == 1  # where the host does not read the table
            assert (unfold(mask.transposed) == seen.mT).all()
            assert came is None or len(came) == seen.any(1).sum() or case.mask.pattern in FINE_PATTERNS
            if step.block.key_positions is not None:
                assert (step.block.key_positions == keys)[seen.any(1)].all()
            if steps.padded_queries is not None:
                seen = seen & ~steps.padded_queries[..., None]
            computed.index_put_((row, queries[:, None], keys[:, None]), seen.long(), accumulate=True)
    assert torch.equal(computed, pad(case.visible().expand(case.batch, -1, -1), (0, 1, 0, 1)).long())


def test_padding_between_documents_is_no_hole():
    mask, ids = torch.tensor([[1, 1, 0, 0, 1, 0, 1]]), torch.tensor([[0, 0, 0, 1, 1, 1, 2]])
    assert ra.SPConfig().plan(7, attention_mask=mask, document_ids=ids).placed.tokens.interior_padding is None


def offsets(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


@pytest.mark.parametrize(
    ("hints", "layout", "relayed"),
    [
        ({}, "zigzag", True),
        ({"cu_seqlens": [0, 65536]}, "zigzag", True),
        ({"window": (4096, 0)}, "contiguous", False),
        ({"cu_seqlens": offsets(random_documents(16, 65536))}, BY_WORK, False),
        ({"cu_seqlens": range(0, 65537, 512)}, "zigzag", False),
    ],
)
def test_auto_takes_the_fastest_and_every_rank_the_same(hints, layout, relayed):
    plans = [config_at(rank, 8).plan(65536, **hints) for rank in (0, 5)]
    assert {plan.layout for plan in plans} == {layout} and plans[0].placed.description == plans[1].placed.description
    steps = plans[0].placed.steps(None, Use(read_window(True, hints.get("window")), 1, Rates(), CPU, False))
    assert steps.relayed == relayed


def test_a_faster_link_levels_the_work_further():
    def balance(bandwidth):
        config = ra.SPConfig(Replay(0, 8), link_bandwidth=bandwidth)
        placed = config.plan(65536, cu_seqlens=offsets([12000, *[1673] * 32])).placed
        mask = VisibleKeys(read_window(True, None), placed.tokens, None, 65536)
        return estimate(mask, placed.placement, 1, Shape(1, 32, 8, 128, 2), Rates(bandwidth)).balance

    assert balance(1e9) < 0.8 < 0.9 < balance(400e9)


def test_other_masks_on_the_same_shards():
    ids = torch.arange(4000)[None] // 700
    plan = config_at(1, 4).plan(4000, layout=BY_WORK, document_ids=ids)
    finer = plan.with_masks(document_ids=torch.arange(4000)[None] // 100)
    assert torch.equal(config_at(1, 4).plan(4000, layout=plan.layout).indices, plan.indices) and plan.layout == BY_WORK
    assert torch.equal(finer.indices, plan.indices) and finer.placed.tokens.spans[1, 0, 0] == 100


def test_planning_memory_is_linear_in_the_tokens():
    def peak(tokens, ranks):
        tracemalloc.start()
        plan = config_at(3, ranks).plan(tokens, document_ids=torch.arange(tokens)[None] // 1000)
        plan.placed.steps(None, Use(read_window(True, None), 1, Rates(), CPU, False))
        _, held = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return held

    assert peak(1 << 18, 64) < 2.2 * peak(1 << 17, 64) < 3 * peak(1 << 17, 4)


def test_shard_fills_spare_slots_and_has_a_local_gradient():
    plan, x = config_at(0, 2).plan(7, layout="zigzag"), torch.arange(7.0, requires_grad=True)
    assert plan.shard(torch.arange(7)[None], fill=-100).tolist() == [[0, 1, 6, -100]]
    plan.shard(x, dim=-1).sum().backward()
    assert x.grad.tolist() == [1, 1, 0, 0, 0, 0, 1]


@examples(100)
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


@given(st.lists(st.lists(st.booleans(), min_size=7, max_size=7), min_size=1, max_size=3))
def test_the_host_and_a_gpu_find_the_same_spans(opens):
    opens = torch.tensor(opens)
    assert torch.equal(_spans_by_runs(opens), _spans_by_scans(opens))
