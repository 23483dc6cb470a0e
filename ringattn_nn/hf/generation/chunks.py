"""One forward pass that extends a `ShardedCache`: how its tokens are sharded, and how they attend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property, partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.attention import decode
from ringattn_nn.attention.arguments import Inputs, read_inputs
from ringattn_nn.attention.spec import score_params
from ringattn_nn.backends.contract import Intervals
from ringattn_nn.hf.enable.patterns import Pattern
from ringattn_nn.hf.enable.sharded_call import plan_with
from ringattn_nn.hf.generation.cache import NO_TOKEN, Placement, ShardedCache
from ringattn_nn.hf.layers.scans import Scan, Tensors
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.sequence_plan import SequencePlan

# Bounds the memory of a later turn, in which every rank attends with the queries of all.
QUERIES_PER_EXCHANGE = 4096


class Layer(NamedTuple):
    """One layer's call of attention, and all of its keys and values that this rank holds."""

    attention: HybridSPAttention
    pattern: Pattern
    inputs: Inputs
    keys: Tensor
    values: Tensor


def chunk_of(cache: ShardedCache, positions: Tensor, device: torch.device, has_windows: bool) -> Chunk:
    """`positions` is `[batch, tokens]` on the host, padded on the left with `NO_TOKEN`."""
    if positions.shape[1] == 1:
        return SingleToken(cache, positions, device)
    if cache.get_seq_length():
        return LaterChunk(cache, positions, device)
    # Striped lays any window and any padded row evenly on the ring. Without those, every layout leaves the cache level.
    return FirstChunk(cache, positions, device, "striped" if has_windows or (positions == NO_TOKEN).any() else "auto")


class Chunk(ABC):
    def __init__(self, cache: ShardedCache, positions: Tensor, device: torch.device) -> None:
        self.cache, self.config, self.positions, self.device = cache, cache.config, positions, device
        self._placement = Placement(*(each.to(device) for each in cache.place(self.kept_here())))
        self.stored = self.scanned = 0
        self._intervals: dict[tuple[object, ...], tuple[slice, Intervals | None]] = {}

    @abstractmethod
    def shard(self, whole: Tensor) -> Tensor:
        """The tokens that this rank's model takes, with `NO_TOKEN` in spare slots."""

    def kept_here(self) -> Tensor:
        """The positions of those whose keys this rank keeps."""
        return self.shard(self.positions)

    def attend(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Store the next layer's keys and values, and attend with the options of `attention`."""
        if attention.dropout:
            raise ValueError("attention dropout is on, which generate does not apply; call model.eval() first")
        inputs = read_inputs(q, k, v, None, sinks)
        keys, values = self.cache.store(self.stored, inputs.k, inputs.v, self._placement)
        self.stored += 1
        return self.output(Layer(attention, pattern, inputs, keys, values)).to(inputs.q.dtype)

    @abstractmethod
    def output(self, layer: Layer) -> Tensor: ...

    def scan(self, scan: Scan, is_step: bool) -> Tensor:
        """Carry the next scan on from its state. The heads are split, and all ranks then get the whole state."""
        rank, size = self.config.rank, self.config.size
        state = self.cache.state(self.scanned)
        state = None if state is None else scan.divisible(state, 1, size).chunk(size, 1)[rank].contiguous()
        output, state = self.resume(scan, scan.share(self.to_heads, rank, size), state, is_step)
        self.keep_state(self.config.all_gather(state).movedim(0, 1).flatten(1, 2)[:, : scan.heads].contiguous())
        return self.to_tokens(output)[:, :, : scan.heads]

    def keep_state(self, state: Tensor) -> None:
        self.cache.states[self.scanned : self.scanned + 1] = [state]
        self.scanned += 1

    def resume(self, scan: Scan, tensors: Tensors, state: Tensor | None, is_step: bool) -> tuple[Tensor, Tensor]:
        """Padding must not touch a state, so rows that have any go one by one."""
        paddings = (self.positions == NO_TOKEN).sum(1).tolist()
        if not any(paddings):
            return scan.resume(tensors, state, is_step)
        output, states = torch.zeros_like(tensors[scan.MAIN]), {}
        for row, padding in enumerate(paddings):
            if padding < output.shape[1]:
                tokens = slice(row, row + 1), slice(padding, None)
                own = scan.per_token(tensors, itemgetter(tokens))
                output[tokens], states[row] = scan.resume(own, None if state is None else state[tokens[0]], is_step)
        if state is None:
            some = next(iter(states.values()))
            state = some.new_zeros(len(output), *some.shape[1:])
        return output, torch.cat([states.get(row, state[row, None]) for row in range(len(output))])

    def to_heads(self, x: Tensor) -> Tensor:
        """As the plan's, for this chunk's columns."""
        return x

    def to_tokens(self, x: Tensor) -> Tensor:
        return x

    def partial_output(self, layer: Layer, positions: Tensor, first: int, q: Tensor) -> Tensor:
        """Attend to this rank's part of the cache with `q`, the queries from column `first` of `positions`."""
        key = layer.pattern.window, layer.pattern.chunk, first
        if key not in self._intervals:
            self._intervals[key] = self._find_keys(positions[:, first : first + q.shape[1]], layer.pattern)
        slots, intervals = self._intervals[key]
        scores = score_params(layer.inputs, layer.attention.options())
        keys, values = layer.keys[:, slots], layer.values[:, slots]
        return decode.attend_to_own_keys(self.config.group, q, keys, values, intervals, scores)

    def _find_keys(self, positions: Tensor, pattern: Pattern) -> tuple[slice, Intervals | None]:
        """The slots that these queries see, and each query's interval within them."""
        left = pattern.window[0] if pattern.window else None
        earliest = torch.zeros_like(positions) if left is None else positions - left
        if pattern.chunk is not None:
            earliest = positions - positions % pattern.chunk
        lo, hi = self.cache.slots_below(earliest), self.cache.slots_below(positions + 1)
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

    def __init__(self, cache: ShardedCache, positions: Tensor, device: torch.device, layout: str) -> None:
        self.real = real = positions != NO_TOKEN
        self.plan = cache.config.plan(real.shape[1], layout=layout, attention_mask=None if real.all() else real)
        self.plans: dict[Pattern, SequencePlan] = {}
        super().__init__(cache, positions, device)

    def shard(self, whole: Tensor) -> Tensor:
        return self.plan.shard(whole, fill=NO_TOKEN)

    def output(self, layer: Layer) -> Tensor:
        pattern, inputs = layer.pattern, layer.inputs
        if pattern not in self.plans:
            is_plain = pattern.chunk is None and pattern.blocks is None
            self.plans[pattern] = self.plan if is_plain else plan_with(self.plan, pattern, self.real, None)
        return layer.attention(inputs.q, inputs.k, inputs.v, self.plans[pattern], sinks=inputs.sinks)

    def to_heads(self, x: Tensor) -> Tensor:
        return self.plan.to_heads(x)

    def to_tokens(self, x: Tensor) -> Tensor:
        return self.plan.to_tokens(x, x.shape[2] * self.config.size)


class LaterChunk(Chunk):
    """Tokens are sharded round robin from where the last chunk stopped. Queries travel, as they are the fewer."""

    def in_whole_rounds(self, whole: Tensor) -> Tensor:
        before = self.cache.columns_dealt % self.config.size
        return pad(whole, (before, -(before + whole.shape[-1]) % self.config.size), value=NO_TOKEN)

    def shard(self, whole: Tensor) -> Tensor:
        return self.in_whole_rounds(whole)[:, self.config.rank :: self.config.size]

    def output(self, layer: Layer) -> Tensor:
        size, grid = self.config.size, self.config.group.grid
        attend = partial(self.partial_output, layer, self.in_whole_rounds(self.positions))
        slots = max(1, QUERIES_PER_EXCHANGE // size)
        pieces = (
            decode.attend_with_sharded_queries(grid, q, partial(attend, number * slots * size)).to(q.dtype)
            for number, q in enumerate(layer.inputs.q.split(slots, 1))
        )
        return torch.cat(list(pieces), 1)

    @cached_property
    def end_to_end(self) -> SequencePlan:
        """The ranks' shards one after another, which a transposition turns into rounds."""
        return self.config.plan(self.in_whole_rounds(self.positions).shape[1], layout="contiguous")

    def to_heads(self, x: Tensor) -> Tensor:
        rounds = self.end_to_end.to_heads(x).unflatten(1, (self.config.size, -1)).transpose(1, 2).flatten(1, 2)
        return rounds.narrow(1, self.cache.columns_dealt % self.config.size, self.positions.shape[1])

    def to_tokens(self, x: Tensor) -> Tensor:
        rounds = self.in_whole_rounds(x.movedim(1, -1)).movedim(-1, 1)
        shards = rounds.unflatten(1, (-1, self.config.size)).transpose(1, 2).flatten(1, 2)
        return self.end_to_end.to_tokens(shards, x.shape[2] * self.config.size)


class SingleToken(Chunk):
    """Every rank runs the model on it, and the rank whose turn it is keeps its keys."""

    def shard(self, whole: Tensor) -> Tensor:
        return whole

    def kept_here(self) -> Tensor:
        my_turn = self.cache.columns_dealt % self.config.size == self.config.rank
        return self.positions if my_turn else torch.full_like(self.positions, NO_TOKEN)

    def output(self, layer: Layer) -> Tensor:
        partial_result = self.partial_output(layer, self.positions, 0, layer.inputs.q)
        return decode.merge_shared_queries(self.config.group.grid, partial_result)

    def scan(self, scan: Scan, is_step: bool) -> Tensor:
        output, state = self.resume(scan, scan.tensors, self.cache.state(self.scanned), is_step)
        self.keep_state(state)
        return output
