"""Vision and audio towers under sharded weights, where one group's batch has media and another's has none."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.support import decoder_of, transformers_model
from ringattn_nn.hf.trainers.piece import media_in
from ringattn_nn.hf.trainers.replicas import Replicas
from ringattn_nn.upstream import call_after_backward


def tower_modules(model: nn.Module) -> list[nn.Module]:
    """Those of a multimodal model that neither hold nor belong to its decoder and head."""
    inner = transformers_model(model)
    if inner.config.get_text_config() is inner.config:
        return []
    text = {part for root in (decoder_of(inner), inner.get_output_embeddings()) if root for part in root.modules()}
    return [module for module in inner.modules() if text.isdisjoint(module.modules())]


def keep_towers_in_root_unit(fsdp_plugin: Any, model: nn.Module) -> None:
    """A unit of their own would gather its weights from groups that never call it."""
    if fsdp_plugin.transformer_cls_names_to_wrap is None and tower_modules(model):
        inner = transformers_model(model)
        in_decoder = {type(module).__name__ for module in decoder_of(inner).modules()}
        layers = getattr(inner, upstream.UNSPLIT_MODULES.checked()) or ()
        fsdp_plugin.transformer_cls_names_to_wrap = sorted(in_decoder.intersection(layers))


def check_media(batch: Any, towers: list[nn.Module], zero_stage: int, replicas: Replicas) -> None:
    """Raises on all ranks where they would otherwise wait for each other."""
    is_trained = any(parameter.requires_grad for module in towers for parameter in module.parameters(False))
    if zero_stage == 3 or (zero_stage and is_trained) or any(isinstance(module, FSDPModule) for module in towers):
        media = replicas.from_leaders(media_in(batch))
        if any(names != media[0] for names in media):
            raise ValueError(
                f"the groups' batches hold different media, {media}, so the ranks cannot share the towers' weights or "
                "gradients. Give every batch the same kinds, or use DDP, or fsdp with its default wrapping"
            )


def fill_unused_gradients(loss: Tensor, towers: list[nn.Module], replicas: Replicas) -> None:
    """FSDP2 reduces the gradients that exist. So in `loss`'s backward pass, one that any rank has is made on all."""
    owned = (parameter for module in towers for parameter in module.parameters(False))
    parameters = [parameter for parameter in owned if parameter.requires_grad and not isinstance(parameter, DTensor)]

    def fill() -> None:
        used = replicas.on_any_rank([parameter.grad is not None for parameter in parameters], loss.device)
        for parameter, is_used in zip(parameters, used, strict=True):
            if is_used and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    if parameters:  # queued first, so it runs before FSDP's own callback reduces the root unit
        loss.register_hook(lambda _: call_after_backward(fill))
