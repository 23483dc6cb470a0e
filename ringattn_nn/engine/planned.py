"""The planned exchange: only rows that some query sees travel, straight from their owner, and their gradients back.

A row of a message is `[kv_heads, head_dim + value_dim]`, so that one message carries both keys and values. At short
lengths each operator costs the host more than its kernel costs the GPU, so there are as few as can be.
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
        width = send.shape[1] * send.shape[2]
        send_counts, receive_counts = [rows * width for rows in send_rows], [rows * width for rows in receive_rows]
        with traced("exchange", phase, step):
            label = f"ring {phase}, step {step}"
            return self.transport.all_to_all(send.view(-1), send_counts, receive.view(-1), receive_counts, label)

    def _fetch_ahead(self, held: KvBlock, k: Tensor, v: Tensor, steps: range, phase: str) -> Iterator[KvBlock]:
        if steps:
            shard = _as_rows(k, v) if self.rows_sent else _as_rows(k[:0], v[:0])
        for step in steps:
            arrive = self._fetch(shard, step, phase)
            yield held
            del held
            held = _block_in(arrive(), k, v, self.steps[step].keys)
            del arrive  # and the messages with it
        yield held

    def _fetch(self, shard: Tensor, step: int, phase: str) -> Callable[[], Tensor]:
        transfer = self.transfer(step)
        count, arrivals = sum(transfer.receive_counts), transfer.arrivals
        # A row of zeros fills up the batch rows that get fewer keys, since kernels may load keys before they mask them.
        fills_up = arrivals is not None and count < len(arrivals)
        rows = received = shard.new_empty(count + fills_up, *shard.shape[1:])
        if fills_up:
            received = rows[:count]
            rows[count].zero_()
        sent = shard.index_select(0, transfer.send_rows)
        pending = self.swap(sent, transfer.send_counts, received, transfer.receive_counts, phase, step)

        def arrive() -> Tensor:
            wait_for(pending, phase, step)
            return rows if arrivals is None else rows.index_select(0, arrivals)

        return arrive


class _ReturnedGradients(KeyGradients):
    """A step's gradients travel during the next step, and their owner sums them in fp32.

    They make one hop, so bf16 costs one rounding however many ranks there are. fp16 would lose the small ones.
    """

    def __init__(self, exchange: PlannedExchange, k: Tensor, v: Tensor, dtype: torch.dtype) -> None:
        self._exchange, self._k, self._v, self._dtype = exchange, k, v, dtype
        self._latest: tuple[Tensor, Tensor] | None = None
        self._under_way: tuple[int, Tensor, Pending] | None = None
        self._sums: Tensor | None = None
        self._lone_terms: list[tuple[Tensor, Tensor]] = []

    def target(self, step: int) -> tuple[Tensor, Tensor, bool]:
        self._latest = self._new_gradients(step)
        return *self._latest, False

    def send(self, step: int) -> None:
        if self._latest is None:
            dk, dv = self._new_gradients(step)
            self._latest = dk.zero_(), dv.zero_()
        earlier, self._under_way = self._under_way, self._post(step, *self._latest) if step else None
        if earlier is not None:
            self._receive(*earlier)

    def result(self) -> tuple[Tensor, Tensor]:
        assert self._latest is not None
        dk, dv = self._latest
        if self._sums is not None:
            for own, sums in zip(self._latest, self._halves(self._sums.view(*dk.shape[:3], -1)), strict=True):
                own += sums
        for rows, terms in self._lone_terms:
            for own, term in zip(self._latest, self._halves(terms), strict=True):
                own.flatten(0, 1).index_add_(0, rows, term)
        return dk, dv

    def _new_gradients(self, step: int) -> tuple[Tensor, Tensor]:
        k, v = self._k, self._v
        if not step:
            dense = torch.contiguous_format
            return torch.empty_like(k, dtype=self._dtype, memory_format=dense), torch.empty_like(
                v, dtype=self._dtype, memory_format=dense
            )
        (batch, _, heads, head_dim), keys = k.shape, self._exchange.steps[step].keys
        dtype = k.dtype if k.dtype == torch.bfloat16 else accumulator_dtype(k.dtype)
        dk, dv = (k.new_empty(batch, keys, heads, dim, dtype=dtype) for dim in (head_dim, v.shape[3]))
        return dk, dv

    def _post(self, step: int, dk: Tensor, dv: Tensor) -> tuple[int, Tensor, Pending]:
        transfer, sent, self._latest = self._exchange.transfer(step), _as_rows(dk, dv), None
        if transfer.block_rows is not None:
            sent = sent.index_select(0, transfer.block_rows)
        received = sent.new_empty(sum(transfer.send_counts), *sent.shape[1:])
        pending = self._exchange.swap(sent, transfer.receive_counts, received, transfer.send_counts, "gradients", step)
        return step, received, pending

    def _receive(self, step: int, terms: Tensor, pending: Pending) -> None:
        wait_for(pending, "gradients", step)
        exchange, (rows, counts, *_) = self._exchange, self._exchange.transfer(step)
        if not terms.shape[0]:
            return
        if not exchange.sends_twice and terms.dtype == self._dtype:  # a sum of two terms needs no wider buffer
            self._lone_terms.append((rows, terms))
            return
        wide = accumulator_dtype(terms.dtype)
        if self._sums is None:
            self._sums = terms.new_zeros((self._k.shape[0] * self._k.shape[1], *terms.shape[1:]), dtype=wide)
        # A GPU adds to a repeated row in any order, and no row repeats within one rank's piece.
        pieces = (
            zip(rows.split(counts), terms.split(counts), strict=True) if exchange.deterministic else [(rows, terms)]
        )
        for index, piece in pieces:
            self._sums.index_add_(0, index, piece.to(wide))

    def _halves(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split_with_sizes((self._k.shape[3], self._v.shape[3]), -1)


def _as_rows(k: Tensor, v: Tensor) -> Tensor:
    return torch.cat((k, v), 3).flatten(0, 1)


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
