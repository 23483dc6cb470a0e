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
from ringattn_nn.backends.contract import Intervals, OutAndLse
from ringattn_nn.hf.enable.layer_plans import plan_with
from ringattn_nn.hf.enable.patterns import Pattern
from ringattn_nn.hf.generation.cache import Reach, ShardedCache
from ringattn_nn.hf.generation.lookup import Lookup, SharedLookup, look_up, look_up_shared, reach_of
from ringattn_nn.hf.generation.store import NO_TOKEN, KeyStore, writable
from ringattn_nn.hf.layers.scans import Scan, Tensors
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.sequence_plan import SequencePlan

# Bounds the memory of a later turn, in which every rank attends with the queries of all.
QUERIES_PER_EXCHANGE = 4096


class Layer(NamedTuple):
    """One layer's call of attention. Layers are numbered in the order of their calls."""

    number: int
    reach: Reach
    attention: HybridSPAttention
    pattern: Pattern
    inputs: Inputs


def chunk_of(cache: ShardedCache, positions: Tensor, device: torch.device, has_windows: bool) -> Chunk:
    """`positions` is `[batch, tokens]` on the host, padded on the left with `NO_TOKEN`."""
    if positions.shape[1] == 1:
        return Steps(cache, positions, device)
    if cache.get_seq_length():
        return LaterChunk(cache, positions, device)
    # Striped lays any window and any padded row evenly on the ring. Without those, every layout leaves the cache level.
    return FirstChunk(cache, positions, device, "striped" if has_windows or (positions == NO_TOKEN).any() else "auto")


class Chunk(ABC):
    """The tokens at these `[batch, tokens]` positions. What it works out for one layer serves all layers like it."""

    def __init__(self, cache: ShardedCache, positions: Tensor, device: torch.device) -> None:
        self.cache, self.config, self.positions, self.device = cache, cache.config, positions, device
        self.paddings: list[int] = (positions == NO_TOKEN).sum(1).tolist()  # of each row
        self.attended = self.scanned = 0  # layers so far
        self._destinations: dict[Reach, Tensor] = {}
        self._lookups: dict[tuple[object, ...], tuple[SharedLookup | None, Lookup | None]] = {}

    @abstractmethod
    def shard(self, whole: Tensor) -> Tensor:
        """The tokens that this rank's model takes, with `NO_TOKEN` in spare slots."""

    def kept_here(self, reach: Reach) -> Tensor:
        """The positions of those whose keys this rank keeps."""
        return self.shard(self.positions)

    def attend(
        self,
        attention: HybridSPAttention,
        pattern: Pattern,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        indices: Tensor | None = None,
    ) -> OutAndLse:
        """Store the next layer's keys and values, and attend with the options of `attention`. Indices are positions."""
        if attention.dropout:
            raise ValueError("attention dropout is on, which generate does not apply; call model.eval() first")
        inputs = read_inputs(q, k, v, None, sinks)._replace(indices=indices)
        reach = self.cache.reaches.setdefault(self.attended, reach_of(pattern))
        store = self.cache.store_for(reach)
        if reach not in self._destinations:
            kept = self.kept_here(reach)
            slots = store.place(kept)
            first_slots = torch.arange(len(kept), device="cpu")[:, None] * store.positions.shape[1]
            self._destinations[reach] = self.destinations(kept, first_slots + slots).to(self.device)
        for held, new in zip(store.tensors_for(self.attended, inputs.k, inputs.v), (inputs.k, inputs.v), strict=True):
            self.write(held.flatten(0, 1), new, self._destinations[reach])
        layer = Layer(self.attended, reach, attention, pattern, inputs)
        self.attended += 1
        out, lse = self.output(layer)
        return OutAndLse(out.to(inputs.q.dtype), lse)

    def destinations(self, kept: Tensor, slots: Tensor) -> Tensor:
        """What `write` needs to know. `slots` count through all rows of the store."""
        real = kept != NO_TOKEN
        return torch.stack([slots[real], *real.nonzero().unbind(1)])

    def write(self, held: Tensor, new: Tensor, destinations: Tensor) -> None:
        """Copy from `[batch, tokens, heads, size]` to `[slots, heads, size]`."""
        slots, rows, columns = destinations
        held.index_copy_(0, slots, new[rows, columns])

    @abstractmethod
    def output(self, layer: Layer) -> OutAndLse:
        """The layer's attention for this rank's tokens."""

    def scan(self, scan: Scan, is_step: bool) -> Tensor:
        """Carry the next scan on from its state. The heads are split, and all ranks then get the whole state."""
        rank, size = self.config.rank, self.config.size
        state = self.state()
        state = None if state is None else scan.divisible(state, 1, size).chunk(size, 1)[rank].contiguous()
        output, state = self.resume(scan, scan.share(self.to_heads, rank, size), state, is_step)
        self.keep_state(self.config.all_gather(state).movedim(0, 1).flatten(1, 2)[:, : scan.heads].contiguous())
        return self.to_tokens(output)[:, :, : scan.heads]

    def state(self) -> Tensor | None:
        """The next scan's, which it may change in place. None in the first chunk."""
        if self.scanned == len(self.cache.states):
            return None
        self.cache.states[self.scanned] = state = writable(self.cache.states[self.scanned])
        return state

    def keep_state(self, state: Tensor) -> None:
        """Replace it, and go on to the next scan."""
        self.cache.states[self.scanned : self.scanned + 1] = [state]
        self.scanned += 1

    def resume(self, scan: Scan, tensors: Tensors, state: Tensor | None, is_step: bool) -> tuple[Tensor, Tensor]:
        """Padding must not touch a state, so rows that have any go one by one."""
        if not any(self.paddings):
            return scan.resume(tensors, state, is_step)
        output, states = torch.zeros_like(tensors[scan.MAIN]), {}
        for row, padding in enumerate(self.paddings):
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
        """The inverse of `to_heads`."""
        return x

    def now(self, table: Tensor) -> Tensor:
        """This pass's entry of a table that has one for each step."""
        return table[0]

    def partial_output(self, layer: Layer, positions: Tensor, first: int, q: Tensor, final: bool = False) -> OutAndLse:
        """Attend to this rank's part of the cache with `q`, the queries from `first` on of `[batch, all, steps]`."""
        store, shared = self.cache.stores[layer.reach], self.cache.shared
        key = layer.reach, layer.pattern.window, layer.pattern.chunk, first
        if key not in self._lookups:
            queries = layer.pattern, positions[:, first : first + q.shape[1]], self.device
            self._lookups[key] = shared and look_up_shared(shared, layer.reach, *queries), look_up(store, *queries)
        (in_prompts, in_rows), so_far = self._lookups[key], None
        if shared and in_prompts:
            by_prompt = q.flatten(0, 1).index_select(0, in_prompts.queries).unflatten(0, (len(shared.lengths), -1))
            out, lse = self._attend_to(shared.stores[layer.reach], in_prompts.lookup, layer, by_prompt)
            out, lse = (
                x.flatten(0, 1).index_select(0, in_prompts.results).unflatten(0, q.shape[:2]) for x in (out, lse.mT)
            )
            so_far = OutAndLse(out, lse.mT.contiguous())
        return self._attend_to(store, in_rows, layer, q, so_far, final)

    def _attend_to(
        self,
        store: KeyStore,
        lookup: Lookup | None,
        layer: Layer,
        q: Tensor,
        so_far: OutAndLse | None = None,
        final: bool = False,
    ) -> OutAndLse:
        k, v = (tensor[:, lookup.slots if lookup else slice(0)] for tensor in store.layers[layer.number])
        intervals = Intervals(q.shape[1], k.shape[1], self.now(lookup.bounds)) if lookup else None
        scores = score_params(layer.inputs, layer.attention.options())
        positions = None
        if lookup and scores.indices is not None:
            positions = store.positions[:, lookup.slots].to(self.device, torch.int32).contiguous()
        return decode.attend_to_own_keys(self.config.group, q, k, v, intervals, scores, so_far, final, positions)


class FirstChunk(Chunk):
    """The cache is empty, so this is sequence-parallel attention as in training."""

    def __init__(self, cache: ShardedCache, positions: Tensor, device: torch.device, layout: str) -> None:
        self.real = real = positions != NO_TOKEN
        self.plan = cache.config.plan(real.shape[1], layout=layout, attention_mask=None if real.all() else real)
        self.plans: dict[Pattern, SequencePlan] = {}
        super().__init__(cache, positions, device)

    def shard(self, whole: Tensor) -> Tensor:
        return self.plan.shard(whole, fill=NO_TOKEN)

    def kept_here(self, reach: Reach) -> Tensor:
        """This chunk does not read the cache, so what lies before a window is never stored."""
        positions = self.shard(self.positions)
        if reach is None:
            return positions
        return positions.masked_fill(~self.cache.is_needed(positions, reach, self.real.sum(1)), NO_TOKEN)

    def output(self, layer: Layer) -> OutAndLse:
        pattern, inputs = layer.pattern, layer.inputs
        if pattern not in self.plans:
            is_plain = pattern.chunk is None and pattern.blocks is None
            self.plans[pattern] = self.plan if is_plain else plan_with(self.plan, pattern, self.real, None)
        if (indices := inputs.indices) is not None:  # the plan counts the padding too
            indices = (indices + (~self.real).sum(1).to(indices)[:, None, None]).masked_fill_(indices < 0, NO_TOKEN)
        options = {"indices": indices, "sinks": inputs.sinks, "return_lse": True}
        return OutAndLse(*layer.attention(inputs.q, inputs.k, inputs.v, self.plans[pattern], **options))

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

    def output(self, layer: Layer) -> OutAndLse:
        size, grid = self.config.size, self.config.group.grid
        positions, inputs = self.in_whole_rounds(self.positions)[..., None], layer.inputs
        slots, outs, lses = max(1, QUERIES_PER_EXCHANGE // size), [], []
        for first in range(0, inputs.q.shape[1], slots):
            if inputs.indices is not None:
                indices = decode.of_all_queries(grid, inputs.indices[:, first : first + slots])
                layer = layer._replace(inputs=inputs._replace(indices=indices))
            attend = partial(self.partial_output, layer, positions, first * size)
            out, lse = decode.attend_with_sharded_queries(grid, inputs.q[:, first : first + slots], attend)
            outs.append(out.to(inputs.q.dtype))
            lses.append(lse.clone())
        return OutAndLse(torch.cat(outs, 1), torch.cat(lses, 2))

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


class Steps(Chunk):
    """One pass for each column. Every rank runs the model on it, and the rank whose turn it is keeps its keys.

    The passes differ only in the contents of tensors, and after the first the host has no more to work out. So a CUDA
    graph of one serves for all.
    """

    def __init__(self, cache: ShardedCache, positions: Tensor, device: torch.device) -> None:
        super().__init__(cache, positions, device)
        self.begin(torch.zeros(1, dtype=torch.int64, device=device))

    def begin(self, step: Tensor) -> None:
        """Start the pass for that column, whose number is `[1]` on the device."""
        self.step, self.attended, self.scanned = step, 0, 0
        self._entries: dict[Tensor, Tensor] = {}

    def now(self, table: Tensor) -> Tensor:
        if table not in self._entries:
            self._entries[table] = table.index_select(0, self.step)[0]
        return self._entries[table]

    def shard(self, whole: Tensor) -> Tensor:
        return whole

    def kept_here(self, reach: Reach) -> Tensor:
        columns = self.cache.columns_dealt + torch.arange(self.positions.shape[1], device="cpu")
        return self.positions.masked_fill(columns % self.config.size != self.config.rank, NO_TOKEN)

    def destinations(self, kept: Tensor, slots: Tensor) -> Tensor:
        """Out of its turn a rank writes too, to a free slot."""
        return slots.T.contiguous()

    def write(self, held: Tensor, new: Tensor, destinations: Tensor) -> None:
        held.index_copy_(0, self.now(destinations), new[:, 0])

    def output(self, layer: Layer) -> OutAndLse:
        result = self.partial_output(layer, self.positions[:, None], 0, layer.inputs.q, final=self.config.size == 1)
        return decode.merge_shared_queries(self.config.group.grid, result)

    def scan(self, scan: Scan, is_step: bool) -> Tensor:
        held = self.state()
        output, state = self.resume(scan, scan.tensors, held, is_step)
        self.keep_state(held.copy_(state) if held is not None and held.dtype == state.dtype else state)
        return output
