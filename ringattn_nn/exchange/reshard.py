"""From a shard of the tokens to a share of the heads and back, over both groups, for layers that scan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn_nn.comm import Transport
from ringattn_nn.exchange.ulysses import AllToAll


def head_shares(heads: int, ranks: int) -> list[range]:
    return [range(rank * heads // ranks, (rank + 1) * heads // ranks) for rank in range(ranks)]


class Resharding(NamedTuple):
    """Two all-to-alls: the ring's gives each Ulysses group its heads, which that group's then splits."""

    ring: Transport
    ulysses: Transport
    heads: int
    local_len: int
    slot_of_position: Tensor  # in the ranks' shards laid end to end

    def to_heads(self, x: Tensor) -> Tensor:
        features = x.shape[3:]
        x = x.reshape(*x.shape[:3], features.numel())
        for transport, shares in self._hops():
            (x,) = AllToAll(transport, "to_heads", 0).to_heads([x], shares)()
        return x.view(*x.shape[:3], *features).index_select(1, self._arrival_of_position())

    def to_tokens(self, x: Tensor) -> Tensor:
        features = x.shape[3:]
        slots = x.new_zeros((len(x), self.ring.size * self.ulysses.size * self.local_len, x.shape[2], features.numel()))
        x = slots.index_copy_(1, self._arrival_of_position(), x.reshape(*x.shape[:3], features.numel()))
        for transport, shares in reversed(self._hops()):
            shard = x.new_empty((len(x), x.shape[1] // transport.size, shares[-1].stop, x.shape[3]))
            AllToAll(transport, "to_tokens", 0).to_tokens([x], shares, [shard])()
            x = shard
        return x.view(*x.shape[:3], *features)

    def _hops(self) -> list[tuple[Transport, tuple[range, ...]]]:
        width = self.ulysses.size
        shares = head_shares(self.heads, self.ring.size * width)
        of_groups = [
            range(shares[first].start, shares[first + width - 1].stop) for first in range(0, len(shares), width)
        ]
        base, mine = of_groups[self.ring.rank].start, shares[self.ring.rank * width :][:width]
        hops = (self.ring, of_groups), (self.ulysses, [range(share.start - base, share.stop - base) for share in mine])
        return [(transport, tuple(heads)) for transport, heads in hops if transport.size > 1]

    def _arrival_of_position(self) -> Tensor:
        """Shards arrive by Ulysses rank first, whereas ranks count by ring rank first."""
        rank, slot = self.slot_of_position // self.local_len, self.slot_of_position % self.local_len
        return (rank % self.ulysses.size * self.ring.size + rank // self.ulysses.size) * self.local_len + slot


class Permutation(torch.autograd.Function):
    """Moves values between ranks, so its gradient moves them back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return there(x).detach()  # autograd forbids changing a Function's view in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None
