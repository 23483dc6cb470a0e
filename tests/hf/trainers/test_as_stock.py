"""Ordinary jobs against the stock trainer in one process, also where that is odd."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import (
    LlamaForSequenceClassification,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
)

from ringattn_nn import hf
from tests.hf import test_images
from tests.hf.models import make_model, relative_error, tokens
from tests.hf.trainers.runs import CHECKPOINTING, FSDP, Run, assert_same, save_model, weights_of
from tests.hf.trainers.test_trainer import SAMPLES, collate, make_trainer
from tests.support.ranks import config_of
from tests.support.sweeps import only

llava = partial(test_images.model_of, "llava")


def evaluation(folder, degrees, trainer_class, rows, generates):
    seen = []
    arguments = {"per_device_eval_batch_size": 2, "predict_with_generate": generates, "generation_max_length": 14}
    args = Seq2SeqTrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **arguments)
    options = {"data_collator": collate, "compute_metrics": lambda result: seen.append(result) or {}}
    if degrees:
        trainer_class, options["sp_config"] = hf.sequence_parallel(trainer_class), config_of(*degrees)
    loss = trainer_class(make_model(pad_token_id=0), args, **options).evaluate(SAMPLES[:rows])["eval_loss"]
    return loss, seen[0].predictions, seen[0].label_ids


@pytest.mark.parametrize(
    ("trainer_class", "rows", "generates"),
    [(Seq2SeqTrainer, 5, False), (Seq2SeqTrainer, 7, True), (Trainer, 5, False), (Trainer, 1, False)],
)
def test_two_groups_evaluate_the_batches_of_one_process(ranks, tmp_path, trainer_class, rows, generates):
    loss, predictions, labels = evaluation(tmp_path, None, trainer_class, rows, generates)
    for found in ranks.run(evaluation, tmp_path, (2, 1), trainer_class, rows, generates):
        assert found[0] == pytest.approx(loss, rel=1e-5)
        np.testing.assert_array_equal(found[2], labels)
        real = labels[:, : predictions.shape[1]] >= 0  # past them, a batch is padded to the width of its round
        np.testing.assert_allclose(found[1][real], predictions[real], atol=1e-4)


def ending_with_the_pad_token(samples):
    """The mask hides the end token, which has a label."""
    batch = collate([{"input_ids": torch.cat([sample["input_ids"].clamp(min=1), tokens(1) * 0])} for sample in samples])
    return batch | {"attention_mask": (batch["input_ids"] != 0).long()}


def padded_on_the_left(samples):
    return {name: tensor.flip(1) for name, tensor in collate(samples).items()}


def with_classes(samples):
    return (batch := collate(samples)) | {"labels": batch["labels"][:, 0] % 3}


def without_image_tokens(samples):
    return collate([{"input_ids": sample["input_ids"] % 50 + 6} for sample in samples])


def classifier():
    config = make_model(pad_token_id=0, num_labels=3).config
    return LlamaForSequenceClassification(config)


NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
JOBS = {
    "the pad token is the end token": (make_model, ending_with_the_pad_token, {}),
    "padding on the left": (make_model, padded_on_the_left, {}),
    "a classifier, accumulation 4": (classifier, with_classes, {"gradient_accumulation_steps": 4}),
    "GPT-2": (partial(make_model, "gpt2", **NO_DROPOUT), collate, {}),
    "LLaVA, smoothed": (llava, without_image_tokens, {"label_smoothing_factor": 0.1}),
}


def train_and_predict(folder, degrees, name):
    model, collator, arguments = JOBS[name]
    config, extra = degrees and config_of(*degrees), {"data_collator": collator}
    trainer = make_trainer(folder, config, 2, model=model(), extra=extra, **arguments)
    start = weights_of(trainer.model)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history[:3]]
    predictions = trainer.predict(SAMPLES[:4]).predictions
    logits = predictions[0] if isinstance(predictions, tuple) else predictions
    return losses, weights_of(trainer.model) - start, torch.from_numpy(logits)


@pytest.mark.parametrize("name", only(list(JOBS)[:1], list(JOBS)))
def test_losses_weights_and_predictions_at_padding(pair, tmp_path, name):
    losses, update, logits = train_and_predict(tmp_path, None, name)
    for found in pair.run(train_and_predict, tmp_path, (2, 1), name):
        assert found[0] == pytest.approx(losses, rel=1e-5)
        assert relative_error(found[1], update) < 1e-4 and relative_error(found[2], logits) < 1e-4


def test_gemma_3_trains_on_rows_of_text_with_activation_checkpointing(pair, tmp_path):
    run = Run("SFT", {CHECKPOINTING: True}, evaluates=False)
    source = save_model(tmp_path / "model")
    test_images.model_of("gemma3").save_pretrained(source)
    assert_same(pair.run(run, source, tmp_path / "out", (2, 1)), run(source, tmp_path / "out"), 2)


def with_some_images(samples):
    """Every row has 21 tokens, and an image if its sample says so."""
    pictured = test_images.batch_of("llava")
    rows = [pictured["input_ids"][0] if sample["image"] else tokens(21) % 50 + 10 for sample in samples]
    images = [pictured["pixel_values"][0] for sample in samples if sample["image"]]
    batch = {"input_ids": torch.stack(rows), "labels": torch.stack(rows)}
    return batch | ({"pixel_values": torch.stack(images)} if images else {})


def update_with_images(folder, degrees, **arguments):
    """Momentum would move a tower that got zeros for want of a gradient. Each step is two rounds of two rows."""
    samples = [{"image": has_image} for has_image in (0, 1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 1)]
    extra = {"train_dataset": samples, "data_collator": with_some_images}
    arguments |= {"remove_unused_columns": False, "train_sampling_strategy": "sequential", "max_grad_norm": 0}
    trainer = make_trainer(folder, degrees and config_of(*degrees), 2, model=llava(), extra=extra, **arguments)
    start = weights_of(trainer.model)
    trainer.train()
    return weights_of(trainer.model) - start


@pytest.mark.parametrize("wrapper", [FSDP, pytest.param({}, marks=pytest.mark.sweep)], ids=["fsdp2", "ddp"])
def test_an_image_in_one_groups_batch_alone(ranks, tmp_path, wrapper):
    expected = update_with_images(tmp_path, None)
    for update in ranks.run(update_with_images, tmp_path, (2, 1), **wrapper):
        assert relative_error(update, expected) < 1e-4


def with_a_wrapped_tower(folder):
    wrapping = {"version": 2, "transformer_layer_cls_to_wrap": ["CLIPEncoderLayer"]}
    with pytest.raises(ValueError, match=r"hold different media.*pixel_values"):
        update_with_images(folder, (2, 1), fsdp=True, fsdp_config=wrapping)


def test_a_tower_that_is_wrapped_apart_needs_media_in_every_group(ranks, tmp_path):
    ranks.run(with_a_wrapped_tower, tmp_path)
