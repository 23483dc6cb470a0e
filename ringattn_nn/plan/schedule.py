"""What a rank computes at each step of the ring."""

from __future__ import annotations

import torch
from torch import Tensor

from ringattn_nn.backends.contract import Block, Intervals
from ringattn_nn.plan.cost import count_tiles
from ringattn_nn.plan.masks import Tokens, WindowSize, key_bounds

# One entry per step, equally many on all ranks. None is a step at which this rank has no work.
Schedule = tuple[Block | None, ...]


def local_schedule(
    reach: WindowSize, queries: Tokens, keys: Tokens | None, device: torch.device, with_positions: bool
) -> Schedule:
    """The one step of a rank that holds all tokens. The spans are on `device`, and the host never waits for it."""
    key_count = (keys or queries).length
    if not queries.length or not key_count:
        return (None,)
    offset = key_count - queries.length
    if queries.spans is None and (keys is None or keys.spans is None):
        intervals = Intervals(queries.length, key_count, band=(offset - reach.left, offset + reach.right + 1))
    else:
        table = key_bounds(reach, queries, keys, queries.length, device)
        intervals = Intervals(queries.length, key_count, table.contiguous())
    if not with_positions:
        return (Block(intervals, only=True),)
    of_queries, of_keys = (torch.arange(first, key_count, dtype=torch.int32, device=device) for first in (offset, 0))
    return (Block(intervals, of_queries, of_keys, only=True),)


def ring_schedule(
    bounds: Tensor, query_positions: Tensor, key_positions: Tensor, offset: int, rank: int, device: torch.device
) -> Schedule:
    """Turn global `bounds` into each visiting block's own indices. A query at i stands at key position i + offset."""
    ranks, key_slots = key_positions.shape
    mine = query_positions[rank]
    sources = key_positions[(rank - torch.arange(ranks, device="cpu")) % ranks]
    my_bounds = bounds[:, :, mine].contiguous()
    tables = torch.stack([torch.searchsorted(source, my_bounds, out_int32=True) for source in sources])
    sizes = (tables[:, 1] - tables[:, 0]).flatten(1)
    typical_sizes = (sizes.sum(1) // sizes.count_nonzero(1).clamp(min=1)).tolist()
    steps = ranks if typical_sizes[-1] else steps_needed(bounds, query_positions, key_positions)
    tables, sources, aligned = (
        each.to(device, non_blocking=True) for each in (tables[:steps], sources[:steps], mine + offset)
    )
    return tuple(
        Block(Intervals(len(mine), key_slots, table, typical_size=size), aligned, source) if size else None
        for table, source, size in zip(tables, sources, typical_sizes, strict=False)
    )


def steps_needed(bounds: Tensor, query_positions: Tensor, key_positions: Tensor) -> int:
    """After this many steps no query of any rank sees a key that it has not met."""
    ranks = len(query_positions)
    by_rank = bounds[:, :, query_positions].movedim(2, 0).contiguous()
    # Tiles only rule steps out: a tile may span keys that none of its queries sees.
    may_work = count_tiles(bounds, query_positions, key_positions).any(1).tolist()
    for step in range(ranks - 1, 0, -1):
        if may_work[step]:
            local = torch.searchsorted(key_positions.roll(step, 0), by_rank.flatten(1), out_int32=True)
            lo, hi = local.view_as(by_rank).unbind(1)
            if (lo < hi).any():
                return step + 1
    return 1
