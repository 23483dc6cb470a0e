"""A `ShardedCache` is reused only while its keys and states are what the model would compute now."""

import contextlib

import peft
import peft.helpers
import pytest
import torch

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.hf.enable.adapter import adapter_of
from ringattn_nn.hf.generation.cached_call import CachedCall
from tests.hf import references
from tests.hf.references import enabled_copy, text
from tests.hf.tiny import PAD, tiny_model
from tests.support.ranks import config_of

GREEDY = references.GREEDY | {"pad_token_id": PAD}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


def assert_as_stock(model, ids, cache, **options):
    """Returns the conversation, and the tokens that this rank's first forward pass took."""
    fed, options = [], GREEDY | {"attention_mask": torch.ones_like(ids)} | options

    def count(module, args, output):
        if isinstance(adapter_of(model).call, CachedCall):  # and not the probe
            fed.append(args[0].shape[1])

    with model.get_input_embeddings().register_forward_hook(count):
        found = hf.generate(model, ids, past_key_values=cache, **options)
    assert references.generation_error(found, model.generate(input_ids=ids, **options)) <= 5e-5
    return found.sequences, fed[0]


def step_through_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(1.1)


def with_other_rope(model):
    model.get_base_model().model.rotary_emb.inv_freq *= 2


CHANGES = {
    "nothing": lambda model: None,
    "an optimizer step": step_through_data,
    "adapter off": lambda model: model.disable_adapter(),
    "adapter scaled": lambda model: peft.helpers.rescale_adapter_scale(model, 0.5),
    "RoPE": with_other_rope,
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_to_the_model(change):

    config = ra.SPConfig()
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    model, cache = hf.enable(peft.get_peft_model(tiny_model("llama"), lora).eval(), config), hf.ShardedCache(config)
    ids, _ = assert_as_stock(model, text(1, 9), cache)
    with CHANGES[change](model) or contextlib.nullcontext():
        _, fed = assert_as_stock(model, ids, cache)
    assert fed == (1 if change == "nothing" else ids.shape[1] - 1)


def steer_by_hook(layer, strength):
    return layer.register_forward_hook(lambda _, args, output: output + strength[0]).remove


def steer_in_place(layer, strength):
    return layer.register_forward_pre_hook(lambda _, args: args[0].add_(strength[0]).size(0) and None).remove


def steer_by_forward(layer, strength):
    stock = layer.forward
    layer.forward = lambda *args, **kwargs: stock(*args, **kwargs) + strength[0]
    return lambda: delattr(layer, "forward")


@pytest.mark.parametrize("steer", [steer_by_hook, steer_in_place, steer_by_forward])
def test_steering_that_is_added_changed_and_removed_between_turns(steer):
    config, strength = ra.SPConfig(), [0.0]
    model, cache = hf.enable(tiny_model("llama").eval(), config), hf.ShardedCache(config)
    ids, _ = assert_as_stock(model, text(1, 9), cache)
    remove = steer(model.model.layers[0], strength)
    for strength[0] in (0.0, 0.5, -0.5):
        assert_as_stock(model, ids, cache)
    remove()
    assert_as_stock(model, ids, cache)


def test_with_another_model_of_that_shape():
    config, cache = ra.SPConfig(), hf.ShardedCache(ra.SPConfig())
    for changes in ({}, {"rms_norm_eps": 0.1}, {"initializer_range": 0.1}):
        assert_as_stock(hf.enable(tiny_model("llama", **changes).eval(), config), text(1, 9), cache)


def test_a_window_that_only_the_models_cache_applies():
    config = ra.SPConfig()
    model, cache = hf.enable(tiny_model("moshi").eval(), config), hf.ShardedCache(config)
    ids, _ = assert_as_stock(model, text(1, 9), cache)
    assert_as_stock(model, ids, cache)


def hybrid_turns(kind):
    config = config_of(2, 2)
    model, cache = enabled_copy(tiny_model(kind).eval(), config), hf.ShardedCache(config)
    ids, _ = assert_as_stock(model, text(2, 18), cache)
    ids, fed = assert_as_stock(model, torch.cat([ids, text(2, 6)], 1), cache)
    assert fed == 2, "only the new turn is computed"
    _, fed = assert_as_stock(model, ids[:, :21], cache)
    assert fed == 5, "a state cannot go back, so all is computed"


@pytest.mark.parametrize("kind", ["qwen3_next", pytest.param("falcon_h1", marks=pytest.mark.sweep)])
def test_later_turns_of_a_hybrid(ranks, kind):
    ranks.run(hybrid_turns, kind)


def rope_that_switches():
    config = config_of(2)
    stock = tiny_model("phi3", rope_parameters=dict(LONGROPE), original_max_position_embeddings=16).eval()
    model = enabled_copy(stock, config)
    found = hf.generate(model, text(1, 14), **GREEDY | {"max_new_tokens": 8})
    # Each token from all before it: the cached loop of transformers 5.17 forgets the prompt at the switch.
    expected = [stock(found.sequences[:, :length]).logits[:, -1] for length in range(14, 22)]
    assert references.error_of([torch.stack(found.logits)], [torch.stack(expected)]) <= 5e-5
    cache = hf.ShardedCache(config)
    ids, _ = assert_as_stock(model, text(1, 8), cache)
    assert_as_stock(model, torch.cat([ids, text(1, 8)], 1), cache)


def test_phi3_across_the_switch_of_its_rope(pair):
    pair.run(rope_that_switches)
