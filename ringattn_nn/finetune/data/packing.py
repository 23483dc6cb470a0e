"""Which pieces of documents share a row."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

SORTED_AT_ONCE = 1 << 16  # pieces


class Piece(NamedTuple):
    start: int  # in the file of tokens
    length: int


def pack(pieces: Iterable[Piece], seq_len: int) -> Iterator[list[Piece]]:
    """Best fit decreasing: the longest piece first, into the row where it leaves the least room."""
    remaining = iter(pieces)
    while some := list(islice(remaining, SORTED_AT_ONCE)):
        rows: list[list[Piece]] = []
        rooms: list[tuple[int, int]] = []  # the free tokens and the number of each row, sorted
        for piece in sorted(some, key=lambda piece: -piece.length):
            best = bisect_left(rooms, (piece.length, 0))
            room, number = rooms.pop(best) if best < len(rooms) else (seq_len, len(rows))
            if number == len(rows):
                rows.append([])
            rows[number].append(piece)
            if room > piece.length:
                insort(rooms, (room - piece.length, number))
        yield from rows


def one_per_row(pieces: Iterable[Piece], seq_len: int) -> Iterator[list[Piece]]:
    return ([piece] for piece in pieces)
