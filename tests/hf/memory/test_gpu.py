"""Offloading with real streams and pinned memory, Liger and Inductor. Needs no network."""

from unittest import mock

import pytest
import torch

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.attention import execute
from ringattn_nn.hf.enable.adapter import adapter_of
from tests.hf.memory.steps import checkpointed, forward_work, step
from tests.hf.models import assert_same, plain_batch, relative_error, stock_result

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SHAPE = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "initializer_range": 0.03}


def on_gpu(layers=4, length=4096, **changes):
    model = checkpointed(**SHAPE, num_hidden_layers=layers, **changes).to("cuda", torch.bfloat16)
    return model, {name: tensor.cuda() for name, tensor in plain_batch(1, length).items()}


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_offloading_behind_a_busy_gpu_changes_nothing(dropout):
    config, (model, batch) = ra.SPConfig(deterministic=True), on_gpu(attention_dropout=dropout)

    def delay(model):
        for layer in model.model.layers:  # the host runs ahead, so a copy that does not wait reads stale memory
            layer.self_attn.register_forward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))

    expected, _ = step(model, config, batch, mlp_slice=1000)
    found, counts = step(model, config, batch, delay, mlp_slice=1000, keep_attention=True, offload=True)
    assert_same(found, expected, 1e-3)  # the embedding's gradient is summed in any order
    assert forward_work(counts) == 0


def test_with_offload_the_peak_does_not_grow_with_the_layers():
    def peak(layers):
        config, (model, batch) = ra.SPConfig(), on_gpu(layers, 16384)
        hf.enable(model, config, chunked_loss=True, keep_attention=True, offload=True)
        pinned = []
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            model(**hf.shard_batch(batch, config)).loss.backward()
            pinned.append(sum(pool.bytes for pool in adapter_of(model).saving.pools.values()))
        assert pinned[0] == pinned[1] >= layers * 2 * one_input
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    one_input = 16384 * SHAPE["hidden_size"] * 2
    assert peak(10) < peak(4) + one_input


def test_the_backward_pass_in_groups_of_heads():
    q, k, v = (torch.randn(1, 1000, heads, 128, device="cuda").bfloat16().requires_grad_() for heads in (8, 4, 4))
    out = ra.attention(q, k, v, causal=True, deterministic=True)
    expected = torch.autograd.grad(out, (q, k, v), upstream := torch.randn_like(out), retain_graph=True)
    with mock.patch.object(execute, "GROUP_ELEMENTS", q.numel() // 2):
        torch.testing.assert_close(torch.autograd.grad(out, (q, k, v), upstream), expected, atol=1e-3, rtol=2**-7)


@pytest.mark.parametrize("how", ["compile", "liger"])
def test_fused_kernels_are_as_close_as_stock(how, monkeypatch):
    def fuse(model):
        if how == "compile":
            for layer in model.model.layers:
                layer.compile()
            return
        from transformers.models.llama import modeling_llama

        for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):  # Liger replaces them for good
            monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
        liger = pytest.importorskip("liger_kernel.transformers")
        liger.apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False)

    model, batch = on_gpu(2, 2048)
    (_, stock), (_, exact) = stock_result(model, batch), stock_result(on_gpu(2)[0].float(), batch)
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        (_, found), counts = step(model, ra.SPConfig(), batch, fuse, keep_attention=True, offload=True, mlp_slice=1024)
    assert relative_error(found, exact) <= 2 * relative_error(stock, exact) and forward_work(counts) == 0
