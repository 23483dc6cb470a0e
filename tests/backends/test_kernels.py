"""The kernel contract, on every backend that is present."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ringattn_nn as ra
from ringattn_nn.attention.arguments import read_inputs, read_options
from ringattn_nn.attention.calls import draw_seed, scores_of, with_masks
from ringattn_nn.attention.group import one_device
from ringattn_nn.attention.remainder import dlse_with_remainder, round_off
from ringattn_nn.attention.spec import Call, resolve
from ringattn_nn.backends.contract import Block, Intervals, ScoreParams, accumulator_dtype
from ringattn_nn.plan.layouts import LAYOUTS, lay_out
from ringattn_nn.plan.masks import MaskArguments
from tests.support.backends import EVERY_BACKEND, target_of
from tests.support.cases import Case, assert_exact, on_one_device, padding_mask
from tests.support.strategies import HEAD_DIMS, cases, examples, full_cases

GENERAL = {"softcap": 20.0, "alibi": True, "dropout": 0.25, "sinks": True}
variants = pytest.mark.parametrize("variant", [{}, GENERAL], ids=["plain", "general"])


@pytest.fixture(params=EVERY_BACKEND, scope="module")
def target(request):
    return target_of(request.param)


def cases_for(target, strategy=cases):
    wide = (320, 512) if target.backend.name.startswith("triton") else ()
    head_dims = [size for size in (64, 128, *HEAD_DIMS, *wide) if target.takes(target.dtypes[0], size)]
    return strategy(target.dtypes, head_dims, longest=260 if target.device.type == "cpu" else 900)


def check(target, inputs=None, **fields):
    case = Case(**{"dtype": target.dtypes[0]} | fields)
    results = on_one_device(case, *target, inputs)
    assert_exact(case, results, inputs)
    return results


def block_by_block(case, backend, device, layout, blocks, head_cut):
    """What a ring does around a Ulysses cut: the keys come in several blocks, and the heads in two parts."""
    inputs = case.inputs(device)
    q, k, v, dout, dlse = (inputs[name] for name in ("q", "k", "v", "dout", "dlse"))
    masks = case.masks(device) if case.keys is None else {"attention_mask": padding_mask(case.key_padding, case.keys)}
    torch.manual_seed(case.seed)
    checked, options = read_inputs(q, k, v, inputs["alibi_slopes"], inputs["sinks"]), read_options(**case.options())
    call = with_masks(Call(checked, options, None, None, True, True), MaskArguments(**masks))
    _, spec = resolve(one_device(backend, False), lambda: call)
    all_scores = scores_of(spec, checked, draw_seed(device) if case.dropout else None)
    whole, steps = spec.forward_blocks[0], []
    slots = -(-case.key_count // blocks)
    for held in (
        torch.from_numpy(lay_out(layout, blocks, slots).positions()).view(blocks, slots).to(device, torch.int32)
    ):
        if len(held := held[held < case.key_count]):
            table = torch.searchsorted(held, whole.keys_of_query.bounds(device).contiguous(), out_int32=True)
            # Hints may be wrong. These change the tile sizes from block to block.
            short = (len(steps) + case.seed // 2) % 2
            intervals = Intervals(case.queries, len(held), table, typical_size=1 if short else 10**6)
            steps.append((held, Block(intervals, whole.query_positions, held, beside_transfers=bool(short))))

    wide, group = accumulator_dtype(case.dtype), all_scores.group
    with_remainder = spec.keeps_remainder
    parts, dkv = [], torch.zeros((2, *k.shape), dtype=wide, device=device)
    for heads in (slice(0, head_cut), slice(head_cut, case.heads)):
        if heads.start == heads.stop:
            continue
        key_heads = slice(heads.start // group, -(-heads.stop // group))
        slopes, sinks = (None if values is None else values[heads] for values in (all_scores.slopes, all_scores.sinks))
        scores, result = all_scores._replace(first_head=heads.start, slopes=slopes, sinks=sinks), None
        for held, block in steps:
            keys = k[:, held, key_heads], v[:, held, key_heads]
            final = held is steps[-1][0] and not with_remainder
            result = backend.forward(q[:, :, heads], *keys, block, scores, result, final)
        rounded, remainder = round_off(result.out, case.dtype)
        result = result._replace(out=rounded)
        part_dlse = dlse_with_remainder(None if dlse is None else dlse[:, heads].to(wide), remainder, dout[:, :, heads])
        gradients = backend.backward(q[:, :, heads], result, dout[:, :, heads], part_dlse, scores, case.seed % 2 == 1)
        for held, block in steps:
            keys = k[:, held, key_heads], v[:, held, key_heads]
            # The first part of the heads overwrites, and the second adds to a KV head that they may share.
            sums = dkv[:, :, held, key_heads] if parts else dkv.new_full((2, *keys[0].shape), torch.nan)
            sums = sums.contiguous()
            gradients.add_block(*keys, block, *sums, bool(parts))
            dkv[:, :, held, key_heads] = sums
        dsinks = None if sinks is None else -((sinks[:, None] - result.lse).exp() * gradients.delta).sum((0, 2))
        parts.append((*result, gradients.finish(), dsinks))
    out, lse, dq, dsinks = zip(*parts, strict=True)
    results = {"out": torch.cat(out, 2), "lse": torch.cat(lse, 1), "dq": torch.cat(dq, 2)}
    results |= {"dk": dkv[0].to(case.dtype), "dv": dkv[1].to(case.dtype)}
    return results | ({"dsinks": torch.cat(dsinks)} if case.sinks else {})


@examples(30)
@given(data=st.data())
def test_any_call_matches_the_oracle(target, data):
    case = data.draw(cases_for(target, partial(full_cases, with_masks=target.backend.takes_tile_masks)))
    assert_exact(case, on_one_device(case, *target, deterministic=data.draw(st.booleans())))


@examples(15)
@given(data=st.data())
def test_blocks_of_keys_add_up_to_the_whole(target, data):
    case = data.draw(cases_for(target))
    split = data.draw(st.tuples(st.sampled_from(LAYOUTS), st.integers(2, 4), st.integers(0, case.heads)))
    assert_exact(case, block_by_block(case, *target, *split))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("queries", [150, 1400])
def test_key_gradients_are_added_to_what_is_there(target, queries, deterministic):
    case = Case(queries, keys=300, heads=2, key_heads=1, dtype=target.dtypes[0])
    q, k, v, dout = map(case.inputs(target.device).get, ("q", "k", "v", "dout"))
    first_200_keys = torch.tensor([0, 200], dtype=torch.int32, device=target.device).repeat_interleave(queries)
    block, scores = Block(Intervals(queries, 300, first_200_keys.view(2, 1, -1))), ScoreParams(0.1, 2)
    result = target.backend.forward(q, k, v, block, scores, None, True)
    gradients = target.backend.backward(q, result, dout, None, scores, deterministic)
    written = torch.full((2, *k.shape), torch.nan, dtype=accumulator_dtype(case.dtype), device=target.device)
    earlier = torch.randn_like(written)
    sums = earlier.clone()
    gradients.add_block(k, v, block, *written)
    gradients.add_block(k, v, block, *sums, accumulate=True)
    assert written[:, :, :200].any() and not written[:, :, 200:].any()
    torch.testing.assert_close(sums, earlier + written)


@pytest.mark.parametrize("first_is_high", [True, False])
def test_K1_scores_far_apart(target, first_is_high):
    case = Case(queries=8, causal=False, dtype=target.dtypes[0])
    inputs = case.inputs(target.device)
    inputs["q"][..., 0], inputs["k"][..., 0] = 40, 0
    inputs["k"][:, slice(0, 4) if first_is_high else slice(4, 8), :, 0] = 40  # 40 * 40 / 8 = 200
    check(target, inputs, queries=8, causal=False)


@pytest.mark.parametrize("masks", [{"keys": 0}, {"keys": 5, "key_padding": ((5, 0),)}, {"padding": ((0, 4),)}])
def test_K2_no_keys(target, masks):
    results = check(target, queries=4, lse_gradient=True, **masks)
    assert (results.pop("lse") == -torch.inf).all()
    assert not any(tensor.any() for tensor in results.values())


def test_K2_two_empty_blocks_in_a_row(target):
    case = Case(queries=4, keys=16, key_padding=((9, 4),), causal=False, dtype=target.dtypes[0])
    assert_exact(case, block_by_block(case, *target, "contiguous", 4, 0))


@pytest.mark.parametrize("empty", [{"queries": 0}, {"queries": 0, "keys": 5}, {"batch": 0}])
def test_K3_empty_inputs(target, empty):
    assert check(target, **empty, sinks=True)["out"].numel() == 0


def test_K4_slices_of_one_buffer_and_a_gradient_of_stride_0(target):
    inputs = Case(queries=37, batch=2, dtype=target.dtypes[0]).inputs(target.device)
    packed = torch.stack([inputs[name].transpose(1, 2) for name in "qkv"], 3)
    inputs |= {name: packed[:, :, :, index].transpose(1, 2) for index, name in enumerate("qkv")}
    check(target, inputs | {"dout": packed.new_ones(()).expand(inputs["q"].shape)}, queries=37, batch=2)


def test_keys_shared_by_all_rows_through_stride_0(target):
    inputs = Case(queries=37, batch=2, dtype=target.dtypes[0]).inputs(target.device)
    check(target, inputs | {name: inputs[name][:1].expand(2, -1, -1, -1) for name in "kv"}, queries=37, batch=2)


def test_K5_empty_documents_and_nine_heads(target):
    check(target, queries=6, documents=((0, 1, 0, 5),), as_cu_seqlens=True, heads=9, key_heads=3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("keys", [1024, 2048, 4096])
def test_K6_few_queries_and_many_keys(target, keys, dtype):
    if not target.takes(dtype):
        pytest.skip(f'"{target.backend.name}" does not take {dtype} here')
    check(target, queries=128, keys=keys, head_dim=128, heads=2, key_heads=1, dtype=dtype)


@variants
@pytest.mark.parametrize("queries", [1, 3])
def test_decoding_shapes(target, queries, variant):
    padding = ((0, 0), (1700, 3))
    check(target, queries=queries, keys=2100, batch=2, key_padding=padding, heads=8, key_heads=2, **variant)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_many_queries_on_a_single_key(target, dtype):
    if not target.takes(dtype):
        pytest.skip(f'"{target.backend.name}" does not take {dtype} here')
    check(target, queries=300, keys=1, causal=False, key_heads=1, head_dim=8, dropout=0.1, dtype=dtype)
    if target.takes(dtype, 1):
        check(
            target,
            queries=63,
            keys=1,
            causal=False,
            heads=7,
            key_heads=1,
            head_dim=1,
            sinks=True,
            seed=2315,
            dtype=dtype,
        )


def test_the_rounding_of_a_narrow_output_stays_out_of_dq(target):
    head_dim = 1 if target.takes(torch.bfloat16, 1) else 8
    check(target, queries=49, batch=3, key_heads=2, head_dim=head_dim, causal=False, seed=363, dtype=torch.bfloat16)


@variants
@pytest.mark.parametrize(("queries", "keys"), [(70, None), (2, 1100)], ids=["training", "decoding"])
def test_nan_stays_in_its_batch_row(target, variant, queries, keys):
    case = Case(queries, keys, batch=3, key_heads=2, dtype=target.dtypes[0], **variant | {"sinks": False})
    inputs = case.inputs(target.device)
    clean = on_one_device(case, *target, inputs, deterministic=True)
    for name, poison in (("q", torch.nan), ("k", torch.inf), ("v", torch.nan), ("dout", -torch.inf)):
        inputs[name][1] = poison
    for name, found in on_one_device(case, *target, inputs, deterministic=True).items():
        assert torch.equal(found[::2], clean[name][::2]), name


def test_nan_in_a_real_token_shows_in_the_output(target):
    case = Case(queries=70, dtype=target.dtypes[0])
    for name in "qkv":
        inputs = case.inputs(target.device)
        inputs[name][0, 40] = torch.nan
        assert on_one_device(case, *target, inputs)["out"][0, 40].isnan().all(), name


@variants
@pytest.mark.parametrize("causal", [True, False])
def test_huge_padding_reaches_no_real_token(target, causal, variant):
    padding = ((37, 0), (0, 90), (3, 5))
    case = Case(150, batch=3, key_heads=2, padding=padding, causal=causal, dtype=target.dtypes[0], **variant)
    inputs = case.inputs(target.device)
    padded = ~padding_mask(padding, case.queries, target.device)
    for name in ("q", "k", "v", "dout"):
        inputs[name][padded] = inputs[name][padded].sign() * torch.finfo(case.dtype).max
    assert_exact(case, on_one_device(case, *target, inputs))


def test_huge_padding_in_a_cache_reaches_no_query(target):
    padding = ((37, 0), (1700, 90))
    case = Case(2, 2100, batch=2, key_heads=2, head_dim=128, key_padding=padding, causal=False, dtype=target.dtypes[0])
    inputs, padded = case.inputs(target.device), ~padding_mask(padding, case.keys, target.device)
    for name in "kv":
        inputs[name][padded] = inputs[name][padded].sign() * torch.finfo(case.dtype).max
    assert_exact(case, on_one_device(case, *target, inputs))


@variants
def test_deterministic_gradients_repeat_bit_for_bit(target, variant):
    length = 300 if target.device.type == "cpu" else 3000
    case = Case(length, heads=4, key_heads=1, dtype=target.dtypes[0], **variant)
    first, *others = (on_one_device(case, *target, deterministic=True) for _ in range(3))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


def test_two_threads_at_once(target):
    jobs = [replace(Case(150, dtype=target.dtypes[0]), seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda case: on_one_device(case, *target), jobs))
    for case, found in zip(jobs, results, strict=True):
        assert_exact(case, found)


def test_dropout_drops_its_share_and_differs_everywhere(target):
    q = torch.zeros(2, 256, 2, 64, dtype=target.dtypes[0], device=target.device)
    v = torch.eye(64).to(q)[None, :, None].expand(2, -1, 2, -1)
    torch.manual_seed(0)
    first, second = (ra.attention(q, v, v, dropout=0.25, backend=target.backend) == 0 for _ in range(2))
    assert abs(first.float().mean() - 0.25) < 0.01
    neighbours = [second, *(first.roll(1, dim) for dim in range(4))]
    assert all(abs((first & other).float().mean() - 0.25**2) < 0.006 for other in neighbours)
