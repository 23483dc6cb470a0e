"""What of the "triton" backend can be tested without a GPU: its choices, the interpreter, and the compiler."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ringattn_nn.backends import BACKENDS, agree_on_backend
from ringattn_nn.backends.triton import backend, tiles
from tests.support import triton_interpreter
from tests.support.sweeps import only

pytestmark = pytest.mark.skipif(triton_interpreter.IS_ON, reason="these need Triton's compiler")
ROOT, GPU, TRITON = Path(__file__).parents[2], torch.device("cuda:0"), BACKENDS["triton"]
# A Triton target's vendor, architecture and threads per warp, and the most shared memory that a program gets there.
CHIPS = {
    "sm_80": (("cuda", 80, 32), 166912),
    "sm_86": (("cuda", 86, 32), 101376),
    "sm_90": (("cuda", 90, 32), 232448),
    "sm_100": (("cuda", 100, 32), 232448),
    "sm_120": (("cuda", 120, 32), 101376),
    "gfx942": (("hip", "gfx942", 64), 65536),
}
TENSOR_MEMORY_COLUMNS, INTEL_REGISTER_BYTES = 512, 8192
INTERPRETED = {
    "test_kernels.py": [
        "test_K2_no_keys[triton-masks1]",
        "test_K2_two_empty_blocks_in_a_row[triton]",
        "test_K4_slices_of_one_buffer_and_a_gradient_of_stride_0[triton-half]",
        "test_K5_empty_documents_and_nine_heads[triton]",
        "test_nan_in_a_real_token_shows_in_the_output[triton-half]",
    ],
    "test_triton_indexed.py": ["test_a_small_case[triton-tiles]", "test_a_small_case[triton-gathered]"],
    "test_rows.py": ["test_gather_rows[triton-1-3-dims1-slice]", "test_add_rows_rounds_once[triton-1-3-dims1]"],
    "test_triton_kernels.py": [
        "test_every_row_of_the_table[triton-half-128-plain]",
        "test_every_row_of_the_table[triton-5-general]",
        "test_values_of_their_own_size[triton-40-264-training]",
        "test_values_of_their_own_size[triton-half-24-77-decoding]",
        "test_each_row_has_its_own_slopes_and_key_positions[triton-half]",
        "test_every_row_of_the_table_with_a_tile_mask[triton-half-128-plain]",
        "test_no_block_gives_no_gradient[triton]",
    ],
}
# The rest of those are left to `make sweeps`.
QUICK = re.compile(r"K2_no_keys|K5|small_case|_rows|half-128-plain|half-24-77")


def python(*arguments, **variables):
    run = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.fixture
def nvidia_gpu(monkeypatch):
    def pretend(capability, triton_version=backend.TESTED_TRITON):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: "Tesla T4")
        monkeypatch.setattr(backend, "_triton_version", lambda: triton_version)

    return pretend


@pytest.mark.parametrize(
    ("device", "dtype", "head_dim", "reason"),
    [
        (torch.device("cpu"), torch.float16, 64, "it runs on GPUs"),
        (GPU, torch.float64, 64, "not torch.float64"),
        (GPU, torch.float16, 513, "up to 512, not 513"),
        (GPU, torch.float16, 64, "from Ampere on, and cuda:0 is a Tesla T4"),
    ],
)
def test_it_says_what_it_cannot_take(nvidia_gpu, device, dtype, head_dim, reason):
    nvidia_gpu((7, 5))
    assert reason in TRITON.why_unsuited(device, dtype, head_dim)


def test_it_says_when_triton_is_old_or_missing(nvidia_gpu, monkeypatch):
    read_version = backend._triton_version.__wrapped__
    nvidia_gpu((8, 0), (3, 1))
    assert "this is 3.1" in TRITON.why_unavailable()
    monkeypatch.setattr(backend, "_triton_version", read_version)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "Triton cannot be imported" in TRITON.why_unavailable()


@pytest.mark.parametrize(
    ("capability", "version", "tested"), [((9, 0), (3, 6), True), ((8, 0), (3, 6), False), ((9, 0), (3, 7), False)]
)
def test_only_what_the_suite_has_run_on_counts_as_tested(nvidia_gpu, capability, version, tested):
    nvidia_gpu(capability, version)
    assert TRITON.has_run_on(GPU) == tested


@pytest.mark.filterwarnings("error")
def test_auto_takes_it_for_what_hopper_leaves(nvidia_gpu):
    nvidia_gpu((9, 0))
    assert agree_on_backend(GPU, torch.float32, 512, lambda message: [message]) is TRITON


def test_the_cpu_never_imports_triton():
    program = "import sys, torch, ringattn_nn as ra; ra.attention(*torch.ones(3, 1, 4, 1, 8)); print(*sys.modules)"
    assert "triton" not in python("-c", program).split()


@pytest.mark.parametrize("is_quick", only([True], [True, False]))
def test_a_part_of_the_suite_in_the_interpreter(is_quick):
    pytest.importorskip("triton", minversion="3.4")
    tests = [f"tests/backends/{file}::{name}" for file, names in INTERPRETED.items() for name in names]
    tests = [test for test in tests if bool(QUICK.search(test)) == is_quick]
    report = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, TRITON_INTERPRET="1")
    assert re.search(rf"^{len(tests)} passed", report, re.MULTILINE), report


def check_that_it_fits(chip, variant):
    pytest.importorskip("triton")
    from ringattn_nn.backends.triton import compiler

    target, shared_memory = CHIPS[chip]
    family = tiles.family_of(*target[:2])
    sources = compiler.forward_sources(family, variant) + compiler.message_sources(variant.dtype)
    sources += [source for mode in (False, True) for source in compiler.backward_sources(family, variant, mode)]
    sources += [compiler.statistics_source(variant.dtype), *compiler.index_sources()]
    if variant.dtype != torch.float32 and (variant.qk_width <= 256 or target[0] == "cuda"):
        sources += [compiler.gather_source(variant, backward) for backward in (False, True)]
    for source in sources:
        needs, name = source.compile(compiler.GPUTarget(*target)).metadata, (source.function.__name__, source.tile)
        assert needs.shared <= shared_memory, name
        assert (getattr(needs, "tmem_size", 0) or 0) <= TENSOR_MEMORY_COLUMNS, name


def every_row():
    for chip, (target, _) in CHIPS.items():
        family = tiles.family_of(*target[:2])
        kinds = {"bf16": (torch.bfloat16, family.half), "fp32": (torch.float32, family.single)}
        for kind, (dtype, rows) in (kinds | {"tf32": kinds["fp32"]}).items():
            for width in rows:
                for general, tiled in itertools.product((False, True), repeat=2):
                    variant = tiles.Variant(dtype, width, width, general, kind == "tf32", tiled)
                    name = (
                        f"{chip}-{kind}-{width}-{'general' if general else 'plain'}-{'tiles' if tiled else 'intervals'}"
                    )
                    yield pytest.param(chip, variant, id=name)


@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [64, 128, 256, 512])
def test_sums_leave_room_in_the_registers_of_intels_gpus(width, dtype, general):
    row = tiles.Variant(dtype, width, width, general, False).row(tiles.family_of("xpu", {}))
    for tile, sums in ((row.forward, 1), (row.query_gradient, 1), (row.key_gradients, 2)):
        assert sums * tile.rows * (tile.slice or width) * 4 <= tile.warps * INTEL_REGISTER_BYTES // 2


@pytest.mark.sweep
@pytest.mark.parametrize(("chip", "variant"), list(every_row()))
def test_every_row_compiles_and_fits_its_chip(chip, variant, monkeypatch):
    monkeypatch.delenv("TRITON_OVERRIDE_ARCH", raising=False)
    check_that_it_fits(chip, variant)
