"""What is special to the Triton kernels. They run on a GPU, or on the CPU under TRITON_INTERPRET=1."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import ringattn_nn as ra
from ringattn_nn.backends import BACKENDS
from ringattn_nn.backends.contract import Block, Intervals, OutAndLse, ScoreParams
from ringattn_nn.backends.self_check import why_wrong
from tests.backends import test_tile_masks
from tests.backends.test_kernels import block_by_block, variants
from tests.backends.test_tile_masks import TiledCase
from tests.support.backends import target_of
from tests.support.cases import Case, assert_exact, largest_error, on_one_device

MASKS = {
    "causal": {},
    "full": {"causal": False},
    "window": {"window": (700, 0)},
    "documents": {"documents": ((1, 1300, 77, 1122), (640, 640, 1220)), "padding": ((0, 0), (900, 333))},
}


@pytest.fixture(params=["triton", "triton-half"], scope="module")
def target(request):
    return target_of(request.param)


@pytest.fixture(scope="module")
def gpu():
    target = target_of("triton")
    if target.device.type != "cuda":
        pytest.skip("it needs an NVIDIA or AMD GPU")
    return target


def one_block(backend, q, k, v, dout, block, scores):
    out, lse = backend.forward(q, k, v, block, scores, None, True)
    gradients = backend.backward(q, OutAndLse(out, lse), dout, None, scores, False)
    dk, dv = (tensor.new_full(tensor.shape, torch.nan) for tensor in (k, v))
    gradients.add_block(k, v, block, dk, dv)
    return {"out": out, "lse": lse, "dq": gradients.finish(), "dk": dk, "dv": dv}


def both_passes(q, k, v, dout, deterministic=True, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out = ra.attention(*leaves, causal=True, backend="triton", deterministic=deterministic, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, dout)


def tensors_of(case, device):
    inputs = case.inputs(device)
    return [inputs[name] for name in ("q", "k", "v", "dout")]


def causal_block(case):
    return Block(Intervals(case.queries, case.key_count, band=(-case.queries, 1 + case.key_count - case.queries)))


def test_the_first_use_check_passes(target):
    assert why_wrong(*target, target.dtypes[0], 64) is None


@variants
@pytest.mark.parametrize("head_dim", [5, 128, 200, 300, 512])
def test_every_row_of_the_table(target, head_dim, variant):
    case = Case(150, heads=3, key_heads=1, head_dim=head_dim, dtype=target.dtypes[0], lse_gradient=True, **variant)
    assert_exact(case, block_by_block(case, *target, "zigzag", 2, 0))
    few = replace(case, queries=2, keys=600)
    assert_exact(few, on_one_device(few, *target, deterministic=True))


@variants
@pytest.mark.parametrize("head_dim", [5, 128, 200, 512])
def test_every_row_of_the_table_with_a_tile_mask(target, head_dim, variant):
    case = TiledCase(270, 300, heads=3, key_heads=1, head_dim=head_dim, dtype=target.dtypes[0], seed=1, **variant)
    assert_exact(case, test_tile_masks.both_passes(case, *target))


@pytest.mark.parametrize(("queries", "keys"), [(2, 2100), (2100, 9)], ids=["few queries", "few keys"])
def test_a_tile_masks_columns_split_among_programs(target, queries, keys):
    case = TiledCase(queries, keys, heads=1, key_heads=1, dtype=target.dtypes[0], seed=1)
    assert_exact(case, test_tile_masks.both_passes(case, *target))


@pytest.mark.parametrize(("queries", "keys"), [(70, None), (2, 600)], ids=["training", "decoding"])
@pytest.mark.parametrize(("head_dim", "value_dim"), [(192, 128), (24, 77), (512, 64), (40, 264)])
def test_values_of_their_own_size(target, head_dim, value_dim, queries, keys):
    case = Case(queries, keys, heads=2, key_heads=1, head_dim=head_dim, value_dim=value_dim, dtype=target.dtypes[0])
    found = one_block(
        target.backend, *tensors_of(case, target.device), causal_block(case), ScoreParams(head_dim**-0.5, 2)
    )
    assert all(tensor.is_contiguous() for tensor in found.values())
    assert_exact(case, found)


def test_each_row_has_its_own_slopes_and_key_positions(target):
    case, device = Case(40, keys=90, batch=3, heads=4, key_heads=2, dtype=target.dtypes[0]), target.device
    tensors, generator = tensors_of(case, device), torch.Generator().manual_seed(0)
    slopes = (torch.rand(3, 4, generator=generator) / 8).to(device)
    key_at = torch.randint(1, 4, (3, 90), generator=generator).cumsum(1).to(device, torch.int32)
    block = causal_block(case)._replace(query_positions=torch.arange(100, 140, dtype=torch.int32, device=device))
    scores = ScoreParams(0.125, 2, dropout=0.25, seed=torch.tensor([(1 << 61) + 12345], device=device))
    found = one_block(target.backend, *tensors, block._replace(key_positions=key_at), scores._replace(slopes=slopes))
    for row in range(3):  # dropout depends on the row's index, so the reference runs the whole batch each time
        for_all = block._replace(key_positions=key_at[row]), scores._replace(slopes=slopes[row])
        expected = one_block(BACKENDS["torch"], *(tensor.float() for tensor in tensors), *for_all)
        for name, truth in expected.items():
            allowed = max(1e-4, 2 * torch.finfo(case.dtype).eps) * float(truth[row].abs().max())
            assert largest_error(found[name][row], truth[row].double()) <= allowed, name


@pytest.mark.parametrize(("queries", "keys"), [(3, 2100), (2100, 9)], ids=["few queries", "few keys"])
def test_columns_split_among_programs(target, queries, keys):
    case = Case(queries, keys, heads=2, key_heads=1, causal=False, sinks=True, dtype=target.dtypes[0])
    assert_exact(case, on_one_device(case, *target))
    longer = replace(case, keys=2 * keys)
    assert_exact(longer, block_by_block(longer, *target, "contiguous", 2, 1))


def test_more_kv_heads_than_run_at_once_and_parts_of_groups(target):
    case = Case(20, batch=2, heads=15, key_heads=5, head_dim=8, dropout=0.1, dtype=target.dtypes[0])
    assert_exact(case, block_by_block(case, *target, "contiguous", 2, 2))


def test_no_block_gives_no_gradient(target):
    q = tensors_of(Case(5, dtype=target.dtypes[0]), target.device)[0]
    lse = torch.zeros(1, 4, 5, device=target.device)
    gradients = target.backend.backward(q, OutAndLse(q, lse), q, lse + 1, ScoreParams(0.125, 1), False)
    torch.testing.assert_close(gradients.delta, q.float().square().sum(-1).mT - 1)
    assert torch.equal(gradients.finish(), torch.zeros_like(q))


@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
@pytest.mark.parametrize("mask", MASKS)
def test_long_sweeps(gpu, mask, head_dim):
    case = Case(2500, batch=2, heads=4, key_heads=2, head_dim=head_dim, dtype=torch.bfloat16, **MASKS[mask])
    assert_exact(case, on_one_device(case, *gpu))
    first, second = (on_one_device(case, *gpu, deterministic=True) for _ in range(2))
    assert_exact(case, first)
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert_exact(case, block_by_block(case, *gpu, "zigzag", 3, 1))


@pytest.mark.parametrize("head_dim", [64, 128, 512])
def test_fp32_follows_the_tf32_setting(gpu, head_dim):
    tensors = tensors_of(Case(500, head_dim=head_dim), gpu.device)
    exact = torch.cat(both_passes(*tensors))
    torch.set_float32_matmul_precision("high")
    try:
        rough = torch.cat(both_passes(*tensors))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 1e-5 < (rough - exact).norm() / exact.norm() < 4e-3
    assert torch.equal(torch.cat(both_passes(*tensors)), exact)


def test_a_new_length_or_mask_compiles_nothing(gpu, monkeypatch):
    first = Case(256, dtype=torch.bfloat16)
    on_one_device(first, *gpu)
    monkeypatch.setattr("triton.compile", lambda *_: pytest.fail("it compiled a kernel"))
    shapes = {"queries": 1}, {"queries": 1, "keys": 5000}, {"queries": 3001, "keys": 17}, {"heads": 7, "key_heads": 1}
    for changes in (*shapes, {"documents": ((100, 156),)}, {"window": (1, 1), "sinks": True}, {"strides": "slice"}):
        case = replace(first, **changes)
        assert_exact(case, on_one_device(case, *gpu))


def test_a_new_tile_mask_compiles_nothing(gpu, monkeypatch):
    first = TiledCase(256, dtype=torch.bfloat16)
    test_tile_masks.both_passes(first, *gpu)
    monkeypatch.setattr("triton.compile", lambda *_: pytest.fail("it compiled a kernel"))
    for changes in ({"queries": 1}, {"queries": 3001, "keys": 17}, {"kinds": (0,)}, {"kinds": (1,)}, {"batch": 3}):
        case = replace(first, **changes)
        assert_exact(case, test_tile_masks.both_passes(case, *gpu))


@pytest.mark.parametrize("shape", [{"queries": 1500}, {"queries": 2, "keys": 5000}], ids=["long", "few queries"])
def test_a_graph_replays_on_new_inputs(gpu, shape):
    case = Case(heads=32, key_heads=8, dtype=torch.bfloat16, **shape)
    tensors, graph = tensors_of(case, gpu.device), torch.cuda.CUDAGraph()
    both_passes(*tensors)
    with torch.cuda.graph(graph):
        results = both_passes(*tensors)
    torch._foreach_copy_(tensors, tensors_of(replace(case, seed=1), gpu.device))
    graph.replay()
    assert all(map(torch.equal, results, both_passes(*tensors)))


def test_new_threads_on_their_own_streams(gpu):
    tensors = tensors_of(Case(1500, dtype=torch.bfloat16), gpu.device)
    expected = both_passes(*tensors)
    streams = [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()

    def on_stream(stream):
        with torch.cuda.stream(stream):
            return both_passes(*tensors)

    with ThreadPoolExecutor(len(streams)) as pool:
        runs = list(pool.map(on_stream, streams))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, run, expected)) for run in runs)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("batch", "tokens"), [(66, 4096), (1, 66 * 4096)])
def test_offsets_past_two_to_the_31(gpu, batch, tokens, deterministic):
    tail, options = 1024, {"window": (100, 0), "scale": 0.01, "deterministic": deterministic}
    large = torch.randn(batch, tokens, 64, 128, dtype=torch.bfloat16, device=gpu.device)
    assert large.numel() > 2**31
    found = [tensor[-1:, -tail + 100 :].clone() for tensor in both_passes(*[large] * 4, **options)]
    expected = both_passes(*[large[-1:, -tail:].clone()] * 4, **options)
    del large
    torch.cuda.empty_cache()
    for ours, alone in zip(found, expected, strict=True):
        assert (ours - alone[:, 100:]).abs().max() <= 2 * torch.finfo(alone.dtype).eps * alone.abs().max()
