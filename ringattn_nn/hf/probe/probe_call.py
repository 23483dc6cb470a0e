"""A call in which attention and scans leave every token to itself, so that whatever else mixes tokens shows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from ringattn_nn.config import SPConfig
from ringattn_nn.exactness import tensors_in
from ringattn_nn.hf.enable.call import Call
from ringattn_nn.hf.enable.patterns import CAUSAL, Pattern
from ringattn_nn.hf.layers.indexers import Indexer, Queries
from ringattn_nn.hf.layers.pooled import PooledKeys, pooled_keys
from ringattn_nn.hf.layers.scans import Scan
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.probing import CountTracker
from ringattn_nn.reference import dense_attention

EAGER_TOLERANCE = 1e-3


class ProbeCall(Call):
    """For a shard of `shape`, `[batch, tokens]`, of a sequence whose mask is `real`."""

    def __init__(self, real: Tensor, shape: torch.Size, checks_eager: bool = False) -> None:
        self.config, self.real, self.shape, self.checks_eager = SPConfig(), real, shape, checks_eager
        self.counts = CountTracker(shape[1])
        self.hidden: Any = None
        self.is_plainly_causal = True
        # A layer that is written for sharding scans between `sp_plan.to_heads` and `sp_plan.to_tokens`.
        self.plan = self.config.plan(shape[1])
        vars(self.plan)["to_tokens"] = lambda x, heads: x.new_ones(x.shape)

    def attend(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        if q.shape[:2] != self.shape:
            raise ValueError("it attends among groups of tokens that it forms itself")
        self.is_plainly_causal &= pattern.causal and pattern.blocks is None and pattern.function is None
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        # The gate depends on q and k, and so on the token's position.
        gate = adaptive_avg_pool1d((q.float() + k).flatten(0, 1), v.shape[3]).view(v.shape).sigmoid()
        return self.counts.ending_in_attention((v * gate).to(v.dtype))

    def attend_to_chosen(
        self, attention: HybridSPAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, indices: Tensor
    ) -> Tensor:
        return self.attend(attention, CAUSAL, q, k, v, sinks)

    def attend_with_lse(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self.attend(attention, pattern, q, k, v, sinks), q.new_zeros(q.shape[:3], dtype=torch.float32).mT

    def choose(self, indexer: Indexer) -> Any:
        queries = self.no_queries(indexer)
        return indexer.choose(queries, partial(indexer.keys_of, states_apart(indexer), queries))

    def pool(self, compressor: Indexer) -> PooledKeys:
        queries, states = self.no_queries(compressor), [tensor.nan_to_num() for tensor in states_apart(compressor)]
        return pooled_keys(queries, partial(compressor.keys_of, states, queries))

    def no_queries(self, indexer: Indexer) -> Queries:
        """All of this rank's tokens pass for filler, so nothing is chosen."""
        filler = torch.full(indexer.shape, -1, device="cpu")
        return Queries(torch.ones_like(filler, dtype=torch.bool), None, filler, indexer.device)

    def scan(self, scan: Scan) -> Tensor:
        return scan.tensors[scan.MAIN].clone()

    def local_mask(self) -> None:
        return None

    def token_counts(self) -> Tensor:
        return self.real.new_zeros((1, self.shape[1]), dtype=torch.long)

    def run_decoder(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        output = forward(**arguments)
        self.hidden = output[0]
        return output

    def check_eager(
        self, eager: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
    ) -> None:
        """A model's own eager function may do anything to the scores, and we would never call it."""
        if self.checks_eager:
            with torch.autocast(query.device.type, enabled=False):
                self.compare_eager(eager, query, key, value, options)

    @staticmethod
    def compare_eager(
        eager: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
    ) -> None:
        generator = torch.Generator("cpu").manual_seed(0)
        q, k, v = (
            torch.randn(x.shape, generator=generator, dtype=torch.float32, device="cpu").to(query.device)
            for x in (query, key, value)
        )
        scale = options.get("scaling") or q.shape[3] ** -0.5
        q = q * (4 / scale / q.shape[3] ** 0.5)  # scores large enough for a softcap to show
        sinks = options.get("s_aux")
        found = eager(q, k, v, None, **{**options, "dropout": 0.0})[0].float().cpu()
        tolerance = EAGER_TOLERANCE * (1 if q.device.type == "cpu" else 10)  # a GPU may multiply in TF32
        q, k, v = (x.transpose(1, 2).cpu() for x in (q, k, v))
        expected, _ = dense_attention(
            q,
            k,
            v,
            torch.ones(1, q.shape[1], k.shape[1], dtype=torch.bool, device="cpu"),
            scale=scale,
            softcap=options.get("softcap"),
            sinks=None if sinks is None else sinks.float().cpu(),
        )
        if found.shape != expected.shape or (found - expected).norm() > tolerance * expected.norm():
            raise ValueError("its eager attention is more than a softmax with a scale, a softcap and sinks")


def states_apart(indexer: Indexer) -> list[Tensor]:
    """Each rank makes them from its own tokens, so a NaN must have stayed with its token."""

    def has_nan(tensors: Any) -> Tensor:
        return torch.cat([tensor.isnan().reshape(*indexer.shape, -1) for tensor in tensors_in(tensors)], 2).any(2)

    states = indexer.states()
    if (has_nan(states) > has_nan(indexer.inputs)).any():
        raise ValueError("the indexer mixes tokens before it hands its keys to the cache")
    return states
