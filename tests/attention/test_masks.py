"""`mask=`, `indices=` and `merge`, beyond what the drawn cases of test_exactness.py cover."""

import pickle
import re
import tracemalloc
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, noop_mask
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import ringattn_nn as ra
from ringattn_nn.attention.plan_state import Use
from ringattn_nn.attention.tape import Tape
from ringattn_nn.backends.tile_mask import FULL, TILE
from ringattn_nn.bench.stand_ins import Replay
from ringattn_nn.plan.cost import Rates
from ringattn_nn.plan.masks import read_window
from tests.attention.test_exactness import is_exact
from tests.support.cases import Case, across_ranks, assert_exact, differentiate
from tests.support.masks import FORMS, MaskCase, dense_of_tiles
from tests.support.operators import assert_same_operators_again
from tests.support.ranks import RankPool, config_of

CPU = torch.device("cpu")
SMALL = Case(40, batch=2, heads=2, key_heads=1, head_dim=8, causal=False, mask=MaskCase("sliding", per_row=True))


def sdpa(q, k, v, visible):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(*heads_first, visible[:, None], enable_gqa=True).transpose(1, 2)


def window_with_first_tokens(length, window, first=4):
    i = torch.arange(length)
    return ra.KeyRanges(torch.stack([0 * i, 0 * i + first, i - window + 1, i + 1], 1).view(1, length, 2, 2))


def steps_of(mask, length, ranks, rank, layout="auto", causal=False):
    plan = ra.SPConfig(Replay(rank, ranks)).plan(length, mask=mask, layout=layout)
    return plan, plan.placed.steps(None, Use(read_window(causal, None), 1, Rates(), CPU, False))


@pytest.mark.parametrize("degrees", [(4, 1), (2, 2)], ids=str)
@pytest.mark.parametrize(
    ("pattern", "form"), [("tiles", "BlockMask"), ("dilated", "mask_mod"), ("sliding", "KeyRanges")]
)
def test_shards_of_several_tiles(ranks, degrees, pattern, form):
    case = Case(1024, heads=2, key_heads=1, head_dim=8, causal=False, mask=MaskCase(pattern, form, seed=2))
    ranks.run(is_exact, case, degrees, "auto", step_shards=1)


def test_a_dilated_mask_is_held_as_bits():
    length = 1000
    visible = (torch.arange(length)[:, None] - torch.arange(length)) % 3 == 0
    visible[:300] = visible[:300].tril()
    plan, steps = steps_of(visible[None], length, 1, 0)
    assert len(plan.placed.tokens.mask.lo) < 20 * length
    assert torch.equal(dense_of_tiles(steps.steps[0].block.tiles)[0], visible)


def test_empty_tiles_are_left_out_and_full_ones_have_no_bits():
    tiles = steps_of(window_with_first_tokens(64 * TILE, 4 * TILE), 64 * TILE, 1, 0)[1].steps[0].block.tiles
    last = slice(*tiles.starts[0, -2:])
    assert tiles.tiles[last].tolist() == [0, 59, 60, 61, 62, 63]
    assert (tiles.patterns[last] == FULL).tolist() == [False, False, True, True, True, False]


def test_only_keys_that_are_seen_travel():
    _, steps = steps_of(window_with_first_tokens(32768, 512), 32768, 8, 5)
    assert sum(sum(step.transfer.receive_counts) for step in steps.steps[1:]) == 511 + 4


def test_tokens_are_placed_by_the_work_of_the_mask():
    """The first quarter sees everything, and the rest little."""
    length = 1 << 17
    i = torch.arange(length)
    ranges = torch.stack([torch.where(i < length // 4, 0, i - 63), torch.where(i < length // 4, length, i + 1)], 1)
    mask = ra.KeyRanges(ranges[None, :, None])
    plans = [ra.SPConfig(Replay(rank, 8)).plan(length, mask=mask) for rank in range(8)]
    work = torch.tensor([ranges.diff()[plan.indices].sum() for plan in plans]).double()
    assert work.max() < 1.05 * work.mean()


def test_planning_ranges_takes_memory_in_proportion_to_the_tokens():
    def peak(length):
        mask = window_with_first_tokens(length, 4096)
        tracemalloc.start()
        steps_of(mask, length, 64, 40)
        held = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return held

    assert peak(1 << 18) < 2.2 * peak(1 << 17)


def test_a_block_mask_means_what_flex_attentions_kernels_take_it_for():
    """Full blocks are seen whatever the function says, and blocks that are not listed never are."""
    one, first, second = torch.ones(1, 1, 2).int(), torch.tensor([[0, 1]] * 2).int(), torch.tensor([[1, 0]] * 2).int()
    counts = torch.tensor([[[1, 0]]]).int()
    mask = BlockMask.from_kv_blocks(one, first[None, None], counts, second[None, None], 16, lambda b, h, q, kv: q >= kv)
    visible = torch.zeros(1, 32, 32, dtype=torch.bool)
    visible[0, :, :16], visible[0, :16, 16:] = torch.ones(32, 16).tril(), True
    q, k, v = torch.randn(3, 1, 32, 2, 8)
    torch.testing.assert_close(ra.attention(q, k, v, mask=mask), sdpa(q, k, v, visible))


def test_flex_attentions_helpers_and_a_function_of_the_batch_row():
    prefix = torch.tensor([3, 11, 20])
    mask = and_masks(noop_mask, lambda b, h, q, kv: (q >= kv) | (kv < prefix[b]))
    visible = torch.ones(24, 24).tril().bool() | (torch.arange(24) < prefix[:, None, None])
    config, (q, k, v) = ra.SPConfig(), torch.randn(3, 3, 24, 2, 8)
    plan = config.plan(24, mask=mask)
    for rows in (3, 2):
        found = ra.RingAttention(config)(q[:rows], k[:rows], v[:rows], plan)
        torch.testing.assert_close(found, sdpa(q, k, v, visible)[:rows])
    plan = config.plan(24, mask=mask)
    prefix += 1
    with pytest.raises(RuntimeError, match="has changed since its plan was made"):
        ra.RingAttention(config)(q, k, v, plan)


@pytest.mark.parametrize("form", FORMS)
def test_a_plan_keeps_its_mask_through_a_pickle_and_with_masks(form):
    case = replace(SMALL, mask=MaskCase("sliding", form, seed=3))
    config, inputs = ra.SPConfig(), case.inputs()
    for plan in (
        pickle.loads(pickle.dumps(config.plan(40, **case.masks()))),
        config.plan(40).with_masks(**case.masks()),
    ):
        assert_exact(case, differentiate(partial(ra.RingAttention(config), plan=plan, return_lse=True), inputs))


def by_head(b, h, q, kv):
    return q + h >= kv


BAD_MASKS = {
    "depends on the head": [
        lambda: by_head,
        lambda: create_block_mask(by_head, None, 2, 8, 8, "cpu"),
        lambda: torch.eye(16).bool()[:, :8].view(1, 2, 8, 8),
    ],
    r"must be \[batch or 1, 8, keys\]": [lambda: torch.ones(8, 8).bool(), lambda: torch.ones(1, 4, 8).bool()],
    "must be boolean": [lambda: torch.zeros(1, 8, 8), lambda: torch.zeros(1, 8, 1, 2).int()],
    "covers 9 keys": [lambda: torch.ones(1, 8, 9).bool(), lambda: create_block_mask(noop_mask, 1, 1, 8, 9, "cpu")][
        : 1 + (torch.__version__ >= "2.6")
    ],
    "covers 7 queries": [lambda: window_with_first_tokens(7, 2)],
    "rows": [lambda: torch.ones(3, 8, 8).bool(), lambda: ra.KeyRanges(torch.zeros(3, 8, 1, 2).int())],
    "does not cover 1 rows of 8 queries and 8 keys": [lambda: lambda b, h, q, kv: torch.ones(5).bool()[kv]],
    "must return one boolean": [lambda: lambda b, h, q, kv: q - kv, lambda: lambda b, h, q, kv: True],
    "mask is a list": [lambda: [[True]]],
    "KeyRanges got": [lambda: ra.KeyRanges(torch.zeros(1, 8, 2).int()), lambda: ra.KeyRanges(torch.zeros(1, 8, 1, 2))],
}


@pytest.mark.parametrize(("message", "make"), [(text, make) for text, makers in BAD_MASKS.items() for make in makers])
def test_a_bad_mask_is_an_error_that_says_why(message, make):
    x, config = torch.ones(2, 8, 2, 8), ra.SPConfig()
    with pytest.raises((TypeError, ValueError), match=message):
        ra.attention(x, x, x, mask=make())
    with pytest.raises((TypeError, ValueError), match=message):
        ra.RingAttention(config)(x, x, x, config.plan(8, mask=make()))


def masks_that_differ():
    config, x = config_of(2, 2), torch.ones(1, 4, 2, 8)
    attend, odd_one = ra.HybridSPAttention(config), config.rank == 3
    for mask in (window_with_first_tokens(16, 3 + odd_one), lambda b, h, q, kv: q + odd_one >= kv):
        with pytest.raises(ra.RankMismatchError, match=r"mask is .* on ranks 0, 1, 2 but"):
            attend(x, x, x, config.plan(16, mask=mask, layout="zigzag"))
    with pytest.raises(ra.RankMismatchError, match=r"on rank 3, .* covers 17 keys"):
        attend(x, x, x, config.plan(16, mask=torch.ones(1, 16, 16 + odd_one).bool(), layout="zigzag"))
    with pytest.raises(ra.RankMismatchError, match=r"indices is \[1, 4, 2\]"):
        attend(x, x, x, config.plan(16), indices=torch.zeros(1, 4, 2 + odd_one).int())


def test_a_mask_that_differs_between_ranks_is_an_error_on_all(ranks):
    ranks.run(masks_that_differ)


def compiled_once_for_all_masks(degrees):
    torch.compiler.reset()
    config, compiled = config_of(*degrees), {}

    def wrap(module):
        return compiled.setdefault("module", torch.compile(module, fullgraph=True, backend="aot_eager"))

    with torch._dynamo.config.patch(error_on_recompile=True):
        for seed, form in enumerate(FORMS):
            case = replace(SMALL, mask=MaskCase("sliding", form, True, seed), top_k=30, seed=2 * seed)
            assert_exact(case, across_ranks(case, config, "auto", wrap=wrap))


def test_a_new_mask_does_not_recompile(ranks):
    ranks.run(compiled_once_for_all_masks, (2, 2))


@pytest.mark.parametrize("form", FORMS)
def test_the_function_compiles(form):
    torch.compiler.reset()
    case = replace(SMALL, mask=SMALL.mask._replace(form=form))
    attend = torch.compile(ra.attention, fullgraph=form in ("boolean", "KeyRanges"), backend="aot_eager")
    assert_exact(case, differentiate(partial(attend, **case.masks(), return_lse=True), case.inputs()))


@pytest.mark.parametrize("form", FORMS)
def test_a_first_call_runs_the_operators_of_a_later_one(form):
    case, config = replace(SMALL, mask=SMALL.mask._replace(form=form), top_k=5), ra.SPConfig()
    qkv, plan = map(case.inputs().get, "qkv"), config.plan(40, **case.masks())
    assert_same_operators_again(partial(ra.RingAttention(config), *qkv, plan, indices=case.indices()))


def checkpointed(keeps_attention):
    def wrap(module):
        tape = Tape()
        context = {"context_fn": lambda: (tape, tape)} if keeps_attention else {}
        return partial(checkpoint, module, use_reentrant=False, **context)

    case = replace(SMALL, top_k=30, dropout=0.2)
    assert_exact(case, across_ranks(case, config_of(2, 2), "auto", wrap=wrap))


@pytest.mark.parametrize("keeps_attention", [False, True])
def test_checkpointing(ranks, keeps_attention):
    ranks.run(checkpointed, keeps_attention)


def test_indices_far_past_the_sequence_are_none():
    q, k, v = torch.randn(3, 1, 6, 2, 8)
    indices = torch.tensor([2, 2, 6, -7, 2**29, 2**32 + 1, 2**62, 4]).expand(1, 6, -1)
    torch.testing.assert_close(ra.attention(q, k, v, indices=indices), ra.attention(q, k[:, 2:5:2], v[:, 2:5:2]))
    assert not ra.attention(q, k, v, indices=indices[..., :0]).any()
    for bad, message in ((indices.float(), "integers"), (indices[:, :5], r"must be \[1, 6, k\]")):
        with pytest.raises((TypeError, ValueError), match=message):
            ra.attention(q, k, v, indices=bad)


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_merged_parts_are_the_whole(heads_first, dtype):
    case = Case(9, 30, batch=2, causal=False, key_padding=((12, 0), (30, 0)), lse_gradient=True, dtype=dtype)

    def attend(q, k, v, **_):
        cuts, real = (slice(0, 10), slice(10, 22), slice(22, 30)), case.key_mask()
        parts = [ra.attention(q, k[:, cut], v[:, cut], attention_mask=real[:, cut], return_lse=True) for cut in cuts]
        if not heads_first:
            return ra.merge(*parts)
        out, lse = ra.merge(*((out.transpose(1, 2), lse) for out, lse in parts), heads_first=True)
        return out.transpose(1, 2), lse

    assert_exact(case, differentiate(attend, case.inputs()))


def test_merge_refuses_what_is_no_pair():
    out, lse = ra.attention(*torch.ones(3, 1, 6, 2, 8), return_lse=True)
    for parts, message in (
        ((out, lse), "return_lse=True"),
        ([(out, lse.mT)], r"must be \[1, 2, 6\]"),
        ((), "at least"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            ra.merge(*parts)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_over_nccl():
    case = Case(1500, batch=2, heads=4, key_heads=2, head_dim=128, dtype=torch.bfloat16, causal=False)
    with RankPool(4, device="cuda") as pool:
        for seed, (pattern, form) in enumerate(zip(("noise", "sliding", "dilated", "tiles"), FORMS, strict=True)):
            masked = replace(case, mask=MaskCase(pattern, form, seed % 2 == 0, seed), dropout=0.1 * (seed % 2))
            pool.run(is_exact, masked, [(4, 1), (2, 2)][seed // 2], "auto", device="cuda", step_shards=1)
        pool.run(is_exact, replace(case, top_k=64, causal=True), (2, 2), "zigzag", device="cuda", indexed_keys=512)


PAGE = (Path(__file__).parents[2] / "docs/masks.md").read_text()
QUERY, KEY = torch.arange(2048)[:, None], torch.arange(2048)
NOISED, CLEAN = (QUERY < 1024, KEY < 1024), (QUERY >= 1024, KEY >= 1024)
IN_THE_MANUAL = {
    "A window and the first tokens": (KEY <= QUERY) & ((KEY < 64) | (QUERY - KEY < 1024)),
    "Answers that share a prompt": (KEY <= QUERY) & ((KEY < 1024) | (QUERY // 512 == KEY // 512)),
    "Causal video": (KEY // 256 <= QUERY // 256) & (KEY // 256 >= QUERY // 256 - 3),
    "Sliding tiles": (QUERY // 128 % 8 - KEY // 128 % 8).abs() < 2,
    "Block diffusion": (NOISED[0] & NOISED[1] & (QUERY // 256 == KEY // 256))
    | (NOISED[0] & CLEAN[1] & (KEY // 256 - 4 < QUERY // 256))
    | (CLEAN[0] & CLEAN[1] & (KEY // 256 <= QUERY // 256)),
    "Global tokens": ((QUERY - KEY).abs() <= 256) | (torch.minimum(QUERY, KEY) < 128),
}


@pytest.mark.parametrize(
    ("title", "source"), re.findall(r"### (.*?)\n.*?```python\n(.*?)```", PAGE, re.DOTALL), ids=lambda text: text[:24]
)
def test_the_manuals_masks(title, source):
    exec(source, names := {"torch": torch, "ra": ra, "seq_len": 2048})
    found = dense_of_tiles(steps_of(names["mask"], 2048, 1, 0)[1].steps[0].block.tiles)
    assert torch.equal(found[0], IN_THE_MANUAL[title])
