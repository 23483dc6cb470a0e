"""`keep_attention`: the same gradients, and no forward kernel or exchange in the backward pass."""

import copy
import gc
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.attention import execute
from ringattn_nn.attention.tape import Tape
from tests.hf.memory.steps import checkpointed, counting, forward_work, offloading_on_the_cpu, step
from tests.hf.models import assert_same, gradient_of, make_model, padded_batch, plain_batch, stock_result
from tests.support.ranks import config_of

ALONE = ra.SPConfig()


def assert_kept(model, config, batch=None, prepare=None, tolerance=0.0):
    expected, twice = step(model, config, batch, prepare)
    assert forward_work(twice) > 0
    for offload in (False, True):
        with offloading_on_the_cpu() if offload else nullcontext():
            found, once = step(model, config, batch, prepare, keep_attention=True, offload=offload)
        assert_same(found, expected, tolerance)
        assert forward_work(once) == 0 < once["compute", "backward"]
        assert once == {key: count for key, count in twice.items() if not forward_work({key: count})}


def kept_on_ranks(degrees):
    config = config_of(*degrees)
    assert_kept(checkpointed("gpt_oss", attention_dropout=0.2), config)
    assert_kept(checkpointed(reentrant=True, attention_dropout=0.2).bfloat16(), config, plain_batch())


@pytest.mark.parametrize(
    "degrees",
    [*(pytest.param(each, marks=pytest.mark.sweep) for each in ((4, 1), (1, 4))), (2, 2)],
    ids=["ring", "ulysses", "hybrid"],
)
def test_with_dropout_and_sinks_on_every_strategy(ranks, degrees):
    ranks.run(kept_on_ranks, degrees)


def kept_in_groups_of_heads():
    with mock.patch.object(execute, "GROUP_ELEMENTS", 1):
        assert_kept(checkpointed(attention_dropout=0.2), config_of(2))


def test_a_ring_that_takes_its_heads_in_groups(pair):
    pair.run(kept_in_groups_of_heads)


def lora_under_fsdp2():
    from peft import LoraConfig, get_peft_model
    from torch.distributed.fsdp import fully_shard

    config, batch = config_of(2, 2), padded_batch()
    lora = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    for stock in (checkpointed(), get_peft_model(checkpointed(), lora)):
        _, expected = stock_result(stock, batch)
        model = hf.enable(stock, config, chunked_loss=True, mlp_slice=6, keep_attention=True, offload=True)
        for module in (*model.get_decoder().layers, model):
            fully_shard(module)
        with offloading_on_the_cpu():
            loss = model(**hf.shard_batch(batch, config)).loss
            with counting() as counts:
                hf.backward(loss, averaged_over=4)
        gradients = [each.grad.full_tensor().flatten() for each in model.parameters() if each.requires_grad]
        assert_same([torch.cat(gradients)], [expected])
        assert forward_work(counts) == 0


def test_fsdp2_and_lora_match_stock(ranks):
    ranks.run(lora_under_fsdp2)


def test_layers_in_torchs_checkpoint_wrapper():
    def wrap(model):
        model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))

    assert_kept(make_model().train(), ALONE, prepare=wrap)


def compiled_layers(degrees, backend="aot_eager"):
    def compile_layers(model):
        torch.compiler.reset()
        for layer in model.model.layers:
            layer.compile(backend=backend, fullgraph=True)

    config, model = config_of(*degrees) if degrees else ALONE, checkpointed()
    expected, _ = step(model, config)
    # The `kernels` package, where it is installed, sets a variable in each attention layer.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True), offloading_on_the_cpu():
        found, counts = step(model, config, prepare=compile_layers, keep_attention=True, offload=True, mlp_slice=16)
    assert_same(found, expected)
    assert forward_work(counts) == 0 < counts["compute", "backward"]


def test_compiled_layers():
    compiled_layers(None)


@pytest.mark.parametrize(
    "where",
    [
        "round the checkpoint, with a graph break",
        "inside the checkpoint",
        pytest.param("whole", marks=pytest.mark.sweep),
    ],
)
def test_other_ways_to_compile(where):
    def prepare(model):
        torch.compiler.reset()
        if where == "whole":
            model.compile(backend="aot_eager")
            return
        for layer in model.model.layers:
            if where == "inside the checkpoint":
                layer.self_attn.compile(backend="aot_eager")
            else:
                layer.mlp.forward = torch.compiler.disable(layer.mlp.forward)
                layer.compile(backend="aot_eager")

    with offloading_on_the_cpu():
        found, counts = step(checkpointed(), ALONE, prepare=prepare, keep_attention=True, offload=True)
    assert_same(found, step(checkpointed(), ALONE)[0])
    assert forward_work(counts) == 0


@pytest.mark.sweep
def test_layers_compiled_by_inductor():
    compiled_layers(None, "inductor")


@pytest.mark.sweep
def test_compiled_layers_on_ranks(ranks):
    ranks.run(compiled_layers, (2, 2))


def test_two_batches_before_a_backward_pass_that_is_repeated():
    model, batches = checkpointed(), [padded_batch(), plain_batch(1, 9)]
    _, expected = stock_result(model, *batches)
    hf.enable(model, ALONE, keep_attention=True, offload=True, mlp_slice=4)
    count = sum(map(hf.count_targets, batches))
    with offloading_on_the_cpu():
        loss = sum(model(**hf.shard_batch(batch, ALONE, num_items_in_batch=count)).loss for batch in batches)
        for times in (1, 2):
            loss.backward(retain_graph=True)
            assert_same([gradient_of(model)], [times * expected])


def test_nothing_outlives_the_step_and_disable_undoes_it():
    model = hf.enable(checkpointed(), ALONE, keep_attention=True)
    stock = model.model.layers[0]._gradient_checkpointing_func
    gc.collect()
    gc.disable()
    try:
        model(**hf.shard_batch(plain_batch(), ALONE)).loss.backward()
        assert not any(type(each) is Tape for each in gc.get_objects())
    finally:
        gc.enable()
    copy.deepcopy(model)(**hf.shard_batch(plain_batch(), ALONE)).loss.backward()
    assert hf.disable(model).model.layers[0]._gradient_checkpointing_func is stock


def test_a_kept_output_that_was_changed_in_place_is_an_error():
    tape, q = Tape(), torch.randn(1, 4, 2, 8)
    with tape:
        ra.attention(q, q, q).mul_(2)
    with tape, pytest.raises(RuntimeError, match="changed in place"):
        ra.attention(q, q, q)


def test_bad_values_are_refused_and_no_checkpointing_is_pointed_out():
    for name in ("keep_attention", "offload"):
        with pytest.raises((TypeError, ValueError), match=name):
            hf.enable(make_model(), ALONE, **{name: "yes"})
    with pytest.warns(UserWarning, match="no layer is checkpointed"):
        step(make_model().train(), ALONE, keep_attention=True)
