"""What is special to the CPU kernels: each build, any number of threads, conversions, offsets and argument checks."""

import functools
import itertools
import operator
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ringattn_nn.backends import abi, cpu
from ringattn_nn.backends.contract import Block, Intervals, OutAndLse, ScoreParams
from ringattn_nn.backends.cpu import INSTRUCTION_SETS, OpenMpBackend, SyclCpuBackend, usable_instruction_sets
from tests.backends.test_kernels import GENERAL, block_by_block
from tests.backends.test_tile_masks import TiledCase, both_passes
from tests.comm.jobs import results_of
from tests.support import emulated_amx
from tests.support.cases import Case, assert_exact, on_one_device, oracle, padding_mask
from tests.support.strategies import HEAD_DIMS, cases, examples
from tests.support.sweeps import only

KINDS = (OpenMpBackend, SyclCpuBackend)
CPU = torch.device("cpu")


def available(backend):
    if reason := backend.why_unavailable():
        pytest.skip(f'"{backend.name}": {reason}')
    return backend


@pytest.fixture(params=KINDS, ids=operator.attrgetter("name"), scope="module")
def backend(request):
    return available(request.param())


def with_threads(count, function, *args):
    """Only the kernels see the count: the oracle would crawl with more threads than cores."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: count)
        return function(*args)


@examples(15)
@given(case=cases(list(abi.DTYPES), HEAD_DIMS, longest=200), threads=st.sampled_from([1, 2, 5]))
def check_drawn_cases(build, case, threads):
    assert_exact(case, with_threads(threads, on_one_device, case, build))


def check_split_keys(build, queries, variant):
    case = Case(queries, 2200, batch=2, heads=4, key_heads=1, head_dim=8, key_padding=((0, 0), (2100, 7)), **variant)
    assert_exact(case, with_threads(8, block_by_block, case, build, CPU, "zigzag", 2, 1))


def check_tile_masks(build, dtype=torch.float32):
    """Few rows and one panel with split keys, and then many tiles of one KV head, which take turns at dq."""
    for queries, keys, heads in ((2, 2200, 3), (9, 2200, 3), (520, 1100, 1)):
        case = TiledCase(queries, keys, heads=heads, key_heads=1, head_dim=8, dtype=dtype, seed=queries)
        first, second = (with_threads(8, both_passes, case, build, CPU) for _ in range(2))
        assert_exact(case, first)
        assert all(torch.equal(first[name], second[name]) for name in first)


def check_conversions_on_every_value(build, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 1, -1, 64)
    zeros, scores = torch.zeros_like(every), ScoreParams(1.0, 1)
    widened = build.forward(zeros, zeros, every, Block(Intervals(1, 1, band=(0, 1))), scores, None, False).out
    torch.testing.assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)

    ties = every.float() / 2 + every.view(torch.int16).add(1).view(dtype).float() / 2
    overflow = every.float() * (1 + torch.finfo(dtype).eps / 4)
    for wide in (widened, ties, ties.nextafter(zeros.float()), ties.nextafter(ties * 2), overflow):
        so_far = OutAndLse(wide.clone(), torch.zeros(1, every.shape[2], 1))
        narrowed = build.forward(zeros, zeros, zeros, Block(Intervals(1, 1)), scores, so_far, True).out
        torch.testing.assert_close(narrowed, wide.to(dtype), rtol=0, atol=0, equal_nan=True)


def check_build(kind, isa):
    build = kind(isa)
    check_drawn_cases(build)
    check_tile_masks(build)
    for queries, variant in itertools.product((1, 9), ({}, GENERAL | {"dropout": 0.0})):  # few rows, and one panel
        check_split_keys(build, queries, variant)
    for dtype in (torch.bfloat16, torch.float16):
        check_conversions_on_every_value(build, dtype)


@examples(12)
@given(case=cases([torch.bfloat16], HEAD_DIMS, longest=200), threads=st.sampled_from([1, 3]))
def check_drawn_cases_in_bfloat16(build, case, threads):
    assert_exact(case, with_threads(threads, on_one_device, case, build))


def check_amx(kind, folder):
    if "amx" not in usable_instruction_sets():
        cpu._may_use_amx = lambda: True
        emulated_amx.install(folder)
    build = kind("amx")
    check_drawn_cases_in_bfloat16(build)
    check_tile_masks(build, torch.bfloat16)
    window = Case(300, heads=1, key_heads=1, head_dim=40, dtype=torch.bfloat16, window=(75, 0), **GENERAL)
    assert_exact(window, block_by_block(window, build, CPU, "zigzag", 2, 1))

    one_key = Case(300, 1, key_heads=1, head_dim=8, causal=False, dropout=0.1, dtype=torch.bfloat16)
    assert_exact(one_key, on_one_device(one_key, build))

    # Lanes without a key score 0, which is far above these queries' lse.
    low = Case(40, keys=50, heads=1, key_heads=1, causal=False, scale=1.0, dtype=torch.bfloat16)
    inputs = low.inputs()
    inputs["q"][..., 0], inputs["k"][..., 0] = 16, -16
    assert_exact(low, on_one_device(low, build, inputs=inputs), inputs)
    for huge in (replace(low, scale=1e12), replace(low, queries=3, scale=1e12)):
        truth = oracle(huge, huge.inputs())["dv"].to(huge.dtype)
        torch.testing.assert_close(on_one_device(huge, build)["dv"], truth)


def test_the_amx_build_is_exact(backend, tmp_path):
    """On the real unit, or else on its emulator."""
    if not hasattr(backend.library, "ra_cpu_has_amx"):
        pytest.skip("it needs AVX-512, and an assembler that knows AMX")
    results_of([{}], check_amx, type(backend), tmp_path)


BUILDS = [(kind, isa) for kind in KINDS for isa in INSTRUCTION_SETS if isa != "amx"]


@pytest.mark.parametrize(
    ("kind", "isa"), only([build for build in BUILDS if build != (SyclCpuBackend, "portable")], BUILDS)
)
def test_each_build_is_exact(kind, isa):
    backend = available(kind())
    if isa not in usable_instruction_sets():
        pytest.skip(f"this processor does not run {isa}")
    if backend.name == "openmp":
        check_build(OpenMpBackend, isa)
    else:  # in a new process, since Intel's driver refuses any build better than one that it has loaded
        results_of([{}], check_build, SyclCpuBackend, isa)


@pytest.mark.parametrize(
    "case",
    [
        Case(900, heads=2, key_heads=1, head_dim=16),
        Case(500, heads=1, key_heads=1, head_dim=136, documents=((1, 300, 9, 190),), **GENERAL),
        Case(300, heads=3, key_heads=1, head_dim=256, window=(70, 20), causal=False),
    ],
    ids=["causal", "documents", "window"],
)
@pytest.mark.parametrize("threads", [1, 4])
def test_many_tiles_of_one_key_head_are_exact_and_repeat(backend, case, threads):
    first, *others = (with_threads(threads, on_one_device, case, backend) for _ in range(3))
    assert_exact(case, first)
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


@pytest.mark.parametrize("softcap", [1e-3, 1e6])
def test_extreme_softcaps(backend, softcap):
    case = Case(40, softcap=softcap, scale=min(softcap, 0.1))
    assert_exact(case, on_one_device(case, backend))


@pytest.mark.parametrize("queries", [3, 40])
def test_huge_scores_give_the_same_weights_in_both_passes(backend, queries):
    case = Case(queries, keys=50, scale=1e12)
    found, truth = on_one_device(case, backend), oracle(case, case.inputs())
    for name in ("out", "dv"):
        torch.testing.assert_close(found[name].double(), truth[name], rtol=0, atol=1e-5)


@pytest.mark.parametrize("far_dim", range(3), ids=["batch", "token", "head"])
def test_offsets_beyond_32_bits(backend, far_dim):
    case = Case(20, batch=3, heads=3, key_heads=3, dtype=torch.bfloat16)
    inputs = case.inputs()
    strides = list(inputs["q"].stride())
    strides[far_dim] = (2**31 + 2**20) // (inputs["q"].shape[far_dim] - 1)
    memory = torch.empty(2**31 + 2**21, dtype=case.dtype)  # address space only: few of its pages are touched
    for index, name in enumerate(("q", "k", "v", "dout")):
        inputs[name] = memory.as_strided(inputs[name].shape, strides, index * 2**14).copy_(inputs[name])
    found, dense = on_one_device(case, backend, inputs=inputs), on_one_device(case, backend)
    assert all(torch.equal(found[name], dense[name]) for name in dense)


def check_nan_stays_in_its_row(backend, device, case):
    """The middle row of three is the bad one, so it precedes a clean row in any order of tasks or memory."""
    inputs = case.inputs(device)
    clean = on_one_device(case, backend, device, inputs)
    for name in ("q", "k", "v", "dout"):
        inputs[name][1] = torch.nan
    for name, found in on_one_device(case, backend, device, inputs).items():
        assert torch.equal(found[::2], clean[name][::2]), name


@pytest.mark.parametrize("threads", [1, 4], ids=["whole keys", "split keys"])
def test_nan_stays_in_its_batch_row_when_decoding(backend, threads):
    with_threads(threads, check_nan_stays_in_its_row, backend, CPU, Case(2, 1100, batch=3, heads=2, key_heads=1))


def test_huge_padding_reaches_no_real_token_among_few_queries(backend):
    case = Case(8, batch=2, padding=((3, 0), (1, 2)), causal=False)
    inputs, padded = case.inputs(), ~padding_mask(case.padding, case.queries)
    for name in ("q", "k", "v", "dout"):
        inputs[name][padded] = inputs[name][padded].sign() * torch.finfo(case.dtype).max
    assert_exact(case, on_one_device(case, backend, inputs=inputs))


def forward_and_backward(backend, q, k, intervals):
    block, scores = Block(intervals), ScoreParams(0.1, q.shape[2] // k.shape[2])
    result = backend.forward(q, k, k, block, scores, None, True)
    gradients, dkv = backend.backward(q, result, q, None, scores, False), k.new_empty(2, *k.shape)
    gradients.add_block(k, k, block, *dkv)
    gradients.finish()
    return result.out


@pytest.mark.parametrize("queries", [2, 300])
def test_a_corrupt_table_neither_hangs_nor_leaves_the_block(backend, queries):
    torch.manual_seed(0)
    q, k = torch.ones(1, queries, 2, 8), torch.ones(1, 1100, 1, 8)
    for reach in (1500, 2**31 - 1):
        table = torch.randint(-reach, reach, (2, 1, queries), dtype=torch.int32)
        out = with_threads(3, forward_and_backward, backend, q, k, Intervals(queries, 1100, table))
        assert ((out == 0) | ((out - 1).abs() < 1e-5)).all()


def call_with_spoiled_fields(backend, entry, fields, value, dtype=torch.float32):
    """Both passes, with `value` in these fields of one entry point's arguments."""

    launch = getattr(backend.library, entry)

    def spoil(args):
        for field in fields.split():
            *path, last = field.split(".")
            setattr(functools.reduce(getattr, path, args), last, value)
        status = launch(args)
        assert status, "it took the spoiled arguments"
        return status

    q, k = (torch.ones(1, 4, heads, 8, dtype=dtype) for heads in (2, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend.library, entry, spoil)
        forward_and_backward(backend, q, k, Intervals(4, 4, band=(0, 1)))


@pytest.mark.parametrize(
    ("entry", "fields", "value", "message"),
    [
        ("ra_forward", "block.batch", 0, "batch is 0; it must be from 1 to 65535"),
        ("ra_forward", "block.queries", 2**28 + 1, "queries is 268435457"),
        ("ra_forward", "block.keys", -1, "keys is -1"),
        ("ra_forward", "block.heads", 4097, "heads is 4097"),
        ("ra_forward", "block.head_dim", 257, "head_dim is 257; it must be from 1 to 256"),
        ("ra_forward", "block.value_dim", 4, "value_dim is 4; it must be from 8 to 8"),
        ("ra_forward", "block.scores.slopes_batch_stride", -1, "slopes_batch_stride is -1"),
        ("ra_forward", "block.scores.key_positions_batch_stride", -1, "key_positions_batch_stride is -1"),
        ("ra_forward", "block.group", 0, "group is 0"),
        ("ra_forward", "block.first_head", -1, "first_head is -1"),
        ("ra_forward", "block.first_head", 1, "kv_heads is 1; 2 heads from head 1 in groups of 2 use 2"),
        ("ra_forward", "block.threads", 0, "threads is 0"),
        ("ra_forward", "block.q.dtype", 7, "the dtype of q is 7"),
        ("ra_forward", "block.k.dtype", 1, "k has dtype bfloat16; it must be float32"),
        ("ra_forward", "block.v.data", None, "v is null"),
        ("ra_forward", "block.q.data", 2, "q must be aligned to 4 bytes"),
        ("ra_forward", "block.k.token_stride", -8, "k has a negative stride"),
        ("ra_forward", "block.keys_of_query.lo", 64, "only one of its two tables"),
        ("ra_forward", "block.keys_of_query.lo_shift", 2, "lo above hi"),
        ("ra_forward", "block.keys_of_query.batch_stride", -4, "keys_of_query has a negative stride"),
        ("ra_forward", "block.scores.scale", float("nan"), "scale must be finite"),
        ("ra_forward", "block.scores.softcap", -1, "softcap must be"),
        ("ra_forward", "block.scores.dropout", 1, "dropout must be"),
        ("ra_forward", "block.scores.dropout", 0.5, "seed is null"),
        ("ra_forward", "block.scores.slopes", 64, "query_positions is null"),
        ("ra_forward", "block.scores.slopes block.scores.query_positions", 64, "key_positions is null"),
        ("ra_forward", "previous.data", 2, "previous must be aligned"),
        ("ra_forward", "out.data", None, "out is null"),
        ("ra_forward", "block.scratch", None, "scratch is null"),
        ("ra_forward", "lse", None, "lse is null"),
        ("ra_forward", "key_tiles.batch_stride", -1, "key_tiles has a negative stride"),
        ("ra_backward", "key_tiles.starts", 64, "a tile mask must come with its transpose"),
        ("ra_backward_start", "block.batch", 0, "batch is 0"),
        ("ra_backward_start", "block.threads", 0, "threads is 0"),
        ("ra_backward_start", "dout.data", None, "dout is null"),
        ("ra_backward_start", "lse", None, "lse is null"),
        ("ra_backward_start", "out.dtype", 2, "out has dtype float16"),
        ("ra_backward_start", "query_state", 32, "query_state must be aligned to 64 bytes"),
        ("ra_backward", "delta", None, "delta is null"),
        ("ra_backward", "block.k.data", None, "k is null"),
        ("ra_backward", "block.threads", 0, "threads is 0"),
        ("ra_backward", "block.scratch", None, "scratch is null"),
        ("ra_backward", "queries_of_key.hi", 64, "queries_of_key has only one of its two tables"),
        ("ra_backward", "dk.data", None, "dk is null"),
        ("ra_backward", "dv.dtype", 1, "dv has dtype bfloat16"),
        ("ra_backward", "dv.token_stride", 16, "dv must be contiguous"),
        ("ra_backward", "dk.token_stride", 16, "dk must be contiguous"),
        ("ra_backward_finish", "block.batch", 0, "batch is 0"),
        ("ra_backward_finish", "query_state", None, "query_state is null"),
        ("ra_backward_finish", "dq.head_stride", 16, "dq must be contiguous"),
        ("ra_backward_finish", "dq.data", None, "dq is null"),
    ],
)
def test_native_code_checks_its_arguments(backend, entry, fields, value, message):
    with pytest.raises(ValueError, match=message):
        call_with_spoiled_fields(backend, entry, fields, value)


def check_sizes_of_empty_arguments(library):
    for size_of, args in (
        (library.ra_forward_scratch_bytes, abi.ForwardArgs()),
        (library.ra_query_state_bytes, abi.BackwardArgs()),
        (library.ra_backward_scratch_bytes, abi.BackwardArgs()),
    ):
        assert (size_of(None), library.ra_last_error()) == (0, b"args is null")
        assert size_of(args) == 0 and library.ra_last_error().startswith(b"batch is 0")


def test_null_or_empty_arguments_are_an_error(backend):
    check_sizes_of_empty_arguments(backend.library)
    with pytest.raises(ValueError, match="args is null"):
        backend.check(backend.library.ra_backward(None), None)
