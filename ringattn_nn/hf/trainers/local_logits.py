"""For TRL's trainers that compute their loss from logits: ORPO, CPO, GKD and distillation. A rank has only its own.

Their own loss functions still run, on this rank's tokens.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ringattn_nn.config import SPConfig
from ringattn_nn.exactness import replaced
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.batch import IGNORE_INDEX
from ringattn_nn.hf.enable.foreign import foreign_bases
from ringattn_nn.hf.enable.shares import group_sum
from ringattn_nn.hf.trainers.support import trl_bases


@dataclass(frozen=True, eq=False)
class LocalLogits:
    """Stands in for `[rows, length, vocabulary]`. Any use that it does not know gathers the whole tensor."""

    local: Tensor  # `[rows, slots, vocabulary]`
    positions: Tensor  # `[slots]`, from 0 to `length`, which marks a slot that is not among the tokens
    length: int
    config: SPConfig
    is_flat: bool = False  # rows and tokens are one dimension

    @property
    def shape(self) -> torch.Size:
        rows, _, vocabulary = self.local.shape
        return torch.Size((rows * self.length, vocabulary) if self.is_flat else (rows, self.length, vocabulary))

    @property
    def device(self) -> torch.device:
        return self.local.device

    def shard(self, per_token: Tensor, fill: int) -> Tensor:
        return functional.pad(per_token.view(len(self.local), -1), (0, 1), value=fill)[:, self.positions]

    def gathered(self, per_slot: Tensor) -> Tensor:
        placed = per_slot.new_zeros(len(per_slot), self.length + 1, *per_slot.shape[2:])
        return group_sum(placed.index_add(1, self.positions, per_slot)[:, :-1], self.config)

    def whole(self) -> Tensor:
        return self.gathered(self.local).view(self.shape)

    def __getitem__(self, index: Any) -> Any:
        parts = list(index) if isinstance(index, tuple) else [index]
        if len(parts) == 3 and parts[0] is Ellipsis:
            parts[0] = slice(None)
        parts += [slice(None)] * (3 - len(parts))
        if self.is_flat or not all(isinstance(part, slice) and not part.step for part in parts):
            return self.whole()[index]
        start, stop, _ = parts[1].indices(self.length)
        length, is_kept = max(stop - start, 0), (self.positions >= start) & (self.positions < stop)
        positions = torch.where(is_kept, self.positions - start, length)
        return replace(self, local=self.local[parts[0], :, parts[2]], positions=positions, length=length)

    def contiguous(self) -> LocalLogits:
        return self

    def detach(self) -> LocalLogits:
        return replace(self, local=self.local.detach())

    def view(self, *shape: int) -> Any:
        return replace(self, is_flat=True) if shape == (-1, self.local.shape[2]) else self.whole().view(*shape)

    def mean(self) -> Tensor:
        sums = self.local.sum(2, dtype=torch.float32)
        return (self.gathered(sums).mean() / self.local.shape[2]).to(self.local.dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.whole(), name)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_mean = options.get("reduction") == "mean" and options.get("weight") is None
        if function is functional.cross_entropy and is_mean and args[0].is_flat and args[1].ndim == 1:
            (logits, labels), ignored = args, options["ignore_index"]
            own = logits.local.flatten(0, 1), logits.shard(labels, ignored).flatten()
            summed = function(*own, **options | {"reduction": "sum"})
            return group_sum(summed / (labels != ignored).sum(), logits.config)
        return function(*map(as_whole, args), **{name: as_whole(value) for name, value in options.items()})


def as_whole(value: Any) -> Any:
    return value.whole() if isinstance(value, LocalLogits) else value


def selective_log_softmax(
    stock: Callable[..., Tensor], config: SPConfig, logits: Any, index: Tensor, **options: Any
) -> Tensor:
    if not isinstance(logits, LocalLogits) or index.ndim != 2 or options:
        return stock(as_whole(logits), index, **options)
    return logits.gathered(stock(logits.local, logits.shard(index.contiguous(), 0)))


def generalized_jsd_loss(
    stock: Callable[..., Tensor],
    config: SPConfig,
    student_logits: Any,
    teacher_logits: Any,
    labels: Tensor,
    **options: Any,
) -> Tensor:
    student, teacher = student_logits, teacher_logits
    are_local = isinstance(student, LocalLogits) and isinstance(teacher, LocalLogits)
    if not are_local or not torch.equal(student.positions, teacher.positions) or "reduction" in options:
        return stock(as_whole(student), as_whole(teacher), labels, **options)
    if options.get("num_items_in_batch") is None:
        options["num_items_in_batch"] = (labels != IGNORE_INDEX).sum().clamp(min=1)
    share = stock(student.local, teacher.local, student.shard(labels.contiguous(), IGNORE_INDEX), **options)
    return group_sum(share, config)


def chunked_divergence_loss(
    stock: Callable[..., Any], config: SPConfig, student: Tensor, teacher: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The hidden states are whole. Each rank takes every `size`-th token, or all if there are too few."""
    heads, (mask, *rest) = args[:2], args[2:]
    if mask.shape[1] < config.size:
        return stock(student, teacher, *args, **options)
    count, own = (mask != 0).sum(), slice(config.rank, None, config.size)
    if options.get("num_items_in_batch") is None:
        options["num_items_in_batch"] = count.clamp(min=1)
    share, entropy, _ = stock(student[:, own], teacher[:, own], *heads, mask[:, own], *rest, **options)
    return group_sum(share, config), group_sum(entropy, config), count


STAND_INS: dict[str, Callable[..., Any]] = {
    "selective_log_softmax": selective_log_softmax,
    "generalized_jsd_loss": generalized_jsd_loss,
    "_chunked_divergence_loss": chunked_divergence_loss,
}


@contextmanager
def with_local_logits(trainer: Any, calls: Any) -> Iterator[None]:
    """A subclass of the user's own may do anything with the logits, and so gets them whole."""
    config = trainer.sp_config
    is_own = foreign_bases(type(trainer))  # type: ignore[arg-type]
    bases = trl_bases(type(trainer)) if config.size > 1 and not is_own else set()
    with ExitStack() as stack:
        for base in bases & upstream.LOGITS_READERS.keys():
            name = upstream.LOGITS_READERS[base]
            owner = trainer if base == "GKDTrainer" else importlib.import_module(name.path.partition(":")[0])
            stand_in = functools.partial(STAND_INS[name.checked()], name.get(), config)
            stack.enter_context(replaced(owner, **{name.checked(): stand_in}))
            stack.enter_context(replaced(calls, keeps_logits_local=True))
        yield
