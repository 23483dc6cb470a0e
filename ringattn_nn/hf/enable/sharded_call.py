"""The `Call` of training and evaluation, in which this rank holds its plan's share of a batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.hf.enable.batch import LABEL_KEYS
from ringattn_nn.hf.enable.boundary import check_mask_is_ours, cut_arguments
from ringattn_nn.hf.enable.call import Call
from ringattn_nn.hf.enable.mask import ShardedMask
from ringattn_nn.hf.enable.padding import guarded
from ringattn_nn.hf.enable.patterns import Pattern
from ringattn_nn.hf.enable.positions import Numbering, count_in_documents
from ringattn_nn.hf.layers.scans import Documents, Scan
from ringattn_nn.modes import unobserved
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.sequence_plan import SequencePlan


class ShardedCall(Call):
    """`mask` is None for a call with a plan of the user's own. `kernels` is for `Scan.run_documents`."""

    unspecified: Callable[[], Tensor | None] | None = None  # finds the padding whose results a head must not read

    def __init__(
        self, plan: SequencePlan, mask: ShardedMask | None, real: Tensor, keywords: Collection[str], kernels: Any
    ) -> None:
        self.plan, self.config, self.mask, self.real = plan, plan.config, mask, real
        self.keywords, self.kernels = keywords, kernels
        # Another model may change the mask's before checkpointing runs this call's layers again.
        self.query_plan = plan if mask is None else mask.query_plan
        self.plans: dict[Pattern, SequencePlan] = {}
        self.documents: Documents | None = None

    def batch(self, feature: str) -> ShardedMask:
        if self.mask is None:
            raise ValueError(f"{feature} needs to know the whole batch; make the call's arguments with shard_batch")
        return self.mask

    def pattern(self, request: Mapping[str, Any]) -> Pattern:
        pattern = super().pattern(request)
        if self.mask is not None and self.mask.eager_windows is not None:
            left, right = pattern.window or (None, None)
            self.mask.eager_windows.append((left, 0 if pattern.causal else right))
        return pattern

    def attend(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        if pattern.chunk is not None or pattern.blocks is not None:
            return attention(q, k, v, self.plan_for(pattern), sinks=sinks)
        if self.query_plan is self.plan:
            return attention(q, k, v, self.plan, sinks=sinks)
        return attention(q, k, v, self.query_plan, kv_plan=self.plan, sinks=sinks)

    @torch.compiler.disable
    def plan_for(self, pattern: Pattern) -> SequencePlan:
        if pattern not in self.plans:
            batch = self.batch("attention in chunks or blocks")
            self.plans[pattern] = plan_with(self.plan, pattern, batch.real, batch.documents)
            batch.exact_padding = "none" if batch.exact_padding == "none" else "leading"
        return self.plans[pattern]

    def scan(self, scan: Scan) -> Tensor:
        documents = self.batch("a convolution or recurrent layer").documents
        tensors = scan.share(self.plan.to_heads, self.config.rank, self.config.size)
        if documents is None:
            output = scan.run(tensors)[0]
        else:
            if self.documents is None:
                self.documents = _flattened(documents, self.real.device)
            output = scan.run_documents(tensors, self.documents, self.kernels)
        return self.plan.to_tokens(output, output.shape[2] * self.config.size)[:, :, : scan.heads]

    def local_mask(self) -> Tensor | None:
        batch = self.batch("a convolution or recurrent layer")
        return self.plan.shard(self.real) if batch.is_padded else None

    def token_counts(self) -> Tensor:
        documents = self.batch("a layer that counts its tokens").documents
        real = self.real[:1] if documents is None else self.real
        return self.plan.shard(Numbering().positions(real, None, documents)).to(real.device)

    def whole(self, hidden: Tensor) -> Tensor:
        return guarded(self.plan.gather(hidden, grad="sum"), None if self.unspecified is None else self.unspecified())


class WholeCall(ShardedCall):
    """The model runs on the whole batch, as for images or a pooling head, and only its decoder on the shard."""

    positions: Callable[[], Tensor] | None = None  # for a batch that had none
    noise: Callable[[], AbstractContextManager[None]]
    gathers_output = False
    decoded: Any = None

    def run_decoder(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        given = arguments.get("position_ids")
        is_packed = self.batch("this model").documents is not None
        if self.positions is not None and (given is None or (is_packed and given.ndim == 2)):
            arguments = {**arguments, "position_ids": self.positions()}
        check_mask_is_ours(arguments)
        arguments = {name: each for name, each in arguments.items() if name not in LABEL_KEYS}  # shards already
        local = cut_arguments(arguments, self.real.shape, self.plan.shard)
        self.sharded_inputs = [name for name in local if name.endswith("type_ids") and local[name] is not None]
        with self.noise():
            self.decoded = output = forward(**local | {"sp_plan": self.plan, "return_dict": True})
        if not self.gathers_output:
            return output
        whole = {name: self.gathered(each) for name, each in output.items() if name != "pooler_output"}
        return type(output)(**{**output, **whole})

    def gathered(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.gathered, value))
        if not isinstance(value, Tensor):
            return value
        if value.ndim == 2:  # a router's logits
            return self.whole(value.unflatten(0, (len(self.real), -1))).flatten(0, 1)
        return self.whole(value)


@unobserved
def _flattened(documents: Tensor, device: torch.device) -> Documents:
    numbers = pad(documents.diff() != 0, (1, 0), value=True).flatten().cumsum(0)
    return Documents(numbers.bincount()[1:].tolist(), device)


@unobserved
def plan_with(plan: SequencePlan, pattern: Pattern, real: Tensor, documents: Tensor | None) -> SequencePlan:
    """The same placement under a pattern's chunks, which are shorter documents, and its blocks."""
    if pattern.chunk is not None:
        since_first = count_in_documents(count_in_documents(real, documents) > 0, documents) - 1
        starts = since_first % pattern.chunk == 0
        documents = (starts if documents is None else starts | pad(documents.diff() != 0, (1, 0))).cumsum(1)
    return plan.with_masks(attention_mask=real, document_ids=documents, block_ids=pattern.blocks)
