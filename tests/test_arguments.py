"""Bad input gets an exception that names the argument, what came and what is wanted."""

import subprocess
import sys
import warnings

import pytest
import torch

import ringattn_nn as ra
from ringattn_nn.bench.stand_ins import Replay

Q, K = torch.zeros(2, 6, 4, 8), torch.zeros(2, 6, 2, 8)
ONE = ra.SPConfig()
RING, ULYSSES = ra.SPConfig(Replay(0, 2), check=False), ra.SPConfig(None, Replay(0, 2), check=False)
IDS = torch.zeros(2, 6, dtype=torch.long)


def huge(*shape):
    return torch.zeros(()).expand(shape)


BAD_CALLS = [
    ({"q": Q[0]}, r"q has shape \[6, 4, 8\]; it must be \[batch"),
    ({"k": [1.0]}, "k is a list"),
    ({"v": K.bfloat16()}, "v has dtype torch.bfloat16, but q has torch.float32"),
    ({"q": Q.long()}, "q has dtype torch.int64"),
    ({"k": K.to("meta")}, "k is on meta, but q is on cpu"),
    ({"q": Q[:, :, :3]}, "q has 3 heads, which is not a multiple of the 2"),
    ({"v": K[:, :5]}, r"v has shape \[2, 5, 2, 8\], but k"),
    ({"q": Q[:1]}, "k has batch size 2, but q has 1"),
    ({"q": Q[..., :4]}, "k has head size 8, but q has 4"),
    ({"q": Q[:, :, :0]}, "1 to 4096 heads"),
    ({"q": huge(2, 2**28 + 1, 4, 8)}, "268435456 tokens"),
    ({"q": huge(2, 6, 4098, 8)}, "the limits are .* 4096 heads"),
    ({"q": huge(65536, 6, 4, 8)}, "a batch of 65535"),
    ({"q": Q.to_sparse()}, "q is a nested or sparse"),
    ({"causal": "yes"}, "causal is 'yes'"),
    ({"window": 4}, "window is 4"),
    ({"window": (-1, -1)}, r"window is \(-1, -1\)"),
    ({"window": (1.5, 0)}, "window is"),
    ({"scale": float("nan")}, "scale is nan"),
    ({"scale": torch.ones(())}, "scale is tensor"),
    ({"softcap": 0}, "softcap is 0"),
    ({"dropout": 1.0}, "dropout is 1.0"),
    ({"alibi_slopes": torch.ones(4, requires_grad=True)}, "alibi_slopes requires a gradient"),
    ({"sinks": torch.ones(2, 4)}, r"sinks has shape \[2, 4\]; it must be \[4\]"),
    ({"sinks": torch.ones(4, device="meta")}, "sinks is on meta"),
    ({"sinks": [0.0] * 4}, "sinks is list"),
    ({"block_ids": torch.zeros(2, 6)}, "block_ids has dtype torch.float32"),
    ({"block_ids": torch.zeros(2, 6, dtype=torch.bool)}, "cannot hold the -1"),
    ({"block_ids": torch.zeros(3, 6, dtype=torch.int64)}, "block_ids describes 3 rows"),
    ({"heads_first": 1}, "heads_first is 1"),
    ({"alibi_slopes": torch.ones(3, 4)}, r"alibi_slopes has shape \[3, 4\]; .* or \[2, 4\]"),
    ({"attention_mask": torch.full((2, 6), -torch.inf)}, "attention_mask holds -inf"),
    ({"attention_mask": torch.ones(2, 1, 6, 6)}, "attention_mask has shape"),
    ({"attention_mask": torch.ones(3, 6)}, "attention_mask describes 3 rows, but q has 2"),
    ({"attention_mask": torch.ones(1, 6), "document_ids": IDS}, "attention_mask has 1 rows but document_ids"),
    ({"document_ids": IDS.float()}, "document_ids has dtype"),
    ({"document_ids": IDS, "cu_seqlens": [0, 12]}, "pass only one"),
    ({"document_ids": IDS, "q": Q[:, :3]}, "document_ids and cu_seqlens need as many queries as keys"),
    ({"cu_seqlens": [0, 6]}, "cu_seqlens describes 1 rows, but q has 2"),
    ({"cu_seqlens": [1, 12]}, "cu_seqlens runs from 1 to 12"),
    ({"cu_seqlens": [0, 11]}, "cu_seqlens runs from 0 to 11"),
    ({"cu_seqlens": [0, 7, 5, 12]}, "cu_seqlens falls after entry 1"),
    ({"cu_seqlens": [0, 6 * 2**50]}, "cu_seqlens describes .* rows"),
    ({"cu_seqlens": [0.0, 12.0]}, "cu_seqlens is torch.float32"),
    ({"backend": "cuda"}, "backend is 'cuda'; choose from 'auto', 'hopper'"),
    ({"backend": "hopper"}, 'backend "hopper" cannot take torch.float32 tensors on cpu'),
    ({"deterministic": 1}, "deterministic is 1"),
]


@pytest.mark.parametrize(("change", "message"), BAD_CALLS, ids=[message for _, message in BAD_CALLS])
def test_attention(change, message):
    ra.attention(Q, K, K)  # whose spec must not let the next call through
    with pytest.raises((TypeError, ValueError), match=message):
        ra.attention(**{"q": Q, "k": K, "v": K} | change)


BAD_USES = [
    (lambda: ra.RingAttention(ULYSSES), "ulysses=2; RingAttention needs 1"),
    (lambda: ra.UlyssesAttention(RING), "ring=2; UlyssesAttention needs 1"),
    (lambda: ra.HybridSPAttention(None), "config is a NoneType"),
    (lambda: ra.RingAttention(ONE, dropout=-0.1), "dropout is -0.1"),
    (lambda: ra.RingAttention(RING)(Q, K, K, RING.plan(6)), "q has 6 tokens, but plan gives each rank 3 of 6"),
    (lambda: ra.RingAttention(RING)(Q, K[:, :4], K[:, :4], RING.plan(12)), "k has 4 tokens, .* a kv_plan"),
    (lambda: ra.RingAttention(RING)(Q, K, K, ULYSSES.plan(12)), "plan was made by"),
    (lambda: ra.RingAttention(ONE)(Q, K, K, IDS), "plan is a Tensor"),
    (lambda: ra.RingAttention(ONE)(Q, K, K, kv_plan=ONE.plan(6)), "kv_plan came without plan"),
    (lambda: ra.RingAttention(ONE)(Q, K, K, ONE.plan(6, document_ids=IDS[:1])), "q has 2 rows"),
    (lambda: ra.RingAttention(ONE)(Q, K, K, ONE.plan(6, document_ids=IDS), kv_plan=ONE.plan(6)), "plan has documents"),
    (lambda: ra.RingAttention(RING)(*[huge(1, 2**27 + 1, 1, 8).to("meta")] * 3), "shards add up to 268435458 tokens"),
    (lambda: ONE.plan(0), "seq_len is 0"),
    (lambda: ONE.plan(6.0), "seq_len is 6.0"),
    (lambda: ONE.plan(2**40), "the limit is"),
    (lambda: ONE.plan(6, layout="zig"), "layout is 'zig'; choose from"),
    (lambda: ONE.plan(6).shard(Q, dim=2), "its dim 2 must have 6 tokens"),
    (lambda: ONE.plan(6).shard(Q, dim=4), "dim is 4"),
    (lambda: ONE.plan(5).gather(Q), "must have 5 tokens"),
    (lambda: ONE.plan(6).gather(Q, grad="mean"), "grad is 'mean'"),
    (lambda: ra.SPConfig(backend="fast"), "backend is 'fast'"),
    (lambda: ra.SPConfig(timeout=-1), "timeout"),
    (lambda: ra.SPConfig(ulysses_stages=0), "ulysses_stages is 0"),
    (lambda: ra.SPConfig(RING.ring_group, RING.ring_group), "the same group"),
    (lambda: ra.SPConfig.from_degrees(ring=0), "ring"),
    (lambda: ra.SPConfig.from_mesh("cp"), "mesh is a str"),
]


@pytest.mark.parametrize(("use", "message"), BAD_USES, ids=[message for _, message in BAD_USES])
def test_modules_plans_and_configs(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()


def test_falling_back_to_torch_warns_once_but_not_for_fp64():
    wide = torch.zeros(1, 2, 1, 301)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for q in (wide, wide, wide.double()):
            ra.attention(q, q, q)
    assert len(caught) == 1
    assert "head sizes up to 256" in str(caught[0].message) and 'backend="torch"' in str(caught[0].message)


def test_running_out_of_memory_is_an_exception():
    q = huge(60000, 2**28, 64, 1)
    with pytest.raises((RuntimeError, MemoryError), match="memory"):
        ra.attention(q, q, q)


def test_importing_starts_nothing():
    program = """
import os, sys, threading, torch
before = dict(os.environ)
import ringattn_nn
assert dict(os.environ) == before and threading.active_count() == 1 and not torch.distributed.is_initialized()
assert not {"transformers", "intel_extension_for_pytorch", "torch._dynamo"} & set(sys.modules)
assert "libringattn" not in open("/proc/self/maps").read()
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.parametrize("option", [{"timeout": 5}, {"ring_exchange": "all_to_all"}], ids=str)
def test_options_that_a_transport_would_ignore_are_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} cannot apply to a Transport"):
        ra.SPConfig(Replay(0, 2), **option)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_floating_point_mask_of_zeros_may_be_additive(dtype):
    x, zeros = torch.ones(2, 5, 1, 8), torch.zeros(2, 5, dtype=dtype)
    with pytest.raises(ValueError, match="may be an additive mask"):
        ra.attention(x, x, x, attention_mask=zeros)
    with pytest.raises(ValueError, match="may be an additive mask"):
        ra.SPConfig().plan(5, attention_mask=zeros)
    zeros[1] = 1
    assert ra.attention(x, x, x, attention_mask=zeros).sum((1, 2, 3)).tolist() == pytest.approx([0, 40])
