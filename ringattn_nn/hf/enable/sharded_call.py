"""The `Call` of training and evaluation, in which this rank holds its plan's share of a batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ringattn_nn.attention.tape import is_replaying
from ringattn_nn.hf.enable.boundary import check_mask_is_ours, cut_arguments
from ringattn_nn.hf.enable.call import Call
from ringattn_nn.hf.enable.layer_plans import plan_with, plans_with_padded_queries
from ringattn_nn.hf.enable.mask import ShardedMask
from ringattn_nn.hf.enable.patterns import CAUSAL, Pattern
from ringattn_nn.hf.enable.positions import Numbering, bounds_of_runs
from ringattn_nn.hf.enable.shares import ScaledGradient
from ringattn_nn.hf.enable.whole_batch import LABEL_KEYS
from ringattn_nn.hf.layers.indexers import NONE_CHOSEN, Indexer, Queries, map_tensors, moved
from ringattn_nn.hf.layers.pooled import PooledKeys, pooled_keys
from ringattn_nn.hf.layers.scans import Documents, Scan
from ringattn_nn.modes import unobserved
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.sequence_plan import SequencePlan

# Scores times this are as good as equal, and their gradient still fits fp32's and bf16's exponent.
VANISHING = 2.0**-30
INDEXER = "a layer with an indexer"


class ShardedCall(Call):
    """`mask` is None for a call with a plan of the user's own. `kernels` is for `Scan.run_documents`."""

    attends_at_padding = False
    padding_is_read = False  # by the caller; attention also runs there for a hook's sake, and FlashAttention never
    sharing: Callable[..., Any] | None = None  # takes the place of `run_decoder`, to compute common prefixes once
    averages_unseen = False  # a query that sees no key gets the mean of all values

    def __init__(
        self, plan: SequencePlan, mask: ShardedMask | None, real: Tensor, keywords: Collection[str], kernels: Any
    ) -> None:
        self.plan, self.config, self.mask, self.real = plan, plan.config, mask, real
        self.keywords, self.kernels = keywords, kernels
        self.plans: dict[Pattern, tuple[SequencePlan, SequencePlan | None]] = {}
        self.blind_plans: dict[Pattern, tuple[SequencePlan, SequencePlan] | None] = {}
        self.documents: Documents | None = None
        self.queries: dict[SequencePlan, Queries] = {}
        self.nothing_chosen: dict[nn.Module, Any] = {}  # by indexer, results of the right shapes

    def batch(self, feature: str) -> ShardedMask:
        if self.mask is None:
            raise ValueError(f"{feature} needs to know the whole batch; make the call's arguments with shard_batch")
        return self.mask

    def on_any_rank(self, flag: bool) -> bool:
        """For what depends on the user's hooks, which may be on one rank alone."""
        return b"\1" in self.config.all_gather_bytes(bytes([flag]), "looking for hooks")

    def pattern(self, request: Mapping[str, Any]) -> Pattern:
        is_in_plan = self.mask is not None and self.mask.whole.dense is not None
        return Pattern(causal=False) if is_in_plan else super().pattern(request)

    def attend(
        self,
        attention: HybridSPAttention,
        pattern: Pattern,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        indices: Tensor | None = None,
    ) -> Tensor:
        run = self.planned(attention, pattern, indices)
        may_be_blind = self.attends_at_padding or pattern.function is not None or indices is not None
        if not (self.averages_unseen and may_be_blind) or sinks is not None:  # a sink would take all the weight
            return run(q, k, v, sinks=sinks)
        output, lse = run(q, k, v, return_lse=True)
        blind_plans = self.plans_of_blind_queries(pattern, lse)
        return output if blind_plans is None else output + mean_of_values(attention, q, k, v, *blind_plans)

    def attend_with_lse(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self.planned(attention, pattern, None)(q, k, v, sinks=sinks, return_lse=True)

    def attend_to_chosen(
        self, attention: HybridSPAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, indices: Tensor
    ) -> Tensor:
        if self.batch(INDEXER).documents is not None:
            indices = (indices + self.document_starts[..., None]).masked_fill_(indices < 0, NONE_CHOSEN)
        return self.attend(attention, CAUSAL, q, k, v, sinks, indices)

    def planned(self, attention: HybridSPAttention, pattern: Pattern, indices: Tensor | None) -> Callable[..., Any]:
        plan, kv_plan = self.plan, None
        if pattern.needs_own_plan:
            plan, kv_plan = self.plans_for(pattern)
            attention.causal &= kv_plan is None or pattern.blocks is None
        elif self.attends_at_padding and self.mask is not None and self.mask.padded_plans is not None:
            plan, kv_plan = self.mask.padded_plans
        return partial(attention, plan=plan, kv_plan=kv_plan, indices=indices)

    def choose(self, indexer: Indexer) -> Any:
        if is_replaying() and indexer.module in self.nothing_chosen:  # keep_attention has the indices
            return self.nothing_chosen[indexer.module]
        own, runs, size = self.plan, self.plan_of_runs, self.config.size
        with torch.no_grad():
            if runs is not own:
                indexer.inputs = map_tensors(indexer.inputs, lambda x: moved(x, own.to_heads, runs.to_tokens, size))
            states, queries = [runs.gather(tensor) for tensor in indexer.states()], self.queries_of(runs)
            chosen = indexer.choose(queries, partial(indexer.keys_of, states, queries))
            if runs is not own:
                chosen = map_tensors(chosen, lambda x: moved(x, runs.to_heads, own.to_tokens, size))
        self.nothing_chosen[indexer.module] = map_tensors(chosen, lambda x: x.new_full((), NONE_CHOSEN).expand_as(x))
        return chosen

    def pool(self, compressor: Indexer) -> PooledKeys:
        states, queries = [self.whole(tensor) for tensor in compressor.states()], self.queries_of(self.plan)
        return pooled_keys(queries, partial(compressor.keys_of, states, queries))

    @cached_property
    def plan_of_runs(self) -> SequencePlan:
        """An indexer takes neighbouring queries, which a striped shard does not have."""
        return self.config.plan(self.plan.seq_len, layout="zigzag") if self.plan.layout == "striped" else self.plan

    @unobserved
    def queries_of(self, plan: SequencePlan) -> Queries:
        batch = self.batch(INDEXER)
        if batch.whole.dense is not None:
            raise ValueError(f"{INDEXER} takes no 4D attention_mask")
        if plan not in self.queries:
            self.queries[plan] = Queries(batch.real, batch.documents, plan.indices[None], self.real.device)
        return self.queries[plan]

    @cached_property
    @unobserved
    def document_starts(self) -> Tensor:
        documents = self.batch(INDEXER).documents
        assert documents is not None
        return self.plan.shard(bounds_of_runs(documents)[0]).to(self.real.device, torch.int32)

    @torch.compiler.disable
    def plans_for(self, pattern: Pattern) -> tuple[SequencePlan, SequencePlan | None]:
        if pattern not in self.plans:
            batch = self.batch("attention in chunks or blocks, or under a mask function,")
            parts = self.plan, pattern, batch.real, batch.documents
            has_padded_queries = self.attends_at_padding and batch.is_padded
            self.plans[pattern] = plans_with_padded_queries(*parts) if has_padded_queries else (plan_with(*parts), None)
        return self.plans[pattern]

    @torch.compiler.disable
    @unobserved
    def plans_of_blind_queries(self, pattern: Pattern, lse: Tensor) -> tuple[SequencePlan, SequencePlan] | None:
        """Those of the queries that see no key, and of all keys. None if there is no such query."""
        if pattern not in self.blind_plans:
            is_blind = self.plan.gather(lse[:, 0].detach()).isneginf()
            plans = self.plan.with_masks(attention_mask=is_blind), self.plan.with_masks()
            self.blind_plans[pattern] = plans if is_blind.any() else None
        return self.blind_plans[pattern]

    def run_decoder(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        return forward(**arguments) if self.sharing is None else self.sharing(self, forward, arguments)

    def scan(self, scan: Scan) -> Tensor:
        return self.scan_through(scan, self.plan.to_heads, self.plan.to_tokens)

    def scan_through(
        self, scan: Scan, to_heads: Callable[[Tensor], Tensor], to_tokens: Callable[[Tensor, int], Tensor]
    ) -> Tensor:
        """The two functions move the layer's tokens to whole rows of some heads, and back."""
        documents = self.batch("a convolution or recurrent layer").documents
        tensors = scan.share(to_heads, self.config.rank, self.config.size)
        if documents is None:
            output = scan.run_whole(tensors)
        else:
            if self.documents is None:
                self.documents = _flattened(documents, self.real.device)
            output = scan.run_documents(tensors, self.documents, self.kernels)
        return to_tokens(output, output.shape[2] * self.config.size)[:, :, : scan.heads]

    def local_mask(self) -> Tensor | None:
        batch = self.batch("a convolution or recurrent layer")
        return self.plan.shard(self.real) if batch.is_padded else None

    def token_counts(self) -> Tensor:
        return self.plan.shard(self.whole_counts())

    def whole_counts(self) -> Tensor:
        """`token_counts` of all ranks."""
        documents = self.batch("a layer that counts its tokens").documents
        real = self.real[:1] if documents is None else self.real
        return Numbering().positions(real, None, documents).to(real.device)

    def whole(self, hidden: Tensor) -> Tensor:
        return self.plan.gather(hidden, grad="sum")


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
        arguments = {name: value for name, value in arguments.items() if name not in LABEL_KEYS}  # shards already
        local = cut_arguments(arguments, self.real.shape, self.plan.shard)
        self.sharded_inputs = [name for name in local if name.endswith("type_ids") and local[name] is not None]
        with self.noise():
            self.decoded = output = super().run_decoder(forward, local | {"sp_plan": self.plan, "return_dict": True})
        if not self.gathers_output:
            return output
        whole = {name: self.gathered(value) for name, value in output.items() if name != "pooler_output"}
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


def mean_of_values(
    attention: HybridSPAttention, q: Tensor, k: Tensor, v: Tensor, queries: SequencePlan, keys: SequencePlan
) -> Tensor:
    """What an additive mask makes of a query that sees no key: rounding levels its scores, but not their gradient."""
    scale = q.shape[3] ** -0.5 if attention.scale is None else attention.scale
    softcap = attention.softcap and attention.softcap * VANISHING
    level = HybridSPAttention(attention.config, scale=scale * VANISHING, softcap=softcap, dropout=attention.dropout)
    dtype = torch.bfloat16 if torch.float16 in (q.dtype, v.dtype) else v.dtype
    q, k = (ScaledGradient.apply(tensor.to(dtype), 1 / VANISHING) for tensor in (q, k))
    with torch.autocast(q.device.type, enabled=False):
        return level(q, k, v.to(dtype), queries, kv_plan=keys).to(v.dtype)
