"""`ShardedCache`: this rank's share of the keys and values, and which tokens they belong to."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.backends.abi import MAX_TOKENS
from ringattn_nn.config import SPConfig

NO_TOKEN = -1
ANOTHER_MODEL = "past_key_values was filled by another model, or in another dtype or on another device"
# Storage grows by a sixteenth: a token is copied 16 times on average, and at most 6% lies unused.
GROWTH_DIVISOR, SMALLEST_GROWTH = 16, 4


class Placement(NamedTuple):
    """Where the real tokens of a `[batch, tokens]` shard go."""

    rows: Tensor
    columns: Tensor
    slots: Tensor


class ShardedCache:
    """Keys and values for `generate`, sharded by token over all ranks of a group. Pass it again for a later turn.

    A token's position counts only the real tokens before it in its row, so padding takes no slot.
    """

    def __init__(self, config: SPConfig) -> None:
        if not isinstance(config, SPConfig):
            raise TypeError(f"config must be a ringattn_nn.SPConfig, got {type(config).__name__}")
        self.config = config
        self.reset()

    def reset(self) -> None:
        """Forget everything, and free the memory."""
        self.layers: list[Tensor] = []  # keys and values in turn, each `[batch, capacity, key_heads, head_dim]`
        self.states: list[Tensor] = []  # of convolutions and recurrent layers, whole on every rank
        self.origin: dict[str, object] = {}  # what, besides the tokens, all these depend on
        self.columns_dealt = 0  # the next one goes to the rank of this number, modulo the size
        # The rest is on the host. `positions` is sorted in each row, with `MAX_TOKENS` in the free slots.
        self.lengths = torch.zeros(0, dtype=torch.int64, device="cpu")
        self.token_ids = torch.zeros((0, 0), dtype=torch.int64, device="cpu")  # by position, of all ranks
        self.positions = torch.zeros((0, 0), dtype=torch.int64, device="cpu")  # by slot, of this rank

    @property
    def nbytes(self) -> int:
        """What keys, values and states take on this rank, spare capacity included."""
        return sum(layer.nbytes for layer in (*self.layers, *self.states))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The real tokens of the longest row, on all ranks together."""
        return max(self.lengths.tolist(), default=0)

    def __repr__(self) -> str:
        return f"ShardedCache({self.config!r}, lengths={self.lengths.tolist()}, nbytes={self.nbytes})"

    def keep_common_start(self, rows: list[Tensor]) -> list[Tensor]:
        """Drop what does not begin these rows of token ids. Returns the rest of each, which is at least one token."""
        if not self.get_seq_length():
            self.reset()
            self.lengths = self.lengths.new_zeros(len(rows))
            self.token_ids, self.positions = (self.lengths.new_zeros((len(rows), 0)) for _ in range(2))
        if len(rows) != len(self.lengths):
            raise ValueError(f"past_key_values holds {len(self.lengths)} rows, but this call has {len(rows)}")
        kept = []
        for number, (row, length) in enumerate(zip(rows, self.lengths.tolist(), strict=True)):
            both = min(length, len(row))
            common = int((self.token_ids[number, :both] == row[:both]).cumprod(0).sum())
            if length and not common:
                raise ValueError(
                    f"row {number} of input_ids does not begin like the tokens in past_key_values; pass the whole "
                    "conversation so far, or call reset() on the cache for a new one"
                )
            kept.append(min(common, len(row) - 1))
        if self.states and kept != self.lengths.tolist():  # a state cannot go back
            self.reset()
            return self.keep_common_start(rows)
        self.truncate(self.lengths.new_tensor(kept))
        return [row[count:] for row, count in zip(rows, kept, strict=True)]

    def truncate(self, lengths: Tensor) -> None:
        self.lengths = lengths
        self.positions = self.positions.masked_fill(self.positions >= lengths[:, None], MAX_TOKENS)

    def place(self, positions: Tensor) -> Placement:
        """Give slots to this rank's new tokens. `positions` is `[batch, tokens]`, with `NO_TOKEN` at padding."""
        real = positions != NO_TOKEN
        slots = self.slots_below(self.lengths[:, None]) + real.cumsum(1) - 1
        self.positions = _with_room(self.positions, 1, int(slots.max()) + 1, MAX_TOKENS)
        rows, columns = real.nonzero().unbind(1)
        self.positions[rows, slots[real]] = positions[real]
        return Placement(rows, columns, slots[real])

    def store(self, layer: int, k: Tensor, v: Tensor, placement: Placement) -> tuple[Tensor, Tensor]:
        """Write one layer's new keys and values, and return all of that layer's. Their head sizes may differ."""
        return self._write(2 * layer, k, placement), self._write(2 * layer + 1, v, placement)

    def _write(self, index: int, new: Tensor, placement: Placement) -> Tensor:
        if index == len(self.layers):
            if self.get_seq_length():
                raise ValueError(ANOTHER_MODEL)
            self.layers.append(new.new_zeros((len(new), 0, *new.shape[2:])))
        held = self.layers[index]
        if (held.dtype, held.device, held.shape[2:]) != (new.dtype, new.device, new.shape[2:]):
            raise ValueError(ANOTHER_MODEL)
        # Kernels may load, and then mask, the slots past a row's end: they must hold finite values.
        held = self.layers[index] = _with_room(held, 1, self.positions.shape[1], 0, exactly=True)
        rows, columns, slots = placement
        if len(rows):
            held[rows, slots] = new[rows, columns]
        return held

    def state(self, index: int) -> Tensor | None:
        """A scan's, which it may change in place. None in the first chunk."""
        if index < len(self.states):
            return _with_room(self.states[index], 0, 0, 0)
        if self.get_seq_length():
            raise ValueError(ANOTHER_MODEL)
        return None

    def commit(self, token_ids: Tensor, positions: Tensor, layers: int) -> None:
        """Count a whole chunk as cached, once every layer has stored its share."""
        if 2 * layers != len(self.layers):
            raise ValueError(ANOTHER_MODEL)
        real = positions != NO_TOKEN
        self.lengths = self.lengths + real.sum(1)
        self.token_ids = _with_room(self.token_ids, 1, self.get_seq_length(), NO_TOKEN)
        self.token_ids[real.nonzero()[:, 0], positions[real]] = token_ids[real]
        self.columns_dealt += positions.shape[1]

    def slots_below(self, positions: Tensor) -> Tensor:
        """For `[batch, n]` positions, how many of this rank's tokens in that row come before each."""
        return torch.searchsorted(self.positions, positions.contiguous())


def _with_room(tensor: Tensor, dim: int, needed: int, fill: int, exactly: bool = False) -> Tensor:
    if needed <= tensor.shape[dim]:
        frozen = tensor.is_inference() and not torch.is_inference_mode_enabled()  # by an earlier turn
        return tensor.clone() if frozen else tensor
    capacity = needed if exactly else needed + max(needed // GROWTH_DIVISOR, SMALLEST_GROWTH)
    return pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (0, capacity - tensor.shape[dim]), value=fill)
