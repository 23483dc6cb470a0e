"""What is special to the Hopper kernels: their schedules, long runs, streams, graphs and large offsets."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

import ringattn_nn as ra
from ringattn_nn.backends.contract import Block, Intervals, OutAndLse, ScoreParams
from tests.backends.test_kernels import GENERAL, block_by_block, variants
from tests.support.backends import target_of
from tests.support.cases import Case, assert_exact, on_one_device

BF16 = Case(dtype=torch.bfloat16, head_dim=128)
# Several items for each multiprocessor, in sections that do not come out even.
LONG = replace(BF16, queries=2500, batch=3, heads=10, key_heads=5)
MASKS = {
    "causal": {},
    "full": {"causal": False},
    "window": {"window": (700, 0)},
    "documents": {
        "documents": ((1, 1300, 77, 1122), (2500,), (640, 640, 1220)),
        "padding": ((0, 0), (900, 333), (0, 1)),
    },
}
head_dims = pytest.mark.parametrize("head_dim", [64, 80, 96, 128, 192, 256])


@pytest.fixture(scope="module")
def target():
    return target_of("hopper")


def both_passes(q, k, v, dout, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out = ra.attention(*leaves, causal=True, backend="hopper", **options)
    return out.detach(), *torch.autograd.grad(out, leaves, dout)


def tensors_of(case, device):
    inputs = case.inputs(device)
    return [inputs[name] for name in ("q", "k", "v", "dout")]


@head_dims
@pytest.mark.parametrize("mask", MASKS)
def test_work_groups_that_take_many_items(target, mask, head_dim):
    case = replace(LONG, head_dim=head_dim, **MASKS[mask])
    assert_exact(case, on_one_device(case, *target))
    first, second = (on_one_device(case, *target, deterministic=True) for _ in range(2))
    assert_exact(case, first)
    assert all(torch.equal(first[name], second[name]) for name in first)


@head_dims
@pytest.mark.parametrize("variant", [{}, GENERAL | {"dropout": 0.0}], ids=["plain", "general"])
def test_running_state_over_many_items(target, variant, head_dim):
    case = replace(LONG, head_dim=head_dim, dtype=torch.float16, **MASKS["documents"], **variant)
    assert_exact(case, block_by_block(case, *target, "zigzag", 3, 3))


@pytest.mark.parametrize("mask", [{}, {"documents": ((5900, 1, 300, 799),)}], ids=["band", "table"])
def test_rows_long_enough_for_the_large_tiles(target, mask):
    case = replace(BF16, queries=7000, heads=6, key_heads=3, **mask)
    for deterministic in (False, True):
        assert_exact(case, on_one_device(case, *target, deterministic=deterministic))


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("queries", [1, 40, 700])
def test_every_width_of_the_first_tile(target, queries, head_dim):
    for keys in (1408 + extra for extra in (0, 1, 64, 65, 128, 129, 7168 + 64)):  # 1408 = 11 x 128
        case = replace(BF16, queries=queries, keys=keys, heads=16, key_heads=8, head_dim=head_dim, causal=False)
        assert_exact(case, on_one_device(case, *target))


@pytest.mark.parametrize(("head_dim", "value_dim"), [(192, 128), (136, 72), (64, 128), (128, 8), (256, 192)])
@pytest.mark.parametrize(("queries", "keys"), [(2100, 2100), (3, 5000), (5000, 130), (211, 211)], ids=str)
def test_values_with_their_own_head_size(target, queries, keys, head_dim, value_dim):
    """The oracle gets the narrower tensors with columns of zeros."""
    backend, size = target.backend, max(head_dim, value_dim)
    case = replace(BF16, queries=queries, keys=keys, heads=8, key_heads=4, head_dim=size, causal=False, scale=0.1)
    inputs, sizes = case.inputs(target.device), {"q": head_dim, "k": head_dim, "v": value_dim, "dout": value_dim}
    for name, columns in sizes.items():
        inputs[name][..., columns:] = 0
    q, k, v, dout = (inputs[name][..., :columns] for name, columns in sizes.items())
    block, scores = Block(Intervals(queries, keys, band=(-queries, keys))), ScoreParams(0.1, 2)
    for deterministic, dtype in ((False, torch.float32), (True, case.dtype)):
        result = backend.forward(q, k, v, block, scores, None, True)
        gradients = backend.backward(q, result, dout, None, scores, deterministic)
        dk, dv = (tensor.new_full(tensor.shape, torch.nan, dtype=dtype) for tensor in (k, v))
        gradients.add_block(k, v, block, dk, dv)
        found = {"out": result.out, "dq": gradients.finish(), "dk": dk, "dv": dv}
        found = {name: pad(tensor.to(case.dtype), (0, size - tensor.shape[3])) for name, tensor in found.items()}
        assert_exact(case, found | {"lse": result.lse}, inputs)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("typical_size", [1, 10**6])
def test_runs_of_queries_without_keys_keep_their_state(target, batch, typical_size):
    """A state that is updated in place skips them. One that is converted takes every tile, and so is the reference."""
    queries, keys = 9000, 600
    case = replace(BF16, queries=queries, keys=keys, batch=batch, heads=16, key_heads=4)
    q, k, v, _ = tensors_of(case, target.device)
    table = torch.zeros(2, 1, queries, dtype=torch.int32, device=target.device)
    for number, (begin, end) in enumerate([(0, 1), (2047, 2049), (4200, 4900), (8191, 8192)]):
        table[1, :, begin:] = table[0, :, end:] = 150 * (number + 1)
    block, scores = Block(Intervals(queries, keys, table, typical_size=typical_size)), ScoreParams(0.1, 4)
    earlier = torch.randn_like(q, dtype=torch.float32), torch.randn(batch, 16, queries, device=target.device)
    in_place, converted = (
        target.backend.forward(q, k, v, block, scores, OutAndLse(*map(torch.clone, earlier)), final)
        for final in (False, True)
    )
    assert torch.equal(in_place.out.to(q.dtype), converted.out) and torch.equal(in_place.lse, converted.lse)
    assert torch.equal((in_place.out != earlier[0]).any(3), (table[1] > table[0])[..., None].expand(batch, -1, 16))


@pytest.mark.parametrize(("heads", "key_heads"), [(32, 8), (7, 1), (200, 1), (3, 3)])
@pytest.mark.parametrize("queries", [1, 19, 128])
def test_keys_split_among_work_groups(target, queries, heads, key_heads):
    case = replace(BF16, queries=queries, keys=9001, heads=heads, key_heads=key_heads, sinks=True)
    assert_exact(case, on_one_device(case, *target))
    assert_exact(case, block_by_block(case, *target, "contiguous", 2, 0))


@pytest.mark.parametrize("deterministic", [False, True])
def test_queries_split_among_work_groups(target, deterministic):
    case = replace(BF16, queries=9001, keys=130, key_heads=1, causal=False)
    assert_exact(case, on_one_device(case, *target, deterministic=deterministic))


@pytest.mark.parametrize("step", [-6, 3, 6])
def test_scores_that_keep_rising_or_falling(target, step):
    """The softmax moves its reference point only after a rise of 5.5, which takes one tile of keys or several."""
    case = replace(BF16, queries=1500, heads=24, key_heads=6, dtype=torch.float16, scale=1 / 16)
    inputs = case.inputs(target.device)
    inputs["q"][..., 0] = 16
    inputs["k"][..., 0] = (torch.arange(case.queries, device=target.device) // 176 * step)[:, None]
    assert_exact(case, on_one_device(case, *target, inputs), inputs)


@variants
@pytest.mark.parametrize("head_dim", [40, 72, 88, 128, 152, 200])
def test_small_ragged_cases(target, head_dim, variant):
    """The tests with "ragged" in their name are the ones to run under compute-sanitizer."""
    case = replace(BF16, queries=211, batch=2, heads=3, key_heads=1, head_dim=head_dim, **variant)
    for seed in (0, 3):  # block_by_block is deterministic for odd seeds, and 3 swaps its tile sizes
        padded = replace(case, padding=((0, 0), (131, 7)), seed=seed)
        assert_exact(padded, block_by_block(padded, *target, "contiguous", 2, 0))
    for other in (replace(case, queries=3, keys=1111), replace(case, queries=13, batch=400)):
        assert_exact(other, on_one_device(other, *target))


@head_dims
def test_ragged_clusters(target, head_dim):
    """Few queries fill a tile here, so that short rows are enough for multicast. The last cluster is half empty."""
    case = replace(BF16, queries=193, keys=411, batch=9, heads=64, key_heads=1, head_dim=head_dim)
    assert_exact(case, on_one_device(case, *target))


@pytest.mark.parametrize("head_dim", [128, 192])
@pytest.mark.parametrize("kv_heads", [1, 70])
def test_ragged_tile_of_keys_whose_queries_lie_far_apart(target, kv_heads, head_dim):
    """The backward pass leaves out the tiles in between, but not in the deterministic mode, which is the reference."""
    queries, keys = 2500, 200
    case = replace(BF16, queries=queries, keys=keys, heads=2 * kv_heads, key_heads=kv_heads, head_dim=head_dim)
    q, k, v, dout = tensors_of(case, target.device)
    table = torch.zeros(2, 1, queries, dtype=torch.int32, device=target.device)
    table[1, :, 30:] = table[0, :, 321:] = 50
    table[1, :, 2239:] = table[0, :, 2490:] = keys
    block, scores = Block(Intervals(queries, keys, table)), ScoreParams(0.1, 2)
    result, found = target.backend.forward(q, k, v, block, scores, None, True), []
    for deterministic in (False, True):
        gradients = target.backend.backward(q, result, dout, None, scores, deterministic)
        dkv = k.new_full((2, *k.shape), torch.nan, dtype=torch.float32)
        gradients.add_block(k, v, block, *dkv)
        found.append((gradients.finish(), dkv))
    assert found[0][1].all()
    torch.testing.assert_close(*found, atol=1e-3, rtol=1.6e-2)


@pytest.mark.parametrize("head_dim", [64, 128, 192, 256])
@pytest.mark.parametrize(("queries", "keys", "kv_heads"), [(3001, 100, 1), (900, 610, 7), (330, 2200, 8)], ids=str)
def test_ragged_items_cut_into_pieces(target, queries, keys, kv_heads, head_dim):
    """One tile of keys, fewer tiles than multiprocessors, and a few more. The deterministic mode cuts nothing.

    Three launches share one query state, so tensor must leave the work board as it found it.
    """
    case = replace(BF16, queries=queries, keys=keys, heads=5 * kv_heads, key_heads=kv_heads, head_dim=head_dim)
    q, k, v, dout = tensors_of(case, target.device)
    block, scores = Block(Intervals(queries, keys, band=(-queries, keys - 70))), ScoreParams(0.1, 5)
    result, found = target.backend.forward(q, k, v, block, scores, None, True), []
    for deterministic in (False, True):
        gradients = target.backend.backward(q, result, dout, None, scores, deterministic)
        sums, rounded = (k.new_full((2, *k.shape), torch.nan, dtype=dtype) for dtype in (torch.float32, k.dtype))
        for target_of_launch, accumulate in ((sums, False), (sums, True), (rounded, False)):
            gradients.add_block(k, v, block, *target_of_launch, accumulate)
        found.append((sums, rounded, gradients.finish()))
    torch.testing.assert_close(found[0][0], found[1][0], atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(found[0][1:], found[1][1:], atol=1e-3, rtol=1.6e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_enough_rows_for_three_consumer_warp_groups(target, dtype):
    case = replace(BF16, queries=1100, batch=3, heads=35, key_heads=7, dtype=dtype, padding=((0, 0), (600, 33), (0, 1)))
    assert_exact(case, on_one_device(case, *target))
    assert_exact(case, block_by_block(case, *target, "zigzag", 3, 0))


def test_ten_thousand_launches_give_the_same_results(target):
    tensors = tensors_of(replace(BF16, queries=777, heads=32, key_heads=8), target.device)
    expected = torch.cat(both_passes(*tensors, deterministic=True), 2)
    drift = torch.zeros(2, device=target.device)
    for launch in range(10_000):
        deterministic = launch % 2
        found = torch.cat(both_passes(*tensors, deterministic=bool(deterministic)), 2)
        drift[deterministic] = torch.maximum(drift[deterministic], (found - expected).abs().max())
    assert drift[1] == 0
    assert drift[0] <= torch.finfo(expected.dtype).eps * expected.abs().max()


@pytest.mark.parametrize("shape", [{"queries": 1500}, {"queries": 2, "keys": 5000}], ids=["long", "few queries"])
def test_a_graph_replays_on_new_inputs(target, shape):
    case = replace(BF16, heads=32, key_heads=8, **shape)
    tensors, graph = tensors_of(case, target.device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both_passes(*tensors, deterministic=True)
    for seed in (1, 2):
        torch._foreach_copy_(tensors, tensors_of(replace(case, seed=seed), target.device))
        graph.replay()
        assert all(map(torch.equal, results, both_passes(*tensors, deterministic=True)))


def test_new_threads_on_their_own_streams(target):
    """A thread that has not called CUDA yet has no context."""
    tensors = tensors_of(LONG, target.device)
    expected = both_passes(*tensors, deterministic=True)
    streams = [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()

    def on_stream(stream):
        with torch.cuda.stream(stream):
            return [both_passes(*tensors, deterministic=True) for _ in range(4)]

    with ThreadPoolExecutor(len(streams)) as pool:
        runs = [run for runs in pool.map(on_stream, streams) for run in runs]
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, run, expected)) for run in runs)


@pytest.mark.parametrize(("batch", "tokens"), [(66, 4096), (1, 66 * 4096)])
def test_more_than_two_to_the_31_elements(target, batch, tokens):
    tail, window = 1024, 100
    large = torch.randn(batch, tokens, 64, 128, dtype=torch.bfloat16, device=target.device)
    assert large.numel() > 2**31
    found = [tensor[-1:, -tail:].clone() for tensor in both_passes(*[large] * 4, window=(window, 0), scale=0.01)]
    expected = both_passes(*[large[-1:, -tail:].clone()] * 4, window=(window, 0), scale=0.01)
    del large
    torch.cuda.empty_cache()
    for ours, alone in zip(found, expected, strict=True):
        error = (ours - alone)[:, window:].abs().max()
        assert error <= 2 * torch.finfo(alone.dtype).eps * alone.abs().max()
