"""The Trainer of a run: its arguments, its checkpoints, and its loss on held-out rows."""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment
from transformers import TrainerCallback, TrainerState, TrainingArguments

from ringattn_nn import hf
from ringattn_nn.finetune.data.rows import collate
from ringattn_nn.finetune.folder import CHECKPOINT_DATA, OutputFolder
from ringattn_nn.finetune.fsdp import save_sharded
from ringattn_nn.finetune.models import Pretrained
from ringattn_nn.finetune.options import FinetuneOptions
from ringattn_nn.finetune.plots import write_losses
from ringattn_nn.finetune.stored_rows import RunData
from ringattn_nn.finetune.world import World, from_first_rank, is_first_rank, say
from ringattn_nn.hf import SPTrainer, upstream
from ringattn_nn.hf.trainers.step_check import StepCheck

SCHEDULERS = {"linear": "linear", "cosine": "cosine", "constant": "constant_with_warmup"}


def training_arguments(
    options: FinetuneOptions, world: World, steps: int, eval_first: bool, version: int
) -> TrainingArguments:
    fields = TrainingArguments.__dataclass_fields__
    checkpointing = "activation_checkpointing" if "activation_checkpointing" in fields else "gradient_checkpointing"
    more: dict[str, Any] = {checkpointing: options.activation_checkpointing, "fsdp": options.fsdp or None}
    if options.fsdp and version > 2:  # before, the first rank gathered all weights and optimizer state
        more["fsdp_config"] = {"state_dict_type": "SHARDED_STATE_DICT"}
    if options.optimizer != "adamw":
        more["optim"] = options.optimizer
    return TrainingArguments(
        output_dir=str(options.output),
        max_steps=steps,
        per_device_train_batch_size=options.batch_size,
        gradient_accumulation_steps=options.accumulate,
        learning_rate=options.learning_rate,
        warmup_steps=int(options.warmup * steps if options.warmup < 1 else options.warmup),
        lr_scheduler_type=SCHEDULERS[options.schedule],
        weight_decay=options.weight_decay,
        bf16=world.dtype == torch.bfloat16,
        use_cpu=world.device.type == "cpu",
        use_liger_kernel=options.liger,
        seed=options.seed,
        save_strategy="no",  # `Supervisor` decides: Trainer would keep the intervals of the run that it resumes
        eval_on_start=eval_first,
        logging_steps=1,
        logging_nan_inf_filter=False,
        include_num_input_tokens_seen="non_padding",
        remove_unused_columns=False,
        dataloader_pin_memory=world.device.type != "cpu",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to=list(options.report_to) or "none",
        **more,
    )


class RunTrainer(SPTrainer):
    def __init__(self, world: World, folder: OutputFolder, **arguments: Any) -> None:
        upstream.SAVE_CHECKPOINT.checked()
        self.world, self.folder = world, folder
        # Only --fsdp decides. accelerate would set this for good, and shard this process's next run too.
        with patch_environment(ACCELERATE_USE_FSDP="false"):
            super().__init__(sp_config=world.config, data_collator=collate, **arguments)
        # Every token of a step weighs the same, whatever the model's class says or its forward does.
        self.model_accepts_loss_kwargs = self._calls.always_divides = True
        if upstream.is_fsdp_module(self.model):
            self.accelerator.state.fsdp_plugin.auto_wrap_policy = None  # it would look for layers to shard

    @torch.no_grad()
    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """The mean over tokens. Trainer's own is a mean over batches, and its loader draws from the run's generator."""
        rows, total = self.eval_dataset, torch.zeros(1, device=self.world.device)
        self.model.eval()
        for index, counts in self.world.turns(len(rows)):
            batch = {name: tensor.to(self.world.device) for name, tensor in collate([rows[index]]).items()}
            with self.accelerator.autocast():
                total -= hf.token_logprobs(self.model, batch).sum() * (counts and self.world.config.rank == 0)
        metrics = {"eval_loss": self.world.sum(total).item() / rows.counts.trained_tokens}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self.is_fsdp_enabled:
            return super().save_model(output_dir, _internal_call)
        save_sharded(self.model, folder := Path(output_dir or self.folder.path))
        if is_first_rank() and self.processing_class is not None:
            self.processing_class.save_pretrained(folder)
        return None

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        from_first_rank(self.folder.check_owned)
        from_first_rank(lambda: self.folder.unseal(self.state.global_step))
        with self.folder.writing(f"checkpoint-{self.state.global_step}"):
            super()._save_checkpoint(*args, **kwargs)


class Supervisor(TrainerCallback):
    """Says when to evaluate, save and stop. Seals each checkpoint, and lets no diverged run replace a good one."""

    def __init__(
        self, options: FinetuneOptions, world: World, folder: OutputFolder, pretrained: Pretrained, data: RunData
    ) -> None:
        self.options, self.world, self.folder, self.pretrained, self.data = options, world, folder, pretrained, data
        self.eval_every = (options.eval_every or options.save_every) if data.eval_rows else None
        self.is_terminated = False

    @contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        if self.options.no_checkpoints or threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_terminated", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.first_step = state.global_step

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        step, is_last = state.global_step, state.global_step >= state.max_steps
        # A signal reaches the ranks at different times, or only one of them.
        must_stop = bool(self.world.sum(torch.tensor([int(self.is_terminated)])))
        control.should_training_stop |= must_stop
        is_due = step % self.options.save_every == 0
        control.should_save = not self.options.no_checkpoints and (is_due or is_last or must_stop)
        if self.eval_every is not None:
            control.should_evaluate = is_last or (step % self.eval_every == 0 and not must_stop)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        for name in ("loss", "grad_norm"):
            if not math.isfinite(value := kwargs["logs"].get(name, 0.0)):
                raise ValueError(f"{name} is {value} at step {state.global_step}; try a lower --lr")

    def on_save(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        dist.barrier()
        if is_first_rank():
            with self.folder.writing(name := f"checkpoint-{state.global_step}"):
                self.pretrained.save_companions(self.folder.path / name)
                self.data.linked_to(self.folder.path / name / CHECKPOINT_DATA)
                self.folder.seal(state.global_step, self.first_step)
                write_losses(*curves_of(state), self.folder.path)


class FirstStepCheck(TrainerCallback):
    """Has the trainer compare its next step with an unsharded one, which stops the run on a mismatch."""

    def __init__(self, check: StepCheck) -> None:
        self.check = check
        check.also_stock = check.is_due = True

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if self.check.also_stock and (report := self.check.report) is not None:
            self.check.also_stock = False
            say(
                f"first batch against unsharded stock attention: match: relative error of the gradient "
                f"{report.gradient_error:.1e} (tolerance {report.tolerance:.0e})"
            )


def curves_of(state: TrainerState) -> tuple[dict[int, float], dict[int, float]]:
    """The training loss and the held-out loss, by step."""
    losses, eval_losses = (
        {int(entry["step"]): entry[name] for entry in state.log_history if name in entry}
        for name in ("loss", "eval_loss")
    )
    return losses, eval_losses
