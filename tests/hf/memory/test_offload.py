"""`offload`, with the CPU standing in for a device, and the working set of one layer."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.attention import execute
from ringattn_nn.hf.enable.adapter import adapter_of
from ringattn_nn.hf.memory import host, offload
from tests.hf.memory.steps import checkpointed, counting, offloading_on_the_cpu, step
from tests.hf.models import assert_same, make_model, plain_batch

ALONE, CPU = ra.SPConfig(), torch.device("cpu")


def test_on_a_cpu_nothing_moves():
    with mock.patch.object(offload, "Pool", side_effect=AssertionError):
        assert_same(step(checkpointed(), ALONE, offload=True)[0], step(checkpointed(), ALONE)[0], 0.0)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_without_checkpointing_all_activations_move(family):
    model = make_model(family).train()
    with offloading_on_the_cpu():
        assert_same(step(model, ALONE, offload=True)[0], step(model, ALONE)[0], 0.0)


def test_layers_inputs_leave_the_device_and_pages_are_reused_at_any_length():
    model = hf.enable(checkpointed(num_hidden_layers=6), ALONE, offload=True, keep_attention=True)
    inputs, pinned = [], []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage())))
    with offloading_on_the_cpu():
        for length in (16, 16, 11):
            loss = model(**hf.shard_batch(plain_batch(2, length), ALONE)).loss
            assert all(each.expired() for each in inputs[-5:])  # autograd may hold the embeddings as a leaf
            loss.backward()
            pool = adapter_of(model).saving.pools[CPU]
            assert len(pool.free) * offload.PAGE_BYTES == pool.bytes
            pinned.append(pool.bytes)
    assert len(set(pinned)) == 1 and pinned[0] > 6 * 2 * (2 * 16 * 32 * 4)
    assert not adapter_of(copy.deepcopy(model)).saving.pools


def test_tensors_come_back_a_layer_ahead_and_no_further():
    model = hf.enable(checkpointed(num_hidden_layers=6), ALONE, offload=True, keep_attention=True, mlp_slice=8)
    get, seen = offload.Offloading.get, []

    def watched(self, stored):
        seen.append((stored.early is not None, sum(each.bytes for each in self.early) / self.window))
        return get(self, stored)

    with offloading_on_the_cpu(), mock.patch.object(offload.Offloading, "get", watched):
        model(**hf.shard_batch(plain_batch(), ALONE)).loss.backward()
    assert len(seen) == 2 + 6 * 3  # the token ids and the last norm's input; and a layer's input, output and lse
    assert all(was_early and ahead <= 1 for was_early, ahead in seen[1:])


def test_too_little_host_memory_is_an_error_before_any_layer_runs():
    model = hf.enable(checkpointed(), ALONE, offload=True)
    local = hf.shard_batch(plain_batch(), ALONE)
    model(**local)
    scarce = mock.patch.object(host, "host_memory", return_value=(1 << 30, 10_000))
    with offloading_on_the_cpu(), scarce, counting() as counts, pytest.raises(ValueError, match="host memory"):
        model(**local)
    assert not counts


def test_the_ranks_of_a_machine_share_its_memory(monkeypatch):
    monkeypatch.setattr(host, "host_memory", lambda: (100, 90))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    host.check_host_memory(25)
    with pytest.raises(ValueError, match="4 rank"):
        host.check_host_memory(26)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_slices_keep_the_gradients(family):
    assert_same(step(checkpointed(family), ALONE, mlp_slice=7)[0], step(checkpointed(family), ALONE)[0])


def test_a_sliced_mlp_runs_no_more_often_under_checkpointing():
    tokens = Counter()

    def count(model):
        def hook(module, args):
            tokens[module] += args[0].shape[:2].numel() * torch.is_grad_enabled()

        model.model.layers[0].mlp.up_proj.register_forward_pre_hook(hook)

    step(checkpointed(), ALONE, plain_batch(), count, mlp_slice=5)
    assert list(tokens.values()) == [2 * 32]


def test_sliced_norms_save_nothing_in_fp32():
    def saved_dtypes(**options):
        model, dtypes = hf.enable(make_model().bfloat16(), ALONE, **options), set()

        def note(tensor):
            if tensor.is_floating_point() and tensor.shape[-1:] == (32,):
                dtypes.add(tensor.dtype)
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(**hf.shard_batch(plain_batch(), ALONE))
        return dtypes

    assert torch.float32 in saved_dtypes() and saved_dtypes(mlp_slice=5) == {torch.bfloat16}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_backward_pass_in_groups_of_heads(dtype):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 21, heads, 16, dtype=dtype, requires_grad=True) for heads in (10, 5, 5))
    sinks, mask = torch.randn(10, requires_grad=True), torch.rand(2, 21) > 0.2
    options = {"alibi_slopes": torch.rand(2, 10), "sinks": sinks, "attention_mask": mask, "dropout": 0.2}
    out, lse = ra.attention(q, k, v, causal=True, return_lse=True, **options)
    upstream = torch.randn_like(out), torch.randn_like(lse)
    expected = torch.autograd.grad((out, lse), (q, k, v, sinks), upstream, retain_graph=True)
    with mock.patch.object(execute, "GROUP_ELEMENTS", q.numel() // 3), counting() as counts:
        found = torch.autograd.grad((out, lse), (q, k, v, sinks), upstream)
    assert counts["compute", "backward"] == 3
    torch.testing.assert_close(found, expected)
