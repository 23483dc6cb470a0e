"""One forward pass that extends a `ShardedCache`: how its tokens are dealt out, and how they attend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.arguments import Inputs, read_inputs
from ringattn_nn.backends.contract import Intervals
from ringattn_nn.engine import decode
from ringattn_nn.engine.jobs import scores_of
from ringattn_nn.hf.generation.cache import NO_TOKEN, Placement, ShardedCache
from ringattn_nn.hf.models.mask import ShardedMask
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.sequence_plan import SequencePlan

# Bounds the memory of a later turn, in which every rank attends with the queries of all.
QUERIES_PER_EXCHANGE = 4096


def chunk_of(cache: ShardedCache, positions: Tensor, device: torch.device) -> Chunk:
    """`positions` is `[batch, tokens]` on the host, padded on the left with `NO_TOKEN`."""
    kind = SingleToken if positions.shape[1] == 1 else LaterChunk if cache.get_seq_length() else FirstChunk
    return kind(cache, positions, device)


class Chunk(ABC):
    def __init__(self, cache: ShardedCache, positions: Tensor, device: torch.device) -> None:
        self.cache, self.config, self.positions, self.device = cache, cache.config, positions, device
        self._placement = Placement(*(each.to(device) for each in cache.place(self.kept_here())))
        self.layers_done = 0
        self._intervals: dict[tuple[int, int], tuple[slice, Intervals | None]] = {}

    @abstractmethod
    def shard(self, whole: Tensor) -> Tensor:
        """The tokens that this rank's model takes, with `NO_TOKEN` in spare slots."""

    def kept_here(self) -> Tensor:
        """The positions of those whose keys this rank keeps."""
        return self.shard(self.positions)

    def attend(self, attention: HybridSPAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        """Store the next layer's keys and values, and attend with the options of `attention`."""
        if attention.dropout:
            raise ValueError("attention dropout is on, which generate does not apply; call model.eval() first")
        inputs = read_inputs(q, k, v, None, sinks)
        held = self.cache.store(self.layers_done, inputs.k, inputs.v, self._placement)
        self.layers_done += 1
        return self.output(attention, inputs, held).to(inputs.q.dtype)

    @abstractmethod
    def output(self, attention: HybridSPAttention, inputs: Inputs, held: Tensor) -> Tensor: ...

    def partial_output(
        self, attention: HybridSPAttention, inputs: Inputs, held: Tensor, positions: Tensor, first: int, q: Tensor
    ) -> Tensor:
        """Attend to this rank's part of the cache with `q`, the queries from column `first` of `positions`."""
        options = attention.options()
        key = options.window.left, first
        if key not in self._intervals:
            self._intervals[key] = self._find_keys(positions[:, first : first + q.shape[1]], options.window.left)
        slots, intervals = self._intervals[key]
        return decode.attend_to_own_keys(self.config, q, held[:, :, slots], intervals, scores_of(inputs, options, None))

    def _find_keys(self, positions: Tensor, left: int) -> tuple[slice, Intervals | None]:
        """The slots that these queries see, and each query's interval within them."""
        lo, hi = self.cache.slots_below(positions - left), self.cache.slots_below(positions + 1)
        # Filler after the last token sees nothing, and must keep the order.
        end_so_far = hi.cummax(1).values
        bounds = torch.stack([torch.where(positions == NO_TOKEN, end_so_far, lo), end_so_far])
        if not (seeing := lo < hi).any():
            return slice(0), None
        begin, end = int(lo[seeing].min()), int(hi.max())
        if positions.shape[1] == 1 and (lo == begin).all() and (hi == end).all():
            return slice(begin, end), Intervals(1, end - begin, band=(0, end - begin))
        table = (bounds - begin).clamp(min=0).to(self.device, torch.int32)
        return slice(begin, end), Intervals(positions.shape[1], end - begin, table)


class FirstChunk(Chunk):
    """The cache is empty, so this is sequence-parallel attention as in training."""

    @cached_property
    def plan(self) -> SequencePlan:
        # Striped, so that any window and any padded row lies evenly on the ring.
        real = self.positions != NO_TOKEN
        return self.config.plan(real.shape[1], layout="striped", attention_mask=None if real.all() else real)

    def shard(self, whole: Tensor) -> Tensor:
        return self.plan.shard(whole, fill=NO_TOKEN)

    def output(self, attention: HybridSPAttention, inputs: Inputs, held: Tensor) -> Tensor:
        return attention(inputs.q, inputs.k, inputs.v, self.plan, sinks=inputs.sinks)


class LaterChunk(Chunk):
    """Tokens are dealt round robin from where the last chunk stopped. Queries travel, as they are the fewer."""

    def in_whole_rounds(self, whole: Tensor) -> Tensor:
        before = self.cache.columns_dealt % self.config.size
        return pad(whole, (before, -(before + whole.shape[1]) % self.config.size), value=NO_TOKEN)

    def shard(self, whole: Tensor) -> Tensor:
        return self.in_whole_rounds(whole)[:, self.config.rank :: self.config.size]

    def output(self, attention: HybridSPAttention, inputs: Inputs, held: Tensor) -> Tensor:
        size = self.config.size
        attend = partial(self.partial_output, attention, inputs, held, self.in_whole_rounds(self.positions))
        slots = max(1, QUERIES_PER_EXCHANGE // size)
        pieces = (
            decode.attend_with_dealt_queries(self.config, q, partial(attend, number * slots * size)).to(q.dtype)
            for number, q in enumerate(inputs.q.split(slots, 1))
        )
        return torch.cat(list(pieces), 1)


class SingleToken(Chunk):
    """Every rank runs the model on it, and the rank whose turn it is keeps its keys."""

    def shard(self, whole: Tensor) -> Tensor:
        return whole

    def kept_here(self) -> Tensor:
        my_turn = self.cache.columns_dealt % self.config.size == self.config.rank
        return self.positions if my_turn else torch.full_like(self.positions, NO_TOKEN)

    def output(self, attention: HybridSPAttention, inputs: Inputs, held: Tensor) -> Tensor:
        partial_result = self.partial_output(attention, inputs, held, self.positions, 0, inputs.q)
        return decode.merge_shared_queries(self.config, partial_result)


class CachedMask(ShardedMask):
    """The mask of a call within `generate`, whose layers extend a `ShardedCache` and attend to it."""

    def __init__(self, chunk: Chunk, batch_size: int, tokens: int) -> None:
        self.chunk, self.config, self.shape = chunk, chunk.config, (batch_size, tokens)
        self.plan = self.window = None

    def attend(self, attention: HybridSPAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return self.chunk.attend(attention, q, k, v, sinks)
