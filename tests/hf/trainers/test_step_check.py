"""The user's own code in a trainer: stock's result in one process, or an error before a wrong update."""

import itertools
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback

from ringattn_nn import hf
from ringattn_nn.hf.trainers.trial_step import TrialStep
from tests.hf import test_own_code as own
from tests.hf.models import ONE_LAYER, make_model, relative_error, tokens
from tests.hf.trainers.runs import CHECKPOINTING, FSDP, Run, assert_same, save_model, trl, weights_of
from tests.hf.trainers.test_trainer import make_trainer
from tests.support.ranks import config_of
from tests.support.sweeps import only

SAMPLES = [{"input_ids": tokens(17 + index % 3, seed=index)} for index in range(12)]


def trainer_of(folder, sharded, trainer_class=Trainer, model=None, options=(), **arguments):
    config = config_of(2) if sharded else None
    trainer_class = hf.sequence_parallel(trainer_class) if sharded else trainer_class
    extra = {"train_dataset": SAMPLES} | dict(options if sharded else ())
    arguments |= {"trainer_class": trainer_class, "model": model and model(), "extra": extra}
    return make_trainer(folder, config, 2, remove_unused_columns=False, **arguments)


def trained(*args, resume=None, **arguments):
    trainer = trainer_of(*args, **arguments)
    start = weights_of(trainer.model)
    trainer.train(resume)
    return [entry["loss"] for entry in trainer.state.log_history[:-1]], weights_of(trainer.model) - start


class ReadsPooledField(Trainer):
    def compute_loss(self, model, inputs, **_):
        outputs = model(**inputs)
        return outputs.loss + outputs.aux_loss


class CallsBackbone(Trainer):
    def compute_loss(self, model, inputs, **_):
        return self.model.model(inputs["input_ids"]).last_hidden_state.mean(1).square().mean() + model(**inputs).loss


class Steers(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 2:
            model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * 1.5)


class SteeredLater(Trainer):
    def train(self, *args):
        self.add_callback(Steers())
        return super().train(*args)


class Adversarial(Trainer):
    """It moves a weight along its gradient, which a trial does not make, and it steps the scheduler."""

    def training_step(self, model, inputs, count):
        self.lr_scheduler.step()
        loss, weight = super().training_step(model, inputs, count), self.model.model.norm.weight
        weight.data += (move := 0.5 * weight.grad / weight.grad.norm())
        super().training_step(model, inputs, count)
        weight.data -= move
        return loss


def with_clipping_hooks():
    model = make_model(**ONE_LAYER)
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return model


WHOLE = {"options": {"chunked_loss": False}}
EXACT = {
    "a penalty that starts at 0": {"model": partial(own.subclass, own.StaysClose), **WHOLE},
    "a second head": {"model": partial(own.subclass, own.TwoAhead), **WHOLE},
    "a pooled field": {"model": partial(own.subclass, own.Pools), "trainer_class": ReadsPooledField},
    "the backbone": {"trainer_class": CallsBackbone, CHECKPOINTING: True},
    "a hook that is set later": {"trainer_class": SteeredLater},
    "hooks that clip gradients": {"model": with_clipping_hooks},
    "a step that reads gradients": {
        "trainer_class": Adversarial,
        "lr_scheduler_type": "inverse_sqrt",
        "warmup_steps": 1,
        "layers": 1,
    },
}


@pytest.mark.parametrize(
    "name", only(["a pooled field", "hooks that clip gradients", "a step that reads gradients"], list(EXACT))
)
def test_it_matches_one_process(pair, tmp_path, name):
    losses, update = trained(tmp_path, False, **EXACT[name])
    for found in pair.run(trained, tmp_path, True, **EXACT[name]):
        assert found[0] == pytest.approx(losses, rel=1e-5)
        assert relative_error(found[1], update) < 1e-4


class ReadsHook(Trainer):
    """From `first_step` on. The term is small, and in 16 bits far below the gradient's rounding."""

    first_step = 1

    def term(self, model, inputs):
        seen = []
        with self.model.model.layers[0].register_forward_hook(lambda module, args, output: seen.append(output)):
            loss = model(**inputs).loss
        return loss + 0.01 * seen[-1].float().square().mean() * (self.state.global_step + 1 >= self.first_step)

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        return (self.term(model, inputs), {}) if return_outputs else self.term(model, inputs)


class ReadsHookLater(ReadsHook):
    first_step = 3


class OwnStep(Trainer):
    first_step = 1

    def training_step(self, model, inputs, count):
        (loss := ReadsHook.term(self, model, inputs)).backward()
        return loss.detach()


class ScalesByLength(Trainer):
    """The ranks agree, and are wrong."""

    def compute_loss(self, model, inputs, **_):
        seen = []
        with self.model.model.norm.register_forward_hook(lambda module, args, output: seen.append(output.shape[1])):
            return model(**inputs).loss / seen[-1]


class NanInTrials(Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss * (torch.nan if self.step_check.is_running else 1)


class NeedsAllTokens(Trainer):
    def compute_loss(self, model, inputs, **_):
        return (model(**inputs).logits[:, : len(self.weights), 0] * self.weights).mean()


ONE_SHARD = "different losses.*output_hidden_states.*the class"
STOPPED = {
    "activations from a hook": (f"step 1.*{ONE_SHARD} ReadsHook", 0, {"trainer_class": ReadsHook}),
    "in bf16 under FSDP2": (ONE_SHARD, 0, {"trainer_class": ReadsHook, "bf16": True, **FSDP}),
    "from a later step on": (f"step 3.*{ONE_SHARD}", 2, {"trainer_class": ReadsHookLater, "layers": 1}),
    "NaN on every piece": ("cannot be checked.*not finite", 1, {"trainer_class": NanInTrials}),
    "in a training_step": (ONE_SHARD, 0, {"trainer_class": OwnStep}),
    "a length, in bf16": ("its loss is", 0, {"trainer_class": ScalesByLength, "bf16": True}),
    "a shard's length": ("its loss is .* and unsharded .*ScalesByLength", 0, {"trainer_class": ScalesByLength}),
    "a penalty under the chunked loss": (
        "chunked_loss=False",
        0,
        {"model": partial(own.subclass, own.StaysClose)},
    ),
    "a capacity in training": ("cannot be sharded", 0, {"model": partial(own.with_layer, own.with_capacity)}),
}


def stops(folder, name, **arguments):
    message, updates, options = STOPPED[name]
    trainer = trainer_of(folder, True, **options, **arguments)
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert trainer.state.global_step == updates


@pytest.mark.parametrize("name", only(["from a later step on", "a shard's length"], list(STOPPED)))
def test_it_stops_before_a_wrong_update(pair, tmp_path, name):
    pair.run(stops, tmp_path, name)


def evaluation_stops(folder):
    with pytest.raises(ValueError, match=ONE_SHARD):
        trainer_of(folder, True, ReadsHook, layers=1).evaluate(SAMPLES)


def test_an_evaluation_is_checked_too(pair, tmp_path):
    pair.run(evaluation_stops, tmp_path)


def with_a_fixed_length(folder, **options):
    trainer = trainer_of(folder, True, NeedsAllTokens, options=options, max_steps=1, gradient_accumulation_steps=1)
    trainer.train_dataset, trainer.weights = [{"input_ids": tokens(2100)}] * 2, torch.ones(2100)
    return trainer.train().global_step


@pytest.mark.sweep
def test_a_step_that_fails_on_a_short_piece_says_how_to_go_on(pair, tmp_path):
    with pytest.raises(AssertionError, match=r"cannot be checked.*size of tensor.*check_own_code=False"):
        pair.run(with_a_fixed_length, tmp_path)
    assert pair.run(with_a_fixed_length, tmp_path, check_own_code=False) == [1, 1]


class Meter:
    def __init__(self):
        self.total = torch.zeros(())


class KeepsState(Trainer):
    """With counters, a moving average, a second stream of data, noise, and a hook that it registers once."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.calls, self.history, self.meter, self.stream = 0, {"loss": []}, Meter(), itertools.count(1)
        self.model.model.register_buffer("queue", torch.zeros(2**20 + 1))
        self.average = torch.nn.Linear(2, 2)
        self.model.model.register_buffer("passes", torch.zeros(()))

    def compute_loss(self, model, inputs, **_):
        if not hasattr(self, "hook"):
            self.hook = self.model.model.norm.register_forward_hook(lambda module, args, output: output * 1.1)
        loss = model(**inputs).loss * (1 + random.random() + torch.rand(())) / next(self.stream)
        self.average.weight.data.lerp_(loss.detach(), 0.5)
        self.average.bias.data = self.average.bias.data + 1
        self.model.model.queue[self.calls] += 1
        self.calls += 1
        self.meter.total += loss.detach()
        self.model.model.passes += 1
        self.history["loss"].append(loss.item())
        self.log({"calls": self.calls})
        return loss


def state_after(folder, check_own_code, **arguments):
    noisy = partial(make_model, attention_dropout=0.3, **ONE_LAYER)
    trainer = trainer_of(folder, True, KeepsState, noisy, {"check_own_code": check_own_code}, **arguments)
    trainer.train()
    assert (trainer.step_check.report is not None) == check_own_code
    assert trainer.model.model.queue.sum() == trainer.calls
    counts = trainer.calls, trainer.meter.total.item(), trainer.model.model.passes.item(), next(trainer.stream)
    draws = random.random(), torch.rand(()).item()
    weights = [weights_of(module).tolist() for module in (trainer.model, trainer.average)]
    return weights, counts, draws, trainer.history, len(trainer.state.log_history)


@pytest.mark.parametrize("wrapper", [pytest.param({}, marks=pytest.mark.sweep), FSDP], ids=["ddp", "fsdp2"])
def test_the_check_leaves_no_trace(pair, tmp_path, wrapper):
    assert pair.run(state_after, tmp_path, True, **wrapper) == pair.run(state_after, tmp_path, False, **wrapper)


@pytest.mark.sweep
def test_resume_with_dropout_is_exact(pair, tmp_path):
    options = {"trainer_class": CallsBackbone, "model": partial(make_model, attention_dropout=0.3), "max_steps": 4}
    straight = pair.run(trained, tmp_path, True, save_strategy="steps", save_steps=2, **options)
    resumed = pair.run(trained, tmp_path / "again", True, resume=str(tmp_path / "checkpoint-2"), **options)
    assert resumed[0][0] == straight[0][0] and torch.equal(resumed[0][1], straight[0][1])


class WatchesOnOneRank(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 2 and dist.get_rank() == 0:
            model.model.norm.register_forward_hook(lambda *_: None)


def steps_with_trials(folder):
    trainer = trainer_of(folder, True, layers=1, max_steps=9, gradient_accumulation_steps=1)
    steps, run = [], TrialStep.run
    trainer.train_dataset = SAMPLES[::3]
    trainer.add_callback(WatchesOnOneRank())
    with mock.patch.object(TrialStep, "run", lambda *args: steps.append(trainer.state.global_step + 1) or run(*args)):
        trainer.train()
    return steps


def test_stock_code_runs_no_trial_and_a_new_hook_on_any_rank_starts_them(pair, tmp_path):
    assert pair.run(steps_with_trials, tmp_path) == [[3, 3, 4, 4, 8, 8]] * 2


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO"])
def test_a_subclass_of_trls_trainer_passes_and_logs_as_stock(pair, tmp_path, kind):
    run, where = Run(kind), (save_model(tmp_path / "model"), tmp_path / "out")
    assert_same(pair.run(as_a_subclass, run, *where), run(*where), 2)


def as_a_subclass(run, *where):
    run.stock_class = type("Own", (getattr(trl, f"{run.kind}Trainer"),), {})
    return run(*where, (2, 1))
