"""Runs a model with the chunked loss in the place of its head."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from ringattn_nn.hf.models.loss import LogitTransform, linear_loss, recomputed_loss

PROBE_LOGITS = (-40.0, -3.0, 0.0, 1.0, 12.0, 90.0)


def has_stock_forward(model: PreTrainedModel) -> bool:
    return type(model).forward.__module__.startswith("transformers.models.")


def check_chunkable(model: PreTrainedModel) -> None:
    if model.get_output_embeddings() is None:
        reason = "it has no language-model head"
    elif not has_stock_forward(model):
        reason = "its forward is not transformers' own, and may add to the loss"
    elif model.loss_function is not ForCausalLMLoss:
        reason = "it has a loss_function of its own"
    else:
        return
    raise ValueError(f"chunked_loss does not fit {type(model).__name__}: {reason}. Pass chunked_loss=False")


def run_with_chunked_loss(model: PreTrainedModel, call_model: Callable[[], Any], targets: Tensor) -> tuple[Tensor, Any]:
    """The summed loss, and the model's output, whose logits mean nothing.

    The loss is computed inside the call to the head, because that is where FSDP2 has the head's weight at hand.
    The rest of the model's forward gets a few known logits instead, on the host. What it makes of them shows whether
    `LogitTransform` has missed something that this model does to its logits.
    """
    check_chunkable(model)
    head = model.get_output_embeddings()
    transform = LogitTransform.of(model.config.get_text_config())
    stock_forward, replaced = head.forward, vars(head).get("forward")
    is_plain = replaced is None and type(head).forward is nn.Linear.forward
    losses = []
    probe = torch.tensor([[PROBE_LOGITS]], device="cpu")

    def summed_loss(hidden: Tensor) -> Tensor:
        hidden, flat_targets = hidden.flatten(0, -2), targets.flatten().to(hidden.device)
        if len(hidden) != len(flat_targets):
            raise ValueError(f"chunked_loss got {len(hidden)} tokens for {len(flat_targets)} labels")
        if is_plain:
            return linear_loss(hidden, head.weight, head.bias, flat_targets, transform)
        return recomputed_loss(hidden, stock_forward, flat_targets, transform)

    def swap_for_probe(module: nn.Module, args: Any, loss: Tensor) -> Tensor:
        losses.append(loss)
        return probe.clone()

    head.forward = summed_loss
    hook = head.register_forward_hook(swap_for_probe)
    try:
        output = call_model()
    finally:
        hook.remove()
        del head.forward
        if replaced is not None:
            head.forward = replaced

    expected = transform.apply(probe)
    if len(losses) != 1 or output.logits.shape != probe.shape or not torch.allclose(output.logits, expected):
        raise ValueError(
            f"chunked_loss does not fit {type(model).__name__}: it changes its logits after the head in an "
            "unknown way. Pass chunked_loss=False"
        )
    return losses[0], output
