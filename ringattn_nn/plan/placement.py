"""Placing tokens by their work, and choosing the placement that the cost model finds fastest."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringattn_nn.plan.cost import Rates, choose_exchange
from ringattn_nn.plan.layouts import BY_WORK, LAYOUTS, TILE, Integers, LayoutName, Placement, lay_out
from ringattn_nn.plan.masks import SequenceMasks, WindowSize
from ringattn_nn.plan.traffic import VisibleKeys, count_load, count_work, wanted_keys

# The largest piece of a document, as a share of one rank's fair work. Smaller pieces level better and travel more.
PIECE_SHARES = (1.6, 1.15, 0.92, 0.85, 0.75, 0.3)
# Where rows have different documents, or the mask is general, these many chunks a rank are tried too.
CHUNKS_PER_RANK = (2, 4, 8)
# Whichever is more. Shorter documents move together, to bound the planning time.
_MOST_SEGMENTS, _MOST_SEGMENTS_PER_RANK = 512, 32
_RANKS_TRIED = 8  # for one with room for a whole piece
_SPARED_PER_RANK, _MOST_SUMMANDS = 9, 48  # the shortest documents, with which the ranks are filled to the last slot
# Uneven work costs on any link, whereas the link may be faster than its hint. So it must be clearly better.
_LEVEL, _UNLEVEL = 1.15, 1.1
_UNUSUAL = 1.01  # what another candidate must gain over the first: the model is no more exact


class _Segments(NamedTuple):
    """Stretches of the sequence that are placed as one, in order of falling work per token."""

    starts: Integers
    lengths: Integers
    work: Integers
    rising: NDArray[np.bool_]  # later queries see more, as under a causal mask


_Segment = tuple[int, int, int, bool, int]  # those, and the number of its pieces
_Run = tuple[int, int, int]  # a rank, a start and a length


def place(layout: str, tokens: SequenceMasks, window: WindowSize, ranks: int, slots: int, rates: Rates) -> Placement:
    """The placement that a layout's name asks for."""
    if isinstance(layout, LayoutName) and (layout.placement.ranks, layout.placement.slots) == (ranks, slots):
        return layout.placement
    if layout in LAYOUTS:
        return lay_out(layout, ranks, slots)
    if tokens.rows == 0:
        tokens = SequenceMasks(tokens.length)
    general = None if tokens.mask is None else tokens.mask.hint
    if layout == "auto" and (ranks == 1 or (tokens.rows is general is None and window.left >= tokens.length)):
        return lay_out("contiguous" if ranks == 1 else "zigzag", ranks, slots)
    keys = None if general is None or general.keys in (None, 0, tokens.length) else SequenceMasks(general.keys or 0)
    mask = VisibleKeys(window, tokens._replace(mask=general), keys, ranks * slots)
    return _fastest_placement(mask, ranks, rates, layout == "auto")


def _fastest_placement(mask: VisibleKeys, ranks: int, rates: Rates, with_layouts: bool) -> Placement:
    """Every rank gets the same: the model uses only arithmetic that IEEE 754 fixes."""
    slots = mask.lo.shape[1] // ranks
    layouts = ["zigzag", "contiguous", *["balanced"] * _is_irregular(mask)] if with_layouts else []
    candidates = [*(lay_out(name, ranks, slots) for name in layouts), *_placements_by_work(mask, ranks)]
    ranked = []
    for order, candidate in enumerate(candidates):
        work = count_work(mask, candidate)
        handicap = (_UNLEVEL if work.max() > _LEVEL * work.mean() else 1) * (_UNUSUAL if order else 1)
        ranked.append((handicap * (work.max() * rates.pair + mask.rows * slots * rates.token), order, handicap))
    best = np.inf, 0
    for at_least, order, handicap in sorted(ranked):
        if at_least > best[0]:
            break
        keys = queries = candidates[order]
        if mask.keys is not mask.queries:  # another plan will place them
            keys = lay_out("contiguous", ranks, -(-mask.keys.length // ranks))
        job = count_load(mask, queries, keys, wanted_keys(mask, queries, roughly=True)), keys.slots, mask.rows, rates
        best = min(
            best, (handicap * choose_exchange(*job, mask.keys.interior_padding is None).seconds_at(*job).max(), order)
        )
    return candidates[best[1]]


def _is_irregular(mask: VisibleKeys) -> bool:
    return mask.rows > 1 or mask.ranges is not None


def _placements_by_work(mask: VisibleKeys, ranks: int) -> Iterator[Placement]:
    # Under a general mask whole tiles are placed, where the shards allow: a tile that is cut would be computed twice.
    unit = TILE if mask.ranges is not None and mask.lo.shape[1] % (ranks * TILE) == 0 else 1
    work_before, total = mask.work_before[::unit], mask.lo.shape[1] // unit
    slots, fair = total // ranks, max(int(work_before[-1]), 1) / ranks

    def fill(segments: _Segments, pieces: Integers, exactly: bool = False) -> Placement:
        placement = _fill(segments, pieces, ranks, slots, fair, exactly)
        return replace(placement, slots=slots * unit, starts=placement.starts * unit, lengths=placement.lengths * unit)

    grain = -(-mask.lo.shape[1] // max(_MOST_SEGMENTS, _MOST_SEGMENTS_PER_RANK * ranks))
    documents, tried = _segments(work_before, np.unique(_document_starts(mask, grain) // unit)), set()
    for share in PIECE_SHARES:
        pieces = np.clip(np.ceil(documents.work / (share * fair)), 1, ranks).astype(np.int64)
        if pieces.tobytes() not in tried:
            tried.add(pieces.tobytes())
            if pieces.max() == 1:
                yield fill(documents, pieces, exactly=True)
            yield fill(documents, pieces)
    for count in CHUNKS_PER_RANK if _is_irregular(mask) else ():
        chunks = _segments(work_before, np.unique(np.arange(count * ranks) * total // (count * ranks)))
        yield fill(chunks, np.ones_like(chunks.starts))


def _document_starts(mask: VisibleKeys, grain: int) -> Integers:
    """The positions across which no query of any row sees, at most one in each `grain`."""
    lo, hi = mask.lo, mask.hi
    if mask.ranges is not None:  # whose bounds may fall
        first, end = mask.ranges.hull()
        lo, hi = np.minimum.accumulate(first[::-1])[None, ::-1], np.maximum.accumulate(end)[None]
    position = np.arange(1, lo.shape[1], dtype=np.int32)
    apart = ((hi[:, :-1] <= position) & (lo[:, 1:] >= position)).all(0)
    starts = np.concatenate([[0], apart.nonzero()[0] + 1])
    # Of several in a grain the last is kept, since a long document may begin there.
    return np.union1d(0, starts[np.diff(starts // grain, append=-1) != 0])


def _segments(work_before: Integers, starts: Integers) -> _Segments:
    ends = np.append(starts[1:], len(work_before) - 1)
    begin, middle, end = (work_before[position] for position in (starts, (starts + ends) // 2, ends))
    order = np.argsort((begin - end) / (ends - starts), kind="stable")
    rising = 3 * (middle - begin) < 2 * (end - middle)
    return _Segments(starts[order], (ends - starts)[order], (end - begin)[order], rising[order])


def _fill(segments: _Segments, pieces: Integers, ranks: int, slots: int, fair: float, exactly: bool) -> Placement:
    """`exactly` is worth its time where no document is split otherwise: then nothing at all may need to travel."""
    queue = list(zip(*(column.tolist() for column in (*segments, pieces)), strict=True))
    room, load, runs = [slots] * ranks, [0.0] * ranks, list[_Run]()
    if exactly:
        first_spared = max(len(queue) - _SPARED_PER_RANK * ranks, ranks)
        early, queue = queue[:first_spared], queue[first_spared:]
        runs = _level(early, room, load, fair, spare=sum(length for _, length, *_ in queue) // (2 * ranks))
        for rank in sorted(range(ranks), key=room.__getitem__):
            for index in _summing_to(room[rank], [length for _, length, *_ in queue[:_MOST_SUMMANDS]]):
                start, length, *_ = queue.pop(index)
                runs.append((rank, start, length))
                room[rank] -= length
    runs += _level(queue, room, load, fair)
    owners, starts, lengths = np.fromiter(chain.from_iterable(runs), np.int64).reshape(-1, 3).T
    order = np.argsort(owners * (ranks * slots) + starts)
    return Placement(BY_WORK, ranks, slots, starts[order], lengths[order])


def _level(queue: list[_Segment], room: list[int], load: list[float], fair: float, spare: int = 0) -> list[_Run]:
    """Give each piece to the rank that needs the most work from each slot it has left, if `spare` slots stay."""
    neediest = sorted(((load[rank] - fair) / left, rank) for rank, left in enumerate(room) if left)
    runs = []
    for low, length, work, rising, count in queue:
        high, piece = low + length, -(-length // count)
        while low < high:
            rank = _pop_with_room(neediest, room, piece + spare) if spare else heapq.heappop(neediest)[1]
            take = min(piece, high - low, room[rank])
            # With a run from each end, a piece of a causal document has work in proportion to its tokens.
            if back := take // 2 if rising and take < high - low else 0:
                runs.append((rank, high - back, back))
            runs.append((rank, low, take - back))
            low, high = low + take - back, high - back
            room[rank] -= take
            load[rank] += work * take / length
            if room[rank]:
                heapq.heappush(neediest, ((load[rank] - fair) / room[rank], rank))
    return runs


def _summing_to(total: int, lengths: list[int]) -> list[int]:
    """The falling indices of lengths with that sum, from as near the front as can be. Empty if there are none."""
    reachable = [1]  # bit s of entry i: some of the first i lengths sum to s
    for length in lengths:
        if reachable[-1] >> total & 1:
            break
        reachable.append((reachable[-1] | reachable[-1] << length) & (2 << total) - 1)
    chosen = []
    for index in reversed(range(len(reachable) - 1)) if reachable[-1] >> total & 1 else ():
        if not reachable[index] >> total & 1:
            chosen.append(index)
            total -= lengths[index]
    return chosen


def _pop_with_room(neediest: list[tuple[float, int]], room: list[int], tokens: int) -> int:
    """The first of the neediest ranks that has room for all of them, or else the one of those with most room."""
    popped = [heapq.heappop(neediest)]
    while room[popped[-1][1]] < tokens and neediest and len(popped) < _RANKS_TRIED:
        popped.append(heapq.heappop(neediest))
    _, rank = popped.pop(max(range(len(popped)), key=lambda index: room[popped[index][1]]))
    for entry in popped:
        heapq.heappush(neediest, entry)
    return rank
