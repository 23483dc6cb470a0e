"""Heads that classify, encoders, and whatever a language model does round its head."""

import copy

import peft
import pytest
import torch
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    LlamaForCausalLM,
)

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.hf.loss.head import PerToken
from tests.hf import references
from tests.hf.models import assert_same, gradient_of, padded_batch, stock_result
from tests.hf.references import enabled_copy, sharded_loss_and_gradient, stock_loss_and_gradient, text
from tests.hf.tiny import PAD, tiny_config, tiny_model
from tests.support.ranks import config_of
from tests.support.sweeps import crossed

ENCODER = {"is_decoder": False}
MODERNBERT = {"classifier_pooling": "mean", "cls_token_id": 2, "sep_token_id": 3}
HEADS = {
    "last token": ("llama", AutoModelForSequenceClassification, {"num_labels": 3}),
    "reward, on a hybrid": ("qwen3_next", AutoModelForSequenceClassification, {"num_labels": 1}),
    "mean of an encoder with windows": ("modernbert", AutoModelForSequenceClassification, MODERNBERT),
    "pooler": ("bert", AutoModelForSequenceClassification, ENCODER),
    "tokens": ("llama", AutoModelForTokenClassification, {"num_labels": 3, "classifier_dropout": 0.0}),
    "masked tokens": ("modernbert", AutoModelForMaskedLM, MODERNBERT),
}


def right_padded(auto, num_labels):
    mask = (torch.arange(19) < torch.tensor([[19], [6]])).long()
    batch = {"input_ids": text(2, 19).masked_fill(mask == 0, PAD), "attention_mask": mask}
    if auto is not AutoModelForSequenceClassification:
        return batch | {"labels": (text(2, 19, seed=1) % num_labels).masked_fill(mask == 0, -100)}
    return batch | {"labels": torch.tensor([0.5, -1.0] if num_labels == 1 else [1, 0])}


def head_is_exact(degrees, kind, auto, changes):
    config, stock = config_of(*degrees), tiny_model(kind, auto, **changes).train()
    model, batch = enabled_copy(stock, config), right_padded(auto, stock.config.num_labels)
    expected = stock(**batch)
    expected.loss.backward()
    for chunked_loss in (False, True):
        found = sharded_loss_and_gradient(model, batch, config, chunked_loss=chunked_loss)
        assert_same(found, (expected.loss.detach(), gradient_of(stock)))
    local = hf.shard_batch(batch, config, num_items_in_batch=2 * hf.count_targets(batch, model))
    output, real = model(**local), batch["attention_mask"] == 1
    assert_same([config.all_reduce(output.loss.detach())], [expected.loss.detach() / 2])
    if auto is AutoModelForSequenceClassification:
        assert_same([output.logits], [expected.logits])
    else:
        assert_same([local["sp_plan"].gather(output.logits)[real]], [expected.logits[real]])
    assert hf.verify(model, batch)


@pytest.mark.parametrize(("name", "degrees"), crossed(HEADS, [(2, 2), (2, 1), (1, 2)]), ids=str)
def test_loss_logits_and_gradient(pool_for, name, degrees):
    pool_for(degrees).run(head_is_exact, degrees, *HEADS[name])


def heads_that_read_padding():
    config, batch = config_of(2), right_padded(AutoModelForSequenceClassification, 2)
    on_the_left = {name: each.flip(-1) for name, each in batch.items()}
    spans = batch | {"labels": None, "start_positions": torch.tensor([1, 2]), "end_positions": torch.tensor([3, 4])}
    for auto, each in ((AutoModelForSequenceClassification, on_the_left), (AutoModelForQuestionAnswering, spans)):
        for kind, changes in (("bert", ENCODER), ("roberta", ENCODER), ("modernbert", MODERNBERT)):
            stock = tiny_model(kind, auto, **changes).eval()
            found = sharded_loss_and_gradient(enabled_copy(stock, config), each, config)
            (expected := stock(**each).loss).backward()
            assert_same(found, (expected.detach(), gradient_of(stock)))

    stock = tiny_model("llama", AutoModelForSequenceClassification, pad_token_id=PAD + 1).eval()
    model = enabled_copy(stock, config)
    with torch.no_grad():
        assert_same([model(**hf.shard_batch(on_the_left, config)).logits], [stock(**on_the_left).logits])
        assert_same([model(**hf.shard_batch(batch, config)).logits], [stock(**batch).logits])


def test_a_head_that_reads_padding_is_exact(pair):
    pair.run(heads_that_read_padding)


def a_head_scores_the_batch_before_the_backward_pass():
    config, stock, batch = config_of(2), tiny_model("llama").train(), padded_batch()
    model = enabled_copy(stock, config, keep_attention=True)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    scorer = hf.enable(tiny_model("gpt2", AutoModelForSequenceClassification), config)
    local = hf.shard_batch(batch, config)
    loss = model(**local).loss
    with torch.no_grad():
        scorer(**local | {"labels": None})
    loss.backward()
    assert_same([config.all_reduce(gradient_of(model))], stock_result(stock, batch)[1:])


def test_two_models_may_share_a_sharded_batch(pair):
    pair.run(a_head_scores_the_batch_before_the_backward_pass)


def pairwise_loss_is_exact():
    config = config_of(2)
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    stock = peft.get_peft_model(tiny_model("llama", AutoModelForSequenceClassification, num_labels=1), lora)
    model, batch = copy.deepcopy(stock), right_padded(AutoModelForSequenceClassification, 1)
    del batch["labels"]
    hf.enable(model.get_base_model().model, config)
    for each, inputs in ((stock, batch), (model, hf.shard_batch(batch, config))):
        chosen, rejected = each(**inputs).logits
        nn.functional.logsigmoid(chosen - rejected).sum().backward()
    assert_same([config.all_reduce(gradient_of(model))], [gradient_of(stock)])


def test_a_reward_model_of_which_only_the_backbone_was_enabled(pair):
    pair.run(pairwise_loss_is_exact)


def encoder_is_exact():
    config, stock = config_of(2), tiny_model("bert", AutoModel, **ENCODER).eval()
    batch = {"input_ids": text(2, 9), "token_type_ids": text(2, 9) % 2}
    local = hf.shard_batch(batch, config, layout="zigzag")
    found, expected = enabled_copy(stock, config)(**local), stock(**batch)
    assert_same((local["sp_plan"].gather(found[0]), found.pooler_output), (expected[0], expected.pooler_output))


def test_a_bare_encoder_with_token_types(pair):
    pair.run(encoder_is_exact)


class OddHead(LlamaForCausalLM):
    """Its logits depend on the vocabulary's entry, on a trained scale and on the hidden states."""

    def __init__(self, config):
        super().__init__(config)
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def forward(self, input_ids=None, labels=None, **arguments):
        output = super().forward(input_ids=input_ids, **arguments)
        output.logits = (output.logits * self.temperature).cumsum(-1).sin() + input_ids[..., None] / 50
        if labels is not None:
            output = type(output)(
                loss=self.loss_function(output.logits, labels, self.vocab_size, **arguments), **output
            )
        return output


def with_a_softcap_that_llama_ignores():
    return tiny_model("llama", final_logit_softcapping=2.0)


def with_an_odd_head():
    torch.manual_seed(0)
    return OddHead(tiny_config("llama", initializer_range=0.2))


def with_logits_multiplied():
    return tiny_model("hyperclovax", logits_scaling=0.3)


def chunks_are_exact(make):
    config, stock = config_of(2), make().train()
    model, (batch, calls) = enabled_copy(stock, config, chunked_loss=True), references.left_padded()
    batch["labels"][:, 10:] = -100  # one rank has none
    assert_same(sharded_loss_and_gradient(model, batch, config, "contiguous"), stock_loss_and_gradient(stock, calls))
    local, widths = hf.shard_batch({"input_ids": text(2, 19)}, config), []
    entropy = PerToken(lambda logits, rows: widths.append(len(logits)) or logits.logsumexp(-1))
    found = local["sp_plan"].gather(model(**local, per_token=entropy).logits)
    assert_same([found], [stock(text(2, 19)).logits.logsumexp(-1)])
    assert max(widths) == 5


@pytest.mark.parametrize("make", [with_logits_multiplied, with_a_softcap_that_llama_ignores, with_an_odd_head])
def test_chunks_go_through_the_models_own_head(pair, make):
    pair.run(chunks_are_exact, make)


class Weighted(LlamaForCausalLM):
    """With an input of its own, and a bare tensor as its output."""

    def forward(self, weights, labels, shift_labels, num_items_in_batch, **arguments):
        logits = super().forward(**arguments, use_cache=False, return_dict=True).logits
        losses = nn.functional.cross_entropy(logits.mT, shift_labels, reduction="none")
        return (losses * weights).sum() / num_items_in_batch


def own_loss_is_exact():
    torch.manual_seed(0)
    config, stock = config_of(2), Weighted(tiny_config("llama", initializer_range=0.2))
    batch = references.plain()[0] | {"weights": torch.rand(2, 19), "shift_labels": text(2, 19, seed=1)}
    model, local = enabled_copy(stock, config), hf.shard_batch(batch, config)
    assert_same([config.all_reduce(model(**local).detach())], [stock(**batch, num_items_in_batch=38)])
    with pytest.raises(ValueError, match="is given weights"):
        model(**local, chunked_loss=True)


def test_a_forward_with_a_loss_of_its_own(pair):
    pair.run(own_loss_is_exact)


def test_a_loss_function_that_is_set_after_the_first_call():
    config, stock, (batch, _) = ra.SPConfig(), tiny_model("llama").eval(), references.plain()
    model, plain = enabled_copy(stock, config), stock.loss_function
    model(**hf.shard_batch(batch, config))
    stock.loss_function = model.loss_function = lambda *args, **kwargs: 2 * plain(*args, **kwargs)
    assert_same([model(**hf.shard_batch(batch, config)).loss], [stock(**batch).loss])
    with pytest.raises(ValueError, match="ignore_index"):
        model(**hf.shard_batch(batch, config), ignore_index=0)


def test_a_softcap_that_changes_after_the_first_call():
    config, stock, (batch, calls) = ra.SPConfig(), tiny_model("gemma3_text").eval(), references.plain()
    model = enabled_copy(stock, config, chunked_loss=True)
    for softcap in (None, 1.5):
        stock.config.final_logit_softcapping = model.config.final_logit_softcapping = softcap
        assert_same(sharded_loss_and_gradient(model, batch, config), stock_loss_and_gradient(stock, calls))
