"""What `shard_batch` returns as `attention_mask`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Literal, NoReturn

from torch import Tensor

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
        real: Tensor,
        *,
        is_padded: bool,
        documents: Tensor | None,
        token_ids: Tensor | None,
        labels: Tensor | None,
        sharded: Collection[str],
        made_here: dict[str, Tensor | int],
    ) -> None:
        self.plan, self.shape = plan, (len(real), plan.local_len)
        self.real, self.is_padded = real, is_padded
        self.documents, self.token_ids, self.labels = documents, token_ids, labels
        self.sharded = sharded  # the names of the tensors that were
        self.made_here = made_here  # the defaults for what the batch lacked, which a model may have its own for
        # See `padding.py`: the plan of the queries, and the padding at which the results are stock's.
        self.query_plan = plan
        self.exact_padding: Literal["none", "leading", "all"] = "leading"
        # Under eager attention: how many keys the layers' queries see on their left and right, None for all.
        self.eager_windows: list[tuple[int | None, int | None]] | None = None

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
