"""Padding between real tokens. Its keys move behind the real ones, and its queries run as zeros and are blanked."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.backends.contract import OutAndLse

_NO_WEIGHT = 1e30  # as lse, it makes every weight 0


class InteriorPadding(NamedTuple):
    queries: Tensor | None  # bool `[batch, queries]`
    key_order: Tensor | None  # a permutation of the shard's `batch * keys` rows

    def without(self, x: Tensor) -> Tensor:
        """q or dout. However large the padding's values, no product may overflow."""
        return x if self.queries is None else x.masked_fill(self.queries[..., None, None], 0)

    def in_key_order(self, x: Tensor) -> Tensor:
        return x if self.key_order is None else x.flatten(0, 1).index_select(0, self.key_order).view(x.shape)

    def in_token_order(self, x: Tensor) -> Tensor:
        if self.key_order is not None:
            rows = x.flatten(0, 1)
            return torch.empty_like(rows).index_copy_(0, self.key_order.long(), rows).view(x.shape).detach()
        return x

    def blank(self, result: OutAndLse, sinks: Tensor | None) -> None:
        """In place, to what a query gets that sees no key."""
        if self.queries is not None:
            result.out.masked_fill_(self.queries[..., None, None], 0)
            empty = -torch.inf if sinks is None else sinks[:, None]
            result.lse.copy_(torch.where(self.queries[:, None], empty, result.lse))

    def weightless(self, lse: Tensor) -> Tensor:
        return lse if self.queries is None else lse.masked_fill(self.queries[:, None], _NO_WEIGHT)
