"""From the whole batch that a collator gives to this rank's part of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import get_worker_info

from ringattn_nn.config import SPConfig
from ringattn_nn.hf.enable.boundary import cut_positions
from ringattn_nn.hf.enable.lookahead import plan_for
from ringattn_nn.hf.enable.mask import ShardedMask
from ringattn_nn.hf.enable.support import head_kind, mask_hints
from ringattn_nn.hf.enable.whole_batch import IGNORE_INDEX, LABEL_KEYS, PLAN_KEYS, WholeBatch

# Enough to tell tokens apart. A checksum of whole embeddings would copy gigabytes to the host.
COMPARED_FEATURES, COMPARED_VALUES = 8, 2**16


def shard_batch(
    batch: Mapping[str, Any],
    config: SPConfig,
    *,
    layout: str = "auto",
    num_items_in_batch: Tensor | int | None = None,
    model: nn.Module | None = None,
) -> dict[str, Any]:
    """This rank's part of a batch. Every rank of the group passes the same whole batch. Never communicates.

    Args:
        batch: what a collator gives: `input_ids` `[batch, tokens]` or `inputs_embeds`, and any of `labels`,
            `attention_mask`, `position_ids`, the marks of packed documents, images and the model's other inputs.
        config: the group.
        layout: how tokens are placed, as in `SPConfig.plan`.
        num_items_in_batch: what the summed loss is divided by. By default, `count_targets(batch)`.
        model: lets the layout "auto" suit this model's masks, instead of plain causal attention.

    Returns:
        Keyword arguments for an enabled model, whose loss is then this rank's share. Tensors with an entry per token
        are `[batch, sp_plan.local_len, ...]`. `attention_mask` is no tensor; it carries the plan to the layers.
    """
    if get_worker_info() is not None:  # the loader would wait for ever for a batch that cannot be pickled
        raise RuntimeError(
            "shard_batch cannot run in a loader worker, as a plan holds process groups; call it in the loop"
        )
    whole = WholeBatch(batch)
    documents, hints = whole.documents(), {} if model is None or whole.dense is not None else mask_hints(model)
    plan = plan_for(config, whole, documents, layout=layout, **hints)
    per_token, positions = whole.per_token(), whole.positions(documents)
    local = {name: value for name, value in whole.items.items() if name not in PLAN_KEYS}

    targets = whole.targets()
    if targets is not None:
        per_token = {"labels": targets, **per_token, "shift_labels": targets}
    count = whole.items.get("num_items_in_batch") if num_items_in_batch is None else num_items_in_batch
    defaults = ["position_ids"] if "position_ids" not in whole.items else []
    if any(name in whole.items for name in LABEL_KEYS):
        defaults += ["shift_labels"] if targets is not None and "shift_labels" not in whole.items else []
        defaults += ["num_items_in_batch"] if count is None else []
        local["num_items_in_batch"] = loss_divisor(count_targets(batch) if count is None else count)
        plan.compare_also(num_items_in_batch=torch.as_tensor(local["num_items_in_batch"]).double().flatten())

    plan.compare_also(position_ids=positions)
    local["position_ids"] = cut_positions(positions, whole.batch_size, plan.shard).contiguous()
    for name, tensor in per_token.items():
        plan.compare_also(**{name: tensor if tensor.ndim == 2 else tensor[..., :COMPARED_FEATURES]})
        local[name] = plan.shard(tensor, fill=IGNORE_INDEX if name in LABEL_KEYS else 0).contiguous()
    for name, tensor in whole.whole_on_every_rank().items():
        plan.compare_also(**{name: tensor.flatten()[:: max(1, tensor.numel() // COMPARED_VALUES)]})
    made_here = {name: local[name] for name in defaults}
    mask = ShardedMask(plan, whole, documents, layout, made_here, always_divides=num_items_in_batch is not None)
    return {**local, "attention_mask": mask, "sp_plan": plan}


def count_targets(batch: Mapping[str, Any], model: nn.Module | None = None) -> Tensor:
    """How many labels of a whole batch count towards the loss.

    Args:
        batch: as for `shard_batch`.
        model: needed if its labels are not for next tokens, as a classifier's.

    Returns:
        An integer scalar.
    """
    whole = WholeBatch(batch)
    labels = whole.items.get("labels")
    if labels is not None and (whole.has_row_labels or (model is not None and head_kind(model) in ("token", "whole"))):
        return (labels != IGNORE_INDEX).sum().to(whole.device)
    targets = whole.targets()
    if targets is None:
        raise ValueError(f"the batch has no labels to count; its keys are {sorted(batch)}")
    return (targets != IGNORE_INDEX).sum()


def to_device(value: Any, device: torch.device) -> Any:
    """Anything but a tensor stays as it is."""
    return value.to(device) if isinstance(value, Tensor) else value


def loss_divisor(count: Tensor | int) -> Tensor | int:
    """A batch with no target at all has a loss of 0, not NaN."""
    if isinstance(count, Tensor):
        return count.masked_fill(count == 0, 1)
    if count < 0:
        raise ValueError(f"num_items_in_batch must not be negative, got {count}")
    return count or 1
