"""Layers with an indexer or with pooled keys, in generation. Every rank keeps all index keys, which are small."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.hf.generation.chunks import Chunk
from ringattn_nn.hf.generation.store import NO_TOKEN, with_room
from ringattn_nn.hf.layers.indexers import NONE_CHOSEN, Document, Indexer, Keys, Queries, map_tensors, moved
from ringattn_nn.hf.layers.pooled import PooledKeys, pooled_keys


class IndexedPass:
    """One forward pass.

    Args:
        chunk: its tokens.
        real: `[rows, columns]`, the attention mask of the whole conversation.
        columns: `[rows, tokens]`, where the chunk's tokens lie in that, or `NO_TOKEN`.
        lengths: `[rows]`, the real tokens before the chunk.
    """

    def __init__(self, chunk: Chunk, real: Tensor, columns: Tensor, lengths: Tensor) -> None:
        self.chunk, self.width, self.layers = chunk, real.shape[1], 0
        # Indexers take neighbouring queries, and a chunk deals its tokens out one by one. One token is on all ranks.
        self.runs = chunk.config.plan(columns.shape[1], layout="zigzag") if columns.shape[1] > 1 else None
        own = columns if self.runs is None else chunk.shard(columns)
        self.queries = self.in_runs = Queries(real, None, own, chunk.device)
        if self.runs is not None:
            self.in_runs = Queries(real, None, self.runs.shard(columns, fill=NO_TOKEN), chunk.device)
        self.counts = (lengths[:, None] + pad((columns != NO_TOKEN).cumsum(1), (1, 0))).to(chunk.device)

    def to_runs(self, tensor: Tensor) -> Tensor:
        return tensor if self.runs is None else moved(tensor, self.chunk.to_heads, self.runs.to_tokens, self.size)

    def from_runs(self, tensor: Tensor) -> Tensor:
        if self.runs is None:
            return tensor
        return moved(tensor, self.runs.to_heads, lambda whole, heads: self.chunk.to_tokens(whole), self.size)

    @property
    def size(self) -> int:
        return self.chunk.config.size

    def choose(self, indexer: Indexer) -> Any:
        """As `Call.choose`."""
        indexer.inputs = map_tensors(indexer.inputs, self.to_runs)
        keys = self.extended(indexer, indexer.states())
        return map_tensors(indexer.choose(self.in_runs, partial(self.keys_of, indexer, keys)), self.from_runs)

    def pool(self, compressor: Indexer) -> PooledKeys:
        """As `Call.pool`."""
        keys = self.extended(compressor, [self.to_runs(tensor) for tensor in compressor.states()])
        return pooled_keys(self.queries, partial(self.keys_of, compressor, keys))

    def extended(self, indexer: Indexer, states: list[Tensor]) -> Keys:
        """The next layer's keys by position, or by group of positions, once this chunk's are among them."""
        whole = states if self.runs is None else [self.runs.gather(tensor) for tensor in states]
        new, group_size, tail = indexer.keys(whole, self.counts, self.chunk.state)
        if tail is not None:
            self.chunk.keep_state(tail)
        if indexer.key_function is None:  # still by column. The next real token overwrites what padding leaves
            new = gather_rows(new, self.counts.diff().argsort(dim=1, descending=True, stable=True))
        slots = self.counts[:, :1] // group_size + torch.arange(new.shape[1], device=new.device)
        held = self.chunk.cache.index_keys
        keys = held.get(self.layers, new[:, :0])
        held[self.layers] = keys = with_room(keys, -(-self.width // group_size) + new.shape[1], 0)
        keys[torch.arange(len(keys), device=keys.device)[:, None], slots] = new
        self.layers += 1
        return Keys(keys, group_size)

    def keys_of(self, indexer: Indexer, keys: Keys, document: Document) -> Keys:
        of_row = keys.tensor[document.row, None, : -(-self.width // keys.group_size)]
        if indexer.key_function is None:  # it counts columns, padding included
            of_row = gather_rows(of_row, self.queries.counts_in(document)[:, :-1])
        return keys._replace(tensor=of_row)

    def as_positions(self, columns: Tensor) -> Tensor:
        """`[rows, tokens, k]` indices, as the cache counts tokens."""
        positions = gather_rows(self.queries.counts.int(), columns.flatten(1)).view_as(columns)
        return positions.masked_fill_(columns < 0, NONE_CHOSEN)


def gather_rows(tensor: Tensor, columns: Tensor) -> Tensor:
    return tensor[torch.arange(len(tensor), device=tensor.device)[:, None], columns]
