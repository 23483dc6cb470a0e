"""`ShardedCache`: this rank's share of a conversation's keys, values and states."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn_nn.config import SPConfig
from ringattn_nn.hf.generation.store import NO_TOKEN, KeyStore, with_room

Reach = int | None  # how many earlier tokens a layer's query sees at most. None is all
# Beyond its window, a layer keeps enough for the next turn to take back the end of the prompt or of the answer.
FEWEST_REWOUND, MOST_REWOUND, REWOUND_DIVISOR = 8, 256, 16


class SharedPrompts(NamedTuple):
    """The keys that several rows have in common. Each store has one row for each prompt."""

    stores: dict[Reach, KeyStore]
    lengths: Tensor  # `[prompts]`
    prompt_of_row: Tensor  # `[batch]`

    def rows_of_prompts(self) -> Tensor:
        """`[prompts, most rows]`. A prompt that has fewer repeats its last."""
        counts = self.prompt_of_row.bincount()[:, None]
        within = torch.arange(int(counts.max()), device="cpu").minimum(counts - 1)
        return self.prompt_of_row.argsort(stable=True)[counts.cumsum(0) - counts + within]


class ShardedCache:
    """Keys and values for `generate`, sharded by token over all ranks of a group. Pass it again for a later turn.

    A token's position counts only the real tokens before it in its row, so padding takes no slot.

    Args:
        config: the group for which the model was enabled.
    """

    def __init__(self, config: SPConfig) -> None:
        if not isinstance(config, SPConfig):
            raise TypeError(f"config must be a ringattn_nn.SPConfig, got {type(config).__name__}")
        self.config = config
        self.reset()

    def reset(self) -> None:
        """Forget everything, and free the memory."""
        self.reaches: dict[int, Reach] = {}  # by attention layer
        self.stores: dict[Reach, KeyStore] = {}
        self.shared: SharedPrompts | None = None  # what comes before the tokens in `stores`
        self.states: list[Tensor] = []  # of convolutions and recurrent layers, whole on every rank
        self.index_keys: dict[int, Tensor] = {}  # of indexers and compressors, likewise
        self.real = torch.zeros((0, 0), dtype=torch.bool, device="cpu")  # the last prompt's mask, which they may read
        self.origin: dict[str, object] = {}  # what, besides the tokens, all these depend on
        self.columns_dealt = 0  # the next one goes to the rank of this number, modulo the size
        # On the host, and the same on all ranks.
        self.lengths = self.prompt_lengths = torch.zeros(0, dtype=torch.int64, device="cpu")
        self.token_ids = torch.zeros((0, 0), dtype=torch.int64, device="cpu")  # by position

    @property
    def nbytes(self) -> int:
        """What keys, values and states take on this rank, spare capacity included."""
        stores = (*self.stores.values(), *(self.shared.stores.values() if self.shared else ()))
        return sum(held.nbytes for held in (*stores, *self.states, *self.index_keys.values()))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The real tokens of the longest row, on all ranks together. It is the same for every `layer_idx`."""
        return max(self.lengths.tolist(), default=0)

    def __repr__(self) -> str:
        return f"ShardedCache({self.config!r}, lengths={self.lengths.tolist()}, nbytes={self.nbytes})"

    def store_for(self, reach: Reach) -> KeyStore:
        """The store to which such a layer's new tokens go."""
        if reach not in self.stores:
            self.stores[reach] = KeyStore(len(self.lengths))
        return self.stores[reach]

    def commit(self, token_ids: Tensor, positions: Tensor) -> None:
        """Count these `[batch, tokens]` as cached, once every layer has stored its share."""
        real = positions != NO_TOKEN
        self.lengths = self.lengths + real.sum(1)
        self.token_ids = with_room(self.token_ids, self.get_seq_length(), NO_TOKEN)
        self.token_ids[real.nonzero()[:, 0], positions[real]] = token_ids[real]
        self.columns_dealt += positions.shape[1]
        for reach, store in self.stores.items():
            store.truncate(self.lengths)  # decoding places more tokens than it may come to
            if reach is not None:
                store.keep(self.is_needed(store.positions, reach, self.lengths))

    def is_needed(self, positions: Tensor, reach: int, lengths: Tensor) -> Tensor:
        """Which of `[batch, n]` positions a layer with a window keeps, once the rows have these lengths."""
        prompt = self.prompt_lengths[:, None]
        kept = reach + (prompt // REWOUND_DIVISOR).clamp(FEWEST_REWOUND, MOST_REWOUND)
        return (positions >= lengths[:, None] - kept) | ((positions >= prompt - kept) & (positions < prompt))

    # One row for each prompt, or for each sample

    def fork(self, prompt_of_row: Tensor) -> None:
        """Go from a row for each prompt to one for each sample. The keys so far stay where they are, once."""
        self.shared, self.stores = SharedPrompts(self.stores, self.lengths, prompt_of_row), {}
        self.lengths, self.prompt_lengths = self.lengths[prompt_of_row], self.prompt_lengths[prompt_of_row]
        self.token_ids = self.token_ids[prompt_of_row]
        self.states = [state[prompt_of_row.to(state.device)] for state in self.states]

    def join(self, prompt_of_row: Tensor) -> bool:
        """Undo a `fork` into these same rows, if there was one. Returns whether one can follow."""
        if self.shared and torch.equal(self.shared.prompt_of_row, prompt_of_row):
            self.token_ids = self.token_ids[self.shared.rows_of_prompts()[:, 0]]
            self.stores, self.lengths, self.shared = self.shared.stores, self.shared.lengths, None
            if self.states:  # they have gone on
                self.reset()
        return not self.get_seq_length() or (not self.shared and len(self.lengths) == int(prompt_of_row.max()) + 1)

    # A later turn

    def keep_common_start(self, rows: list[Tensor]) -> None:
        """Drop what does not begin these rows of token ids, so that at least one token of each is left to compute."""
        lengths = self.lengths.new_tensor([len(row) for row in rows])
        if not (self.get_seq_length() and self._rewind(self._common_lengths(rows).minimum(lengths - 1))):
            self.reset()
            self.lengths, self.token_ids = torch.zeros_like(lengths), lengths.new_zeros((len(rows), 0))
        self.prompt_lengths = lengths

    def _common_lengths(self, rows: list[Tensor]) -> Tensor:
        if len(rows) != len(self.lengths):
            raise ValueError(f"past_key_values holds {len(self.lengths)} rows, but this call has {len(rows)}")
        common = []
        for number, (row, length) in enumerate(zip(rows, self.lengths.tolist(), strict=True)):
            both = min(length, len(row))
            common.append(int((self.token_ids[number, :both] == row[:both]).cumprod(0).sum()))
            if length and not common[-1]:
                raise ValueError(
                    f"row {number} of input_ids does not begin like the tokens in past_key_values; pass the whole "
                    "conversation so far, or call reset() on the cache for a new one"
                )
        return self.lengths.new_tensor(common)

    def _rewind(self, lengths: Tensor) -> bool:
        """Cut the rows to at most these lengths. Returns whether they can go on from there."""
        if self.shared:  # a prompt that one row cuts is cut for all
            stores, before, prompt_of_row = self.shared
            self.shared = self.shared._replace(lengths=before.scatter_reduce(0, prompt_of_row, lengths, "amin"))
            is_cut = self.shared.lengths < before
            lengths = torch.where(is_cut[prompt_of_row], self.shared.lengths[prompt_of_row], lengths)
            for store in stores.values():
                store.truncate(self.shared.lengths)
        for store in self.stores.values():
            store.truncate(lengths)
        goes_back, self.lengths = not torch.equal(lengths, self.lengths), lengths
        windows = sorted({reach for reach in self.reaches.values() if reach is not None})
        return not (goes_back and self.states) and bool(lengths.any()) and all(map(self._holds_window, windows))

    def _holds_window(self, reach: int) -> bool:
        """Whether the ranks, together, have all the keys that each row's next query sees."""
        first = (self.lengths - reach).clamp(min=0)
        held = torch.zeros_like(first)
        for positions in self._positions_by_row(reach):
            held += ((positions >= first[:, None]) & (positions < self.lengths[:, None])).sum(1)
        of_ranks = self.config.all_gather_bytes(held.numpy().tobytes(), "checking the cache")
        return np.array_equal(sum(np.frombuffer(counts, np.int64) for counts in of_ranks), self.lengths - first)

    def _positions_by_row(self, reach: Reach) -> list[Tensor]:
        shared = self.shared and self.shared.stores.get(reach)
        own = self.store_for(reach).positions
        return [own, shared.positions[self.shared.prompt_of_row]] if self.shared and shared else [own]
