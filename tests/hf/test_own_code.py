"""The user's own forwards, layers and hooks in a plain loop: exact, or an error that names the cause."""

from dataclasses import dataclass
from types import MethodType

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, pad
from transformers import AutoConfig, LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf import references
from tests.hf.models import assert_same, gradient_of, make_model
from tests.hf.references import enabled_copy, sharded_loss_and_gradient, text
from tests.hf.test_guard import Extra
from tests.hf.tiny import tiny_config, tiny_model
from tests.support.ranks import config_of

ALONE = ra.SPConfig()


def stock_result(stock, batch):
    stock.zero_grad()
    (loss := stock(**batch).loss).backward()
    return loss.detach(), gradient_of(stock)


def step(model, length=19, config=ALONE, **options):
    batch = {"input_ids": text(2, length), "labels": text(2, length)}
    return model(**hf.shard_batch(batch, config), **options)


def subclass(model_class):
    torch.manual_seed(0)
    return model_class(tiny_config("llama", initializer_range=0.2))


# Forwards


class StaysClose(LlamaForCausalLM):
    """Its penalty starts at 0."""

    start = None

    def forward(self, **arguments):
        output = super().forward(**arguments)
        self.start = self.lm_head.weight.detach().clone() if self.start is None else self.start
        output.loss += (self.lm_head.weight - self.start).square().sum()
        return output


class TwoAhead(LlamaForCausalLM):
    """It takes no other keyword, and a second head predicts the token after next."""

    def __init__(self, config):
        super().__init__(config)
        self.second_head = nn.Linear(config.hidden_size, config.vocab_size)

    def forward(self, input_ids, labels, attention_mask=None):
        output = super().forward(input_ids, attention_mask, labels=labels, output_hidden_states=True)
        second = cross_entropy(self.second_head(output.hidden_states[1][:, :-2]).mT, labels[:, 2:])
        return CausalLMOutputWithPast(loss=output.loss + second, logits=output.logits)


class ShiftsLabels(LlamaForCausalLM):
    def forward(self, labels=None, shift_labels=None, **arguments):
        return super().forward(labels=labels if labels is None else pad(labels[:, 1:], (0, 1), value=-100), **arguments)


@dataclass
class OutputWithMean(CausalLMOutputWithPast):
    aux_loss: torch.Tensor | None = None


class Pools(LlamaForCausalLM):
    def forward(self, **arguments):
        output = super().forward(**arguments)
        return OutputWithMean(**output, aux_loss=output.logits.square().mean())


def own_losses_run_themselves():
    config, batch = config_of(2), references.left_padded()[0]
    for model_class in (StaysClose, TwoAhead, ShiftsLabels):
        stock = subclass(model_class)
        model = enabled_copy(stock, config)
        for _ in range(2):
            assert_same(sharded_loss_and_gradient(model, batch, config), stock_result(stock, batch))
            for twin in (stock, model):
                twin.lm_head.weight.data += 0.01
        assert hf.verify(model, batch)
    halved = model(**hf.shard_batch(batch, config, num_items_in_batch=2 * hf.count_targets(batch))).loss
    assert_same([config.all_reduce(halved.detach())], [stock(**batch).loss / 2])

    stock = subclass(Pools)
    model, local = enabled_copy(stock, config), hf.shard_batch(batch, config)
    found, expected = model(**local), stock(**batch)
    for output in (found, expected):
        (output.loss + output.aux_loss).backward()
    assert_same(
        (found.aux_loss, local["sp_plan"].gather(found.logits), config.all_reduce(gradient_of(model))),
        (expected.aux_loss, expected.logits, gradient_of(stock)),
    )


def test_a_forward_with_its_own_loss_terms_and_pooled_fields_is_exact(pair):
    pair.run(own_losses_run_themselves)


@pytest.mark.parametrize(
    ("model_class", "cause"),
    [(StaysClose, "its forward fails on a shard"), (ShiftsLabels, "its loss is more"), (Pools, "aux_loss")],
)
def test_the_chunked_loss_never_takes_the_place_of_the_users_own(model_class, cause):
    with pytest.raises(ValueError, match=f"{cause}.* chunked_loss=False"):
        step(hf.enable(subclass(model_class), ALONE, chunked_loss=True))


def test_a_forward_that_names_no_positions_generates_from_padded_prompts():
    class PassesOn(LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, **arguments):
            return super().forward(input_ids, attention_mask, **arguments)

    stock, options = subclass(PassesOn).eval(), references.prompt() | references.GREEDY
    found = hf.generate(enabled_copy(stock, ALONE), **options)
    assert references.generation_error(found, stock.generate(**options)) <= 5e-5


def test_a_term_that_is_switched_on_later_is_seen_at_that_call():
    class Late(LlamaForCausalLM):
        factor = None

        def forward(self, **arguments):
            output = super().forward(**arguments)
            if self.factor and output.loss is not None:
                output.loss *= self.factor
            return output

    model = hf.enable(subclass(Late), ALONE, chunked_loss=True)
    assert_same([step(model).loss for _ in range(2)], [model(**references.plain()[0]).loss] * 2)
    model.factor = 2.0
    with pytest.raises(ValueError, match="its loss is more"):
        step(model)


def test_a_forward_that_takes_a_shard_from_a_hook_is_refused():
    class ReadsHook(LlamaForCausalLM):
        def forward(self, **arguments):
            seen = []
            with self.model.layers[0].register_forward_hook(lambda module, args, output: seen.append(output)):
                output = super().forward(**arguments)
            output.loss = output.loss + seen[-1].square().mean()
            return output

    with pytest.raises(ValueError, match="activations from inside the layers"):
        step(hf.enable(subclass(ReadsHook), ALONE))


def written_for_shards():
    class Shares(LlamaForCausalLM):
        def forward(self, sp_plan, labels, shift_labels, num_items_in_batch, **arguments):
            logits = super().forward(**arguments, sp_plan=sp_plan).logits
            assert logits.shape[1] == sp_plan.local_len
            loss = cross_entropy(logits.mT, shift_labels, reduction="sum") / num_items_in_batch
            return CausalLMOutputWithPast(loss=loss, logits=logits)

    config, batch = config_of(2), references.plain()[0]
    found = sharded_loss_and_gradient(hf.enable(subclass(Shares), config), batch, config)
    assert_same(found, stock_result(subclass(LlamaForCausalLM), batch))


def test_a_forward_that_names_sp_plan_gets_the_shard(pair):
    pair.run(written_for_shards)


class Speech(nn.Module):
    """The sound goes in front of the text."""

    def __init__(self):
        super().__init__()
        sizes = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}
        self.encoder = WhisperEncoder(AutoConfig.for_model("whisper", num_mel_bins=4, max_source_positions=5, **sizes))
        self.llm = make_model()

    def forward(self, input_ids, input_features, labels):
        parts = self.encoder(input_features).last_hidden_state, self.llm.get_input_embeddings()(input_ids)
        return self.llm(inputs_embeds=torch.cat(parts, 1), labels=pad(labels, (5, 0), value=-100))


def speech_is_exact():
    torch.manual_seed(0)
    config, stock = config_of(2), Speech()
    batch, widths = references.plain()[0] | {"input_features": torch.randn(2, 4, 10)}, []
    for chunked_loss in (False, True):
        model = enabled_copy(stock, config, chunked_loss=chunked_loss)
        model.llm.model.norm.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
        assert_same(sharded_loss_and_gradient(model, batch, config), stock_result(stock, batch))
    assert widths == [12, 12]
    assert hf.verify(model, batch)
    assert "forward" not in vars(hf.disable(model))


def test_a_module_that_holds_whispers_encoder_and_then_a_llama(pair):
    pair.run(speech_is_exact)


def test_the_models_forward_is_replaced_after_enable():
    model = hf.enable(tiny_model("llama"), ALONE)
    expected, earlier = step(model).loss, model.forward

    def doubled(**arguments):
        return CausalLMOutputWithPast(loss=2 * earlier(**arguments).loss)

    model.forward = doubled
    with pytest.raises(ValueError, match=r"replaced after hf\.enable"):
        step(model)
    assert_same([step(hf.enable(model, ALONE)).loss], [2 * expected])


# Hooks


def hooks_on_the_head():
    config, batch = config_of(2), references.left_padded()[0]
    for register, hook in (
        ("register_forward_hook", lambda module, args, logits: logits.tanh()),
        ("register_full_backward_hook", lambda module, inputs, outputs: (inputs[0] * 0.1,)),
    ):
        stock = tiny_model("llama")
        model = enabled_copy(stock, config, chunked_loss=True)
        sharded_loss_and_gradient(model, batch, config)
        for twin in (stock, model):
            getattr(twin.lm_head, register)(hook)
        assert_same(sharded_loss_and_gradient(model, batch, config), stock_result(stock, batch))


def test_hooks_on_the_head_are_honoured_under_the_chunked_loss(pair):
    pair.run(hooks_on_the_head)


def steer_the_last_token(module, args, output):
    output[:, -1] += 1


def clip_by_norm(module, inputs, outputs):
    return (inputs[0] / inputs[0].norm().clamp(min=1),)


LATER = {
    "token's place": lambda mlp: mlp.register_forward_hook(steer_the_last_token),
    "mixes tokens": lambda mlp: setattr(mlp, "forward", MethodType(lambda self, x: x.cumsum(1), mlp)),
    "mixes the gradients": lambda mlp: mlp.register_full_backward_hook(clip_by_norm),
}


@pytest.mark.parametrize("cause", LATER)
def test_a_hook_or_forward_that_is_set_after_the_first_call(cause):
    model = hf.enable(tiny_model("llama"), ALONE)
    step(model)
    LATER[cause](model.model.layers[0].mlp)
    with pytest.raises(ValueError, match=rf"layers\.0\.mlp .*{cause}"):
        step(model)


def hooks_and_lengths_that_differ_under_fsdp():
    config, stock, rank = config_of(2), tiny_model("llama"), torch.distributed.get_rank()
    model, seen = enabled_copy(stock, config), []
    for module in (*model.model.layers, model):
        fully_shard(module)
    for length in (8, 8, 8 + 2 * (rank // 2)):
        loss = step(model, length, config).loss
        loss.backward()
        if rank == 0:
            model.model.norm.register_forward_hook(lambda module, args, output: seen.append(output.shape[1]))
    assert_same([config.all_reduce(loss.detach())], [stock(text(2, length), labels=text(2, length)).loss])
    assert seen == [4] * 3 * (rank == 0)


def test_under_fsdp_all_ranks_probe_if_one_must(ranks):
    ranks.run(hooks_and_lengths_that_differ_under_fsdp)


# Layers


class Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, loss):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


def with_capacity(layer, hidden):
    chosen = nn.functional.one_hot(hidden[..., :2].argmax(-1), 2)
    is_kept = (chosen.cumsum(1) * chosen).sum(-1, keepdim=True) <= 3
    return nn.functional.dropout(hidden * is_kept, 0.1) if layer.training else hidden


def with_delayed_scale(layer, hidden):
    scale, layer.scale = getattr(layer, "scale", 1.0), hidden.detach().abs().max()
    return (hidden / scale * 8).round() * scale / 8


def with_running_maximum(layer, hidden):
    layer.state.copy_(layer.state.maximum(hidden.detach().abs().max()))
    return hidden


def with_kept_loss(layer, hidden):
    layer.balance = hidden.mean((0, 1)).square().sum()
    return hidden


def counting(layer, hidden):
    layer.state += (hidden[..., 0] > 0).sum()
    return hidden


FAULTS = {
    "token's place": with_capacity,
    "attaches a loss": lambda layer, hidden: Attach.apply(hidden, hidden.mean((0, 1)).square().sum()),
    "keeps a term of the loss in balance": with_kept_loss,
    "keeps scale .* from the call before": with_delayed_scale,
    "buffer state .* keeps a statistic": with_running_maximum,
    "on 19 tokens, .* mixes tokens": lambda layer, hidden: hidden.roll(1, 1) if hidden.shape[1] > 16 else hidden,
    "gives NaN": lambda layer, hidden: hidden * torch.nan,
}


def with_layer(function):
    model = tiny_model("llama").train()
    model.model.layers[1].mlp = extra = Extra(model.model.layers[1].mlp, function, 1.0)
    extra.register_buffer("state", torch.zeros(()))
    return model


def layers_are_refused():
    for cause, function in FAULTS.items():
        model = hf.enable(with_layer(function), config_of(2))
        if "19" in cause:
            step(model, 16, config_of(2))
        with pytest.raises(ValueError, match=cause):
            step(model, 19, config_of(2))
    for function in (with_capacity, FAULTS["attaches a loss"]):
        assert not hf.verify(hf.enable(with_layer(function), config_of(2)), references.plain()[0])


def test_a_layer_whose_tokens_meet_in_training_in_its_state_or_when_long_is_named(pair):
    pair.run(layers_are_refused)


def counts_are_shares():
    config, stock = config_of(2), with_layer(counting)
    model = enabled_copy(stock, config)
    step(model, 20, config)
    stock(text(2, 20))
    assert config.all_reduce(model.model.layers[1].mlp.state.clone()) == stock.model.layers[1].mlp.state
    with pytest.raises(ValueError, match=r"buffer state .* would count the filler .* multiple of 2"):
        step(model, 19, config)


def test_a_buffer_that_counts_tokens_never_counts_filler(pair):
    pair.run(counts_are_shares)
