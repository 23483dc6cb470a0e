"""A model's own settings: its RoPE, its attention function and its tensor parallelism."""

import copy

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.distributed import DistributedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf import references
from tests.hf.models import assert_same, make_model
from tests.hf.references import enabled_copy, sharded_loss_and_gradient, text
from tests.hf.test_own_code import ALONE, step, stock_result
from tests.hf.tiny import tiny_model
from tests.support.ranks import config_of


def dynamic_rope_keeps_its_history():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    config, stock = config_of(2), make_model(rope_parameters=rope, max_position_embeddings=14)
    model = enabled_copy(stock, config)
    for length, training in ((41, True), (9, True), (25, True), (61, True), (25, False)):
        expected = stock.train(training)(text(2, length), labels=text(2, length)).loss
        assert_same([config.all_reduce(step(model.train(training), length, config).loss.detach())], [expected])


def test_dynamic_rope_in_training_and_then_in_evaluation(pair):
    pair.run(dynamic_rope_keeps_its_history)


def test_the_attention_implementation_is_set_after_the_first_call():
    stock, batch = tiny_model("llama"), references.left_padded()[0]
    model = enabled_copy(stock, ALONE)
    for name in ("eager", "sdpa", "eager"):
        step(model)
        for twin in (stock, model):
            twin.set_attn_implementation(name)
        assert_same(sharded_loss_and_gradient(model, batch, ALONE), stock_result(stock, batch))
    assert hf.disable(model).config._attn_implementation == "eager"


def test_an_attention_function_of_the_users_is_never_left_out(monkeypatch):
    def doubled(module, q, *args, **options):
        return sdpa_attention_forward(module, 2 * q, *args, **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, "doubled", doubled)
    with pytest.raises(ValueError, match="would not run your attention function 'doubled'"):
        hf.enable(tiny_model("llama", attention="doubled"), ALONE)


def test_a_call_that_is_not_sharded_runs_a_kernel_that_needs_its_own_name(monkeypatch):
    """It stands in for FlashAttention, which a CPU cannot load."""
    names = []

    def kernel(module, *args, **options):
        names.append(module.config._attn_implementation)
        return sdpa_attention_forward(module, *args, **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, "hub/kernel", kernel)
    model, ids = tiny_model("llama").train(), text(1, 8)
    model.config._attn_implementation = "hub/kernel"
    step(hf.enable(model, ALONE))
    model(ids)
    step(model)
    assert names == ["hub/kernel"] * 2
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    with pytest.raises(ValueError, match="keeps these documents apart"):
        model(ids, attention_mask=torch.ones_like(ids), position_ids=torch.arange(8)[None] % 4)


def parallel_on_the_rings_ranks(folder):
    config = config_of(2)
    for name, options in (("llama", {"tp_size": 2}), ("qwen3_moe", {"tp_size": 2, "ep_size": 2, "tp_plan": {}})):
        model = AutoModelForCausalLM.from_pretrained(folder / name, distributed_config=DistributedConfig(**options))
        hf.enable(model, config)
        with pytest.raises(ValueError, match="tensor parallelism"):
            step(model, 8, config)
        with pytest.raises(ValueError, match="tensor parallelism"):
            hf.generate(model, text(1, 8), max_new_tokens=1)


@pytest.mark.skipif(not hasattr(DistributedConfig, "ep_size"), reason="needs a newer transformers")
def test_tensor_and_expert_parallelism_on_the_rings_own_ranks_are_refused(pair, tmp_path):
    for name in ("llama", "qwen3_moe"):
        tiny_model(name, vocab_size=64).save_pretrained(tmp_path / name)
    pair.run(parallel_on_the_rings_ranks, tmp_path)


def parallel_on_other_ranks():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh, stock = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ring", "tp")), tiny_model("llama")
    config, model = ra.SPConfig.from_mesh(mesh, ring="ring"), copy.deepcopy(stock)
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    parallelize_module(model.model.layers[0].mlp, mesh["tp"], plan)
    loss = step(hf.enable(model, config), 19, config).loss
    assert_same([config.all_reduce(loss.detach())], [stock(**references.plain()[0]).loss])


def test_tensor_parallelism_on_another_dimension_of_the_mesh(ranks):
    ranks.run(parallel_on_other_ranks)
