"""Tile masks in the Hopper kernels: the order of work, and on a GPU every variant and schedule."""

from dataclasses import replace

import pytest
import torch

from ringattn_nn.backends.contract import Block, Intervals, OutAndLse, ScoreParams
from ringattn_nn.backends.tile_mask import TILE
from ringattn_nn.backends.tile_schedule import backward_schedule, deterministic_schedule, forward_schedule
from tests.backends.test_tile_masks import GENERAL, TiledCase, both_passes, tile_mask_of
from tests.support.backends import target_of
from tests.support.cases import assert_exact

BF16 = TiledCase(dtype=torch.bfloat16, head_dim=128)
head_sizes = pytest.mark.parametrize(
    "dims", [(64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)], ids=str
)
variants = pytest.mark.parametrize("variant", [{}, GENERAL], ids=["plain", "general"])


@pytest.fixture(scope="module")
def target():
    return target_of("hopper")


def walked(schedule):
    """For each batch row, each list's row tile and its entries."""
    return [[(tile, range(begin, end)) for tile, begin, end, _ in row] for row in schedule.lists.tolist()]


@pytest.mark.parametrize("unused", [0, 5])
@pytest.mark.parametrize("kinds", [(0,), (0, 0, 0, 1, 3), (1, 2)])
def test_schedules_hold_the_mask_and_turns_follow_the_order_of_work(kinds, unused):
    mask = tile_mask_of(TiledCase(700, 1100, batch=2, kinds=kinds).visible())
    spare = torch.full((unused,), 3, dtype=torch.int32)
    mask = replace(mask, tiles=torch.cat([mask.tiles, spare]), patterns=torch.cat([mask.patterns, spare]), _derived={})
    ordered = deterministic_schedule(mask)
    for schedule, source in ((forward_schedule(mask), mask), (ordered, mask.transposed)):
        assert all(part.dtype == torch.int32 and part.is_contiguous() for part in schedule[:3])
        for lists, starts in zip(walked(schedule), source.starts.tolist(), strict=True):
            assert sorted(tile for tile, _ in lists) == list(range(len(starts) - 1))
            are_empty = [not entries for _, entries in lists]
            assert are_empty == sorted(are_empty)
            for tile, entries in lists:
                assert entries == range(starts[tile], starts[tile + 1])
                found = sorted((schedule.tiles[entry], schedule.patterns[entry]) for entry in entries)
                assert found == [(source.tiles[entry], source.patterns[entry]) for entry in entries]
    for lists in walked(ordered):
        earlier = []
        for entry in (entry for _, entries in lists for entry in entries):
            assert ordered.turns[entry] == earlier.count(ordered.tiles[entry])
            earlier.append(ordered.tiles[entry])


@pytest.mark.filterwarnings("error")
def test_a_batch_with_one_tile_of_keys_is_scheduled_without_a_warning():
    mask = tile_mask_of(torch.ones(2, 3 * TILE, TILE, dtype=torch.bool))
    torch.set_warn_always(True)  # or else it warns once in a process
    try:
        assert walked(deterministic_schedule(mask)) == [[(0, range(3))], [(0, range(3, 6))]]
    finally:
        torch.set_warn_always(False)


def test_lists_that_contain_one_another_begin_with_the_same_steps():
    tile = torch.arange(8 * TILE) // TILE
    clean_keys_up_to_own = (tile < 4) & (tile <= tile[:, None] % 4)
    schedule = backward_schedule(tile_mask_of(clean_keys_up_to_own[None]))
    steps = [schedule.tiles[entries].flip(0).tolist() for _, entries in walked(schedule)[0][:4]]
    assert steps == [[7, 3, 6, 2, 5, 1, 4, 0][:count] for count in (8, 6, 4, 2)]


@head_sizes
@variants
def test_work_groups_that_take_many_items(target, dims, variant):
    shape = {"queries": 2500, "keys": 2300, "batch": 2, "heads": 8, "key_heads": 4}
    case = replace(BF16, head_dim=dims[0], value_dim=dims[1], **shape, **variant)
    assert_exact(case, both_passes(case, *target))
    case = replace(case, dtype=torch.float16, shared=True, seed=1)
    first, second = (both_passes(case, *target, (700, 1724), deterministic=True) for _ in range(2))
    assert_exact(case, first)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize(("heads", "key_heads"), [(32, 8), (7, 1), (200, 1), (3, 3)])
@pytest.mark.parametrize("queries", [1, 19, 130])
def test_keys_split_among_work_groups(target, queries, heads, key_heads, head_dim):
    case = replace(BF16, queries=queries, keys=9001, heads=heads, key_heads=key_heads, head_dim=head_dim, sinks=True)
    assert_exact(case, both_passes(case, *target, (4000,)))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("deterministic", [False, True])
def test_queries_split_among_work_groups(target, deterministic, head_dim):
    case = replace(BF16, queries=9001, keys=260, key_heads=1, head_dim=head_dim)
    assert_exact(case, both_passes(case, *target, (130,), deterministic))


@pytest.mark.parametrize("head_dim", [40, 72, 88, 128, 152, 200])
@variants
def test_small_ragged_cases(target, head_dim, variant):
    case = replace(BF16, queries=311, keys=700, batch=2, heads=3, key_heads=1, head_dim=head_dim, **variant)
    for deterministic in (False, True):
        assert_exact(case, both_passes(case, *target, (150, 290), deterministic))


@head_sizes
def test_ragged_clusters(target, dims):
    """Few queries fill a tile here, so that short lists are enough for multicast. The last cluster is half empty."""
    case = replace(BF16, queries=193, keys=611, batch=2, heads=64, key_heads=1, head_dim=dims[0], value_dim=dims[1])
    assert_exact(case, both_passes(case, *target))


@pytest.mark.parametrize("head_dim", [64, 80, 96, 128, 192, 256])
def test_one_pass_takes_intervals_and_tile_masks_in_turn(target, head_dim):
    class HalfSeen(TiledCase):
        def visible(self):
            return super().visible() | (torch.arange(self.keys) < 1500)

    class WithIntervals(type(target.backend)):
        def forward(self, q, k, v, block, *rest):
            return super().forward(q, k, v, without_full_mask(block), *rest)

        def backward(self, *arguments):
            gradients = super().backward(*arguments)
            add = gradients.add_block
            gradients.add_block = lambda k, v, block, *rest: add(k, v, without_full_mask(block), *rest)
            return gradients

    def without_full_mask(block):
        return block._replace(tiles=None) if block.tiles.columns == 1500 else block

    case = HalfSeen(801, 2100, heads=4, key_heads=2, head_dim=head_dim, dtype=torch.bfloat16)
    assert_exact(case, both_passes(case, WithIntervals(), target.device, (1500,)))


@pytest.mark.parametrize("shared", [False, True])
def test_queries_without_keys_keep_their_state(target, shared):
    """A state that is updated in place skips them. One that is converted takes every tile, and so is the reference."""
    case = replace(BF16, queries=9000, keys=256, batch=2, heads=16, kinds=(0,) * 8 + (1, 3), shared=shared)
    q, k, v = map(case.inputs(target.device).get, "qkv")
    visible = case.visible()
    block = Block(Intervals.everything(9000, 256), tiles=tile_mask_of(visible, target.device))
    earlier = torch.randn_like(q, dtype=torch.float32), torch.randn(2, 16, 9000, device=target.device)
    in_place, converted = (
        target.backend.forward(q, k, v, block, ScoreParams(0.1, 4), OutAndLse(*map(torch.clone, earlier)), final)
        for final in (False, True)
    )
    assert torch.equal(in_place.out.to(q.dtype), converted.out) and torch.equal(in_place.lse, converted.lse)
    assert torch.equal((in_place.out != earlier[0]).any(3).cpu(), visible.any(2)[..., None].expand(2, -1, 16))
