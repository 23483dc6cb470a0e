"""What is special to the "xmx" kernels: loads with no bounds, a lazy maximum, folded heads and split keys."""

import ctypes
import mmap

import pytest
import torch

from ringattn_nn.backends.contract import Block, Intervals, ScoreParams
from tests.backends.test_cpu_kernels import (
    call_with_spoiled_fields,
    check_nan_stays_in_its_row,
    check_sizes_of_empty_arguments,
)
from tests.backends.test_kernels import GENERAL, block_by_block, check, variants
from tests.support.backends import target_of
from tests.support.cases import Case, assert_exact

FAR = 2**31 + 64
WIDEST_PITCH = 2**23  # of tokens that are read where they lie


@pytest.fixture(params=["xmx", "xmx-stand-in"], scope="module")
def target(request):
    return target_of(request.param)


@pytest.fixture
def cpu_target(target):
    if target.device.type != "cpu":
        pytest.skip("it needs the host's memory")
    return target


def between_forbidden_pages(tensor, at_end):
    """A copy that touches a page that faults when it is read."""
    size, page = tensor.nbytes, mmap.PAGESIZE
    usable = -(-size // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, usable + 2 * page), dtype=torch.uint8)
    for guard in (memory, memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.data_ptr()), page, 0) == 0
    start = page + (usable - size if at_end else 0)
    return memory[start : start + size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("at_end", [True, False], ids=["end", "start"])
@pytest.mark.parametrize(
    ("queries", "keys", "head_dim"), [(1, 15, 64), (17, 65, 48), (33, 33, 80), (67, 31, 144), (70, 70, 20)]
)
def test_ragged_ends_read_nothing_outside_a_tensor(cpu_target, queries, keys, head_dim, at_end):
    fields = {"queries": queries, "keys": keys, "head_dim": head_dim, "heads": 1, "key_heads": 1, "window": (40, 0)}
    inputs = Case(dtype=torch.bfloat16, **fields).inputs()
    inputs |= {name: between_forbidden_pages(inputs[name], at_end) for name in ("q", "k", "v", "dout")}
    check(cpu_target, inputs, **fields)


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "strides"),
    [(2, 70, 1, (FAR, 64, 64)), (1, 70, 2, (0, 64, FAR)), (1, 280, 1, (0, WIDEST_PITCH, 64))],
    ids=["batch", "head", "token"],
)
def test_offsets_past_32_bits(cpu_target, batch, tokens, heads, strides):
    """The buffer is 5 GiB of address space, of which a few pages are ever touched."""
    fields = {"queries": tokens, "batch": batch, "heads": heads, "key_heads": heads, "window": (40, 0)}
    inputs = Case(dtype=torch.bfloat16, **fields).inputs()
    memory = torch.empty(2**31 + 2**29, dtype=torch.bfloat16)
    for index, name in enumerate(("q", "k", "v", "dout")):
        inputs[name] = memory.as_strided(inputs[name].shape, (*strides, 1), index * 2**13).copy_(inputs[name])
    check(cpu_target, inputs, **fields)


@pytest.mark.parametrize("strides", ["dense", "heads first"])
@pytest.mark.parametrize("head_dim", [32, 80, 128, 256])
def test_ordinary_tensors_are_read_where_they_lie(target, monkeypatch, head_dim, strides):
    sizes, library = [], target.backend.library

    def noted(ask):
        return lambda args: sizes.append(ask(args)) or sizes[-1]

    for name in ("ra_forward_scratch_bytes", "ra_query_state_bytes", "ra_backward_scratch_bytes"):
        monkeypatch.setattr(library, name, noted(getattr(library, name)))
    check(target, queries=67, heads=2, key_heads=1, head_dim=head_dim, strides=strides)
    fp32_dq = 67 * 2 * head_dim * 4
    assert sizes == [0, fp32_dq, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rise_per_key", [0.01, 0.08, 1.0, -1.0])
def test_scores_that_keep_rising_or_falling(target, rise_per_key, dtype):
    """Random scores hardly ever move a row's reference. These pass it never, by little, or at every step."""
    if not target.takes(dtype):
        pytest.skip(f'"{target.backend.name}" does not take {dtype} here')
    fields = {"queries": 20, "keys": 250, "heads": 1, "key_heads": 1, "causal": False, "dtype": dtype}
    inputs = Case(**fields).inputs(target.device)
    inputs["q"][0, :, 0, 0] = 8 * (torch.arange(20) % 2)  # every other row, so that neighbours differ
    inputs["k"][0, :, 0, 0] = rise_per_key * torch.arange(-125, 125)
    check(target, inputs, **fields)


@variants
@pytest.mark.parametrize(("queries", "head_dim"), [(1, 200), (5, 64)])
def test_split_keys_merge_into_a_running_state_under_cut_groups(target, queries, head_dim, variant):
    padding = ((0, 0), (1050, 0))
    shape = {"keys": 1100, "batch": 2, "heads": 6, "key_heads": 2, "head_dim": head_dim, "key_padding": padding}
    case = Case(queries, dtype=torch.bfloat16, **shape, **variant)
    assert_exact(case, block_by_block(case, *target, "zigzag", 2, 2))


def test_nan_stays_in_its_batch_row_when_keys_are_split(target):
    check_nan_stays_in_its_row(*target, Case(2, 600, batch=3, heads=2, key_heads=1, dtype=torch.bfloat16))


def test_more_splits_than_lanes(target):
    check(target, queries=1, keys=4500, heads=2, key_heads=1, head_dim=32, **GENERAL | {"dropout": 0.0})


@pytest.mark.parametrize(
    ("dtype", "head_dim", "message"), [(torch.float32, 64, "bfloat16 or float16"), (torch.bfloat16, 257, "head_dim")]
)
def test_native_code_refuses_what_it_cannot_do(target, dtype, head_dim, message):
    q = torch.zeros(1, 4, 1, head_dim, dtype=dtype, device=target.device)
    with pytest.raises(ValueError, match=f"{message}|no matrix unit"):
        target.backend.forward(q, q, q, Block(Intervals(4, 4, band=(-4, 4))), ScoreParams(1.0, 1), None, True)


@pytest.mark.parametrize(
    ("entry", "field", "message"),
    [
        ("ra_forward", "block.k.data", "k is null"),
        ("ra_forward", "lse", "lse is null"),
        ("ra_forward", "block.scratch", "scratch is null"),
        ("ra_backward_start", "dout.data", "dout is null"),
        ("ra_backward", "block.v.data", "v is null"),
        ("ra_backward", "dk.data", "dk is null"),
        ("ra_backward_finish", "dq.data", "dq is null"),
    ],
)
def test_each_entry_point_makes_the_common_checks(cpu_target, entry, field, message):
    with pytest.raises(ValueError, match=message):
        call_with_spoiled_fields(cpu_target.backend, entry, field, None, torch.bfloat16)


def test_sizes_are_checked_too(target):
    check_sizes_of_empty_arguments(target.backend.library)
