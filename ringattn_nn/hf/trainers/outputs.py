"""Whole results from the ranks' shards.

Every rank goes on to compute the same loss from them. In the backward pass the ranks' gradients are summed, which
makes each share `size` times as large: DDP's and FSDP2's mean over ranks is then the mean over replicas.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections import OrderedDict
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.trainer_pt_utils import LabelSmoother
from transformers.utils import ModelOutput

from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.batch import IGNORE_INDEX
from ringattn_nn.hf.enable.shares import group_sum
from ringattn_nn.hf.trainers.local_logits import LocalLogits
from ringattn_nn.sequence_plan import SequencePlan


def gather_tokens(local: Tensor, plan: SequencePlan) -> Tensor:
    return local if plan.config.size == 1 else plan.gather(local, grad="sum")


class Shard(NamedTuple):
    """A result that is gathered only if it is read. DDP, FSDP2 and accelerate find the tensors in a named tuple."""

    local: Any  # [batch, local_len, ...], or a tuple of those
    plan: SequencePlan
    kept: Tensor | None = None  # the positions that `logits_to_keep` asks for
    rows: int | None = None  # the batch size, if batch and tokens are one dimension, as in a router's logits
    stays_local: bool = False  # the caller can do with `LocalLogits`

    def whole(self) -> Any:
        if self.stays_local:
            positions = self.plan.indices.remainder(self.plan.seq_len + 1).to(self.local.device)
            return LocalLogits(self.local, positions, self.plan.seq_len, self.plan.config)
        if isinstance(self.local, tuple):
            return tuple(None if part is None else self._replace(local=part).whole() for part in self.local)
        # It may first be read for a metric, and then for the loss.
        with torch.set_grad_enabled(self.local.requires_grad):
            if self.rows is not None:
                by_row = gather_tokens(self.local.unflatten(0, (self.rows, -1)), self.plan)
                return by_row.flatten(0, 1)
            if self.kept is None:
                return gather_tokens(self.local, self.plan)
            slot_of_position = torch.full((self.plan.seq_len + 1,), -1)  # filler, at index -1, goes to the spare entry
            slot_of_position[self.plan.indices] = torch.arange(self.plan.local_len)
            slots = slot_of_position[:-1][self.kept].to(self.local.device)
            return group_sum(self.local[:, slots].masked_fill(slots[:, None] < 0, 0), self.plan.config)


class WholeOutput(ModelOutput):
    """A model's output whose fields are the whole sequence's, when they are read by name or by index.

    `items` and `values` give the `Shard`s, and it is no dataclass, so the wrappers round a model gather nothing.
    """

    stock_type: ClassVar[Any]

    def __init__(self, *args: Any, **fields: Any) -> None:
        OrderedDict.__init__(self, *args, **fields)

    @staticmethod
    @functools.cache
    def like(stock_type: type) -> type[WholeOutput]:
        return type(f"Whole{stock_type.__name__}", (WholeOutput,), {"stock_type": stock_type})

    def unread(self, name: str) -> Any:
        return OrderedDict.get(self, name)

    def as_stock(self) -> Any:
        return self.stock_type(**{name: self[name] for name in list(self)})

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            names = list(self)[key]
            return self[names] if isinstance(names, str) else tuple(self[name] for name in names)
        if isinstance(value := OrderedDict.__getitem__(self, key), Shard):
            if not torch.compiler.is_compiling() and upstream.is_zeros_walk(sys._getframe(1)):
                return value
            self[key] = value = value.whole()
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        OrderedDict.__setitem__(self, name, value)

    __setattr__ = __setitem__

    def __getattr__(self, name: str) -> Any:
        if name in self or name in (field.name for field in dataclasses.fields(self.stock_type)):
            return self.get(name)
        raise AttributeError(f"{self.stock_type.__name__} has no attribute {name!r}")

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        return [(name, self.unread(name)) for name in self]

    def values(self) -> Any:
        return [self.unread(name) for name in self]


class ShardedSmoother(LabelSmoother):
    """Label smoothing for a language model, from this rank's logits alone."""

    always_shifts = False

    def __call__(
        self, model_output: Any, labels: Tensor, shift_labels: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        shifts = shift_labels or self.always_shifts
        shard = model_output.unread("logits") if isinstance(model_output, WholeOutput) else None
        if not isinstance(shard, Shard) or shard.kept is not None:
            return super().__call__(model_output, labels, shifts, num_items_in_batch)
        targets = pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX) if shifts else labels
        count = (targets != IGNORE_INDEX).sum() if num_items_in_batch is None else num_items_in_batch
        share = super().__call__({"logits": shard.local}, shard.plan.shard(targets, fill=IGNORE_INDEX), False, count)
        return group_sum(share, shard.plan.config)
