"""What of the "hopper" backend can be tested without a GPU: its choices, and what its library needs."""

import subprocess
from dataclasses import replace

import pytest
import torch

from ringattn_nn.backends import abi
from ringattn_nn.backends.contract import Intervals
from ringattn_nn.backends.hopper import HopperBackend
from ringattn_nn.backends.library import Unavailable, library_path

GPU = torch.device("cuda:0")


@pytest.fixture(scope="module")
def path():
    try:
        return library_path("hopper", "hopper")
    except Unavailable as reason:
        pytest.skip(f'"hopper": {reason}')


@pytest.mark.parametrize(
    ("device", "dtype", "head_dim", "reason"),
    [
        (torch.device("cpu"), torch.bfloat16, 64, "NVIDIA GPUs"),
        (GPU, torch.float32, 64, "not torch.float32"),
        (GPU, torch.float16, 20, "multiples of 8 up to 256, not 20"),
        (GPU, torch.float16, 264, "multiples of 8 up to 256, not 264"),
        (torch.device("cuda:99"), torch.float16, 64, "cuda:99"),
    ],
)
def test_it_says_what_it_cannot_take(device, dtype, head_dim, reason):
    assert reason in HopperBackend().why_unsuited(device, dtype, head_dim)


@pytest.mark.parametrize(
    ("view", "copied"),
    [
        (lambda whole: whole, False),
        (lambda whole: whole.transpose(1, 2)[:, 1:, 2:, 8:], False),
        (lambda whole: whole.as_strided((1, 5, 1, 8), (3, 24, 0, 1)), False),
        (lambda whole: whole[..., 1:9], True),
        (lambda whole: whole[..., ::2], True),
        (lambda whole: whole[:1].expand(2, -1, -1, -1), True),
        (lambda whole: whole.as_strided((2, 5, 3, 8), (240, 36, 8, 1)), True),
        (lambda whole: whole.flatten()[4:68].view(1, 8, 1, 8), True),
    ],
    ids=["dense", "slice", "size 1", "odd start", "spread", "stride 0", "odd stride", "contiguous but shifted"],
)
def test_only_what_tma_cannot_read_is_copied(view, copied):
    backend, tensor = HopperBackend(), view(torch.randn(2, 5, 3, 16).bfloat16())
    readable, _ = backend.operand(tensor)
    assert (readable is not tensor) == copied
    assert torch.equal(readable, tensor)
    assert backend.readable(readable) is readable


def test_key_chunks_go_by_document_with_the_longest_first():
    lengths = torch.tensor([3, 8, 1]) * abi.KEY_CHUNK - torch.tensor([0, 0, 5])
    ends = lengths.cumsum(0).repeat_interleave(lengths)
    causal = Intervals(len(ends), len(ends), torch.stack([torch.arange(len(ends)), ends])[:, None].int())
    assert HopperBackend().key_order(causal, 1).tolist() == [[3, 4, 5, 6, 7, 8, 9, 10, 0, 1, 2, 11]]
    assert HopperBackend().key_order(causal, 2) is None  # the kernel would look for an order for each row
    two_rows = HopperBackend().key_order(replace(causal, table=causal.table.repeat(1, 2, 1)), 2)
    assert two_rows.is_contiguous() and two_rows.dtype == torch.int32 and torch.equal(*two_rows)


def test_the_library_needs_no_cuda_or_sycl_runtime(path):
    needed = subprocess.run(["ldd", path], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in needed
    assert not any(name in needed for name in ("libcuda", "libsycl", "not found"))
