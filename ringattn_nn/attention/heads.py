"""Which Ulysses rank computes which heads, and in which stage."""

from __future__ import annotations

import functools
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

_MOST_STAGES = 4
# Elements of q per stage. With fewer, the host takes longer to post a stage's messages than the overlap saves.
_SMALLEST_STAGE = 1 << 24


class Stage(NamedTuple):
    """One exchange's heads, by rank. A range may be empty, and ranks may share a KV head.

    A stage with no KV heads at all uses those of the first stage.
    """

    query_heads: tuple[range, ...]
    key_heads: tuple[range, ...]


@functools.cache
def split_heads(heads: int, key_heads: int, ranks: int, most_stages: int, ring_size: int = 1) -> tuple[Stage, ...]:
    """Share the query heads as evenly as they go, each rank with only the KV heads that its own use.

    Stages cut between KV heads, so none is sent to a rank twice. Where each rank has only one, they cut between its
    query heads; but not on a ring, round which that KV head would then travel at every stage.
    """
    group, largest_share = heads // key_heads, -(-heads // ranks)

    def keys_of(queries: range) -> range:
        return range(queries.start // group, -(-queries.stop // group)) if queries else range(0)

    spread = [rank * heads // ranks for rank in range(ranks + 1)]
    packed = [min(rank * largest_share, heads) for rank in range(ranks + 1)]
    # Both keep the slowest rank equally busy, but they cut through different groups.
    options = ([range(*ends) for ends in pairwise(cuts)] for cuts in (spread, packed))
    shares = min(options, key=lambda option: sum(len(keys_of(share)) for share in option))
    if ring_size == 1 and all(len(keys_of(share)) <= 1 for share in shares):
        count = min(most_stages, *(len(share) for share in shares if share))
        pieces = (
            tuple(share[len(share) * stage // count : len(share) * (stage + 1) // count] for share in shares)
            for stage in range(count)
        )
        first, none = tuple(map(keys_of, shares)), (range(0),) * ranks
        return tuple(Stage(queries, none if stage else first) for stage, queries in enumerate(pieces))
    count = min(most_stages, *(len(keys_of(share)) for share in shares if share))

    def part(share: range, stage: int) -> range:
        keys = keys_of(share)
        begin, end = (keys.start + len(keys) * cut // count for cut in (stage, stage + 1))
        return range(max(share.start, begin * group), min(share.stop, end * group)) if share else range(0)

    parts = (tuple(part(share, stage) for share in shares) for stage in range(count))
    return tuple(Stage(queries, tuple(map(keys_of, queries))) for queries in parts)


def shares_key_heads(stages: tuple[Stage, ...], key_heads: int) -> bool:
    """Whether a KV head goes to several ranks."""
    return sum(len(share) for stage in stages for share in stage.key_heads) > key_heads


def most_stages(asked: int | None, q: Tensor) -> int:
    """The config's `ulysses_stages`, or else as many as a shard of that size fills."""
    if asked is not None:
        return asked
    for count in (_MOST_STAGES, 2):
        if q.numel() >= count * _SMALLEST_STAGE:
            return count
    return 1
