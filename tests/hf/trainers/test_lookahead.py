"""The next batch is planned during the backward pass of the one before."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils.data import DataLoader

import ringattn_nn as ra
from ringattn_nn import hf, upstream
from ringattn_nn.attention import plan_state
from tests.hf.models import make_model, tokens
from tests.hf.trainers.test_trainer import make_trainer
from tests.support.ranks import config_of


def packed(samples):
    [sample] = samples
    ids = sample["input_ids"][None]
    first = 3 + int(ids[0, 0]) % 11
    return {
        "input_ids": ids,
        "labels": ids,
        "position_ids": torch.cat([torch.arange(first), torch.arange(20 - first)])[None],
    }


SAMPLES = [{"input_ids": torch.cat([torch.tensor([index]), tokens(19, seed=index)])} for index in range(6)]


@contextmanager
def recording_plans():
    """For each plan and each schedule that is made, whether a backward pass was running."""
    made = []

    def recording(function):
        return lambda *args, **options: made.append(upstream.is_in_backward()) or function(*args, **options)

    with (
        mock.patch.object(ra.SPConfig, "plan", recording(ra.SPConfig.plan)),
        mock.patch.object(plan_state, "make_schedule", recording(plan_state.make_schedule)),
    ):
        yield made


def plans_of_a_trainer(folder):
    extra = {"train_dataset": SAMPLES, "data_collator": packed}
    trainer = make_trainer(folder, config_of(2), 1, extra=extra, include_num_input_tokens_seen="no")
    with recording_plans() as made:
        trainer.train()
    return made


def test_a_trainer_plans_only_its_first_batch_while_the_device_waits(pair, tmp_path):
    for made in pair.run(plans_of_a_trainer, tmp_path):
        assert made[made.index(True) :] == [True] * 10


def losses_of_a_loop(changes_batches):
    config, stock = config_of(2), make_model()
    model, losses = hf.enable(make_model(), config), []
    with recording_plans() as made:
        for batch in hf.data_loader(DataLoader(SAMPLES, collate_fn=packed), config):
            if changes_batches:
                batch["position_ids"][0, 16:] = torch.arange(4)
            (loss := model(**hf.shard_batch(batch, config)).loss).backward()
            losses.append((config.all_reduce(loss.detach()), stock(**batch, use_cache=False).loss.detach()))
    torch.testing.assert_close(*zip(*losses, strict=True))
    return made


def test_so_does_a_loop_over_a_data_loader(pair):
    for made in pair.run(losses_of_a_loop, False):
        assert made[made.index(True) :] == [True] * 10


def test_a_batch_that_changed_after_loading_is_planned_anew(pair):
    for made in pair.run(losses_of_a_loop, True):
        assert made[-2:] == [False] * 2
