"""The Ulysses all-to-all: from some tokens of all heads to all tokens of some heads, and back.

A message is `[tokens, batch, row]` for each rank, so that what arrives from all ranks is one sequence with no further
copy. A row holds that rank's heads of one or more tensors, side by side.
"""

from __future__ import annotations

import contextlib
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

    def to_heads(self, shards: Sequence[Tensor], heads: Sequence[range]) -> Callable[[], list[Tensor]]:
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
            return _side_by_side(receive, shapes) if len(receive) else [receive.new_empty(shape) for shape in shapes]

        return arrived

    def to_tokens(
        self, parts: Sequence[Tensor], heads: Sequence[range], shards: Sequence[Tensor], add: bool = False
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


def _counts(shards: Sequence[Tensor], heads: Sequence[range]) -> list[int]:
    batch, tokens, *_ = shards[0].shape
    of_head = batch * tokens * sum(shard.shape[3] for shard in shards)
    return [of_head * len(share) for share in heads]


def _side_by_side(message: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Views of a flat message in those shapes, each `[batch, tokens, heads, dim]`."""
    (batch, tokens, *_), widths = shapes[0], [heads * dim for _, _, heads, dim in shapes]
    columns = message.view(tokens, batch, sum(widths)).transpose(0, 1).split_with_sizes(widths, 2)
    return [part.view(*shape) for part, shape in zip(columns, shapes, strict=True)]


def _pieces(message: Tensor, shards: Sequence[Tensor], heads: Sequence[range]) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of a message and of the shards. Ranks whose heads are evenly spaced share one, and so one copy."""
    (batch, tokens, *_), count = shards[0].shape, len(heads[0])
    spacing = heads[-1].start - heads[-2].start
    is_even = all(len(share) == count <= spacing == share.start - last.start for last, share in pairwise(heads))
    start = 0
    for ranks, share in [(len(heads), heads[0])] if is_even else [(1, share) for share in heads]:
        shapes = [(batch, ranks * tokens, len(share), shard.shape[3]) for shard in shards]
        if size := batch * ranks * tokens * len(share) * sum(shard.shape[3] for shard in shards):
            for columns, shard in zip(_side_by_side(message[start : start + size], shapes), shards, strict=True):
                step = spacing if is_even else len(share)
                windows = shard[:, :, share.start : share.stop + (ranks - 1) * step].unfold(2, len(share), step)
                yield columns.view(batch, ranks, tokens, *columns.shape[2:]), windows.permute(0, 2, 1, 4, 3)
        start += size


def _copy(target: Tensor, source: Tensor) -> None:
    """torch copies strided tensors an element at a time, so wider elements are quicker."""
    if source.dtype == target.dtype and source.stride(-1) == 1 and source.shape[-1] * source.itemsize % 8 == 0:
        with contextlib.suppress(RuntimeError):  # for an odd stride or offset
            target, source = target.view(torch.int64), source.view(torch.int64)
    target.copy_(source)
