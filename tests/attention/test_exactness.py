"""The three modules against the oracle, on real ranks."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import ringattn_nn as ra
from ringattn_nn.attention import execute
from ringattn_nn.backends import indexed
from ringattn_nn.plan import cost
from ringattn_nn.plan.layouts import BY_WORK, LAYOUTS
from tests.support.backends import EVERY_BACKEND, Target
from tests.support.cases import Case, across_ranks, assert_exact, differentiate, on_one_device, oracle
from tests.support.ranks import RankPool, config_of, group_of, relaying
from tests.support.strategies import examples, full_cases
from tests.support.sweeps import crossed, only

DEGREES = [(2, 2), (4, 1), (3, 1), (2, 1), (1, 4), (1, 3), (1, 2), (1, 1)]
CPU = torch.device("cpu")


def is_exact(
    case,
    degrees,
    layout,
    kv_layout=None,
    backend="auto",
    device="cpu",
    relay=False,
    step_shards=cost.STEP_SHARDS,
    group_elements=execute.GROUP_ELEMENTS,
    indexed_keys=indexed.KEYS_AT_ONCE,
    earlier_layers=0,
    **options,
):
    if config := group_of(*degrees, backend=EVERY_BACKEND.get(backend, backend), **options):
        with (
            relaying(relay),
            mock.patch.object(cost, "STEP_SHARDS", step_shards),
            mock.patch.object(execute, "GROUP_ELEMENTS", group_elements),
            mock.patch.object(indexed, "KEYS_AT_ONCE", indexed_keys),
        ):
            results = across_ranks(case, config, layout, device, kv_layout=kv_layout, earlier_layers=earlier_layers)
        if config.rank == 0:  # the others' results were gathered
            assert_exact(case, results)


def cpu_targets():
    """The backend "xmx" comes as its stand-in alone: on AMX it cannot run once "sycl-cpu" has started."""
    targets = {name: Target(backend, CPU) for name, backend in EVERY_BACKEND.items() if name != "xmx"}
    return {name: each for name, each in targets.items() if each.dtypes and not each.backend.why_unavailable()}


@examples(50)
@given(data=st.data())
def test_everything_at_once(ranks, data):
    targets = cpu_targets()
    backend = data.draw(st.sampled_from(list(targets)))
    kinds = targets[backend].dtypes, (1, 8, 24, 64), 140, True, targets[backend].backend.takes_tile_masks
    case = data.draw(full_cases(*kinds))
    layouts = st.sampled_from([*LAYOUTS, BY_WORK, "auto"])
    options = {
        "backend": backend,
        "deterministic": data.draw(st.booleans()),
        "ulysses_stages": data.draw(st.integers(1, 3)),
        "ring_exchange": data.draw(st.sampled_from(["send_recv", "all_to_all", "auto"])),
        "link_bandwidth": data.draw(st.sampled_from([50e9, 1e8, 1e13])),
        "step_shards": data.draw(st.sampled_from([1, cost.STEP_SHARDS])),  # 1 makes several steps of a short ring
        "group_elements": data.draw(st.sampled_from([execute.GROUP_ELEMENTS, 2000, 1])),  # as if shards were long
        "indexed_keys": data.draw(st.sampled_from([indexed.KEYS_AT_ONCE, 40])),
        "relay": data.draw(st.booleans()),
        "earlier_layers": data.draw(st.sampled_from([0, 0, 1])),
    }
    ranks.run(is_exact, case, data.draw(st.sampled_from(DEGREES)), data.draw(layouts), data.draw(layouts), **options)


@pytest.mark.parametrize(("layout", "degrees"), crossed(LAYOUTS, DEGREES), ids=str)
def test_long_enough_for_several_tiles(ranks, layout, degrees):
    ranks.run(is_exact, Case(queries=1100, heads=2, key_heads=1, head_dim=8, documents=((700, 400),)), degrees, layout)


SHORT_CASES = {
    "two ranks": (Case(12, causal=False), (2, 1), "contiguous"),
    "three ranks": (Case(12, causal=False), (3, 1), "contiguous"),
    "ulysses": (Case(5), (1, 2), "contiguous"),
    "zigzag": (Case(11), (4, 1), "zigzag"),
    "fewer tokens than ranks": (Case(3), (4, 1), "zigzag"),
    "one token": (Case(1), (2, 2), "zigzag"),
    "an odd length, unmasked": (Case(15, causal=False), (2, 1), "contiguous"),
    "seven heads": (Case(heads=7, key_heads=7), (1, 4), "contiguous"),
    "a cut group": (Case(heads=9, key_heads=3), (1, 2), "contiguous"),
    "one KV head": (Case(heads=8, key_heads=1), (1, 4), "contiguous"),
    "ranks with no heads": (Case(heads=1, key_heads=1, sinks=True), (2, 2), "zigzag"),
    "short documents": (Case(16, documents=((1, 5, 3, 7),)), (2, 1), "zigzag"),
    "sinks and slopes, Ulysses": (Case(sinks=True, alibi=True), (1, 2), "contiguous"),
    "sinks and slopes, ring": (Case(sinks=True, alibi=True), (2, 1), "zigzag"),
    "a rank of padding": (Case(16, padding=((12, 0),), causal=False), (4, 1), "contiguous"),
    "no rows": (Case(batch=0), (2, 2), "zigzag"),
}


@pytest.mark.parametrize("name", SHORT_CASES)
def test_short_cases(ranks, name):
    ranks.run(is_exact, *SHORT_CASES[name])


def scores_far_apart(high):
    case = Case(8, causal=False)
    inputs = case.inputs()
    inputs["q"][..., 0], inputs["k"][..., 0] = 40, 0
    inputs["k"][:, high, :, 0] = 40
    assert_exact(case, across_ranks(case, config_of(2), "contiguous", inputs=inputs), inputs)


@pytest.mark.parametrize("high", [slice(0, 4), slice(4, 8)])
def test_one_shard_scores_200_above_the_other(ranks, high):
    ranks.run(scores_far_apart, high)


def dropout_shows_one_mask():
    case = Case(8, head_dim=8, causal=False, dropout=0.5)
    inputs = case.inputs() | {"v": torch.eye(8)[None, :, None].repeat(1, 1, 4, 1)}
    kept = on_one_device(case, inputs=inputs)["out"] != 0
    assert 0.35 < kept.float().mean() < 0.65
    truth = oracle(case, inputs, factors=kept.transpose(1, 2) * 2.0)
    for degrees, layout in (((1, 1), "contiguous"), ((2, 1), "zigzag"), ((1, 2), "contiguous"), ((2, 2), "striped")):
        results = across_ranks(case, config_of(*degrees), layout, inputs=inputs)
        assert torch.equal(results["out"] != 0, kept)
        torch.testing.assert_close(results, truth, check_dtype=False, atol=1e-5, rtol=1e-5)


def test_dropout_has_one_mask_for_every_sharding(ranks):
    ranks.run(dropout_shows_one_mask)


LONG_BF16 = Case(2048, heads=1, key_heads=1, head_dim=128, dtype=torch.bfloat16)


def errors_by_ring_size(sizes, relay):
    with relaying(relay):
        results = {size: across_ranks(LONG_BF16, config_of(size), "zigzag") for size in sizes if size > 1}
    if dist.get_rank():
        return None
    truth = oracle(LONG_BF16, LONG_BF16.inputs())
    return {
        size: {name: float((found[name] - truth[name]).norm()) for name in ("out", "dq", "dk", "dv")}
        for size, found in (results | {1: on_one_device(LONG_BF16)}).items()
    }


@pytest.fixture(scope="class")
def eight_ranks():
    with RankPool(8) as pool:
        yield pool


class TestLongRings:
    @pytest.mark.parametrize("relay", [True, False], ids=["relayed", "planned"])
    def test_bf16_error_does_not_grow_with_the_ring(self, eight_ranks, relay):
        errors = eight_ranks.run(errors_by_ring_size, (1, 2, 4, 8), relay)[0]
        assert all(error <= 1.5 * errors[1][name] for each in errors.values() for name, error in each.items()), errors

    @pytest.mark.parametrize("size", only([5, 8], [5, 7, 8]))
    def test_key_gradients_pass_through_busy_and_idle_ranks(self, eight_ranks, size):
        for case, layout in ((Case(40), "zigzag"), (Case(40), "contiguous"), (Case(40, window=(22, 0)), "contiguous")):
            eight_ranks.run(is_exact, case, (size, 1), layout)
        for case, layout in ((Case(40), "zigzag"), (Case(size), "striped"), (Case(size * 2), "striped")):
            eight_ranks.run(is_exact, case, (size, 1), layout, relay=True)


def checkpointing_changes_nothing(reentrant):
    config = config_of(2, 2)
    plan, attend = config.plan(13, layout="zigzag"), ra.HybridSPAttention(config, causal=True, dropout=0.3)

    def layer(x):
        return x + attend(x, x.cos(), x.sin(), plan)

    def gradient(run):
        torch.manual_seed(0)
        x = plan.shard(torch.randn(1, 13, 4, 8)).requires_grad_()
        run(run(x)).square().sum().backward()
        return x.grad

    torch.testing.assert_close(gradient(lambda x: checkpoint(layer, x, use_reentrant=reentrant)), gradient(layer))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(ranks, reentrant):
    ranks.run(checkpointing_changes_nothing, reentrant)


def ring_of_the_last_two():
    group = dist.new_group([2, 3])
    if dist.get_rank() >= 2:
        assert_exact(Case(), across_ranks(Case(), ra.SPConfig(group), "zigzag"))


def test_a_subgroup(ranks):
    ranks.run(ring_of_the_last_two)


def consecutive_pieces_need_no_plan(degrees, keys):
    config, case = config_of(*degrees), Case(12, keys=keys, key_heads=2, alibi=True)
    inputs = case.inputs()
    mine = {name: inputs[name].chunk(config.size, 1)[config.rank] for name in ("q", "k", "v", "dout")}
    module = ra.HybridSPAttention(config, causal=True)
    local = differentiate(lambda *qkv, **per_head: module(*qkv, **per_head, return_lse=True), inputs | mine)
    whole = {name: torch.cat(list(config.all_gather(x)), 2 if name == "lse" else 1) for name, x in local.items()}
    assert_exact(case, whole)


@pytest.mark.parametrize("keys", [None, 20, 4, 0])
@pytest.mark.parametrize("degrees", [(4, 1), (2, 2), (1, 4)], ids=str)
def test_without_a_plan(ranks, degrees, keys):
    ranks.run(consecutive_pieces_need_no_plan, degrees, keys)


@pytest.mark.parametrize(
    ("key_heads", "dtype"), [(4, torch.float32), (2, torch.bfloat16)], ids=["a KV head each", "shared KV heads"]
)
def test_stages_that_use_the_first_ones_keys(ranks, key_heads, dtype):
    scores = {"sinks": True, "alibi": True, "dropout": 0.1, "lse_gradient": True}
    case = Case(40, batch=2, heads=12, key_heads=key_heads, head_dim=24, value_dim=8, dtype=dtype, **scores)
    ranks.run(is_exact, case, (1, 4), "zigzag", ulysses_stages=3)


def repeats_bit_for_bit():
    torch.set_num_threads(2)
    case = replace(Case(600), key_heads=1, head_dim=16, dropout=0.1, sinks=True)
    try:
        first, second = (across_ranks(case, config_of(2, 2, deterministic=True), "zigzag") for _ in range(2))
    finally:
        torch.set_num_threads(1)
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_deterministic_across_ranks(ranks):
    ranks.run(repeats_bit_for_bit)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_over_nccl():
    shapes = {"queries": 1500, "batch": 2, "heads": 6, "key_heads": 3, "head_dim": 128, "dtype": torch.bfloat16}
    masks = {"documents": ((900, 600), (100, 1400)), "padding": ((0, 200), (30, 0))}
    scores = {"dropout": 0.1, "alibi": True, "sinks": True, "softcap": 30.0, "lse_gradient": True}
    with RankPool(4, device="cuda") as pool:
        pool.run(is_exact, Case(**shapes | {"dtype": torch.float16}), (4, 1), "zigzag", device="cuda", step_shards=1)
        for degrees in ((4, 1), (1, 4), (2, 2)):
            for case, layout in ((Case(**shapes), "zigzag"), (Case(**shapes, **masks, **scores), "balanced")):
                pool.run(is_exact, case, degrees, layout, backend="hopper", device="cuda", ulysses_stages=2)
        packed = Case(**shapes | {"batch": 1}, documents=((700, 30, 420, 350),), value_dim=64)
        gaps = Case(
            **shapes,
            **masks,
            **scores | {"alibi": "per row"},
            holes=(((50, 700),), ()),
            blocks=(((0, 40),), ((200, 900),)),
        )
        for case in (packed, gaps):
            for degrees in ((4, 1), (2, 2)):
                pool.run(is_exact, case, degrees, "auto", backend="hopper", device="cuda")
            pool.run(is_exact, case, (4, 1), "zigzag", backend="hopper", device="cuda", step_shards=1)
        for relay, elements in ((True, execute.GROUP_ELEMENTS), (True, 1), (False, 1)):
            options = {"backend": "hopper", "device": "cuda", "relay": relay, "group_elements": elements}
            pool.run(is_exact, Case(**shapes), (4, 1), "zigzag", **options)
        pool.run(
            is_exact,
            packed,
            (4, 1),
            "zigzag",
            backend="hopper",
            device="cuda",
            ring_exchange="send_recv",
            deterministic=True,
        )
        one_row = Case(1024, heads=4, key_heads=2, dtype=torch.bfloat16)
        for case in (one_row, replace(one_row, documents=((700, 24, 300),))):
            pool.run(is_exact, case, (4, 1), "auto", backend="hopper", device="cuda", earlier_layers=2)
        window = Case(**shapes, window=(100, 0))
        pool.run(is_exact, window, (4, 1), "contiguous", backend="hopper", device="cuda", ring_exchange="all_to_all")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_triton_over_nccl():
    dense = Case(1500, batch=2, heads=6, key_heads=3, head_dim=128, dtype=torch.bfloat16)
    packed = replace(dense, documents=((900, 600), (100, 1400)), padding=((0, 200), (30, 0)))
    with RankPool(3, device="cuda") as pool:
        for case, relay in ((dense, True), (packed, False)):
            pool.run(is_exact, case, (3, 1), "zigzag", backend="triton", device="cuda", relay=relay, step_shards=1)


@pytest.mark.parametrize(
    ("queries", "keys", "scale", "seeds"),
    [(2, 2, None, (591, 1843, 1849)), (3, 3, 0.25, (12, 24, 34)), (1, 64, 0.5, (9, 78, 91))],
)
def test_gradients_that_nearly_cancel_do_not_show_the_outputs_rounding(queries, keys, scale, seeds):
    for seed in seeds:  # on which the rounded output alone is not enough
        case = Case(queries, keys, heads=1, key_heads=1, dtype=torch.float16, causal=False, scale=scale, seed=seed)
        assert_exact(case, on_one_device(case))
