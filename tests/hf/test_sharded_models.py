"""Sharded loss and gradients against stock transformers, on real ranks."""

import copy
from itertools import product

import pytest
import torch
import torch.distributed as dist
from transformers import DataCollatorWithFlattening, LlamaForCausalLM

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf.models import (
    FAMILIES,
    assert_exact,
    assert_same,
    gradient_of,
    make_model,
    padded_batch,
    plain_batch,
    relative_error,
    sharded_result,
    stock_result,
    tokens,
)
from tests.support.ranks import config_of
from tests.support.sweeps import only

STRATEGIES = {"ring": (4, 1), "ulysses": (1, 4), "hybrid": (2, 2)}
ORIGINAL_MAXIMUM = {"original_max_position_embeddings": 14}
ROPE_TYPES = {
    "linear": {"factor": 2.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 2.0, **ORIGINAL_MAXIMUM},
    "llama3": {"factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL_MAXIMUM},
    "longrope": {"factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, **ORIGINAL_MAXIMUM},
}
DOCUMENTS = [tokens(length, seed=length) for length in (2, 5, 3, 7)]


def family_is_exact(family, degrees):
    model, config = make_model(family), config_of(*degrees)
    expected = stock_result(model, padded_batch())
    assert_same(sharded_result(model, padded_batch(), config), expected)
    assert_same(sharded_result(model, padded_batch(), config, "striped", chunked_loss=True, mlp_slice=6), expected)


@pytest.mark.parametrize(
    ("family", "strategy"),
    only([("qwen3", "ring"), ("gemma2", "ulysses"), ("gpt_oss", "hybrid")], list(product(FAMILIES, STRATEGIES))),
)
def test_H4_each_family_with_left_and_right_padding(ranks, family, strategy):
    ranks.run(family_is_exact, family, STRATEGIES[strategy])


def plain_batch_is_exact(family):
    for layout in ("contiguous", "zigzag", "auto"):
        assert_exact(make_model(family), plain_batch(1, 16), config_of(2), layout=layout)


def test_H1_mistral_with_a_window(pair):
    pair.run(plain_batch_is_exact, "mistral")


def test_H3_only_input_ids_and_labels(pair):
    pair.run(plain_batch_is_exact, "llama")


def rank_without_labels():
    batch = plain_batch(1, 16)
    batch["labels"][:, :9] = -100
    local = hf.shard_batch(batch, config_of(2), layout="contiguous")
    assert (local["shift_labels"] == -100).all() == (config_of(2).rank == 0)
    for chunked_loss in (False, True):
        assert_exact(make_model(), batch, config_of(2), layout="contiguous", chunked_loss=chunked_loss)


def test_H2_a_rank_with_no_labels(pair):
    pair.run(rank_without_labels)


def flattened_is_exact(collator_options, degrees):
    batch = DataCollatorWithFlattening(**collator_options)([{"input_ids": ids.tolist()} for ids in DOCUMENTS])
    alone = [{"input_ids": ids[None], "labels": ids[None]} for ids in DOCUMENTS]
    model = make_model()
    assert_same(sharded_result(model, batch, config_of(*degrees)), stock_result(model, *alone))
    assert hf.verify(hf.enable(model, config_of(2)), batch)


@pytest.mark.parametrize(
    ("options", "degrees"),
    [
        ({}, (2, 2)),
        ({"return_flash_attn_kwargs": True}, (2, 1)),
        ({"return_flash_attn_kwargs": True, "return_position_ids": False}, (1, 2)),
        ({"return_seq_idx": True, "return_position_ids": False}, (2, 1)),
    ],
)
def test_H5_flattened_documents_equal_each_alone(pool_for, options, degrees):
    pool_for(degrees).run(flattened_is_exact, options, degrees)


def packed_and_padded_is_exact():
    first, second, _, long = DOCUMENTS
    filler = torch.zeros(3, dtype=torch.long)
    ids = torch.stack([torch.cat([first, second, filler]), torch.cat([filler, long])])
    batch = {
        "input_ids": ids,
        "labels": ids.clone(),
        "position_ids": torch.tensor([[0, 1, 0, 1, 2, 3, 4, 0, 0, 0], [1, 1, 1, 0, 1, 2, 3, 4, 5, 6]]),
        "attention_mask": torch.tensor([[1] * 7 + [0] * 3, [0] * 3 + [1] * 7]),
        "seq_idx": torch.tensor([[0] * 2 + [1] * 8, [0] * 10]),
    }
    batch["labels"][0, 2] = batch["labels"][0, 7:] = batch["labels"][1, :4] = -100
    alone = [{"input_ids": ids[None], "labels": ids[None]} for ids in (first, second, long)]
    assert_same(sharded_result(make_model(), batch, config_of(2)), stock_result(make_model(), *alone))


def test_packed_rows_with_padding(pair):
    pair.run(packed_and_padded_is_exact)


def rope_is_exact(rope_type):
    parameters = {"rope_type": rope_type, "rope_theta": 100.0, **ROPE_TYPES[rope_type]}
    longest = 14 if rope_type == "dynamic" else 28
    model = make_model(rope_parameters=parameters, max_position_embeddings=longest)
    assert_exact(model, plain_batch(2, 21), config_of(2), layout="contiguous")


@pytest.mark.parametrize("rope_type", ROPE_TYPES)
def test_H6_rope_past_the_original_maximum(pair, rope_type):
    pair.run(rope_is_exact, rope_type)


def embeddings_and_logits():
    config, model = config_of(2, 2), make_model()
    embeddings = torch.randn(2, 3, 32, requires_grad=True)  # fewer tokens than ranks
    expected = model(inputs_embeds=embeddings).logits
    [expected_gradient] = torch.autograd.grad(expected.square().sum(), embeddings)
    local = hf.shard_batch({"inputs_embeds": embeddings}, config, layout="zigzag")
    output = hf.enable(model, config)(**local)
    logits = local["sp_plan"].gather(output.logits)
    logits.square().sum().backward()
    assert output.loss is None
    assert_same((logits, config.all_reduce(embeddings.grad)), (expected, expected_gradient))


def test_inputs_embeds_without_labels(ranks):
    ranks.run(embeddings_and_logits)


def checkpointed_is_exact(reentrant):
    config, model = config_of(2), make_model("mistral").train()
    batches = [padded_batch(), plain_batch(1, 9)]
    expected = stock_result(model, *batches)
    checkpoint = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    checkpoint({"use_reentrant": reentrant})
    hf.enable(model, config, chunked_loss=True, mlp_slice=4)
    count = sum(map(hf.count_targets, batches))
    # Both forward passes come first, so each recomputation has to find its own plan.
    loss = sum(
        model(**hf.shard_batch(batch, config, layout="zigzag", num_items_in_batch=count)).loss for batch in batches
    )
    loss.backward()
    assert_same((config.all_reduce(loss.detach().reshape(1)), config.all_reduce(gradient_of(model))), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(pair, reentrant):
    pair.run(checkpointed_is_exact, reentrant)


def autocast_is_as_close_as_stock():
    model, batch = make_model(), padded_batch()
    _, exact = stock_result(model, batch)
    with torch.autocast("cpu", torch.bfloat16):
        _, stock = stock_result(model, batch)
        _, sharded = sharded_result(model, batch, config_of(2, 2), chunked_loss=True)
    assert relative_error(sharded, exact) <= 2 * relative_error(stock, exact)


def test_autocast(ranks):
    ranks.run(autocast_is_as_close_as_stock)


def plain_loop(wrapper, tied):
    from torch.distributed.fsdp import fully_shard

    config, model = config_of(2), make_model(tie_word_embeddings=tied)
    batches = [padded_batch(), plain_batch(1, 9)]
    _, expected = stock_result(model, *batches)
    hf.enable(model, config, chunked_loss=True)
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        for module in (*model.model.layers, *([] if tied else [model.lm_head]), model):
            fully_shard(module)
    count = sum(map(hf.count_targets, batches))
    local = hf.shard_batch(batches[dist.get_rank() // 2], config, layout="zigzag", num_items_in_batch=count)
    hf.backward(model(**local).loss, averaged_over=4)
    gradients = [p.grad if wrapper == "ddp" else p.grad.full_tensor() for p in model.parameters()]
    assert_same([torch.cat([gradient.flatten() for gradient in gradients])], [expected])


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_backward_in_a_plain_loop(ranks, wrapper, tied):
    ranks.run(plain_loop, wrapper, tied)


def lora_is_exact():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj", "lm_head"], init_lora_weights=False
    )
    model, config = make_model(), config_of(2)
    wrapped = get_peft_model(copy.deepcopy(model), lora)
    expected = stock_result(wrapped, padded_batch())
    assert_same(sharded_result(wrapped, padded_batch(), config, chunked_loss=True), expected)

    enabled_first = get_peft_model(hf.enable(model, config, chunked_loss=True), lora)
    assert enabled_first(**hf.shard_batch(padded_batch(), config)).logits is None
    assert hf.verify(enabled_first, padded_batch())


def test_lora_with_an_adapted_head(pair):
    pytest.importorskip("peft")
    pair.run(lora_is_exact)


def different_tokens_raise():
    config = config_of(2)
    model = hf.enable(make_model(), config)
    own_tokens = tokens(2, 16, seed=config.rank)
    for name, changes in {
        "input_ids": {"input_ids": own_tokens},
        "labels": {"labels": own_tokens},
        "position_ids": {"position_ids": torch.arange(16)[None] + config.rank},
        "num_items_in_batch": {"num_items_in_batch": 30 + config.rank},
        "inputs_embeds": {"input_ids": None, "inputs_embeds": model.get_input_embeddings()(own_tokens)},
    }.items():
        with pytest.raises(ra.RankMismatchError, match=f"attention: {name} is .* on rank 0 but .* on rank 1"):
            model(**hf.shard_batch(plain_batch() | changes, config))
    with pytest.raises(ValueError, match="sharded for"):
        model(**hf.shard_batch(plain_batch(), config_of(4)))


def test_ranks_with_different_tokens_all_raise(ranks):
    ranks.run(different_tokens_raise)


class MixesTokens(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, args, hidden: hidden + hidden.roll(1, 1))


def verify_tells_good_from_bad():
    model = hf.enable(make_model("gemma2", attention_dropout=0.5).train(), config_of(2))
    report = hf.verify(model, padded_batch(), layout="zigzag")
    assert report.ok and report.gradient_error < 1e-5, report
    assert model.training and all(parameter.grad is None for parameter in model.parameters())
    broken = hf.enable(MixesTokens(make_model().config), config_of(2))
    report = hf.verify(broken, {"input_ids": tokens(1, 16)}, layout="zigzag")
    assert not report and report.gradient_error > 0.01 and "MISMATCH" in str(report)


def test_verify(pair):
    pair.run(verify_tells_good_from_bad)
