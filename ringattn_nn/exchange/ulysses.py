"""The Ulysses all-to-all: from some tokens of all heads to all tokens of some heads, and back.

A message is `[tokens, batch, row]` for each rank, so that what arrives from all ranks is one sequence with no further
copy. A row holds that rank's heads of one or more tensors, side by side.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.comm import Pending, Transport
from ringattn_nn.exchange.tracing import traced


class AllToAll(NamedTuple):
    """Each method posts one message, and returns the function that waits for it.

    The tensors of a message are `[batch, tokens, heads, dim]`, and differ at most in `dim`. `heads` has each rank's.
    """

    transport: Transport
    phase: str
    stage: int

    def to_heads(self, shards: Sequence[Tensor], heads: tuple[range, ...]) -> Callable[[], list[Tensor]]:
        """`[batch, tokens, all heads, dim]` becomes `[batch, ranks * tokens, heads[rank], dim]`."""
        (batch, tokens, *_), ranks, mine = shards[0].shape, self.transport.size, len(heads[self.transport.rank])
        counts = _counts(shards, heads)
        send, receive = shards[0].new_empty(sum(counts)), shards[0].new_empty(counts[self.transport.rank] * ranks)
        for of_message, of_shard in _pieces(send, shards, heads):
            _copy(of_message, of_shard)
        pending = self._post(send, counts, receive, [len(receive) // ranks] * ranks)

        def arrived() -> list[Tensor]:
            self._wait(pending)
            shapes = [(batch, ranks * tokens, mine, shard.shape[3]) for shard in shards]
            return list(_side_by_side(receive, shapes) if len(receive) else map(receive.new_empty, shapes))

        return arrived

    def to_tokens(
        self, parts: Sequence[Tensor], heads: tuple[range, ...], shards: Sequence[Tensor], add: bool = False
    ) -> Callable[[], None]:
        """The inverse, written or added to those heads of `shards`, in their dtype."""
        ranks, counts = self.transport.size, _counts(shards, heads)
        if len(parts) == 1 and parts[0].dtype == shards[0].dtype:
            send = parts[0].transpose(0, 1).contiguous().view(-1)  # with one row in the batch, no copy
        else:
            send = shards[0].new_empty(counts[self.transport.rank] * ranks)
            for columns, part in zip(_side_by_side(send, [part.shape for part in parts]), parts, strict=True):
                _copy(columns, part)
        receive = send.new_empty(sum(counts))
        pending = self._post(send, [len(send) // ranks] * ranks, receive, counts)

        def arrived() -> None:
            self._wait(pending)
            for of_message, of_shard in _pieces(receive, shards, heads):
                (Tensor.add_ if add else _copy)(of_shard, of_message)

        return arrived

    def _post(self, send: Tensor, send_counts: list[int], receive: Tensor, receive_counts: list[int]) -> Pending:
        label = f"Ulysses {self.phase}, stage {self.stage}"
        post = traced(self.transport.all_to_all, "exchange", f"ulysses {self.phase}", self.stage)
        return post(send, send_counts, receive, receive_counts, label)

    def _wait(self, pending: Pending) -> None:
        traced(pending.wait, "wait", f"ulysses {self.phase}", self.stage)()


def _counts(shards: Sequence[Tensor], heads: tuple[range, ...]) -> list[int]:
    batch, tokens, *_ = shards[0].shape
    of_head = batch * tokens * sum(shard.shape[3] for shard in shards)
    return [of_head * len(share) for share in heads]


def _side_by_side(message: Tensor, shapes: Sequence[Sequence[int]]) -> Iterator[Tensor]:
    """Views of a flat message in those shapes, each `[batch, tokens, heads, dim]`."""
    row, offset = sum(heads * dim for _, _, heads, dim in shapes), message.storage_offset()
    for batch, tokens, heads, dim in shapes:
        yield message.as_strided((batch, tokens, heads, dim), (row, batch * row, dim, 1), offset)
        offset += heads * dim


def _pieces(message: Tensor, shards: Sequence[Tensor], heads: tuple[range, ...]) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of a message and of the shards, each `[ranks, batch, tokens, heads, dim]`."""
    (batch, tokens, *_), start = shards[0].shape, message.storage_offset()
    for ranks, share, spacing in _runs(heads):
        row, offset = len(share) * sum(shard.shape[3] for shard in shards), start
        for shard in shards if batch * tokens * row else ():
            shape, strides = (ranks, batch, tokens, len(share), dim := shard.shape[3]), shard.stride()
            yield (
                message.as_strided(shape, (tokens * batch * row, row, batch * row, dim, 1), offset),
                shard.as_strided(
                    shape, (spacing * strides[2], *strides), shard.storage_offset() + share.start * strides[2]
                ),
            )
            offset += len(share) * dim
        start += ranks * tokens * batch * row


@functools.cache
def _runs(heads: tuple[range, ...]) -> list[tuple[int, range, int]]:
    """Ranks whose heads are evenly spaced share one copy: how many they are, the first one's heads, and the spacing."""
    count, spacing = len(heads[0]), heads[-1].start - heads[-2].start
    is_even = all(len(share) == count <= spacing == share.start - last.start for last, share in pairwise(heads))
    return [(len(heads), heads[0], spacing)] if is_even else [(1, share, 0) for share in heads]


def _copy(target: Tensor, source: Tensor) -> None:
    """torch copies strided tensors an element at a time, so wider elements are quicker."""
    if source.dtype == target.dtype and source.stride(-1) == 1 and source.shape[-1] * source.itemsize % 8 == 0:
        with contextlib.suppress(RuntimeError):  # for an odd stride or offset
            target, source = target.view(torch.int64), source.view(torch.int64)
    target.copy_(source)
