"""The progress bar."""

from __future__ import annotations

import resource
import sys
import time
from typing import Any

import torch
from tqdm import tqdm
from transformers import TrainerCallback, TrainerState, TrainingArguments

from ringattn_nn.hf.memory.host import GIB

BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
BAR = "{desc} {bar} {n_fmt}/{total_fmt} [{elapsed}<{remaining}]{postfix}"


class Progress(TrainerCallback):
    """For one rank only. Tokens are those of all ranks, without padding; memory is this rank's."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.seconds = 0.0
        self.eval_loss = ""
        self.bar = tqdm(disable=True)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.tokens_before = state.num_input_tokens_seen
        self.bar = tqdm(desc=self.backend, total=state.max_steps, initial=state.global_step, bar_format=BAR)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.step_start = time.perf_counter()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if "eval_loss" in kwargs["logs"]:
            self.eval_loss = f" (held out {kwargs['logs']['eval_loss']:.3f})"
        if "loss" in kwargs["logs"]:
            self.seconds += time.perf_counter() - self.step_start
            rate = (state.num_input_tokens_seen - self.tokens_before) / self.seconds
            speed = f"{rate:,.0f} tokens/s, peak memory {peak_memory(args.device) / GIB:.1f} GiB"
            self.bar.set_postfix_str(f"loss {kwargs['logs']['loss']:.3f}{self.eval_loss}, {speed}", refresh=False)
            self.bar.update()

    def close(self) -> None:
        self.bar.close()


def peak_memory(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * BYTES_PER_RSS_UNIT
