"""The parts of a transformers model, and what can be refused without running it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ringattn_nn.exactness import refusal
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.foreign import foreign_forwards, is_foreign

HeadKind = Literal["next_token", "token", "whole", "none"]
# transformers names its classes for their task.
TOKEN_TASKS = ("ForTokenClassification", "ForMaskedLM")
TOKEN_LOSSES = ("ForTokenClassification", "ForMaskedLMLoss")
ADAPTER = "ringattn_adapter"
TOWERS = ("image", "video", "audio")  # the fields of an output that start so are whole on every rank
CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
TEXT_INPUTS = (
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "labels",
    "shift_labels",
    "logits_to_keep",
)


def transformers_model(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside any wrapper. Of several, the one that is enabled, or else the language model."""
    found = outermost_models(model) if isinstance(model, nn.Module) else []
    if not found:
        raise TypeError(f"model must be a transformers model, or a wrapper around one, got {type(model).__name__}")
    if len(found) == 1:
        return found[0]
    return max(
        found, key=lambda part: (ADAPTER in vars(part), part.main_input_name == "input_ids", part.can_generate())
    )


def outermost_models(module: nn.Module) -> list[PreTrainedModel]:
    """The transformers models in it that are no part of another."""
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in outermost_models(child)]


def own_wrapper(wrapped: nn.Module, model: PreTrainedModel) -> nn.Module | None:
    """The outermost module round `model` whose forward is the user's own."""
    holders = (module for module in wrapped.modules() if not isinstance(module, PreTrainedModel))
    return next((module for module in holders if is_foreign(type(module).forward) and model in module.modules()), None)


def with_its_head(model: PreTrainedModel) -> PreTrainedModel:
    """The model whose backbone this is. Left out, a pooling head would score each shard alone."""
    if model.base_model is not model:
        return model
    owners = [parent for parent in upstream.parents_of(model) if isinstance(parent, PreTrainedModel)]
    if len(owners) > 1:
        raise ValueError(f"this {type(model).__name__} is part of several models; enable the one that you will call")
    return with_its_head(owners.pop()) if owners else model


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """The stack of text layers, of an encoder too: the innermost model that holds the token embeddings."""
    embeddings = model.get_input_embeddings()
    models = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    return [model, *(inner for inner in models if any(part is embeddings for part in inner.modules()))][-1]


def has_stock_forward(model: nn.Module) -> bool:
    """Whether its class's forward is a library's."""
    return not is_foreign(type(model).forward)


def head_kind(model: nn.Module) -> HeadKind:
    """What the labels are for: the next token, each token itself, or whatever a head makes of the whole sequence."""
    model = transformers_model(model)
    if model.can_generate() and model.get_output_embeddings() is not None:
        return "next_token"
    if "labels" not in parameter_names(model) and model.base_model is model:
        return "none"
    for_tokens = any(base.__name__.endswith(TOKEN_TASKS) for base in type(model).__mro__)
    if for_tokens and has_stock_forward(model) and getattr(model.loss_function, "__name__", "") in TOKEN_LOSSES:
        return "token"
    return "whole"


def parameter_names(module: nn.Module) -> list[str]:
    """Those of `forward`, in order."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [
        parameter.name
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def required_names(module: nn.Module) -> list[str]:
    """The parameters of `forward` that have no default."""
    parameters = inspect.signature(type(module).forward).parameters
    return [name for name in parameter_names(module) if parameters[name].default is inspect.Parameter.empty]


def accepts(module: nn.Module, keyword: str) -> bool:
    """Whether `forward` names it, or takes any keyword."""
    parameters = inspect.signature(type(module).forward).parameters.values()
    return any(parameter.name == keyword or parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


class Entry:
    """A module at which a sharded call may come in: the model, its backbone, or its decoder."""

    def __init__(self, module: PreTrainedModel, decoder: PreTrainedModel, is_backbone: bool) -> None:
        self.module, self.parameters = module, parameter_names(module)
        self.head = "none" if is_backbone else head_kind(module)  # Gemma 3's takes labels, as a head would
        self.has_towers = module is not decoder and module.config.get_text_config() is not module.config
        self.has_pooler = module is decoder and isinstance(getattr(decoder, "pooler", None), nn.Module)

    @torch.compiler.assume_constant_result
    def is_foreign(self) -> bool:
        """Whether its forward or its loss is the user's own."""
        return bool(foreign_forwards(self.module)) or is_foreign(upstream.own_loss_function(self.module))

    def extra_inputs(self, arguments: Mapping[str, Any]) -> list[str]:
        """The inputs that this module takes besides text: images, token types and the like."""
        names = (name for name in self.parameters if name not in TEXT_INPUTS)
        return [name for name in names if is_given(arguments.get(name))]


def is_given(value: Any) -> bool:
    """Whether an argument holds any tensor or item."""
    return isinstance(value, Tensor) or (isinstance(value, (list, dict)) and bool(value))


def mask_hints(model: nn.Module) -> dict[str, Any]:
    """`causal` and `window` for `SPConfig.plan`. They only guide the layout."""
    decoder = decoder_of(transformers_model(model))
    config = decoder.config
    flags = {module.is_causal for module in decoder.modules() if hasattr(module, "is_causal")}
    causal = getattr(config, "is_causal", True) is not False and flags != {False}
    size = getattr(config, "sliding_window", None)
    # One layer that sees every key outweighs many with a window.
    sees_all = {"full_attention", "indexed_attention"} & set(getattr(config, "layer_types", None) or ())
    if not isinstance(size, int) or size < 1 or sees_all:
        return {"causal": causal}
    return {"causal": causal, "window": (size - 1, 0) if causal else (size, size)}


def check_model(wrapped: nn.Module, model: PreTrainedModel) -> None:
    """Raise for what its configs alone rule out."""
    reason = None
    if model.config.is_encoder_decoder:
        reason = "it is an encoder-decoder model, and cross-attention is not supported"
    for module in wrapped.modules():
        for adapter in getattr(module, "peft_config", {}).values():
            if adapter.is_prompt_learning:
                reason = "prompt learning would put its virtual tokens in front of every shard; use LoRA"
            if getattr(adapter, "alora_invocation_tokens", None):
                reason = "activated LoRA would look for its alora_invocation_tokens in one shard; use plain LoRA"
    if reason is not None:
        raise refusal(model, reason)
    check_outputs(model.config, {})


def check_outputs(config: Any, arguments: Mapping[str, Any]) -> None:
    """Raise if the call, or else the config, asks for attention weights."""
    asked = arguments.get("output_attentions")
    if getattr(config, "output_attentions", False) if asked is None else asked:
        raise ValueError(
            "output_attentions=True cannot be sharded, as attention weights are never formed; set it to False"
        )
