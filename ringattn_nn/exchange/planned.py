"""The planned exchange: only rows that some query sees travel, straight from their owner, and their gradients back.

A row of a message is `[kv_heads, head_dim + value_dim]`, so that one message carries both keys and values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ringattn_nn.backends.contract import Backend, accumulator_dtype
from ringattn_nn.comm import Pending, Transport
from ringattn_nn.exchange.key_exchange import KeyExchange, KeyGradients, KvBlock
from ringattn_nn.exchange.steps import DeviceStep
from ringattn_nn.exchange.tracing import traced


class PlannedExchange(KeyExchange):
    """With a single step nothing travels, which is all that one device needs."""

    def __init__(self, transport: Transport, steps: tuple[DeviceStep, ...], backend: Backend) -> None:
        super().__init__(transport, steps, backend)
        self.transfers = {number: step.transfer for number, step in enumerate(steps) if step.transfer is not None}

    def forward(self, k: Tensor, v: Tensor) -> Iterable[KvBlock]:
        own = k, v, None
        return self._fetch_ahead(own, k, v, range(1, len(self.steps)), "forward") if self.transfers else [own]

    def backward(self, k: Tensor, v: Tensor, last_buffer: Tensor | None) -> Iterator[KvBlock]:
        if (last := len(self.steps) - 1) > 0:
            if last_buffer is None:
                last_buffer = self._fetch(k, v, last, "backward")()
            kept = _block_in(last_buffer, k, v, self.steps[last].keys)
            yield from self._fetch_ahead(kept, k, v, range(last - 1, 0, -1), "backward")
        yield k, v, None

    def gradients(self, k: Tensor, v: Tensor, dtype: torch.dtype) -> KeyGradients:
        return _ReturnedGradients(self, k, v, dtype)

    def swap(self, send: Tensor, receive: Tensor, width: int, phase: str, step: int) -> Pending:
        """`width` counts a row's elements. Gradients go the way that their keys came."""
        transfer = self.transfers[step]
        out, back = ([rows * width for rows in counts] for counts in (transfer.send_counts, transfer.receive_counts))
        if phase == "gradients":
            out, back = back, out
        post = traced(self.transport.all_to_all, "exchange", phase, step)
        return post(send, out, receive, back, f"ring {phase}, step {step}")

    def _fetch_ahead(self, held: KvBlock, k: Tensor, v: Tensor, steps: range, phase: str) -> Iterator[KvBlock]:
        for step in steps:
            arrive = self._fetch(k, v, step, phase)
            yield held
            del held
            held = _block_in(arrive(), k, v, self.steps[step].keys)
            del arrive  # and the messages with it
        yield held

    def _fetch(self, k: Tensor, v: Tensor, step: int, phase: str) -> Callable[[], Tensor]:
        transfer, (batch, _, heads, head_dim) = self.transfers[step], k.shape
        count, arrivals, dim = sum(transfer.receive_counts), transfer.arrivals, head_dim + v.shape[3]
        sent = self.backend.gather_rows((k, v), transfer.send_rows)
        # A row of zeros fills up the batch rows that get fewer keys, since kernels may load keys before they mask them.
        fills_up = count < batch * self.steps[step].keys
        rows = received = sent.new_empty((count + fills_up) * heads * dim)
        if fills_up:
            received, filler = rows.split_with_sizes((count * heads * dim, heads * dim))
            filler.zero_()
        pending = self.swap(sent, received, heads * dim, phase, step)

        def arrive() -> Tensor:
            traced(pending.wait, "wait", phase, step)()
            if arrivals is None:
                return rows
            return self.backend.gather_rows((rows.view(1, count + fills_up, heads, dim),), arrivals)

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
        k, v, dtype = self._k, self._v, self._dtype
        self._sums = k.new_empty(*k.shape, dtype=dtype), v.new_empty(*v.shape, dtype=dtype)
        return *self._sums, False

    def send(self, step: int) -> None:
        earlier, self._under_way = self._under_way, self._post(step) if step else None
        if earlier is not None:
            step, terms, pending = earlier
            traced(pending.wait, "wait", "gradients", step)()
            if terms.numel():
                self._exchange.backend.add_rows(*self._running_sums(), terms, self._exchange.transfers[step].returning)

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
        exchange, (dk, dv) = self._exchange, self._of_block or map(Tensor.zero_, self._new_block(step))
        transfer, width = exchange.transfers[step], dk.shape[2] * (dk.shape[3] + dv.shape[3])
        sent = exchange.backend.gather_rows((dk, dv), transfer.block_rows)
        self._of_block = None
        del dk, dv
        received = sent.new_empty(sum(transfer.send_counts) * width)
        return step, received, exchange.swap(sent, received, width, "gradients", step)


def _block_in(buffer: Tensor, k: Tensor, v: Tensor, keys: int) -> KvBlock:
    """The buffer may be longer than needed."""
    (batch, _, heads, head_dim), value_dim = k.shape, v.shape[3]
    width, offset = head_dim + value_dim, buffer.storage_offset()
    strides = keys * heads * width, heads * width, width, 1
    return (
        buffer.as_strided((batch, keys, heads, head_dim), strides, offset),
        buffer.as_strided((batch, keys, heads, value_dim), strides, offset + head_dim),
        buffer,
    )
