"""Subclasses of Trainer whose `compute_loss` calls the model itself."""

import copy
from dataclasses import dataclass
from itertools import product

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div
from transformers import LlamaForCausalLM, Trainer, TrainerCallback
from transformers.modeling_outputs import CausalLMOutputWithPast

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf.models import VOCABULARY, assert_same, gradient_of, make_model, tokens
from tests.hf.tiny import tiny_model
from tests.hf.trainers.test_trainer import EVEN_SAMPLES, FSDP, assert_same_run, make_trainer
from tests.support.ranks import config_of
from tests.support.sweeps import only

SAMPLES = [{"input_ids": tokens(20, seed=index)} for index in range(12)]


def models_loss(self, model, inputs):
    return model(**inputs).loss


def loss_and_logits(self, model, inputs):
    outputs = model(**inputs)
    with torch.no_grad():
        self.accuracy = (outputs.logits.argmax(-1) == inputs["labels"]).float().mean()
    return outputs["loss"] + 0.1 * outputs[1].logsumexp(-1).square().mean()


def logits_alone(self, model, inputs):
    (logits,) = model(inputs["input_ids"], inputs["attention_mask"], return_dict=False)
    return cross_entropy(logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:])


def last_logits(self, model, inputs):
    logits = model(inputs["input_ids"], logits_to_keep=4).logits
    return cross_entropy(logits[:, :-1].transpose(1, 2), inputs["labels"][:, -3:])


def hidden_states(self, model, inputs):
    outputs = model(**inputs, output_hidden_states=True)
    return outputs.loss + outputs.hidden_states[1].diff(dim=1).square().mean()


def with_token_logprobs(self, model, inputs):
    if isinstance(self, hf.SPTrainer):
        return hf.token_logprobs(model, inputs).square().mean()
    losses = cross_entropy(model(**inputs).logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:], reduction="none")
    return losses.square().sum() / inputs["labels"].numel()


def distilled(self, model, inputs):
    with torch.no_grad():
        wanted = self.teacher.lm_head(self.teacher.model(inputs["input_ids"]).last_hidden_state)
    return kl_div(model(inputs["input_ids"]).logits.log_softmax(-1), wanted.softmax(-1), reduction="batchmean")


class OwnLoss(Trainer):
    def __init__(self, *args, loss, **kwargs):
        super().__init__(*args, **kwargs)
        self.loss, self.model_accepts_loss_kwargs = loss, False
        self.teacher = make_model(initializer_range=0.1)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = self.loss(self, model, inputs)
        return (loss, {}) if return_outputs else loss


def train(folder, degrees, loss, **arguments):
    config = degrees and config_of(*degrees)
    trainer_class = hf.sequence_parallel(OwnLoss) if config else OwnLoss
    extra = {"loss": loss, "train_dataset": SAMPLES}
    trainer = make_trainer(folder, config, 4, trainer_class=trainer_class, extra=extra, **arguments)
    widths, gathered = [], []
    for model in (trainer.model, hf.enable(trainer.teacher, config) if config else trainer.teacher):
        model.get_decoder().layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    with pytest.MonkeyPatch.context() as patch:
        gather = ra.SequencePlan.gather
        patch.setattr(ra.SequencePlan, "gather", lambda *args, **kw: gathered.append(args[1]) or gather(*args, **kw))
        trainer.train()
    trainer.save_model()
    if config:
        assert max(widths) == 20 // config.size
        reads_logits = loss in (loss_and_logits, logits_alone, distilled)
        assert any(each.shape[-1] == VOCABULARY for each in gathered) == reads_logits
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    losses = [[entry[name] for entry in steps] for name in ("loss", "grad_norm")]
    return [*losses, [trainer.evaluate(SAMPLES[:8])["eval_loss"]] * len(steps)]


LOSSES = (models_loss, loss_and_logits, logits_alone, last_logits, hidden_states, with_token_logprobs, distilled)
QUICK = [(models_loss, {}, 1), (loss_and_logits, {"layers": 1}, 2)]


@pytest.mark.parametrize(("loss", "options", "replicas"), only(QUICK, [*QUICK, *product(LOSSES, ({}, FSDP), [2])]))
def test_it_is_sharded_and_exact(pair, ranks, tmp_path, loss, options, replicas):
    expected = train(tmp_path / "stock", None, loss, layers=options.get("layers", 2))
    curves = (ranks if replicas == 2 else pair).run(train, tmp_path / "sharded", (2, 1), loss, **options)
    assert_same_run(curves, tmp_path / "sharded", expected, tmp_path / "stock")


@pytest.mark.sweep
@pytest.mark.parametrize("options", [FSDP, {"lora": True}], ids=["fsdp2", "lora"])
def test_mixed_precision_wrappers_gather_no_logits(ranks, tmp_path, options):
    ranks.run(train, tmp_path, (2, 1), models_loss, bf16=True, **options)


class SampleOnRankZero(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if args.process_index == 0:
            stock = hf.disable(copy.deepcopy(model))
            assert torch.equal(*(each.generate(tokens(1, 5), max_new_tokens=3) for each in (model, stock)))
            torch.testing.assert_close(*(each(tokens(1, 5)).logits for each in (model, stock)))


def train_with_callback(folder):
    trainer = make_trainer(folder, config_of(2), 4, extra={"callbacks": [SampleOnRankZero()]}, max_steps=1)
    trainer.train()
    return trainer.accelerator.num_processes


def test_between_steps_the_model_and_the_accelerator_are_stock(ranks, tmp_path):
    assert ranks.run(train_with_callback, tmp_path) == [4] * 4


def test_a_call_that_needs_the_whole_sequence_says_so(tmp_path):
    def with_cache(self, model, inputs):
        outputs = model(**inputs, use_cache=True)
        assert model.generate(inputs["input_ids"], num_beams=2, max_new_tokens=2).shape[1] == 10
        return outputs.loss

    trainer_class, batch = hf.sequence_parallel(OwnLoss), {name: tokens(1, 8) for name in ("input_ids", "labels")}
    trainer = make_trainer(tmp_path, ra.SPConfig(), 4, trainer_class=trainer_class, extra={"loss": with_cache})
    with pytest.warns(UserWarning, match="key-value cache is not sharded"):
        loss = trainer.compute_loss(trainer.model, batch)
    assert loss.item() == pytest.approx(make_model(tie_word_embeddings=True)(**batch).loss.item())


def assert_same_step(folder, model, loss, batch):
    results = []
    for config, trainer_class in ((None, OwnLoss), (config_of(2), hf.sequence_parallel(OwnLoss))):
        own = copy.deepcopy(model)
        trainer = make_trainer(folder, config, 2, trainer_class=trainer_class, model=own, extra={"loss": loss})
        (value := trainer.compute_loss(own, batch)).backward()
        results.append(
            (value.detach(), gradient_of(own) if config is None else config.all_reduce(gradient_of(own)) / 2)
        )
    assert_same(*reversed(results))


def kept_logits(self, model, inputs):
    return model(**inputs | {"labels": None}, logits_to_keep=4).logits.square().mean()


def all_logits(self, model, inputs):
    return model(**inputs | {"labels": None}).logits.square().mean()


def hidden_states_alone(self, model, inputs):
    return hidden_states(self, model, inputs | {"labels": inputs["labels"].where(inputs["attention_mask"] == 1, -100)})


def losses_over_padding(folder):
    mask = (torch.arange(10) < torch.tensor([[10], [7]])).long()
    ids = tokens(2, 10)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids}
    assert_same_step(folder, make_model(), logits_alone, batch | {"labels": ids.masked_fill(mask == 0, -100)})
    assert_same_step(folder, make_model(), logits_alone, batch | {"attention_mask": mask.flip(1)})
    for loss in (logits_alone, kept_logits, hidden_states_alone):
        assert_same_step(folder, make_model(), loss, batch)
    holes = batch | {"attention_mask": mask.index_fill(1, torch.tensor([2, 3]), 0)}
    for kind in ("llama", "gemma3_text", "qwen3_5_text", "mixtral", "opt"):
        assert_same_step(folder, tiny_model(kind), all_logits, holes)

    two_documents = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6]] * 2)}
    for kind, changes in (("llama", two_documents), ("llama4_text", {})):
        assert_same_step(folder, tiny_model(kind), all_logits, batch | changes)


def test_a_loss_over_padding_is_exact(pair, tmp_path):
    pair.run(losses_over_padding, tmp_path)


def eager_queries_that_see_no_key(folder):
    """Stock gives them the mean of all values, later ones too, unless the model has sinks."""

    def padded(left, right):
        mask = (torch.arange(12) >= torch.tensor([[left], [0]])) & (
            torch.arange(12) < torch.tensor([[12], [12 - right]])
        )
        return {"input_ids": tokens(2, 12), "attention_mask": mask.long()}

    llama, windowed = (tiny_model(kind, attention="eager") for kind in ("llama", "gemma2"))  # a window of 5
    for model, batch in ((llama, padded(0, 5)), (windowed, padded(0, 4)), (make_model("gpt_oss"), padded(3, 5))):
        assert_same_step(folder, model, all_logits, batch)
    for model, batch in ((llama, padded(1, 0)), (windowed, padded(0, 5))):
        assert_same_step(folder, model, all_logits, batch)


def test_under_eager_attention_a_loss_over_padding_is_exact(pair, tmp_path):
    pair.run(eager_queries_that_see_no_key, tmp_path)


class CountsRealTokens(LlamaForCausalLM):
    at_padding = None  # the position before it

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **arguments):
        if position_ids is None:
            position_ids = attention_mask.cumsum(1) - 1
            if self.at_padding is not None:
                position_ids = position_ids.masked_fill(attention_mask == 0, self.at_padding)
        return super().forward(input_ids, attention_mask, position_ids, **arguments)


def padding_with_positions_of_its_own(folder):
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0, 0, 0]])
    batch = {"input_ids": tokens(2, 9), "attention_mask": mask}
    assert_same_step(folder, tiny_model("opt"), all_logits, batch)
    torch.manual_seed(0)
    model = CountsRealTokens(make_model().config)
    assert_same_step(folder, model, all_logits, batch)
    model.at_padding = 1
    assert_same_step(folder, model, all_logits, batch)


def test_a_model_that_numbers_only_real_tokens_keeps_its_position_for_padding(pair, tmp_path):
    pair.run(padding_with_positions_of_its_own, tmp_path)


@dataclass
class OutputWithValues(CausalLMOutputWithPast):
    values_by_token: torch.Tensor | None = None
    mean_value: torch.Tensor | None = None


class WithValues(LlamaForCausalLM):
    def forward(self, input_ids=None, **arguments):
        output = super().forward(input_ids=input_ids, **arguments)
        return OutputWithValues(**output, values_by_token=output.logits[..., 0], mean_value=output.logits.mean())


def own_fields(folder):
    torch.manual_seed(0)
    model, batch = WithValues(make_model().config), {"input_ids": tokens(2, 9)}

    def loss(_, model, inputs):
        outputs = model(**inputs)
        return outputs.values_by_token.square().mean() + outputs.mean_value

    assert_same_step(folder, model, loss, batch)


def test_a_models_own_fields_are_whole(pair, tmp_path):
    pair.run(own_fields, tmp_path)


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="subclass"):
        hf.sequence_parallel(dict)
    with pytest.raises(TypeError, match="sp_config"):
        hf.sequence_parallel(OwnLoss)(make_model(), loss=models_loss, train_dataset=EVEN_SAMPLES)
    with pytest.raises(TypeError, match=r"from hf.sequence_parallel\(OwnLoss\)"):
        type("Both", (hf.SPTrainer, OwnLoss), {})
    assert hf.sequence_parallel(hf.sequence_parallel(Trainer)) is hf.SPTrainer
