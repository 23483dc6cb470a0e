"""The relayed ring: every shard visits every rank, passed from neighbour to neighbour. For dense masks."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ringattn_nn.backends.contract import accumulator_dtype
from ringattn_nn.comm import Pending
from ringattn_nn.exchange.key_exchange import KeyExchange, KeyGradients, KvBlock
from ringattn_nn.exchange.tracing import traced


class RelayedRing(KeyExchange):
    def forward(self, k: Tensor, v: Tensor) -> Iterator[KvBlock]:
        return self._relay(_packed(k, v), k, v, range(len(self.steps)), "forward", reuse_first=True)

    def backward(self, k: Tensor, v: Tensor, last_buffer: Tensor | None) -> Iterator[KvBlock]:
        if last_buffer is None:
            last_buffer = k.new_empty(k.numel() + v.numel())
            step = len(self.steps)
            traced(self.shift(_packed(k, v), last_buffer, -1, "backward", step).wait, "wait", "backward", step)()
        last = last_buffer[: k.numel() + v.numel()]
        yield from self._relay(last, k, v, range(len(self.steps) - 1, 0, -1), "backward", reuse_first=False)
        yield k, v, None

    def gradients(self, k: Tensor, v: Tensor, dtype: torch.dtype) -> KeyGradients:
        return _RelayedGradients(self, k, v, dtype)

    def _relay(
        self, held: Tensor, k: Tensor, v: Tensor, steps: range, phase: str, reuse_first: bool
    ) -> Iterator[KvBlock]:
        """In two buffers."""
        spare = None
        for step in steps[:-1]:
            arriving = torch.empty_like(held) if spare is None else spare
            pending = self.shift(held, arriving, steps.step, phase, step)
            yield _block_in(held, k, v)
            traced(pending.wait, "wait", phase, step)()
            held, spare = arriving, held if reuse_first or step != steps[0] else None
        yield _block_in(held, k, v)

    def shift(self, send: Tensor, receive: Tensor, distance: int, phase: str, step: int) -> Pending:
        return traced(self.transport.shift, "exchange", phase, step)(
            send, receive, distance, f"ring {phase}, step {step}"
        )


class _RelayedGradients(KeyGradients):
    """Each block's fp32 sums move towards their owner.

    They skip every other rank: then they travel during one step, and the next step's kernel adds to them in place. The
    sums of the even and of the odd steps meet at the owner, while it computes its own.
    """

    def __init__(self, ring: RelayedRing, k: Tensor, v: Tensor, dtype: torch.dtype) -> None:
        self._ring, self._k, self._v, self._dtype = ring, k, v, dtype
        buffers = (k.new_empty(k.numel() + v.numel(), dtype=accumulator_dtype(k.dtype)) for _ in range(3))
        self._sums, self._sent, self._arriving = buffers
        self._pending: Pending | None = None

    def target(self, step: int) -> tuple[Tensor, Tensor, bool]:
        return *self._halves(self._sums), self._begun(step)

    def send(self, step: int) -> None:
        if self._ring.steps[step].block is None and not self._begun(step):
            self._sums.zero_()
        if self._pending is not None:
            traced(self._pending.wait, "wait", "gradients", step)()
        if step > 0:
            self._sums, self._sent, self._arriving = self._arriving, self._sums, self._sent
            self._pending = self._ring.shift(self._sent, self._arriving, -min(step, 2), "gradients", step)

    def result(self) -> tuple[Tensor, Tensor]:
        del self._sent, self._pending
        pairs = zip(self._halves(self._sums), self._halves(self._arriving), strict=True)
        dk, dv = (torch.add(even, odd, out=torch.empty_like(even, dtype=self._dtype)) for even, odd in pairs)
        return dk, dv

    def _begun(self, step: int) -> bool:
        return step + 2 < len(self._ring.steps)

    def _halves(self, buffer: Tensor) -> tuple[Tensor, Tensor]:
        return _block_in(buffer, self._k, self._v)[:2]


def _packed(k: Tensor, v: Tensor) -> Tensor:
    keys, values, buffer = _block_in(k.new_empty(k.numel() + v.numel()), k, v)
    keys.copy_(k)
    values.copy_(v)
    return buffer


def _block_in(buffer: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    keys, values = buffer.split_with_sizes((k.numel(), v.numel()))
    return keys.view(k.shape), values.view(v.shape), buffer
