"""The Hopper library's host code on a stand-in for NVIDIA's driver: what it launches, and what it refuses."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from ringattn_nn.backends import abi
from ringattn_nn.backends.contract import Block, Intervals, RowGroups, ScoreParams
from ringattn_nn.backends.hopper import HopperBackend
from ringattn_nn.backends.library import Unavailable, library_path, open_library
from ringattn_nn.backends.tile_mask import TILE
from tests.backends.test_cpu_kernels import call_with_spoiled_fields, check_sizes_of_empty_arguments
from tests.backends.test_tile_masks import TiledCase, tile_mask_of

pytestmark = pytest.mark.skipif(torch.version.cuda is not None, reason="torch may have opened the real driver")


class OnStandIn(HopperBackend):
    def load(self):
        return open_library(library_path("hopper", "hopper"))

    def place(self, q):
        return 0, 0, 1


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    compiler = shutil.which(os.environ.get("CC", "cc")) or pytest.skip("no C compiler")
    source, path = Path(__file__).parents[1] / "support/cuda_stand_in.c", tmp_path_factory.mktemp("cuda") / "driver.so"
    subprocess.run([compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", path], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture(scope="module")
def backend(driver):
    try:
        library_path("hopper", "hopper")
    except Unavailable as reason:
        pytest.skip(f'"hopper": {reason}')
    return OnStandIn()


def launches_of(backend, driver, intervals, deterministic=False, key_dtype=torch.bfloat16, dims=(128, 128), **block):
    """Of both passes: tensor kernel's work-groups, and then the tokens in a tile of tensor of its inputs."""
    noted = ctypes.c_char.in_dll(driver, "launches")
    noted.value = b"\0"
    q, dout = (torch.empty(1, intervals.rows, 32, dim, dtype=torch.bfloat16) for dim in dims)
    k, v = (q.new_empty(1, intervals.columns, 8, dim) for dim in dims)
    block, scores = Block(intervals, **block), ScoreParams(0.1, 4)
    result = backend.forward(q, k, v, block, scores, None, True)
    gradients = backend.backward(q, result, dout, None, scores, deterministic)
    gradients.add_block(k, v, block, *(torch.empty_like(tensor, dtype=key_dtype) for tensor in (k, v)))
    lines = map(str.split, ctypes.string_at(ctypes.addressof(noted)).decode().splitlines())
    return {name: [*map(int, numbers)] for name, *numbers in lines}


def everything(queries, keys):
    return Intervals(queries, keys, band=(-queries, keys))


@pytest.mark.parametrize(("beside_transfers", "work_groups"), [(False, 132), (True, 128), (16, 116)])
def test_a_launch_leaves_room_for_transfers(backend, driver, beside_transfers, work_groups):
    launches = launches_of(backend, driver, everything(4096, 4096), beside_transfers=beside_transfers)
    assert launches["Forward"][0] == launches["Backward"][0] == work_groups


@pytest.mark.parametrize(("seen", "keys_loaded", "queries_backward"), [(500, 80, 64), (2048, 80, 80), (4096, 40, 80)])
def test_tiles_suit_the_keys_that_a_query_sees(backend, driver, seen, keys_loaded, queries_backward):
    """In a cluster tensor work-group loads half of a tile of keys."""
    band = Intervals(8192, 8192, band=(1 - seen, 1))
    for intervals in (band, Intervals(8192, 8192, band.bounds(torch.device("cpu")), typical_size=seen)):
        launches = launches_of(backend, driver, intervals)
        assert (launches["Forward"][2], launches["Backward"][1]) == (keys_loaded, queries_backward)


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "keys"), [(72, 72, 128), (136, 64, 96), (192, 128, 96), (128, 136, 96), (200, 8, 80)]
)
def test_head_sizes_run_on_the_smallest_tiles_that_fit_both(backend, driver, head_dim, value_dim, keys):
    launches = launches_of(backend, driver, everything(256, 256), dims=(head_dim, value_dim))
    assert backend.takes_value_dim(head_dim, value_dim) and launches["Backward"][2] == keys


@pytest.mark.parametrize(("dims", "keys"), [((64, 64), 128), ((128, 128), 128), ((192, 128), 64), ((256, 256), 64)])
def test_under_a_tile_mask_the_tiles_divide_its_own(backend, driver, dims, keys):
    tiles = tile_mask_of(TiledCase(1000, 1000).visible())
    launches = launches_of(backend, driver, everything(1000, 1000), dims=dims, tiles=tiles)
    assert launches["Backward"][2] == keys
    assert all(TILE % tokens == 0 for kernel in ("Forward", "Backward") for tokens in launches[kernel][1:])


def test_a_tile_mask_without_its_schedule_is_refused(backend, driver, monkeypatch):
    monkeypatch.setattr(backend, "schedule", lambda *_, **__: ())
    with pytest.raises(ValueError, match="schedule is null"):
        launches_of(backend, driver, everything(9, 9), tiles=tile_mask_of(TiledCase(9, 9).visible()))


def test_a_short_pass_is_not_split_into_more_launches(backend, driver):
    assert list(launches_of(backend, driver, everything(128, 128))) == ["Forward", "StartBackward", "Backward"]


def test_a_thread_without_a_context_can_launch_and_is_left_without(backend, driver):
    assert "Backward" in launches_of(backend, driver, everything(4, 4))
    context = ctypes.c_void_p(1)
    driver.cuCtxGetCurrent(ctypes.byref(context))
    assert context.value is None


def test_decoding_splits_the_keys_over_the_device(backend, driver):
    launches = launches_of(backend, driver, everything(1, 32768))
    assert launches["Forward"][0] == 128 and "MergeParts" in launches


@pytest.mark.parametrize("key_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_few_keys_fill_the_device_and_only_the_deterministic_mode_needs_a_launch_more(
    backend, driver, deterministic, key_dtype
):
    launches = launches_of(backend, driver, everything(8192, 128), deterministic, key_dtype)
    assert launches["Backward"][0] >= 128 and ("SumParts" in launches) == deterministic


@pytest.mark.parametrize(
    ("entry", "fields", "value", "message"),
    [
        ("ra_forward", "block.head_dim block.value_dim", 4, "multiple of 8"),
        ("ra_forward", "block.value_dim", 4, "value_dim is 4; it must be a multiple of 8"),
        ("ra_forward", "block.head_dim", 264, "head_dim is 264"),
        ("ra_forward", "block.q.dtype block.k.dtype block.v.dtype out.dtype", 0, "bfloat16 or float16"),
        ("ra_forward", "block.k.data", 4098, "k must be aligned to 16 bytes"),
        ("ra_forward", "block.v.token_stride", 0, "v must have strides"),
        ("ra_forward", "block.q.head_stride", 12, "q must have strides"),
        ("ra_forward", "out.token_stride", 20, "out must have strides"),
        ("ra_forward", "previous.data", 4100, "previous must be aligned to 16 bytes"),
        ("ra_forward", "lse", None, "lse is null"),
        ("ra_forward", "block.device", -1, "device is -1"),
        ("ra_forward", "block.keys block.keys_of_query.hi_shift", 2**20, "scratch is null"),
        ("ra_backward_start", "delta", None, "delta is null"),
        ("ra_backward_start", "block.head_dim block.value_dim", 4, "multiple of 8"),
        ("ra_backward_start", "out.token_stride", 20, "out must have strides"),
        ("ra_backward_start", "dout.token_stride", 20, "dout must have strides"),
        ("ra_backward", "dk.data", None, "dk is null"),
        ("ra_backward", "accumulate", 1, "dk has dtype bfloat16; it must be float32"),
        ("ra_backward", "block.q.dtype block.k.dtype block.v.dtype dout.dtype dk.dtype dv.dtype", 0, "bfloat16 or"),
        ("ra_backward", "block.k.data", 4098, "k must be aligned to 16 bytes"),
        ("ra_backward", "dout.token_stride", 20, "dout must have strides"),
        ("ra_backward", "dk.data", 4098, "dk must be aligned to 16 bytes"),
        ("ra_backward", "dv.data", 4098, "dv must be aligned to 16 bytes"),
        ("ra_backward", "deterministic", 1, "scratch is null"),
        ("ra_backward_finish", "query_state", None, "query_state is null"),
        ("ra_backward_finish", "block.q.dtype dq.dtype", 0, "bfloat16 or float16"),
        ("ra_backward_finish", "dq.data", 4098, "dq must be aligned to 16 bytes"),
    ],
)
def test_every_entry_point_checks_its_arguments(backend, entry, fields, value, message):
    with pytest.raises(ValueError, match=message):
        call_with_spoiled_fields(backend, entry, fields, value, torch.bfloat16)


def test_messages_take_one_launch_each_way_and_odd_head_sizes_none(backend, driver):
    noted, rows = ctypes.c_char.in_dll(driver, "launches"), torch.tensor([7, 0, 3], dtype=torch.int32)
    groups = RowGroups(rows, torch.arange(4, dtype=torch.int32), torch.arange(3, dtype=torch.int32))
    for dim, expected in ((16, b"GatherRows 3\nAddRows 3\n"), (12, b"")):
        noted.value, k = b"\0", torch.ones(2, 5, 3, dim, dtype=torch.bfloat16)
        assert backend.gather_rows((k, k), rows[:0]).shape == (0,)
        backend.add_rows(k.float(), k.float(), backend.gather_rows((k, k), rows), groups)
        assert ctypes.string_at(ctypes.addressof(noted)) == expected


def test_messages_refuse_what_their_kernels_would_misread(backend):
    k, rows = torch.ones(2, 5, 3, 8, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    with pytest.raises(ValueError, match="contiguous int32"):
        backend.gather_rows((k,), rows.long())
    with pytest.raises(ValueError, match="second has dtype float16"):
        backend.gather_rows((k, k.half()), rows)
    with pytest.raises(ValueError, match="message has dtype float16"):
        backend.add_rows(k, k, torch.ones(3 * 16).half(), RowGroups(rows, rows.repeat(2), rows))


def test_sizes_of_null_or_empty_arguments(backend):
    check_sizes_of_empty_arguments(backend.library)


def test_more_tiles_than_the_kernels_can_count_are_refused(backend):
    tensor = abi.Tensor(4096, 8, 8, 8, abi.DTYPES[torch.bfloat16])
    sizes = abi.MAX_BATCH, abi.MAX_TOKENS, 1, 1, 1, 8, 8
    block = abi.Block(*sizes, group=1, q=tensor, k=tensor, v=tensor, scores=abi.Scores(1.0))
    for size_of, args in (("forward_scratch", abi.ForwardArgs), ("query_state", abi.BackwardArgs)):
        assert getattr(backend.library, f"ra_{size_of}_bytes")(args(block)) == 0
        assert backend.library.ra_last_error().startswith(b"the number of tiles is")


def test_the_driver_s_errors_become_python_ones(backend, driver):
    with pytest.raises(RuntimeError, match="cuDeviceGet failed: invalid device ordinal"):
        call_with_spoiled_fields(backend, "ra_forward", "block.device", 5, torch.bfloat16)
    q, full = torch.ones(1, 4, 1, 256, dtype=torch.float16), ctypes.c_int.in_dll(driver, "memory_is_full")
    full.value = 1
    with pytest.raises(MemoryError):
        backend.forward(q, q, q, Block(everything(4, 4)), ScoreParams(0.1, 1), None, True)
    full.value = 0
    assert backend.forward(q, q, q, Block(everything(4, 4)), ScoreParams(0.1, 1), None, True).out.shape == q.shape
