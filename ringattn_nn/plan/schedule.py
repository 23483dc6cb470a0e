"""A rank's pass as data: which rows travel at each step, and which of a step's keys each query sees.

A row is one token's keys and values in one row of the batch. Row `b * slots + s` of a shard is slot s of batch row b.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringattn_nn.plan.cost import ExchangeChoice, Rates, choose_exchange
from ringattn_nn.plan.layouts import TILE, Integers, Placement, ranges
from ringattn_nn.plan.limits import MAX_TOKENS
from ringattn_nn.plan.tiles import QueryRanges, Tiles
from ringattn_nn.plan.traffic import VisibleKeys, Wanted, count_load, wanted_keys

NO_KEY = 2 * MAX_TOKENS  # the position of a slot that no query sees


class Transfer(NamedTuple):
    """One all-to-all, which brings a step's keys straight from their owners. Counts are in rows, by rank."""

    send_rows: Integers  # of the shard
    send_counts: list[int]
    receive_counts: list[int]
    # The row of the `[batch, keys]` block that each arriving row becomes. None if they arrive in the block's order.
    block_rows: Integers | None


class Step(NamedTuple):
    keys: int  # in each row of the block
    # `[2, mask rows, queries]`: the keys `[lo, hi)` of each query; tiles under a general mask. None if none sees any.
    table: Integers | Tiles | None
    key_positions: Integers | None  # `[keys]` or `[batch, keys]`, if they were asked for
    transfer: Transfer | None = None  # None for the rank's own keys, and on a relayed ring


class Schedule(NamedTuple):
    """All ranks have equally many steps. The first is over the rank's own keys."""

    steps: list[Step]
    relayed: bool  # step t has the whole shard of rank r - t, which came from the neighbour
    # For interior padding: the shard's rows are taken in `key_order`, which moves it behind the real keys.
    key_order: Integers | None
    padded_queries: NDArray[np.bool_] | None  # `[batch, queries]`


class _Rows(NamedTuple):
    """Rows that travel between this rank and its peers, sorted by peer, batch row and position."""

    peer: Integers
    batch_row: Integers
    token: Integers  # a position, or a slot


def make_schedule(
    mask: VisibleKeys, queries: Placement, keys: Placement, rank: int, batch: int, rates: Rates, with_positions: bool
) -> Schedule:
    exchange = ExchangeChoice(False, ())
    if keys.ranks > 1:
        wanted = wanted_keys(mask, queries)
        load = count_load(mask, queries, keys, wanted)
        exchange = choose_exchange(load, keys.slots, batch, rates, mask.keys.interior_padding is None)
    mine = queries.positions(rank)
    bounds = np.stack([mask.lo[:, mine], mask.hi[:, mine]])
    general = None if mask.ranges is None else QueryRanges(mask.ranges, mine)

    def step_over(positions: Integers, transfer: Transfer | None = None) -> Step:
        """`positions` is `[mask rows or 1, keys]`."""
        asked = (positions if len(positions) > 1 else positions[0]) if with_positions else None
        if general is not None:
            return Step(positions.shape[1], general.tiles_over(positions), asked, transfer)
        table = _search_rows(positions, bounds)
        return Step(positions.shape[1], table if (table[0] < table[1]).any() else None, asked, transfer)

    own, key_order = keys.positions(rank)[None], None
    if (interior_padding := _padding_at(mask.keys.interior_padding, own[0])) is not None:
        order = interior_padding.argsort(1, kind="stable")
        own = np.take_along_axis(np.where(interior_padding, NO_KEY, own), order, 1)
        key_order = (order + np.arange(batch)[:, None] * keys.slots).ravel()
    steps = [step_over(own)]
    if exchange.relayed:
        tables: dict[bytes, Integers] = {}  # a dense mask has only a few, however long the ring
        for distance in range(1, keys.ranks):
            step = step_over(keys.positions((rank - distance) % keys.ranks)[None])
            if isinstance(step.table, np.ndarray):
                step = step._replace(table=tables.setdefault(step.table.tobytes(), step.table))
            steps.append(step)
    elif exchange.weights:
        incoming, outgoing = _incoming(mask, keys, rank, wanted), _outgoing(mask, rank, own, wanted)
        parts = (_split(rows, mask.rows, exchange.weights, general is not None) for rows in (incoming, outgoing))
        for received, sent in zip(*parts, strict=True):
            positions, slots = _block_of(received, mask.rows)
            any_order = batch == 1 and not with_positions and general is None
            as_they_come = any_order and _is_as_good_as_sorted(received.token, bounds[:, 0])
            received, sent = (_for_every_row(rows, mask.rows, batch) for rows in (received._replace(token=slots), sent))
            block_rows = None if as_they_come else received.batch_row * positions.shape[1] + received.token
            out, back = (np.bincount(rows.peer, minlength=keys.ranks).tolist() for rows in (sent, received))
            steps.append(
                step_over(positions, Transfer(sent.batch_row * keys.slots + sent.token, out, back, block_rows))
            )
    return Schedule(steps, exchange.relayed, key_order, _padding_at(mask.queries.interior_padding, mine))


def _padding_at(interior_padding: object, positions: Integers) -> NDArray[np.bool_] | None:
    if interior_padding is None:
        return None
    interior_padding = np.asarray(interior_padding)
    here = interior_padding[:, np.minimum(positions, interior_padding.shape[1] - 1)]  # the last token is never interior
    return here if here.any() else None


def _search_rows(positions: Integers, bounds: Integers) -> Integers:
    """For `[2, rows, n]` bounds, how many of that row's sorted positions come before each."""
    if len(positions) == 1:
        return np.searchsorted(positions[0], bounds)
    row = np.arange(len(positions))[:, None]
    shift = row * (NO_KEY + 1)
    return np.searchsorted((positions + shift).ravel(), bounds + shift) - row * positions.shape[1]


def _incoming(mask: VisibleKeys, keys: Placement, rank: int, wanted: Wanted) -> _Rows:
    lo, hi = (bound[:, wanted.ranks == rank] for bound in (wanted.lo, wanted.hi))
    positions, batch_row = ranges(lo.ravel(), (hi - lo).ravel()), np.arange(mask.rows).repeat((hi - lo).sum(1))
    owners = keys.owner_of(positions)
    travels = owners != rank
    if mask.real is not None:
        travels &= mask.real[batch_row, positions]
    kept = travels.nonzero()[0]
    return _take(_Rows(owners, batch_row, positions), kept[owners[kept].argsort(kind="stable")])


def _outgoing(mask: VisibleKeys, rank: int, own: Integers, wanted: Wanted) -> _Rows:
    begin, end = _search_rows(own, np.stack([wanted.lo, wanted.hi]))
    batch_row, stretch = ((begin < end) & (wanted.ranks != rank)).nonzero()
    by_peer = wanted.ranks[stretch].argsort(kind="stable")
    batch_row, stretch = batch_row[by_peer], stretch[by_peer]
    starts, lengths = begin[batch_row, stretch], (end - begin)[batch_row, stretch]
    rows = _Rows(wanted.ranks[stretch].repeat(lengths), batch_row.repeat(lengths), ranges(starts, lengths))
    if mask.real is None:
        return rows
    return _take(rows, mask.real[rows.batch_row, own[rows.batch_row % len(own), rows.token]].nonzero()[0])


def _take(rows: _Rows, index: Integers) -> _Rows:
    return _Rows(*(column[index] for column in rows))


def _split(rows: _Rows, mask_rows: int, weights: tuple[int, ...], by_tiles: bool) -> Iterator[_Rows]:
    """Cut what each pair of ranks swaps in the same proportions.

    Then every step loads every link and every rank alike, and sender and receiver cut alike without a word.
    """
    counts = np.bincount(rows.peer * mask_rows + rows.batch_row)
    cuts = (2 * np.cumsum((0, *weights))[:, None] * counts + sum(weights) - 1) // (2 * sum(weights))
    if by_tiles:  # whole tiles stay whole. Rounding up can only shrink the last block, which is saved
        cuts = np.where(counts % TILE == 0, -(-cuts // TILE) * TILE, cuts)
    firsts = counts.cumsum() - counts
    return (_take(rows, ranges(firsts + begin, end - begin)) for begin, end in pairwise(cuts))


def _block_of(received: _Rows, mask_rows: int) -> tuple[Integers, Integers]:
    """The sorted positions of each batch row, padded to one length, and the slot of each received row."""
    counts = np.bincount(received.batch_row, minlength=mask_rows)
    slots = np.empty_like(received.token)
    slots[(received.batch_row * NO_KEY + received.token).argsort(kind="stable")] = ranges(np.zeros_like(counts), counts)
    positions = np.full((mask_rows, counts.max()), NO_KEY)
    positions[received.batch_row, slots] = received.token
    return positions, slots


def _is_as_good_as_sorted(positions: Integers, bounds: Integers) -> bool:
    """Keys that the same queries see may come in any order, as those of a causal zigzag ring do."""
    falls = (positions[1:] < positions[:-1]).nonzero()[0]
    out_of_order = np.stack([positions[falls], positions[falls + 1]])
    return all(np.array_equal(*np.searchsorted(side, out_of_order, "right")) for side in bounds)


def _for_every_row(rows: _Rows, mask_rows: int, batch: int) -> _Rows:
    """Where one mask serves all rows of the batch, they all travel alike."""
    if mask_rows == batch:
        return rows
    return _Rows(rows.peer.repeat(batch), np.tile(np.arange(batch), len(rows.peer)), rows.token.repeat(batch))
