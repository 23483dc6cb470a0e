"""From the whole batch that a collator gives to this rank's part of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.data import get_worker_info

from ringattn_nn.config import SPConfig
from ringattn_nn.hf.enable.boundary import cut_positions
from ringattn_nn.hf.enable.mask import ShardedMask
from ringattn_nn.hf.enable.positions import Numbering
from ringattn_nn.hf.enable.support import head_kind, mask_hints

IGNORE_INDEX = -100
# Enough to tell tokens apart. A checksum of whole embeddings would copy gigabytes to the host.
COMPARED_FEATURES, COMPARED_VALUES = 8, 2**16
LABEL_KEYS = ("labels", "shift_labels")
# These describe the whole sequence. The plan takes their place.
PLAN_KEYS = ("attention_mask", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def shard_batch(
    batch: Mapping[str, Any],
    config: SPConfig,
    *,
    layout: str = "auto",
    num_items_in_batch: Tensor | int | None = None,
    model: nn.Module | None = None,
) -> dict[str, Any]:
    """This rank's keyword arguments for an enabled model. Every rank of the group passes the same whole batch.

    The model's loss is then this rank's summed loss over `num_items_in_batch`, by default `count_targets(batch)`.
    With `model`, the layout "auto" suits that model's masks; without, plain causal attention.
    """
    if get_worker_info() is not None:  # the loader would wait for ever for a batch that cannot be pickled
        raise RuntimeError(
            "shard_batch cannot run in a loader worker, as a plan holds process groups; call it in the loop"
        )
    whole = WholeBatch(batch)
    documents, hints = whole.documents(), {} if model is None else mask_hints(model)
    plan = config.plan(whole.seq_len, layout=layout, attention_mask=whole.real, document_ids=documents, **hints)
    per_token, positions = whole.per_token(), whole.positions(documents)
    local = {name: value for name, value in whole.items.items() if name not in PLAN_KEYS}

    targets = whole.targets()
    if targets is not None:
        per_token = {"labels": targets, **per_token, "shift_labels": targets}
    count = whole.items.get("num_items_in_batch") if num_items_in_batch is None else num_items_in_batch
    defaults = ["position_ids"] if "position_ids" not in whole.items else []
    if any(name in whole.items for name in LABEL_KEYS):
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
    mask = ShardedMask(
        plan,
        whole.real_or_all(),
        is_padded=whole.real is not None and not whole.real.all(),
        documents=documents if documents is not None and documents.diff().any() else None,
        token_ids=whole.items.get("input_ids"),
        labels=whole.items.get("labels"),
        sharded=list(per_token),
        made_here={name: local[name] for name in defaults},
    )
    return {**local, "attention_mask": mask, "sp_plan": plan}


def count_targets(batch: Mapping[str, Any], model: nn.Module | None = None) -> Tensor:
    """How many labels of a whole batch count towards the loss. Pass `model` if its labels are not for next tokens."""
    whole = WholeBatch(batch)
    labels = whole.items.get("labels")
    if labels is not None and (whole.has_row_labels or (model is not None and head_kind(model) in ("token", "whole"))):
        return count_labels(labels.to(whole.device), whole.real_or_all())
    targets = whole.targets()
    if targets is None:
        raise ValueError(f"the batch has no labels to count; its keys are {sorted(batch)}")
    return (targets != IGNORE_INDEX).sum()


def count_labels(labels: Tensor, real: Tensor) -> Tensor:
    """Of those that are not shifted: one for each token, or some for each row. Trainer counts the latter alike."""
    if labels.shape == real.shape and not labels.is_floating_point():
        return ((labels != IGNORE_INDEX) & real).sum()
    return (labels != IGNORE_INDEX).sum()


def labels_of(targets: Tensor) -> Tensor:
    """The `labels` from which transformers' own shift makes these targets."""
    return pad(targets[:, :-1], (1, 0), value=IGNORE_INDEX)


def to_device(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value


def loss_divisor(count: Tensor | int) -> Tensor | int:
    """A batch with no target at all has a loss of 0, not NaN."""
    if isinstance(count, Tensor):
        return count.masked_fill(count == 0, 1)
    if count < 0:
        raise ValueError(f"num_items_in_batch must not be negative, got {count}")
    return count or 1


class WholeBatch:
    """A collator's batch, checked, and what follows from it before any sharding."""

    def __init__(self, batch: Mapping[str, Any]) -> None:
        if not isinstance(batch, Mapping):
            raise TypeError(f"batch must be a mapping such as {{'input_ids': ...}}, got {type(batch).__name__}")
        self.items = {name: value for name, value in batch.items() if value is not None}
        if "sp_plan" in self.items:
            raise ValueError("batch already has an sp_plan; pass the whole batch, and shard it once")
        if ("input_ids" in self.items) == ("inputs_embeds" in self.items):
            raise ValueError(f"batch must have one of input_ids and inputs_embeds; its keys are {sorted(self.items)}")
        keep = self.items.get("logits_to_keep", 0)
        if isinstance(keep, Tensor) or keep != 0:
            raise ValueError("logits_to_keep cannot be sharded; gather the logits with sp_plan.gather and slice those")

        name, dims = ("input_ids", 2) if "input_ids" in self.items else ("inputs_embeds", 3)
        tokens = self.items[name]
        if not isinstance(tokens, Tensor) or tokens.ndim != dims or tokens.numel() == 0:
            wanted = "[batch, tokens]" if name == "input_ids" else "[batch, tokens, hidden]"
            raise ValueError(f"{name} must be a tensor of shape {wanted} and not empty, got {describe(tokens)}")
        self.batch_size, self.seq_len = tokens.shape[:2]
        self.device = tokens.device
        mask = self.one_per_token("attention_mask")
        self.real = None if mask is None else mask != 0
        # Some collators number a row's documents in its mask: 1 1 2 2 2 0.
        self.numbered_mask = mask if mask is not None and (mask > 1).any() else None
        labels = self.items.get("labels")
        self.has_row_labels = (
            isinstance(labels, Tensor)
            and labels.shape[:1] == (self.batch_size,)
            and (labels.is_floating_point() or labels.shape[1:] == () or labels.shape[1:] == (1,) != (self.seq_len,))
        )

    def real_or_all(self) -> Tensor:
        shape = self.batch_size, self.seq_len
        return torch.ones(shape, dtype=torch.bool, device=self.device) if self.real is None else self.real

    def one_per_token(self, name: str) -> Tensor | None:
        value = self.items.get(name)
        if value is None:
            return None
        shape = (self.batch_size, self.seq_len)
        if isinstance(value, Tensor):
            if name == "attention_mask" and value.ndim == 4:
                raise ValueError(
                    "a 4D attention_mask cannot be sharded; give padding as a [batch, tokens] mask, and packed "
                    "documents as position_ids or cu_seq_lens_q"
                )
            if value.shape == shape or (name == "position_ids" and value.shape == (1, self.seq_len)):
                return value.to(self.device).expand(shape)
        raise ValueError(f"{name} must be a tensor of shape [batch, tokens] = {list(shape)}, got {describe(value)}")

    def other_tensors(self) -> dict[str, Tensor]:
        skipped = (*PLAN_KEYS, "position_ids")
        return {name: each for name, each in self.items.items() if isinstance(each, Tensor) and name not in skipped}

    def per_token(self) -> dict[str, Tensor]:
        """The tensors to shard as they are."""
        return {
            name: value
            for name, value in self.other_tensors().items()
            if value.shape[:2] == (self.batch_size, self.seq_len) and not (name == "labels" and self.has_row_labels)
        }

    def whole_on_every_rank(self) -> dict[str, Tensor]:
        """Images, and labels for whole rows."""
        per_token = self.per_token()
        return {
            name: value
            for name, value in self.other_tensors().items()
            if name not in per_token and (value.ndim > 1 or name == "labels")
        }

    def targets(self) -> Tensor | None:
        """The token that each position predicts. Padding neither predicts nor is predicted."""
        if self.has_row_labels:
            return None
        labels, targets = map(self.one_per_token, LABEL_KEYS)
        if targets is None:
            if labels is None:
                return None
            targets = pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
        if self.real is None:
            return targets
        continues = self.real[:, 1:] if self.numbered_mask is None else self.numbered_mask.diff() == 0
        return targets.masked_fill(~(self.real & pad(continues, (0, 1), value=True)), IGNORE_INDEX)

    def documents(self) -> Tensor | None:
        """An id per token that changes where a document starts; None if the batch says nothing of documents."""
        if "cu_seq_lens_q" in self.items or "cu_seq_lens_k" in self.items:
            return self.documents_from_offsets()
        if "seq_idx" in self.items:
            return self.one_per_token("seq_idx")
        numbers, positions = self.numbered_mask, self.text_positions()
        if numbers is None and positions is None:
            return None
        if self.real is None:
            assert positions is not None
            return pad(positions.diff() != 1, (1, 0)).cumsum(1)  # transformers' own rule
        # Positions at padding are arbitrary, so compare with the last real token, if there is one.
        last_real = torch.where(self.real, self.token_index(), -1).cummax(1).values[:, :-1]
        starts = torch.zeros_like(self.real[:, 1:])
        if numbers is not None:
            starts |= numbers[:, 1:] != numbers.gather(1, last_real.clamp(min=0))
        if positions is not None:
            starts |= positions[:, 1:] <= positions.gather(1, last_real.clamp(min=0))
        return pad(starts & self.real[:, 1:] & (last_real >= 0), (1, 0)).cumsum(1)

    def given_positions(self) -> Tensor | None:
        """`[batch, tokens]`, or with a first dimension for the axes of a multimodal RoPE."""
        positions = self.items.get("position_ids")
        if isinstance(positions, Tensor) and positions.shape[1:] in (
            (self.batch_size, self.seq_len),
            (1, self.seq_len),
        ):
            return positions.to(self.device).expand(-1, self.batch_size, -1)
        return self.one_per_token("position_ids")

    def text_positions(self) -> Tensor | None:
        """Time, height and width say nothing of documents. A fourth axis, which comes first, counts the tokens."""
        positions = self.given_positions()
        if positions is None or positions.ndim == 2:
            return positions
        return positions[0] if len(positions) == 4 else None

    def documents_from_offsets(self) -> Tensor:
        given = [torch.as_tensor(self.items[name]) for name in ("cu_seq_lens_q", "cu_seq_lens_k") if name in self.items]
        offsets, total = given[0].tolist(), self.batch_size * self.seq_len
        if given[-1].tolist() != offsets:
            raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be equal, as queries and keys are the same tokens")
        if given[0].ndim != 1 or offsets[:1] != [0] or offsets[-1] != total or offsets != sorted(offsets):
            raise ValueError(f"cu_seq_lens_q must rise from 0 to batch * tokens = {total}, got {given[0]}")
        flat_index = torch.arange(total, device=self.device)
        return torch.bucketize(flat_index, given[0].to(flat_index), right=True).view(self.batch_size, self.seq_len)

    def positions(self, documents: Tensor | None) -> Tensor:
        """The batch's own position_ids, or else a count from the start of each document."""
        positions = self.given_positions()
        return Numbering().positions(self.real_or_all(), None, documents) if positions is None else positions

    def token_index(self) -> Tensor:
        return torch.arange(self.seq_len, device=self.device).expand(self.batch_size, -1)


def describe(value: Any) -> str:
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
