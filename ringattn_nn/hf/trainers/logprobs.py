"""`token_logprobs`: each token's log-probability, for a loss of the caller's own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from ringattn_nn.backends.contract import accumulator_dtype
from ringattn_nn.hf.enable.adapter import require_adapter
from ringattn_nn.hf.enable.batch import IGNORE_INDEX, LABEL_KEYS, WholeBatch, shard_batch
from ringattn_nn.hf.enable.forward import LOSS_KEYS
from ringattn_nn.hf.enable.support import head_kind, transformers_model
from ringattn_nn.hf.loss.head import PerToken
from ringattn_nn.hf.prefixes.sharing import PrefixSharing

# Set on a model during a trainer's step, where results carry the whole gradient and not a share.
STEP_SETTINGS = "ringattn_step_settings"


def token_logprobs(
    model: nn.Module, batch: Mapping[str, Any], *, temperature: float = 1.0, share_prefixes: bool | None = None
) -> Tensor:
    """Each token's log-probability, given those before it. The logits exist for one chunk of tokens at a time.

    Args:
        model: an enabled causal language model, or a wrapper round one.
        batch: the same whole batch on every rank of the group. Its `labels` are the targets, or else its `input_ids`.
        temperature: divides the logits.
        share_prefixes: whether the layers compute once what rows have in common at their start. None does wherever
            that is exact and saves work, or within a trainer's step follows the trainer. True raises where it is not
            exact. False never does.

    Returns:
        `[batch, tokens]` on every rank, with 0 where there is no target. Gradients are shares, as the loss's are.
    """
    config, inner = require_adapter(model).config, transformers_model(model)
    if isinstance(temperature, bool) or not isinstance(temperature, Real) or not 0 < float(temperature) < math.inf:
        raise ValueError(f"temperature must be a positive number, got {temperature!r}")
    if head_kind(model) != "next_token":
        raise ValueError(f"token_logprobs needs a causal language model, and {type(inner).__name__} is none")
    step = vars(inner).get(STEP_SETTINGS)
    if step is not None and not step.is_sharded:
        return unsharded_logprobs(model, with_labels(batch), temperature)
    local = shard_batch(with_labels(batch), config, layout="auto" if step is None else step.layout, model=model)
    sharing = step.sharing if step is not None and share_prefixes is None else PrefixSharing(share_prefixes)
    sharing.offer(local["attention_mask"])
    targets = local["shift_labels"].flatten()

    def of_targets(logits: Tensor, rows: Tensor) -> Tensor:
        scores = logits.to(accumulator_dtype(logits.dtype))
        scores = scores if temperature == 1 else scores / temperature
        return scores.log_softmax(-1).gather(1, targets[rows.to(targets.device), None].to(scores.device))[:, 0]

    inputs = {name: value for name, value in local.items() if name not in LOSS_KEYS}
    wanted = PerToken(of_targets, local["shift_labels"] != IGNORE_INDEX)
    by_predictor = model(**inputs | {"per_token": wanted, "return_dict": True}).logits
    return pad(local["sp_plan"].gather(by_predictor, grad="slice" if step is None else "sum"), (1, -1))


def unsharded_logprobs(model: nn.Module, batch: Mapping[str, Any], temperature: float) -> Tensor:
    """For the trainers' check of a step."""
    logits = model(**{name: value for name, value in batch.items() if name not in LOSS_KEYS}, return_dict=True).logits
    scores, targets = logits.to(accumulator_dtype(logits.dtype)) / temperature, WholeBatch(batch).targets()
    assert targets is not None
    return pad(-cross_entropy(scores.transpose(1, 2), targets, reduction="none"), (1, -1))


def with_labels(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    whole = WholeBatch(batch)
    if whole.has_row_labels:
        raise ValueError("labels must have shape [batch, tokens], with a token id or -100 in each place")
    if any(name in whole.items for name in LABEL_KEYS):
        return batch
    if "input_ids" not in whole.items:
        raise ValueError("a batch of inputs_embeds needs labels, to say which tokens to score")
    labels, documents = whole.items["input_ids"].to(torch.long), whole.documents()
    if whole.real is not None:
        labels = labels.masked_fill(~(whole.real & pad(whole.real, (1, -1))), IGNORE_INDEX)
    if documents is not None:
        labels = labels.masked_fill(pad(documents.diff() != 0, (1, 0)), IGNORE_INDEX)
    return {**batch, "labels": labels}
