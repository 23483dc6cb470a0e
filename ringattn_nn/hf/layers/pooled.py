"""Keys that stand for groups of tokens, as in DeepSeek V4. They are few, so every rank holds those that it needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ringattn_nn import functional
from ringattn_nn.hf.layers.indexers import NONE_CHOSEN, Document, Keys, Queries
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.plan.key_ranges import KeyRanges


class PooledKeys(NamedTuple):
    """They are the values too."""

    keys: Tensor  # `[batch, keys, 1, head_dim]`: each row's documents, end to end
    ranges: Tensor  # `[batch, tokens, 2]` on the host: the complete groups of each query's document, up to itself

    def attend(self, attention: HybridSPAttention, q: Tensor, indices: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output and `lse` over all of a query's range, or over the `indices` that count from its start."""
        if indices is not None:
            indices = (indices + self.ranges[..., :1].to(indices)).masked_fill_(indices < 0, NONE_CHOSEN)
        keys, config = self.keys.to(q.dtype), attention.config
        return functional.attention(  # type: ignore[return-value]
            *(q, keys, keys),
            mask=KeyRanges(self.ranges[:, :, None]),
            indices=indices,
            scale=attention.scale,
            softcap=attention.softcap,
            dropout=attention.dropout,
            return_lse=True,
            backend=config.backend,
            deterministic=config.deterministic,
        )


def pooled_keys(queries: Queries, keys_of: Callable[[Document], Keys]) -> PooledKeys:
    """Those of the documents that hold `queries`."""
    counts, columns = queries.counts.cpu(), queries.columns
    rows: list[list[Tensor]] = [[] for _ in columns]
    ranges = columns.new_zeros((*columns.shape, 2))
    for document, runs in queries.runs.items():
        (keys, group_size, _), row = keys_of(document), document.row
        first = sum(map(len, rows[row]))
        rows[row].append(keys[0])
        for slot, column, length in runs:
            before = counts[row, document.begin + column :][: length + 1] - counts[row, document.begin]
            ranges[row, slot : slot + length, 0] = first
            ranges[row, slot : slot + length, 1] = first + before[1:] * before.diff() // group_size
    joined = [torch.cat([keys[0, :0], *parts]) for parts in rows]
    return PooledKeys(pad_sequence(joined, batch_first=True)[:, :, None], ranges)
