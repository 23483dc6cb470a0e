"""Which keys each rank needs under a placement, and how much it computes. All by runs, not by tokens."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ringattn_nn.plan.key_ranges import RangeMask
from ringattn_nn.plan.layouts import Integers, Placement, ranges
from ringattn_nn.plan.limits import MAX_TOKENS
from ringattn_nn.plan.masks import SequenceMasks, WindowSize, key_bounds

_HOST = torch.device("cpu")
_SAMPLED_QUERIES = 32  # for each rank
_SAMPLED_FOR_TRAFFIC = 256  # likewise


class VisibleKeys:
    """A mask on the host: the query at position i of row b sees the real keys in `[lo[b, i], hi[b, i])`.

    If there are `ranges`, which lie within those bounds, it sees only these.
    """

    def __init__(self, window: WindowSize, queries: SequenceMasks, keys: SequenceMasks | None, slots: int) -> None:
        self.queries, self.keys = queries, keys or queries
        self.lo, self.hi = key_bounds(window, queries, keys, slots, _HOST).numpy()
        self.ranges: RangeMask | None = None
        if (general := queries.mask) is not None:
            assert isinstance(general, RangeMask)
            shape = max(len(self.lo), general.rows), slots
            self.lo, self.hi = np.broadcast_to(self.lo, shape), np.broadcast_to(self.hi, shape)
            lo, hi = self.lo[:, : queries.length], self.hi[:, : queries.length]
            self.ranges = general.within(
                lo, hi if queries.interior_padding is None else np.where(queries.interior_padding.numpy(), lo, hi)
            )
        self.rows = len(self.lo)  # 1 if all rows of the batch are alike
        self.each_row = np.arange(self.rows)[:, None]
        self._lengths = np.full((self.rows, 1), self.keys.length)
        self.real: NDArray[np.bool_] | None = None  # `[rows, keys]`, if some key is padding
        if (spans := self.keys.spans) is not None:
            real = spans[0].numpy() < spans[1].numpy()
            if self.keys.interior_padding is not None:
                real &= ~self.keys.interior_padding.numpy()
            self.real = None if real.all() else real

    @cached_property
    def work_before(self) -> Integers:
        """The visible pairs, in all rows, of the queries before each position."""
        work = np.zeros(self.lo.shape[1] + 1, np.int64)
        if self.ranges is not None:
            work[1 : self.queries.length + 1] = self.ranges.count_pairs()
            return work.cumsum(out=work)
        np.subtract(self.hi[0], self.lo[0], out=work[1:])
        if self.rows > 1:
            work[1:] += (self.hi[1:] - self.lo[1:]).sum(0, dtype=np.int64)
        return work.cumsum(out=work)

    def real_before(self, positions: Integers) -> Integers:
        """How many real keys come before each of `[rows, n]` or `[n]` positions, as `[rows, n]`."""
        positions = np.minimum(positions, self._lengths)
        return positions if self.real is None else self._real_counts[self.each_row, positions]

    @cached_property
    def _real_counts(self) -> Integers:
        assert self.real is not None
        return _running_sum(self.real)


class Load(NamedTuple):
    """By rank. A message's row is one token's keys and values."""

    work: Integers  # visible pairs, in all rows of the mask
    own_share: NDArray[np.float64]  # of those, with the rank's own keys; from a sample
    received: Integers  # `[mask rows, ranks]`
    sent: Integers


class Wanted(NamedTuple):
    """Disjoint stretches of the keys that each rank's queries see, by rank and then by position."""

    ranks: Integers
    lo: Integers  # `[rows, stretches]`
    hi: Integers


def wanted_keys(mask: VisibleKeys, queries: Placement, roughly: bool = False) -> Wanted:
    """`roughly` allows a sample of the queries."""
    if mask.ranges is not None:
        return _wanted_by_ranges(mask.ranges, queries, roughly)
    lo, hi = mask.lo[:, queries.starts], mask.hi[:, _ends(queries) - 1]
    earlier = np.concatenate([hi[:, :1], hi[:, :-1]], 1)
    earlier[:, queries.first_runs[:-1]] = 0
    lo = np.maximum(lo, earlier)
    # Runs with no real key between their stretches count as one, which keeps striped layouts cheap.
    opens = np.asarray((mask.real_before(lo) > mask.real_before(earlier)).any(0))
    opens[queries.first_runs[:-1]] = True
    return Wanted(
        queries.owners[opens], lo[:, opens].astype(np.int64), hi[:, np.append(opens[1:], True)].astype(np.int64)
    )


def _wanted_by_ranges(mask: RangeMask, queries: Placement, roughly: bool) -> Wanted:
    if roughly:
        step = -(-queries.slots // _SAMPLED_FOR_TRAFFIC)
        slots = (np.arange(queries.ranks)[:, None] * queries.slots + np.arange(0, queries.slots, step)).ravel()
        starts, owners = _at_slots(queries, slots)
        parts = [(starts, np.ones_like(starts), owners)]
    else:  # rank by rank, which bounds the memory
        runs = map(queries.runs_of, range(queries.ranks))
        parts = [(queries.starts[own], queries.lengths[own], queries.owners[own]) for own in runs]
    by_row = [np.concatenate([mask.unions(row, *part) for part in parts], 1) for row in range(mask.rows)]
    # A rank has as many stretches in every row, and at least one. The spare ones are empty.
    counts = np.array([np.bincount(owners, minlength=queries.ranks) for owners, _, _ in by_row])
    room = counts.max(0, initial=1)
    stretches = np.zeros((2, mask.rows, room.sum()), np.int64)
    for row, found in enumerate(by_row):
        stretches[:, row, ranges(room.cumsum() - room, counts[row])] = found[1:]
    return Wanted(np.arange(queries.ranks).repeat(room), *stretches)


def _at_slots(placement: Placement, slots: Integers) -> tuple[Integers, Integers]:
    """The positions and the owners of slots, which count through all ranks' shards."""
    run = np.searchsorted(placement.first_slots, slots, "right") - 1
    return placement.starts[run] + slots - placement.first_slots[run], placement.owners[run]


def count_work(mask: VisibleKeys, queries: Placement) -> Integers:
    return _by_rank(mask.work_before[_ends(queries)] - mask.work_before[queries.starts], queries)


def count_load(mask: VisibleKeys, queries: Placement, keys: Placement, wanted: Wanted | None = None) -> Load:
    ranks, lo, hi = wanted or wanted_keys(mask, queries)
    first_stretches = np.searchsorted(ranks, np.arange(queries.ranks))
    begin, end = mask.real_before(lo), mask.real_before(hi)
    edges, runs = mask.real_before(np.concatenate([keys.starts, _ends(keys)])), len(keys.starts)
    wanted_before = _sum_beyond(begin, edges) - _sum_beyond(end, edges)

    samples = min(_SAMPLED_QUERIES, queries.slots)
    sample, owners = _at_slots(queries, (2 * np.arange(samples * queries.ranks) + 1) * queries.slots // (2 * samples))
    first, last = mask.lo[:, sample], mask.hi[:, sample]
    intervals = (np.concatenate(pair, -1) for pair in ((ranks, owners), (lo, first), (hi, last)))
    held = _held(mask, keys, *intervals)
    own = np.add.reduceat(held[:, : len(ranks)], first_stretches, 1)
    own_pairs, pairs = (
        counts.reshape(mask.rows, queries.ranks, -1).sum((0, 2)) for counts in (held[:, len(ranks) :], last - first)
    )
    needed = np.add.reduceat(end - begin, first_stretches, 1)
    if mask.ranges is not None:  # the sample's intervals say nothing of these, so keys stand in for pairs
        own_pairs, pairs = own.sum(0), needed.sum(0)
    return Load(
        work=count_work(mask, queries),
        own_share=own_pairs / np.maximum(pairs, 1),
        received=needed - own,
        sent=_by_rank(wanted_before[:, runs:] - wanted_before[:, :runs], keys) - own,
    )


def _by_rank(of_runs: Integers, placement: Placement) -> Integers:
    return np.add.reduceat(of_runs, placement.first_runs[:-1], -1)


def _ends(placement: Placement) -> Integers:
    return placement.starts + placement.lengths


def _running_sum(values: NDArray[np.integer] | NDArray[np.bool_]) -> Integers:
    """Along the last dimension, from 0, and so one longer."""
    sums = np.zeros((*values.shape[:-1], values.shape[-1] + 1), np.int64)
    values.cumsum(-1, out=sums[..., 1:])
    return sums


def _held(mask: VisibleKeys, keys: Placement, ranks: Integers, lo: Integers, hi: Integers) -> Integers:
    """How many real keys of each interval the matching one of `ranks` holds."""
    stride = keys.ranks * keys.slots + 1
    run_keys = keys.owners * stride + keys.starts  # sorted
    at_starts = mask.real_before(keys.starts)
    before_run = _running_sum(mask.real_before(_ends(keys)) - at_starts)[:, :-1] - at_starts

    def before(positions: Integers) -> Integers:
        wanted = ranks * stride + positions
        run = np.maximum(run_keys.searchsorted(wanted, "right") - 1, 0)
        within = np.minimum(np.maximum(wanted - run_keys[run], 0), keys.lengths[run])
        return before_run[mask.each_row, run] + mask.real_before(keys.starts[run] + within)

    return before(hi) - before(lo)


def _sum_beyond(points: Integers, x: Integers) -> Integers:
    """The sum of `max(0, x - point)` over a row's points, for each of that row's x."""
    row, points = np.arange(len(points))[:, None], np.sort(points, 1)
    shift = row * (MAX_TOKENS + 1)  # so that one search serves all rows
    count = np.searchsorted((points + shift).ravel(), x + shift) - row * points.shape[1]
    return count * x - _running_sum(points)[row, count]
