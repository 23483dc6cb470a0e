"""What of the "hopper" back end can be tested without a GPU: its choices, and its library's argument checks."""

import functools
import subprocess

import pytest
import torch

from ringattn_nn.backends import abi
from ringattn_nn.backends.contract import Intervals
from ringattn_nn.backends.hopper import HopperBackend
from ringattn_nn.backends.library import Unavailable, library_path, open_library

GPU = torch.device("cuda:0")
BAD_ARGUMENT = 1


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
def test_only_what_the_copy_engine_cannot_read_is_copied(view, copied):
    backend, tensor = HopperBackend(), view(torch.randn(2, 5, 3, 16).bfloat16())
    readable = backend.readable(tensor)
    assert (readable is not tensor) == copied
    assert torch.equal(readable, tensor)
    assert backend.readable(readable) is readable


def test_key_chunks_go_by_document_with_the_longest_first_and_the_shortest_last():
    lengths = torch.tensor([3, 8, 1]) * abi.KEY_CHUNK - torch.tensor([0, 0, 5])
    ends = lengths.cumsum(0).repeat_interleave(lengths)
    causal = Intervals(len(ends), len(ends), torch.stack([torch.arange(len(ends)), ends])[:, None].int())
    assert HopperBackend().key_order(causal, 1).tolist() == [[3, 4, 5, 6, 7, 8, 0, 1, 9, 2, 10, 11]]
    assert HopperBackend().key_order(causal, 2) is None  # the kernel would look for an order for each row


def test_the_library_needs_no_cuda_or_sycl_runtime(path):
    needed = subprocess.run(["ldd", path], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in needed
    assert not any(name in needed for name in ("libcuda", "libsycl", "not found"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block.head_dim": 12}, "multiple of 8"),
        ({"block.head_dim": 264}, "head_dim is 264"),
        ({f"{name}.dtype": 0 for name in ("block.q", "block.k", "block.v", "out")}, "bfloat16 or float16"),
        ({"block.k.data": 4098}, "k must be aligned to 16 bytes"),
        ({"block.v.token_stride": 0}, "v must have strides"),
        ({"block.q.head_stride": 68}, "q must have strides"),
        ({"out.token_stride": 132}, "out must have strides"),
    ],
)
def test_bad_arguments_are_refused_before_the_driver_is_opened(path, changes, message):
    library, tensor = open_library(path), abi.Tensor(4096, 512, 128, 64, abi.DTYPES[torch.bfloat16])
    block = abi.Block(1, 4, 4, 2, 2, 64, group=1, q=tensor, k=tensor, v=tensor, scores=abi.Scores(1.0))
    args = abi.ForwardArgs(block, out=tensor, lse=4096)
    for name, value in changes.items():
        *owners, field = name.split(".")
        setattr(functools.reduce(getattr, owners, args), field, value)
    assert library.ra_forward(args) == BAD_ARGUMENT
    assert message in library.ra_last_error().decode()
