"""What to do about a training step that does not fit."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from ringattn_nn.hf.enable.support import decoder_of
from ringattn_nn.hf.memory.estimate import Choices

SLICE = 4096
# From the quickest step to the smallest. Slices cost little under checkpointing, and copies hide behind the compute.
LADDER = (
    Choices(checkpointing=False),
    Choices(keep_attention=True),
    Choices(keep_attention=True, mlp_slice=SLICE),
    Choices(keep_attention=True, mlp_slice=SLICE, offload=True),
    Choices(mlp_slice=SLICE),
    Choices(mlp_slice=SLICE, offload=True),
)


def flags_of(choices: Choices) -> str:
    """As `finetune` takes them."""
    flags = {
        "--activation-checkpointing": choices.checkpointing and not (choices.keep_attention or choices.offload),
        "--keep-attention": choices.keep_attention,
        "--offload": choices.offload,
        f"--mlp-slice {choices.mlp_slice}": choices.mlp_slice,
        "--liger": choices.fused,
    }
    return " ".join(flag for flag, is_on in flags.items() if is_on)


def what_to_switch_on(choices: Choices, lora: bool, fsdp: bool) -> str:
    """For a run that has run out of device memory."""
    remedies = {
        "add --activation-checkpointing": not choices.checkpointing,
        "add --offload": not choices.offload,
        f"add --mlp-slice {SLICE}": choices.mlp_slice is None,
        "drop --keep-attention": choices.keep_attention and not choices.offload,
        "train an adapter with --lora": not lora,
        "shard the weights over several ranks with --fsdp": not fsdp,
        "use more ranks, a smaller --batch-size or a shorter --seq-len": True,
    }
    return "; ".join(remedy for remedy, helps in remedies.items() if helps)


def auto_class_for(config: Any) -> Any:
    """The one that loads a language model with this config, multimodal or not."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise ValueError(f"{config.model_type} is not a causal language model")


def count_parameters(config: Any, lora_rank: int | None) -> tuple[int, int]:
    """The model's, and those of LoRA on every linear text layer but the head. No weight is read or allocated."""
    with torch.device("meta"):
        model = auto_class_for(config).from_config(config)
    layers = (module for module in decoder_of(model).modules() if isinstance(module, (torch.nn.Linear, Conv1D)))
    widths = sum(sum(layer.weight.shape) for layer in layers if layer is not model.get_output_embeddings())
    return sum(weight.numel() for weight in model.parameters()), (lora_rank or 0) * widths
