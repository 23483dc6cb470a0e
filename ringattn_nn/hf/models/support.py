"""Which models and calls can be sharded. The rest is refused by name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

TOKENWISE_OR_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "dense", "sparse", "moe"}
RECURRENT_CLASS_NAME = re.compile(r"mamba|rwkv|recurrent|rglru|lstm|deltanet|linearatt|lightningatt", re.IGNORECASE)
REFUSED_OUTPUTS = {
    "output_attentions": "attention weights are never formed",
    "output_router_logits": "the router's load-balancing loss is not a sum over shards",
}


def transformers_model(model: nn.Module) -> PreTrainedModel:
    """The transformers model itself, from inside any peft, DDP or torch.compile wrapper."""
    if isinstance(model, nn.Module):
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                return module
    raise TypeError(f"model must be a transformers model, or a wrapper around one, got {type(model).__name__}")


def check_model(wrapped: nn.Module) -> None:
    model = transformers_model(wrapped)
    reason = why_tokens_mix_outside_attention(model) or why_not_a_causal_decoder(model)
    for module in wrapped.modules():
        for adapter in getattr(module, "peft_config", {}).values():
            if adapter.is_prompt_learning:
                reason = "prompt learning would put its virtual tokens in front of every shard; use LoRA"
            if getattr(adapter, "alora_invocation_tokens", None):
                reason = "activated LoRA would look for its alora_invocation_tokens in one shard; use plain LoRA"
    if reason is not None:
        raise ValueError(f"{type(model).__name__} cannot be sharded: {reason}")
    check_outputs(model.config, {})


def why_tokens_mix_outside_attention(model: PreTrainedModel) -> str | None:
    for name, module in reversed(list(model.named_modules())):  # the innermost is the most telling
        if isinstance(module, nn.Conv1d):
            return f"{name} is a convolution along the sequence, in a recurrent or convolution layer"
        if isinstance(module, nn.RNNBase) or RECURRENT_CLASS_NAME.search(type(module).__name__):
            return f"{name} ({type(module).__name__}) is a recurrent layer"
    config = model.config.get_text_config()
    if unknown := set(getattr(config, "layer_types", None) or ()) - TOKENWISE_OR_ATTENTION_LAYERS:
        return f"its layer_types include {', '.join(sorted(unknown))}; full_attention and sliding_attention work"
    if getattr(config, "attention_chunk_size", None) is not None:
        return "attention_chunk_size (chunked attention) is not supported"
    if getattr(config, "attn_temperature_tuning", False):
        return "attn_temperature_tuning counts positions from the start of the shard"
    return None


def why_not_a_causal_decoder(model: PreTrainedModel) -> str | None:
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder model; only causal language models work"
    if not model.is_backend_compatible():
        return "its attention does not go through transformers' AttentionInterface"
    if any(getattr(module, "is_causal", True) is False for module in model.get_decoder().modules()):
        return "its attention is bidirectional (is_causal is False); only causal language models work"
    if model.base_model is not model and model.get_output_embeddings() is None:
        return "its head is not a language-model head; load it with AutoModelForCausalLM or AutoModel"
    return None


def check_outputs(config: Any, call: Mapping[str, Any]) -> None:
    for name, reason in REFUSED_OUTPUTS.items():
        asked = call.get(name)
        if getattr(config, name, False) if asked is None else asked:
            raise ValueError(f"{name}=True cannot be sharded, as {reason}; set it to False")
