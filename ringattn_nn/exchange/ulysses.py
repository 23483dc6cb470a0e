"""The Ulysses all-to-all: from some tokens of all heads to all tokens of some heads, and back.

Messages put the tokens first, so that what arrives from all ranks is one sequence with no further copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from einops import rearrange
from torch import Tensor

from ringattn_nn.comm import Pending, Transport
from ringattn_nn.exchange.tracing import traced


class Exchange(NamedTuple):
    """The all-to-alls of one stage. Each method posts one, and returns the function that waits for it."""

    transport: Transport
    phase: str
    stage: int

    def to_heads(self, x: Tensor, heads: Sequence[range]) -> Callable[[], Tensor]:
        """`[batch, tokens, all heads, dim]` becomes `[batch, ranks * tokens, heads[rank], dim]`."""
        batch, tokens, _, dim = x.shape
        send, pieces = _message(x, heads)
        for piece, share in zip(pieces, heads, strict=True):
            piece.copy_(x[:, :, share.start : share.stop])
        ranks = self.transport.size
        receive = x.new_empty((ranks * tokens, batch, len(heads[self.transport.rank]), dim))
        pending = self._post(send, [piece.numel() for piece in pieces], receive, [receive.numel() // ranks] * ranks)

        def arrived() -> Tensor:
            self._wait(pending)
            return rearrange(receive, "tokens batch heads dim -> batch tokens heads dim")

        return arrived

    def to_tokens(self, x: Tensor, heads: Sequence[range], into: Tensor, add: bool = False) -> Callable[[], None]:
        """The inverse, written or added to those heads of `into`."""
        send = rearrange(x, "batch tokens heads dim -> tokens batch heads dim").contiguous()
        receive, pieces = _message(into, heads)
        ranks = self.transport.size
        pending = self._post(send, [send.numel() // ranks] * ranks, receive, [piece.numel() for piece in pieces])

        def arrived() -> None:
            self._wait(pending)
            for piece, share in zip(pieces, heads, strict=True):
                (Tensor.add_ if add else Tensor.copy_)(into[:, :, share.start : share.stop], piece)

        return arrived

    def _post(self, send: Tensor, send_counts: list[int], receive: Tensor, receive_counts: list[int]) -> Pending:
        label = f"Ulysses {self.phase}, stage {self.stage}"
        post = traced(self.transport.all_to_all, "exchange", f"ulysses {self.phase}", self.stage)
        return post(send.flatten(), send_counts, receive.flatten(), receive_counts, label)

    def _wait(self, pending: Pending) -> None:
        traced(pending.wait, "wait", f"ulysses {self.phase}", self.stage)()


def _message(shard: Tensor, heads: Sequence[range]) -> tuple[Tensor, list[Tensor]]:
    """A flat buffer for each rank's heads of `shard`, and its pieces as `[batch, tokens, heads, dim]`."""
    batch, tokens, _, dim = shard.shape
    counts = [tokens * batch * len(share) * dim for share in heads]
    flat = shard.new_empty(sum(counts))
    pieces = zip(flat.split(counts), heads, strict=True)
    return flat, [piece.view(tokens, batch, len(share), dim).transpose(0, 1) for piece, share in pieces]
