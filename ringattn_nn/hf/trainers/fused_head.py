"""TRL's `model(..., fused_lm_head=True)` on a whole batch. TRL's own kernel scores this rank's tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from ringattn_nn.hf.enable.shares import group_sum
from ringattn_nn.hf.loss.router import switch_loss, wants_router_loss
from ringattn_nn.hf.trainers.outputs import gather_tokens

SHIFTED_LIKE_LABELS = ("support_ids", "score_ids")
ASKS_BACKBONE = "ringattn_router_logits"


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
    if wants_router_loss(model.config, call):
        output, router_logits = run_with_router_logits(model.base_model, forward, local)
        aux_loss = output.loss.new_zeros(())
        if router_logits:  # TRL takes the Switch Transformer's loss for every model
            real, top_k = plan.shard(local["attention_mask"].real), settings.num_experts_per_tok
            share = switch_loss(router_logits, real, top_k, plan.config.all_reduce)
            aux_loss = group_sum(share, plan.config)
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

    def ask(module: nn.Module, args: Any, call: dict[str, Any]) -> Any:
        is_ours = call.pop(ASKS_BACKBONE, False)  # the probe of a model's first call comes this way too
        return args, call | {"output_router_logits": True} if is_ours else call

    with (
        backbone.register_forward_pre_hook(ask, with_kwargs=True, prepend=True),
        backbone.register_forward_hook(lambda _, args, output: outputs.append(output)),
    ):
        return forward(**local | {"output_router_logits": False, ASKS_BACKBONE: True}), outputs[-1].router_logits
