"""Planning a loader's next batch on the host, while the device runs the backward pass of the one before.

`shard_batch` takes such a plan only if it is for the very masks that it was given, so no result depends on this.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ringattn_nn.attention.calls import after_next_backward
from ringattn_nn.attention.plan_state import Use
from ringattn_nn.config import SPConfig
from ringattn_nn.hf.enable.whole_batch import PLAN_KEYS, WholeBatch
from ringattn_nn.sequence_plan import SequencePlan

MOST_EXPECTED = 64  # a trainer loads all micro-batches of a step at once
MaskArguments = dict[str, Any]  # keywords of `SPConfig.plan`


class ExpectedBatch:
    """One that a loader has made, and that has not been sharded yet."""

    def __init__(self, whole: WholeBatch) -> None:
        self.whole = whole
        self.options: dict[str, Any] | None = None
        self.plan: SequencePlan | None = None

    @cached_property
    def masks(self) -> MaskArguments | None:
        with suppress(ValueError):  # `shard_batch` will raise it, if the batch ever gets there
            documents = self.whole.documents()  # it may be the caller's own tensor, and change
            return {"attention_mask": self.whole.real, "document_ids": None if documents is None else documents.clone()}
        return None

    def make_plan(self, config: SPConfig, options: dict[str, Any], uses: Collection[Use]) -> None:
        """With a schedule for each use that the layers have made of the batch before."""
        if self.masks is not None and self.options != options:
            with suppress(ValueError):
                plan = config.plan(self.whole.seq_len, **self.masks, **options)
                for use in uses:
                    plan.placed.steps(None, use._replace(batch=self.whole.batch_size))
                self.plan, self.options = plan, options

    def has(self, seq_len: int, masks: MaskArguments) -> bool:
        if seq_len != self.whole.seq_len or self.masks is None:
            return False
        pairs = ((own, masks[name]) for name, own in self.masks.items())
        return all(own is given if own is None or given is None else torch.equal(own, given) for own, given in pairs)


_expected: WeakKeyDictionary[SPConfig, deque[ExpectedBatch]] = WeakKeyDictionary()


def expect(config: SPConfig, batch: Any) -> None:
    """A loader has made this batch. It is ignored unless it is text on the host, with no 4D mask."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if config.size > 1 and isinstance(ids, Tensor) and ids.is_cpu:
        with suppress(ValueError):
            whole = WholeBatch({name: batch.get(name) for name in ("input_ids", "position_ids", *PLAN_KEYS)})
            if whole.dense is None:
                _expected.setdefault(config, deque(maxlen=MOST_EXPECTED)).append(ExpectedBatch(whole))


def plan_for(config: SPConfig, whole: WholeBatch, documents: Tensor | None, **options: Any) -> SequencePlan:
    """`config.plan` for the batch. The backward pass that follows will plan the next one, with the same `options`."""
    masks: MaskArguments = {"attention_mask": whole.real, "document_ids": documents}
    expected = None if torch.compiler.is_compiling() else _expected.get(config)
    if not expected or whole.dense is not None:
        return config.plan(whole.seq_len, mask=whole.dense, **masks, **options)
    masks = {name: None if mask is None else mask.cpu() for name, mask in masks.items()}
    plan = None
    if (found := next((batch for batch in expected if batch.has(whole.seq_len, masks)), None)) is not None:
        while expected.popleft() is not found:
            pass
        plan = found.plan if found.options == options else None
    plan = plan or config.plan(whole.seq_len, **masks, **options)
    if expected:
        uses = plan.placed.cache(None).steps  # the layers are yet to fill it
        after_next_backward[config.group.grid] = partial(expected[0].make_plan, config, options, uses)
    return plan
