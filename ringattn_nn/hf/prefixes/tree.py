"""Folding sequences that start alike into a tree, which is laid out depth first. All of it runs on the host."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Paths:
    """The sequences of a batch, each a row or a part of one. Tokens are counted through all rows.

    Args:
        kept: `[batch, tokens]`, false at tokens that are left out.
        labels: `[batch, tokens]`. A sequence ends where they change, and at the end of its row.
    """

    def __init__(self, kept: Flags, labels: Integers) -> None:
        self.shape, self.tokens = kept.shape, np.flatnonzero(kept)
        changes = np.diff(labels.ravel()[self.tokens]) | np.diff(self.tokens // kept.shape[1])
        self.bounds = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(self.tokens)]])

    def at_first(self, values: Integers) -> Integers:
        """From `[kept tokens, ...]` values, that of the first token of each one's sequence."""
        return np.repeat(values[self.bounds[:-1]], np.diff(self.bounds), axis=0)

    def in_order(self, features: Integers) -> list[tuple[slice, int]]:
        """The sequences, sorted by `[kept tokens, n]` features, and how many tokens each shares with the one before."""
        spans = sorted(
            (slice(*span) for span in pairwise(self.bounds.tolist())), key=lambda span: features[span].tobytes()
        )
        return [
            (spans[0], 0),
            *((span, common_length(features[last], features[span])) for last, span in pairwise(spans)),
        ]

    def count_common(self, features: Integers) -> int:
        """How many tokens their tree would spare."""
        return sum(common for _, common in self.in_order(features))


def common_length(first: Integers, second: Integers) -> int:
    """Of the starts of two `[tokens, n]` arrays."""
    both = min(len(first), len(second))
    differs = (first[:both] != second[:both]).ravel()
    return int(differs.argmax()) // first.shape[1] if differs.any() else both


class Tree:
    """Tokens are one node if their sequences have had the same features up to and with them.

    Args:
        paths: the sequences.
        features: `[kept tokens, n]`, all that a token's results depend on besides the earlier tokens.
        depths: `[kept tokens]`, rising in a sequence: the distances that windows measure.
        is_key: `[kept tokens]`, false at padding, which no query sees.
    """

    def __init__(self, paths: Paths, features: Integers, depths: Integers, is_key: Flags) -> None:
        nodes, sources, runs = np.empty_like(paths.tokens), [], []
        roots: list[int] = []
        count, last = 0, slice(0)
        for span, common in paths.in_order(np.column_stack([features, depths, is_key])):
            own = np.arange(span.start + common, span.stop)
            nodes[span] = np.concatenate([nodes[last][:common], count + np.arange(len(own))])
            sources.append(own)
            roots.append(roots[-1] if common else span.start)
            runs.append(runs_of(nodes[span][is_key[span]], depths[span][is_key[span]]))
            count, last = count + len(own), span

        self.size, self.sources = count, np.concatenate(sources)  # for each node, one of its kept tokens
        self.depths, self.is_key = depths[self.sources], is_key[self.sources]
        self._branches = np.repeat(np.arange(len(sources)), list(map(len, sources)))
        self.roots = np.array(roots)[self._branches]  # for each node, a kept token of its first ancestor
        self._runs = np.zeros((len(runs), max(1, *map(len, runs)), 3), np.int64)
        for branch, own_runs in enumerate(runs):
            self._runs[branch, : len(own_runs)] = own_runs
        self.token_of_node = paths.tokens[self.sources]
        self.node_of_token = np.full(paths.shape, count)  # one past the last for a token that was left out
        self.node_of_token.ravel()[paths.tokens] = nodes

    def key_ranges(self, reach: int | None = None, chunk: int | None = None) -> Integers:
        """`[nodes, n, 2]`: the ancestors that each node sees, itself included, `reach` back or within its `chunk`."""
        first_node, first_depth, length = np.moveaxis(self._runs[self._branches], 2, 0)
        depth = self.depths[:, None]
        earliest = first_depth if reach is None else depth - reach
        if chunk is not None:
            earliest = depth - depth % chunk
        return np.stack([first_node + np.clip(bound - first_depth, 0, length) for bound in (earliest, depth + 1)], 2)


def runs_of(nodes: Integers, depths: Integers) -> Integers:
    """`[runs, 3]`: the first node, first depth and length of each stretch in which both go up by one."""
    starts = np.flatnonzero((np.diff(nodes, prepend=-2) != 1) | (np.diff(depths, prepend=depths[:1]) != 1))
    return np.column_stack([nodes[starts], depths[starts], np.diff(starts, append=len(nodes))])
