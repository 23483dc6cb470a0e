"""Packed batches, whose messages go one way or not at all, over the stand-ins of oneCCL and torchcomms."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

import ringattn_nn as ra
from ringattn_nn.comm import transport_for
from tests.comm.stand_ins import group_of, transport_of


def assert_packed_batch_is_exact(config, cu_seqlens):
    length = cu_seqlens[-1]
    q, k, v, dout = torch.randn(4, 1, length, 1, 8, generator=torch.Generator().manual_seed(0))
    whole = [tensor.requires_grad_() for tensor in (q, k, v)]
    pieces = zip(*(x.transpose(1, 2).tensor_split(cu_seqlens[1:-1], 2) for x in whole), strict=True)
    stock = torch.cat([scaled_dot_product_attention(*qkv, is_causal=True) for qkv in pieces], 2).transpose(1, 2)
    plan = config.plan(length, cu_seqlens=cu_seqlens)
    shards = [plan.shard(x).detach().requires_grad_() for x in whole]
    out = ra.HybridSPAttention(config, causal=True)(*shards, plan)
    found = out, *torch.autograd.grad(out, shards, plan.shard(dout))
    torch.testing.assert_close(found, [plan.shard(x) for x in (stock, *torch.autograd.grad(stock, whole, dout))])


def packed_batch_over(library, cu_seqlens):
    version = type(torch.__version__)("2.10.0")  # whose xccl has oneCCL's own all-to-all
    with mock.patch.dict(os.environ), mock.patch.object(torch, "__version__", version), group_of(library) as group:
        os.environ.pop("CCL_ALLTOALLV", None)
        assert_packed_batch_is_exact(ra.SPConfig(group), cu_seqlens)


@pytest.mark.parametrize("library", ["ccl", "xccl"])
def test_one_ccl_delivers_a_message_that_goes_one_way(pair, library):
    pair.run(packed_batch_over, library, [0, 2000, 4096])


@pytest.mark.parametrize("library", ["ccl", "torchcomms on gloo", "torchcomms in a process group"])
def test_ranks_with_nothing_to_send_stay_in_step(ranks, library):
    ranks.run(packed_batch_over, library, [0, 1000, 2000, 4096])


def first_use_under(algorithm):
    with (
        mock.patch.dict(os.environ, CCL_ALLTOALLV=algorithm),
        transport_of("xccl") as transport,
        pytest.raises(ra.CommunicationError, match="Set CCL_ALLTOALLV=scatter"),
    ):
        transport.all_gather(torch.ones(1), "keys")


@pytest.mark.parametrize("algorithm", ["naive", "topo"])
def test_an_algorithm_of_one_ccl_that_loses_messages_is_refused(pair, algorithm):
    pair.run(first_use_under, algorithm)


def ulysses_calls(heads):
    with group_of("ccl") as group:
        config, x = ra.SPConfig(ulysses_group=group, check=False), torch.ones(1, 4, heads, 8, requires_grad=True)
        config.all_reduce(torch.ones(1))
        group.stream.calls[:] = ["warmed up"]
        out = ra.UlyssesAttention(config)(x, x, x)
        out.sum().backward()
        assert torch.allclose(out, x)
        return set(group.stream.calls[1:])


@pytest.mark.parametrize(("heads", "expected"), [(4, "even all_to_all"), (3, "all_to_all")])
def test_ulysses_passes_no_counts_for_equal_pieces_so_that_one_ccl_need_not_stage_them(pair, heads, expected):
    assert pair.run(ulysses_calls, heads) == [{expected}] * 2


def sends_over_torchcomms_on_gloo():
    with transport_of("torchcomms on gloo", "send_recv") as transport, pytest.raises(ValueError, match="send_recv"):
        transport.shift(torch.ones(1), torch.ones(1), 1, "keys")


def test_sends_that_would_hang_are_refused(pair):
    pair.run(sends_over_torchcomms_on_gloo)


def device_of_a_message_from_the_host(when_made, when_used):
    group, noted = dist.new_group(), []

    def note(tensor, device):
        noted.append(device)
        raise LookupError

    with mock.patch.dict(dist.distributed_c10d._world.pg_backend_config, {group: "cuda:other"}):
        with mock.patch.object(torch.cuda, "current_device", return_value=when_made):
            transport = transport_for(group, timeout=None)
        with (
            mock.patch.object(torch.cuda, "current_device", return_value=when_used),
            mock.patch.object(torch.Tensor, "to", note),
            pytest.raises(LookupError),
        ):
            transport.all_gather_bytes(b".", "arguments")
    return noted


@pytest.mark.parametrize("indices", [(3, 0), (0, 3)], ids=["from a new thread", "GPU chosen after the config"])
def test_a_first_call_uses_the_ranks_own_gpu(pair, indices):
    assert pair.run(device_of_a_message_from_the_host, *indices) == [[torch.device("cuda:3")]] * 2
