"""A run that does not fit its GPU says what to switch on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ringattn_nn.finetune.options import FinetuneOptions
from ringattn_nn.hf.memory.advice import what_to_switch_on
from ringattn_nn.hf.memory.estimate import Choices


@contextmanager
def advice_when_out_of_memory(options: FinetuneOptions) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        choices = Choices(options.activation_checkpointing, options.keep_attention, options.offload, options.mlp_slice)
        advice = what_to_switch_on(choices, bool(options.lora), options.fsdp)
        raise ValueError(
            f"the GPU ran out of memory. Try these, in order: {advice}. "
            f"`ringattn-nn plan --model {options.model} --seq-len {options.seq_len}` estimates what fits"
        ) from error
