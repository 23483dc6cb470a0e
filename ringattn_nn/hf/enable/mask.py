"""What `shard_batch` returns as `attention_mask`."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from ringattn_nn.hf.enable.layer_plans import plans_with_padded_queries
from ringattn_nn.hf.enable.patterns import Pattern
from ringattn_nn.hf.enable.whole_batch import IGNORE_INDEX, WholeBatch
from ringattn_nn.sequence_plan import SequencePlan

NOT_A_TENSOR = (
    "this batch is sharded, and its attention_mask was read as a tensor. Call ringattn_nn.hf.enable(model, config) "
    "on the whole model first. Code outside the model needs the mask of the whole batch"
)


class ShardedMask:
    """Carries the plan, and what else an enabled model needs to know of the whole batch.

    A model that was never enabled would ignore `sp_plan` and attend within its shard. Reading this stops it instead.
    It is a plain class because FSDP2's mixed precision copies dataclasses.
    """

    ndim = 2

    def __init__(
        self,
        plan: SequencePlan,
        whole: WholeBatch,
        documents: Tensor | None,
        layout: str,
        made_here: dict[str, Tensor | int],
        *,
        always_divides: bool,
    ) -> None:
        self.plan, self.whole, self.layout, self.shape = plan, whole, layout, (whole.batch_size, plan.local_len)
        self.made_here = made_here  # the defaults for what the batch lacked, which a model may have its own for
        self.always_divides = always_divides  # by num_items_in_batch; the batch's own is the model's to ignore
        self.real = real = whole.real_or_all()
        self.is_padded = whole.real is not None and not real.all()
        self.padding_is_last = not self.is_padded or not (real[:, 1:] > real[:, :-1]).any()
        self.documents = documents if documents is not None and documents.diff().any() else None
        # Attention may skip the queries at padding if the caller reads results only at targets, and none is there.
        targets = whole.targets() if self.is_padded else None
        self.padding_has_no_target = targets is not None and not (targets[~real] != IGNORE_INDEX).any()
        self.only_targets_are_read = False
        self.sharing: Any = None  # the caller's `PrefixSharing`, if the rows may have prefixes worth computing once
        # Made here, as torch.compile could not trace it.
        self.padded_plans = plans_with_padded_queries(plan, Pattern(), real, self.documents) if self.is_padded else None

    def is_default(self, name: str, given: Any) -> bool:
        """Whether it is what shard_batch made for want of one in the batch."""
        made = self.made_here.get(name)
        if made is None or given is None:
            return False
        return given is made or torch.equal(torch.as_tensor(given).cpu(), torch.as_tensor(made).cpu())

    def under_flash_attention(self) -> ShardedMask:
        """FlashAttention drops a mask of ones, and then finds the documents of a single row in its positions."""
        whole = self.whole
        if whole.real is None or self.is_padded or self.documents is not None or whole.batch_size > 1:
            return self
        if (documents := whole.documents_from_positions()) is None:
            return self
        plan = self.plan.with_masks(document_ids=documents)
        return ShardedMask(plan, whole, documents, self.layout, self.made_here, always_divides=self.always_divides)

    def to(self, *args: Any, **kwargs: Any) -> ShardedMask:
        return self

    def __repr__(self) -> str:
        return f"ShardedMask(shape={self.shape})"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(NOT_A_TENSOR)

    def __getitem__(self, index: Any) -> NoReturn:
        raise ValueError(NOT_A_TENSOR)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(NOT_A_TENSOR)
