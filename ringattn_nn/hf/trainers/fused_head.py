"""TRL's `model(..., fused_lm_head=True)` on a whole batch. TRL's own kernel scores this rank's tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from ringattn_nn.hf.trainers.outputs import gather_tokens, group_sum
from ringattn_nn.sequence_plan import SequencePlan

SHIFTED_LIKE_LABELS = ("support_ids", "score_ids")


def with_shifted_ids(call: dict[str, Any]) -> dict[str, Any]:
    """TRL shifts these along with `labels`, but a shard comes with `shift_labels`."""
    if "shift_labels" in call:
        return call
    return call | {name: pad(call[name][:, 1:], (0, 0, 0, 1)) for name in SHIFTED_LIKE_LABELS if name in call}


def fused_scores(
    model: PreTrainedModel, forward: Callable[..., Any], call: dict[str, Any], local: dict[str, Any]
) -> Any:
    """`call` is the whole batch, and `local` this rank's part of it."""
    plan, settings = local["sp_plan"], model.config.get_text_config()
    local = {name: value for name, value in local.items() if name != "labels"}
    aux_loss = None
    if call.get("output_router_logits", getattr(settings, "output_router_logits", False)):
        output, router_logits = run_with_router_logits(model.base_model, forward, local)
        counted = call.get("attention_mask", torch.ones(len(output.log_probs), plan.seq_len, dtype=torch.bool))
        counted = plan.shard(counted != 0).flatten()
        aux_loss = output.loss.new_zeros(())
        if router_logits:
            aux_loss = load_balancing_loss(router_logits, counted, settings.num_experts_per_tok, plan)
    else:
        output = forward(**local)

    tokens = plan.seq_len if "shift_labels" in call else plan.seq_len - 1
    fields = {name: gather_tokens(value, plan)[:, :tokens] for name, value in output.items() if value.ndim >= 2}
    loss = group_sum(output.loss, plan.config)
    if aux_loss is not None:
        loss = loss + call.get("router_aux_loss_coef", getattr(settings, "router_aux_loss_coef", 0.0)) * aux_loss
    return type(output)(loss=loss, aux_loss=aux_loss, **fields)


def run_with_router_logits(backbone: nn.Module, forward: Callable[..., Any], local: dict[str, Any]) -> tuple[Any, Any]:
    """Only the backbone is asked for them, as TRL would take the router loss of one shard."""
    outputs = []
    with (
        backbone.register_forward_pre_hook(
            lambda _, args, call: (args, call | {"output_router_logits": True}), with_kwargs=True, prepend=True
        ),
        backbone.register_forward_hook(lambda _, args, output: outputs.append(output)),
    ):
        return forward(**local | {"output_router_logits": False}), outputs[0].router_logits


def load_balancing_loss(router_logits: tuple[Tensor, ...], counted: Tensor, top_k: int, plan: SequencePlan) -> Tensor:
    """The Switch Transformer's loss, which TRL takes for every model. Only two sums per expert cross ranks."""
    experts = router_logits[0].shape[-1]
    weight = counted.to(router_logits[0].device, torch.float32)
    sums = weight.new_zeros(2, experts)
    for logits in router_logits:
        probabilities = logits.softmax(-1)
        chosen = probabilities.topk(top_k).indices.flatten()
        routed = weight.new_zeros(experts).index_add_(0, chosen, weight.repeat_interleave(top_k))
        sums = sums + torch.stack([routed, (probabilities.float() * weight[:, None]).sum(0)])
    routed, probability = group_sum(sums, plan.config)
    rows = routed.detach().sum() / top_k
    return experts * (routed / rows * probability / rows).sum()
