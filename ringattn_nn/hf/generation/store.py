"""`KeyStore`: this rank's keys and values for some layers, and which tokens they belong to."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.plan.limits import MAX_TOKENS

NO_TOKEN, FREE = -1, MAX_TOKENS  # as positions: of padding, and of a slot that is not in use
# Storage grows by a sixteenth: a token is copied 16 times on average, and at most 6% lies unused.
GROWTH_DIVISOR, SMALLEST_GROWTH = 16, 4


class KeyStore:
    """For the layers that look equally far back, and so keep the same tokens in the same slots."""

    def __init__(self, rows: int) -> None:
        self.layers: dict[int, tuple[Tensor, ...]] = {}  # keys and values, `[rows, slots, kv_heads, their size]`
        self.positions = torch.zeros((rows, 0), dtype=torch.int64, device="cpu")  # `[rows, slots]`, rising in each row

    @property
    def nbytes(self) -> int:
        """What the keys and values take, free slots included."""
        return sum(tensor.nbytes for layer in self.layers.values() for tensor in layer)

    def slots_below(self, positions: Tensor) -> Tensor:
        """For `[rows, ...]` positions, how many of that row's tokens come before each."""
        return torch.searchsorted(self.positions, positions.reshape(len(positions), -1).contiguous()).view_as(positions)

    def place(self, positions: Tensor) -> Tensor:
        """The slots for new `[rows, tokens]` positions. `NO_TOKEN` gets the next free one, which stays free."""
        real = positions != NO_TOKEN
        slots = (self.positions != FREE).sum(1, keepdim=True) + real.cumsum(1) - real.long()
        self.positions = with_room(self.positions, int(slots.max()) + 1, FREE)
        self.positions[real.nonzero()[:, 0], slots[real]] = positions[real]
        return slots

    def tensors_for(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        """That layer's keys and values, with room for all that was placed. `k` and `v` show their kind."""
        held = self.layers.get(layer) or (new.new_zeros((len(new), 0, *new.shape[2:])) for new in (k, v))
        # Kernels may load, and then mask, the free slots: they must hold finite values.
        self.layers[layer] = tuple(with_room(tensor, self.positions.shape[1], 0, exactly=True) for tensor in held)
        return self.layers[layer]

    def truncate(self, lengths: Tensor) -> None:
        """Free the slots from each row's length on."""
        self.positions = self.positions.masked_fill(self.positions >= lengths[:, None], FREE)

    def keep(self, kept: Tensor) -> None:
        """Drop the tokens at which `[rows, slots]` is false, and give back their memory."""
        used = self.positions != FREE
        if (used & ~kept).any():
            positions, slots = self.positions.masked_fill(~kept, FREE).sort(dim=1)
            width = int((used & kept).sum(1).max())
            self.positions, index = positions[:, :width].contiguous(), slots[:, :width]
            rows = torch.arange(len(index), device="cpu")[:, None]
            for layer, held in self.layers.items():
                self.layers[layer] = tuple(tensor[rows, index] for tensor in held)


def with_room(tensor: Tensor, needed: int, fill: int, exactly: bool = False) -> Tensor:
    """A tensor that may be written to, with at least that many entries in its second dimension."""
    if needed <= tensor.shape[1]:
        return writable(tensor)
    capacity = needed if exactly else needed + max(needed // GROWTH_DIVISOR, SMALLEST_GROWTH)
    return pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, capacity - tensor.shape[1]), value=fill)


def writable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if an earlier turn made it in inference mode."""
    return tensor.clone() if tensor.is_inference() and not torch.is_inference_mode_enabled() else tensor
