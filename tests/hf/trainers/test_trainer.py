"""SPTrainer on four ranks against the stock Trainer on one process. SGD shows a gradient that is off by a factor."""

import os
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    LlamaForSequenceClassification,
    LlamaForTokenClassification,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf.models import VOCABULARY, make_model, relative_error, tokens
from tests.support.ranks import config_of
from tests.support.sweeps import only

pytest.importorskip("accelerate")

FIELDS = TrainingArguments.__dataclass_fields__
CHECKPOINTING = "activation_checkpointing" if "activation_checkpointing" in FIELDS else "gradient_checkpointing"
FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}
SAMPLES = [{"input_ids": tokens(6 + index % 7, seed=index)} for index in range(12)]
EVEN_SAMPLES = [{"input_ids": tokens(8, seed=index)} for index in range(7)]


def collate(samples):
    """Rows of unequal length, so replicas and micro-batches have unequal label counts."""
    labels = pad_sequence([torch.as_tensor(sample["input_ids"]) for sample in samples], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def squared_loss(outputs, labels, num_items_in_batch):
    picked = outputs.logits[:, :-1].gather(2, labels[:, 1:, None].clamp(min=0))[..., 0]
    return (picked - 1)[labels[:, 1:] != -100].square().sum() / num_items_in_batch


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def make_data(kind):
    if kind == "hub stream":
        import datasets

        rows = [{"input_ids": sample["input_ids"].tolist()} for sample in SAMPLES]
        return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=3)
    return Stream(SAMPLES) if kind == "stream" else SAMPLES


def make_trainer(
    folder, config, rows, *, lora=False, data="list", extra=None, trainer_class=None, model=None, layers=2, **arguments
):
    """`rows` at a time over all replicas; the stock Trainer if there is no config."""
    model = model or make_model(tie_word_embeddings=True, num_hidden_layers=layers)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))
    replicas = 1 if config is None or not dist.is_initialized() else dist.get_world_size() // config.size
    defaults = {
        "per_device_train_batch_size": rows // replicas,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,  # the second step has one micro-batch, and the third is in the next epoch
        "max_grad_norm": 3.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "include_num_input_tokens_seen": "non_padding",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    sgd = (torch.optim.SGD, {"lr": 0.1, "momentum": 0.5})  # with some state for a resume to restore
    options = {"train_dataset": make_data(data), "data_collator": collate, "optimizer_cls_and_kwargs": sgd}
    options |= extra or {}
    args = TrainingArguments(str(folder), **defaults | arguments)
    if config is None:
        trainer = (trainer_class or Trainer)(model, args, **options)
    else:
        trainer = (trainer_class or hf.SPTrainer)(model, args, **options, sp_config=config, layout="zigzag")
    trainer.remove_callback(PrinterCallback)
    return trainer


def train(folder, degrees, options, resume=None):
    trainer = make_trainer(folder, degrees and config_of(*degrees), 4, **options)
    trainer.train(resume)
    if options.get("fsdp"):
        assert all(hasattr(parameter, "device_mesh") for parameter in trainer.model.parameters())
    trainer.save_model()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [[entry[name] for entry in steps] for name in ("loss", "grad_norm", "num_input_tokens_seen")]


def saved_weights(folder):
    [file] = folder.glob("*.safetensors")
    return {name: weight for name, weight in sorted(load_file(file).items()) if name != "lm_head.weight"}


def assert_same_run(curves, folder, expected_curves, expected_folder, tolerance=1e-5):
    for rank_curves in curves:
        np.testing.assert_allclose(rank_curves, expected_curves, rtol=tolerance)
    weights, expected = saved_weights(folder), saved_weights(expected_folder)
    assert weights.keys() == expected.keys()
    assert max(relative_error(weights[name], expected[name]) for name in expected) <= tolerance


RUNS = {
    "2 replicas of 2": ((2, 1), {}, {}),
    "hybrid, checkpointing": ((2, 2), {CHECKPOINTING: True}, {}),
    "fsdp2": ((2, 1), {}, FSDP),
    "lora": ((1, 2), {"lora": True}, {}),
    "lora, fsdp2": ((2, 1), {"lora": True}, FSDP),
    "stream": ((2, 1), {"data": "stream", "layers": 1}, {}),
    "hub stream": ((2, 1), {"data": "hub stream"}, {}),
    "label smoothing": ((2, 1), {"label_smoothing_factor": 0.2, "layers": 1}, {}),
    "compute_loss_func": ((2, 1), {"extra": {"compute_loss_func": squared_loss}, "layers": 1}, {}),
    "own token count": ((4, 1), {"average_tokens_across_devices": False, "layers": 1}, {}),
}
REPETITIONS = ("fsdp2", "lora", "hub stream")


@pytest.mark.parametrize("name", only([name for name in RUNS if name not in REPETITIONS], list(RUNS)))
def test_training_matches_one_process(ranks, tmp_path, name):
    degrees, options, sharded_only = RUNS[name]
    expected = train(tmp_path / "stock", None, options)
    curves = ranks.run(train, tmp_path / "sharded", degrees, options | sharded_only)
    assert_same_run(curves, tmp_path / "sharded", expected, tmp_path / "stock")


def test_a_forward_that_is_replaced_during_training_is_not_given_a_shard(tmp_path):
    class Replace(TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            earlier = model.forward
            model.forward = lambda **arguments: earlier(**arguments)

    with pytest.raises(ValueError, match=r"replaced after hf\.enable"):
        make_trainer(tmp_path, ra.SPConfig(), 4, extra={"callbacks": [Replace()]}).train()


@pytest.mark.sweep
def test_torch_compile(pair, tmp_path):
    expected = train(tmp_path / "stock", None, {})
    curves = pair.run(compiled_run, tmp_path / "sharded")
    assert_same_run(curves, tmp_path / "sharded", expected, tmp_path / "stock")


def compiled_run(folder):
    counters = torch._dynamo.utils.counters
    counters.clear()
    with mock.patch.dict(os.environ):
        curves = train(folder, (2, 1), {"torch_compile_backend": "eager"})
    assert counters["stats"]["calls_captured"] > 100
    return curves


def classify(folder, degrees, model_class):
    torch.manual_seed(0)
    model = model_class(make_model(pad_token_id=0, num_labels=3, classifier_dropout=0.0).config)

    def with_classes(samples):
        batch = collate(samples)
        classes = batch["labels"].where(batch["labels"] < 0, batch["labels"] % 3)
        return batch | {"labels": classes if model_class is LlamaForTokenClassification else classes[:, 0]}

    config, extra = degrees and config_of(*degrees), {"data_collator": with_classes}
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
    trainer = make_trainer(folder, config, 4, model=model, extra=extra, **arguments)
    trainer.train()
    trainer.save_model()
    predicted = trainer.predict(EVEN_SAMPLES[:6])
    return [entry["loss"] for entry in trainer.state.log_history[:3]] + [abs(predicted.predictions).sum()]


@pytest.mark.sweep
@pytest.mark.parametrize("model_class", [LlamaForSequenceClassification, LlamaForTokenClassification])
def test_two_groups_train_a_classifier_as_two_stock_processes(ranks, pair, tmp_path, model_class):
    """Not as one: Trainer multiplies by the number of processes a loss that these heads have already averaged."""
    expected, _ = pair.run(classify, tmp_path / "stock", None, model_class)
    curves = ranks.run(classify, tmp_path / "sharded", (2, 1), model_class)
    assert_same_run(curves, tmp_path / "sharded", expected, tmp_path / "stock")


@pytest.mark.parametrize("wrapper", [pytest.param({}, marks=pytest.mark.sweep), FSDP], ids=["ddp", "fsdp2"])
def test_bf16(ranks, tmp_path, wrapper):
    expected = train(tmp_path / "stock", None, {"bf16": True, "layers": 1})
    curves = ranks.run(train, tmp_path / "sharded", (2, 1), {"bf16": True, "layers": 1} | wrapper)
    assert_same_run(curves, tmp_path / "sharded", expected, tmp_path / "stock", tolerance=2e-2)


@pytest.mark.sweep
@pytest.mark.parametrize("wrapper", [{}, FSDP], ids=["ddp", "fsdp2"])
def test_resume_matches_one_process(ranks, tmp_path, wrapper):
    expected, options = train(tmp_path / "stock", None, {"layers": 1}), wrapper | {"layers": 1}
    ranks.run(train, tmp_path / "first", (2, 1), {"save_strategy": "steps", "save_steps": 1} | options)
    curves = ranks.run(train, tmp_path / "second", (2, 1), options, str(tmp_path / "first" / "checkpoint-1"))
    assert_same_run(curves, tmp_path / "second", expected, tmp_path / "stock")


def train_after_evaluating(folder, degrees, resume=None, **arguments):
    """The evaluation shards the weights before there is an optimizer. Two of four ranks get none of a lora_A."""
    adam = {"optimizer_cls_and_kwargs": (torch.optim.Adam, {"lr": 0.01, "eps": 1e-3})}
    trainer = make_trainer(folder, degrees and config_of(*degrees), 4, lora=True, extra=adam, **arguments)
    trainer.evaluate(SAMPLES[:4])
    trainer.train(resume)
    trained = (weight.detach() for weight in trainer.model.parameters() if weight.requires_grad)
    return torch.cat([(weight.full_tensor() if degrees else weight).flatten() for weight in trained])


def test_resume_with_empty_shards(ranks, tmp_path):
    pytest.importorskip("accelerate", minversion="1.16")  # earlier ones cannot evaluate under FSDP2 before training
    expected = train_after_evaluating(tmp_path / "stock", None)
    options = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    ranks.run(train_after_evaluating, tmp_path / "first", (2, 1), save_strategy="steps", save_steps=2, **options)
    checkpoint = str(tmp_path / "first" / "checkpoint-2")
    for weights in ranks.run(train_after_evaluating, tmp_path / "second", (2, 1), checkpoint, **options):
        assert relative_error(weights, expected) < 1e-5


def evaluate(folder, degrees, as_stream=False):
    extra = {"compute_metrics": lambda result: {"rows": len(result.predictions)}}
    config = degrees and config_of(*degrees)
    trainer = make_trainer(folder, config, 4, extra=extra, layers=1, per_device_eval_batch_size=2)
    samples = Stream(EVEN_SAMPLES) if as_stream else EVEN_SAMPLES
    metrics, predicted = trainer.evaluate(samples), trainer.predict(EVEN_SAMPLES[:2])
    trainer.compute_metrics = None
    return metrics, trainer.evaluate(samples)["eval_loss"], predicted.predictions, predicted.label_ids


@pytest.mark.parametrize(("degrees", "as_stream"), [((1, 1), False), ((2, 1), False), ((2, 1), True), ((2, 2), False)])
def test_evaluate_and_predict(ranks, tmp_path, degrees, as_stream):
    expected, _, expected_logits, expected_labels = evaluate(tmp_path, None)
    for metrics, chunked_loss, logits, labels in ranks.run(evaluate, tmp_path, degrees, as_stream):
        assert [metrics["eval_loss"], chunked_loss] == pytest.approx([expected["eval_loss"]] * 2, rel=1e-5)
        assert metrics["eval_rows"] == len(EVEN_SAMPLES)
        assert logits.shape == (2, 8, VOCABULARY)
        np.testing.assert_allclose(logits, expected_logits, atol=1e-4)
        np.testing.assert_array_equal(labels, expected_labels)


def random_crop(samples):
    [sample] = samples
    start = random.randrange(20) + int(torch.randint(20, ())) + np.random.randint(20)
    ids = torch.cat([sample["input_ids"][:1], sample["input_ids"][start + 1 : start + 8]])[None]
    return {"input_ids": ids, "labels": ids}


def one_epoch_in_workers(folder):
    samples = [{"input_ids": torch.cat([torch.tensor([index]), tokens(70, seed=index)])} for index in range(8)]
    extra = {"train_dataset": samples, "data_collator": random_crop}
    trainer = make_trainer(
        folder,
        config_of(2),
        2,
        extra=extra,
        layers=1,
        max_steps=-1,
        num_train_epochs=1,
        dataloader_num_workers=2,
        dataloader_multiprocessing_context="fork",
    )
    seen, step = [], trainer.training_step
    trainer.training_step = lambda model, batch, count: (
        seen.extend(batch["input_ids"].tolist()) or step(model, batch, count)
    )
    trainer.train()
    return seen


def test_a_random_collator_in_loader_workers(ranks, tmp_path):
    seen = ranks.run(one_epoch_in_workers, tmp_path)
    assert seen[0] == seen[1] and seen[2] == seen[3]
    assert sorted(row[0] for row in seen[0] + seen[2]) == list(range(8))


@pytest.mark.parametrize(
    "arguments",
    [
        {"dataloader_in_order": False},
        {"eval_use_gather_object": True},
        {"train_sampling_strategy": "batch_rebalance"},
    ],
)
def test_options_are_refused_by_name(tmp_path, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        hf.SPTrainer(make_model(), TrainingArguments(str(tmp_path), **arguments), sp_config=ra.SPConfig())


def without_use_cpu(folder):
    with pytest.raises(ValueError, match="use_cpu=True"):
        hf.SPTrainer(make_model(), TrainingArguments(str(folder)), sp_config=config_of(2))


@pytest.mark.skipif(torch.cuda.is_available(), reason="Trainer would find the GPU")
def test_a_trainer_that_does_not_see_the_ranks_is_refused(ranks, tmp_path):
    ranks.run(without_use_cpu, tmp_path)
