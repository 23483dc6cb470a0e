"""The `Call` of generation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ringattn_nn.hf.enable.adapter import Adapter
from ringattn_nn.hf.enable.call import Call
from ringattn_nn.hf.enable.patterns import CAUSAL, Pattern
from ringattn_nn.hf.generation.cache import ShardedCache
from ringattn_nn.hf.generation.chunks import Chunk
from ringattn_nn.hf.generation.indexed import IndexedPass
from ringattn_nn.hf.layers.indexers import Indexer
from ringattn_nn.hf.layers.pooled import PooledKeys
from ringattn_nn.hf.layers.scans import Scan
from ringattn_nn.modules import HybridSPAttention


class CachedCall(Call):
    """Answers the layers from the running chunk. `real` covers the conversation so far, that chunk included."""

    is_step = False  # the model's own cache would take this for a generated token
    chunk: Chunk
    indexed: IndexedPass  # if the adapter has indexers

    def __init__(self, adapter: Adapter, cache: ShardedCache, real: Tensor) -> None:
        self.adapter, self.cache, self.config, self.real = adapter, cache, cache.config, real

    def pattern(self, request: Mapping[str, Any]) -> Pattern:
        pattern = super().pattern(request)
        if not pattern.causal:
            raise ValueError("generate needs causal attention; this model's is bidirectional, or has its own mask")
        return pattern

    def attend(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        return self.chunk.attend(attention, pattern, q, k, v, sinks).out

    def attend_with_lse(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self.chunk.attend(attention, pattern, q, k, v, sinks)

    def attend_to_chosen(
        self, attention: HybridSPAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, indices: Tensor
    ) -> Tensor:
        return self.chunk.attend(attention, CAUSAL, q, k, v, sinks, self.indexed.as_positions(indices)).out

    def choose(self, indexer: Indexer) -> Any:
        return self.indexed.choose(indexer)

    def pool(self, compressor: Indexer) -> PooledKeys:
        return self.indexed.pool(compressor)

    def scan(self, scan: Scan) -> Tensor:
        return self.chunk.scan(scan, self.is_step)

    def local_mask(self) -> None:
        """Scans leave padding out."""
