"""Long documents in bounded memory.

Python gives every character of a string the width of its widest, and parsers and chat templates copy what they get
several times: one emoji would make 50 MB take 800. So a reader abridges the texts of a long row. It puts their parts on
a shelf, which is a temporary file, and leaves a stub for each. Only the hash, the template and the tokenizer see the
parts again, a few at a time.
"""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, chain
from typing import IO, Any

# In characters.
SHORTEST_PART = 256
HEAD = 64  # stays, for error messages to quote

# Letters and digits pass through a template. A reader's stub is its part's hash, so that equal cells stay equal.
STUB = re.compile("(ringattnPart[0-9a-f]{32})")
THINKING_TAG = re.compile("(</?think>)")  # stays, as templates look for it
SURROGATE = re.compile("[\ud800-\udfff]")


class Shelf:
    LONG = 1 << 20  # characters; a shorter row is left whole
    PART = 1 << 16

    def __init__(self) -> None:
        self.places: dict[str, tuple[int, int]] = {}  # each stub's offset and size in the file

    def __bool__(self) -> bool:
        return bool(self.places)

    @cached_property
    def file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def store(self, stub: str, part: str) -> None:
        self.places[stub] = self.file.seek(0, os.SEEK_END), self.file.write(part.encode())

    def text_for(self, piece: str) -> str:
        """A stub's part. Any other piece stands for itself."""
        if piece not in self.places:
            return piece
        offset, size = self.places[piece]
        self.file.seek(offset)
        return self.file.read(size).decode()

    def clear(self) -> None:
        if self:
            self.places.clear()
            self.file.truncate(0)

    def join(self, pieces: Iterator[str]) -> str:
        """Abridged, if the text is long."""
        start, length = [], 0
        for piece in pieces:
            start.append(piece)
            if (length := length + len(piece)) >= self.LONG:
                return self.abridge(chain(start, pieces))
        return "".join(start)

    def abridge(self, pieces: Iterable[str]) -> str:
        return "".join(self.put(text) for part in cut_between_words(pieces) for text in THINKING_TAG.split(part))

    def put(self, text: str) -> str:
        """Space at either end stays, so that stripping an abridged text is exact. So does what is not Unicode."""
        if len(core := text.strip()) < SHORTEST_PART or not is_unicode(core):
            return text
        self.store(stub := "ringattnPart" + hashlib.sha256(core.encode()).hexdigest()[:32], core)
        return text.replace(core, stub, 1)

    def adopt(self, source: Shelf, text: str) -> str:
        """Puts a text's parts here with plain line ends, and with a stub of its own for each place where one stands."""

        def renamed(old: re.Match[str]) -> str:
            if old[0] not in source.places:
                return old[0]
            self.store(stub := f"{old[0][:-8]}{len(self.places):08x}", source.text_for(old[0]).replace("\r\n", "\n"))
            return stub

        return STUB.sub(renamed, text)

    def pieces_of(self, text: str) -> Iterable[str]:
        return map(self.text_for, STUB.split(text)) if self else [text]

    def restore(self, value: Any) -> Any:
        return with_strings(value, lambda text: "".join(self.pieces_of(text))) if self else value

    def groups(self) -> Iterator[set[str]]:
        """The stubs, as many at a time as make a short row."""
        group, length = set(), 0
        for stub, (_, size) in self.places.items():
            group.add(stub)
            if (length := length + size) >= self.LONG:
                yield group
                group, length = set(), 0
        if group:
            yield group


class Unabridged:
    """The whole text behind an abridged one. It can be sliced."""

    def __init__(self, text: str, shelf: Shelf) -> None:
        self.shelf, self.pieces = shelf, STUB.split(text)
        self.abridged_starts = [0, *accumulate(map(len, self.pieces))]
        self.starts = [0, *accumulate(len(shelf.text_for(piece)) for piece in self.pieces)]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, where: slice) -> str:
        start, stop, _ = where.indices(len(self))
        first, end = bisect_right(self.starts, start) - 1, bisect_right(self.starts, stop)
        text = "".join(map(self.shelf.text_for, self.pieces[first:end]))
        return text[start - self.starts[first] : stop - self.starts[first]]

    def place_of(self, abridged: int) -> int:
        piece = bisect_right(self.abridged_starts, abridged) - 1
        return self.starts[piece] + abridged - self.abridged_starts[piece]


def cut_between_words(pieces: Iterable[str]) -> Iterator[str]:
    """The cuts depend on the text alone, not on the pieces in which it comes."""
    rest, size = "", HEAD
    for piece in pieces:
        rest += piece
        while len(rest) > size:
            end = max(rest.rfind(start_of_word, size // 2, size) for start_of_word in " \n<")
            yield (part := rest[: end if end > 0 else size])
            rest, size = rest[len(part) :], Shelf.PART
    yield rest


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: with_strings(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def is_unicode(text: str) -> bool:
    return text.isascii() or not SURROGATE.search(text)
