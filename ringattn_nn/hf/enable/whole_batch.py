"""A collator's batch, and what follows from it before any sharding: its padding, documents, positions and targets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.hf.enable.positions import Numbering

IGNORE_INDEX = -100
LABEL_KEYS = ("labels", "shift_labels")
LOSS_KEYS = (*LABEL_KEYS, "num_items_in_batch")
# These describe the whole sequence. The plan takes their place.
PLAN_KEYS = ("attention_mask", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
HIDES_A_KEY = -1e4  # in an additive mask, from here down


class WholeBatch:
    """Checks the batch. `real` is its `[batch, tokens]` mask and `dense` its 4D mask, as booleans, if it has one."""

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
        self.dense = self.dense_mask()
        mask = self.one_per_token("attention_mask") if self.dense is None else None
        if mask is not None and mask.is_floating_point() and not mask.max() > 0:
            raise ValueError(
                "attention_mask is floating-point and nowhere positive, so it may be additive; it must be 1 at real "
                "tokens and 0 at padding"
            )
        self.real = None if mask is None else mask != 0
        # Some collators number a row's documents in its mask: 1 1 2 2 2 0.
        self.numbered_mask = mask if mask is not None and (mask > 1).any() else None
        labels = self.items.get("labels")
        self.has_row_labels = (
            isinstance(labels, Tensor)
            and labels.shape[:1] == (self.batch_size,)
            and (labels.is_floating_point() or labels.shape[1:] == () or labels.shape[1:] == (1,) != (self.seq_len,))
        )

    def dense_mask(self) -> Tensor | None:
        """`[batch or 1, 1, queries, keys]`. As in transformers, it takes the place of every layer's own mask."""
        mask = self.items.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.ndim != 4:
            return None
        if len(mask) not in (1, self.batch_size) or mask.shape[2:] != (self.seq_len, self.seq_len):
            wanted = [self.batch_size, 1, self.seq_len, self.seq_len]
            raise ValueError(f"a 4D attention_mask must have shape {wanted}, got {describe(mask)}")
        if mask.dtype == torch.bool:
            return mask
        if not mask.is_floating_point() or not ((mask == 0) | (mask <= HIDES_A_KEY)).all():
            raise ValueError(
                "a 4D attention_mask must be boolean, or hold only 0 and very negative values; any other is added to "
                "the scores, which cannot be sharded"
            )
        return mask == 0

    def real_or_all(self) -> Tensor:
        shape = self.batch_size, self.seq_len
        return torch.ones(shape, dtype=torch.bool, device=self.device) if self.real is None else self.real

    def one_per_token(self, name: str) -> Tensor | None:
        value = self.items.get(name)
        if value is None:
            return None
        shape = (self.batch_size, self.seq_len)
        shapes = (shape, (1, self.seq_len)) if name == "position_ids" else (shape,)
        if isinstance(value, Tensor) and value.shape in shapes:
            return value.to(self.device).expand(shape)
        raise ValueError(f"{name} must be a tensor of shape [batch, tokens] = {list(shape)}, got {describe(value)}")

    def other_tensors(self) -> dict[str, Tensor]:
        skipped = (*PLAN_KEYS, "position_ids")
        return {name: value for name, value in self.items.items() if isinstance(value, Tensor) and name not in skipped}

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
        """The token that each position predicts. As in transformers, only -100 keeps padding out of the loss."""
        if self.has_row_labels:
            return None
        labels, targets = map(self.one_per_token, LABEL_KEYS)
        if targets is None:
            if labels is None:
                return None
            targets = pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
        return targets if self.numbered_mask is None else targets.masked_fill(self.crosses_documents(), IGNORE_INDEX)

    def crosses_documents(self) -> Tensor:
        """The tokens after which a numbered mask starts a document."""
        assert self.numbered_mask is not None
        return pad((self.numbered_mask.diff() != 0) & (self.numbered_mask[:, 1:] != 0), (0, 1))

    def documents(self) -> Tensor | None:
        """An id per token that changes where a document starts; None if the batch says nothing of documents."""
        if "cu_seq_lens_q" in self.items or "cu_seq_lens_k" in self.items:
            return self.documents_from_offsets()
        if "seq_idx" in self.items:
            return self.one_per_token("seq_idx")
        if (numbers := self.numbered_mask) is not None:  # padding belongs to the document before it
            index = torch.arange(self.seq_len, device=self.device)
            last_real = torch.where(numbers != 0, index, (numbers != 0).int().argmax(1, keepdim=True)).cummax(1).values
            return pad(numbers.gather(1, last_real).diff() != 0, (1, 0)).cumsum(1)
        return None if "attention_mask" in self.items else self.documents_from_positions()

    def documents_from_positions(self) -> Tensor | None:
        """By transformers' own rule, which it applies only to a batch with no mask."""
        positions = self.given_positions()
        if positions is None:
            return None
        if positions.ndim == 2 or len(positions) == 4:  # a fourth axis comes first, and counts the tokens
            starts = (positions if positions.ndim == 2 else positions[0]).diff() != 1
        else:  # time, height and width may each repeat or fall, but all return to 0 only in a new document
            has_moved = (positions != 0).any(0)
            starts = (~has_moved & (has_moved.cumsum(1) > 0))[:, 1:]
        return pad(starts, (1, 0)).cumsum(1)

    def given_positions(self) -> Tensor | None:
        """`[batch, tokens]`, or with a first dimension for the axes of a multimodal RoPE."""
        positions = self.items.get("position_ids")
        if isinstance(positions, Tensor) and positions.shape[1:] in (
            (self.batch_size, self.seq_len),
            (1, self.seq_len),
        ):
            return positions.to(self.device).expand(-1, self.batch_size, -1)
        return self.one_per_token("position_ids")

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


def describe(value: Any) -> str:
    """For an error message."""
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
