"""What a sharded call passes as `attention_mask`."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

from torch import Tensor

from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.sequence_plan import SequencePlan

NOT_A_TENSOR = (
    "this batch is sharded, and the model tried to read its attention_mask as a tensor. Call "
    "ringattn_nn.hf.enable(model, config) first. If you did, the model uses the mask outside attention, "
    "which cannot be sharded"
)


class ShardedMask:
    """Carries the plan, which holds padding and documents, through a model's mask code to its attention layers.

    A model that was never enabled would ignore `sp_plan` and attend within its shard. Reading this stops it instead.
    It is a plain class because FSDP2's mixed precision copies dataclasses.
    """

    ndim = 2

    def __init__(self, plan: SequencePlan, batch_size: int, window: int | None = None) -> None:
        self.plan: SequencePlan | None = plan
        self.config = plan.config
        self.shape = (batch_size, plan.local_len)
        self.window = window  # as transformers counts it: with the query itself

    def with_window(self, window: int | None) -> ShardedMask:
        mask = copy.copy(self)
        mask.window = window
        return mask

    def attend(self, attention: HybridSPAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return attention(q, k, v, self.plan, sinks=sinks)

    def to(self, *args: Any, **kwargs: Any) -> ShardedMask:
        return self

    view = to  # GPT-2 flattens its mask first

    def __repr__(self) -> str:
        return f"ShardedMask(shape={self.shape}, window={self.window})"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(NOT_A_TENSOR)

    def __getitem__(self, index: Any) -> NoReturn:
        raise ValueError(NOT_A_TENSOR)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(NOT_A_TENSOR)
