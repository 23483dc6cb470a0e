"""The planned exchange: only rows that some query sees travel, straight from their owner, and their gradients back.

A row of a message is `[kv_heads, head_dim + value_dim]`, so that one message carries both keys and values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ringattn_nn.backends.contract import accumulator_dtype
from ringattn_nn.comm import Pending
from ringattn_nn.engine.key_exchange import KeyExchange, KeyGradients, KvBlock
from ringattn_nn.engine.steps import Transfer
from ringattn_nn.engine.tracing import traced, wait_for


class PlannedExchange(KeyExchange):
    """With a single step nothing travels, which is all that one device needs."""

    def forward(self, k: Tensor, v: Tensor) -> Iterator[KvBlock]:
        return self._fetch_ahead(KvBlock(k, v), k, v, range(1, len(self.steps)), "forward")

    def backward(self, k: Tensor, v: Tensor, last_buffer: Tensor | None) -> Iterator[KvBlock]:
        if (last := len(self.steps) - 1) > 0:
            assert last_buffer is not None
            kept = _block_in(last_buffer, k, v, self.steps[last].keys)
            yield from self._fetch_ahead(kept, k, v, range(last - 1, 0, -1), "backward")
        yield KvBlock(k, v)

    def gradients(self, k: Tensor, v: Tensor, dtype: torch.dtype) -> KeyGradients:
        return _ReturnedGradients(self, k, v, dtype)

    def transfer(self, step: int) -> Transfer:
        transfer = self.steps[step].transfer
        assert transfer is not None
        return transfer

    def swap(
        self, send: Tensor, send_rows: list[int], receive: Tensor, receive_rows: list[int], phase: str, step: int
    ) -> Pending:
        width = send.shape[2] * send.shape[3]
        send_counts, receive_counts = [rows * width for rows in send_rows], [rows * width for rows in receive_rows]
        with traced("exchange", phase, step):
            label = f"ring {phase}, step {step}"
            return self.transport.all_to_all(send.view(-1), send_counts, receive.view(-1), receive_counts, label)

    def _fetch_ahead(self, held: KvBlock, k: Tensor, v: Tensor, steps: range, phase: str) -> Iterator[KvBlock]:
        for step in steps:
            arrive = self._fetch(k, v, step, phase)
            yield held
            del held
            held = _block_in(arrive(), k, v, self.steps[step].keys)
            del arrive  # and the messages with it
        yield held

    def _fetch(self, k: Tensor, v: Tensor, step: int, phase: str) -> Callable[[], Tensor]:
        transfer = self.transfer(step)
        count, arrivals = sum(transfer.receive_counts), transfer.arrivals
        sent = self.backend.gather_rows((k, v), transfer.send_rows)
        # A row of zeros fills up the batch rows that get fewer keys, since kernels may load keys before they mask them.
        fills_up = count < k.shape[0] * self.steps[step].keys
        rows = received = sent.new_empty(1, count + fills_up, *sent.shape[2:])
        if fills_up:
            received = rows[:, :count]
            rows[:, count].zero_()
        pending = self.swap(sent, transfer.send_counts, received, transfer.receive_counts, phase, step)

        def arrive() -> Tensor:
            wait_for(pending, phase, step)
            return rows if arrivals is None else self.backend.gather_rows((rows,), arrivals)

        return arrive


class _ReturnedGradients(KeyGradients):
    """A step's gradients travel during the next step, and their owner sums them in fp32.

    They make one hop, so bf16 costs one rounding however many ranks there are. fp16 would lose the small ones.
    """

    def __init__(self, exchange: PlannedExchange, k: Tensor, v: Tensor, dtype: torch.dtype) -> None:
        self._exchange, self._k, self._v, self._dtype = exchange, k, v, dtype
        self._of_block: tuple[Tensor, Tensor] | None = None
        self._sums: tuple[Tensor, Tensor] | None = None
        self._under_way: tuple[int, Tensor, Pending] | None = None

    def target(self, step: int) -> tuple[Tensor, Tensor, bool]:
        if step:
            self._of_block = self._new_block(step)
            return *self._of_block, False
        if self._sums is not None:
            return *self._sums, True
        # At most one message is still to come, which `add_rows` sums in fp32 itself.
        k, v, dtype, dense = self._k, self._v, self._dtype, torch.contiguous_format
        self._sums = (
            torch.empty_like(k, dtype=dtype, memory_format=dense),
            torch.empty_like(v, dtype=dtype, memory_format=dense),
        )
        return *self._sums, False

    def send(self, step: int) -> None:
        earlier, self._under_way = self._under_way, self._post(step) if step else None
        if earlier is not None:
            step, terms, pending = earlier
            wait_for(pending, "gradients", step)
            if terms.shape[1]:
                self._exchange.backend.add_rows(*self._running_sums(), terms, self._exchange.transfer(step).returning)

    def result(self) -> tuple[Tensor, Tensor]:
        dk, dv = sums = self._running_sums()
        return sums if dk.dtype == self._dtype else (dk.to(self._dtype), dv.to(self._dtype))

    def _running_sums(self) -> tuple[Tensor, Tensor]:
        if self._sums is None:
            k, v, dtype = self._k, self._v, accumulator_dtype(self._dtype)
            self._sums = k.new_zeros(k.shape, dtype=dtype), v.new_zeros(v.shape, dtype=dtype)
        return self._sums

    def _new_block(self, step: int) -> tuple[Tensor, Tensor]:
        k, keys = self._k, self._exchange.steps[step].keys
        batch, _, heads, head_dim = k.shape
        dtype = k.dtype if k.dtype == torch.bfloat16 else accumulator_dtype(k.dtype)
        dk, dv = (k.new_empty(batch, keys, heads, dim, dtype=dtype) for dim in (head_dim, self._v.shape[3]))
        return dk, dv

    def _post(self, step: int) -> tuple[int, Tensor, Pending]:
        """A step without work received no keys, and so returns an empty message."""
        exchange, transfer = self._exchange, self._exchange.transfer(step)
        sent = exchange.backend.gather_rows(self._of_block or self._new_block(step), transfer.block_rows)
        received, self._of_block = sent.new_empty(1, sum(transfer.send_counts), *sent.shape[2:]), None
        return (
            step,
            received,
            exchange.swap(sent, transfer.receive_counts, received, transfer.send_counts, "gradients", step),
        )


def _block_in(buffer: Tensor, k: Tensor, v: Tensor, keys: int) -> KvBlock:
    """The buffer may be longer than needed."""
    (batch, _, heads, head_dim), value_dim = k.shape, v.shape[3]
    width, offset = head_dim + value_dim, buffer.storage_offset()
    strides = keys * heads * width, heads * width, width, 1
    return KvBlock(
        buffer.as_strided((batch, keys, heads, head_dim), strides, offset),
        buffer.as_strided((batch, keys, heads, value_dim), strides, offset + head_dim),
        buffer,
    )
