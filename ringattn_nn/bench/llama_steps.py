"""A Llama with random weights, and one measured training step of it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

GIB = 2**30
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TOY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


class Setting(NamedTuple):
    """How a model is built."""

    layers: int
    checkpointing: bool


class Measurement(NamedTuple):
    """Of one training step."""

    seconds: float
    loss: float
    activation_gib: float | None  # the peak above the weights and their gradients; not measured on a CPU


def make_model(shape: dict[str, Any], setting: Setting, tokens: int, device: torch.device, dtype: torch.dtype) -> Any:
    """A stock `LlamaForCausalLM` in training mode. `shape` goes to its config."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    config = LlamaConfig(**shape, num_hidden_layers=setting.layers, max_position_embeddings=tokens, use_cache=False)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").train()
    if setting.checkpointing:
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    return model


def make_batch(tokens: int, vocab_size: int, device: torch.device) -> dict[str, Tensor]:
    """One row of random tokens, with labels."""
    input_ids = torch.randint(vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0)).to(device)
    return {"input_ids": input_ids, "labels": input_ids}


def try_step(model: Any, loss_of_batch: Callable[[], Tensor]) -> Measurement | None:
    """None if it runs out of memory. Gradients stay allocated between steps, so that they are not counted."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()
    runtime = None if model.device.type == "cpu" else torch.get_device_module(model.device)
    if runtime is not None:
        runtime.synchronize()
        runtime.reset_peak_memory_stats()
        resident = runtime.memory_allocated()
    start = time.perf_counter()
    try:
        loss = loss_of_batch()
        loss.backward()
    except torch.OutOfMemoryError:
        return None
    if runtime is None:
        return Measurement(time.perf_counter() - start, loss.item(), None)
    runtime.synchronize()
    return Measurement(time.perf_counter() - start, loss.item(), (runtime.max_memory_allocated() - resident) / GIB)


def ratio(top: float | None, bottom: float | None) -> float | None:
    """None if either is missing."""
    return top / bottom if top and bottom else None
