"""The lines of a file, and the texts in them."""

from __future__ import annotations

import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from ringattn_nn.finetune.data.shelf import Shelf, is_unicode
from ringattn_nn.finetune.data.sources import COMPRESSED_SUFFIXES

Record = tuple[str, Any]  # "line 3", and what is there

ENCODINGS_OF_A_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
VISIBLE = re.compile(r"\S")
LOOKAHEAD = 16  # characters: more than any word or escape of JSON or CSV has


class DataError(ValueError):
    """A fault in the data. Whoever knows the file puts its name in front."""


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    import fsspec
    import pyarrow

    suffix = path.suffix.lower()
    try:
        if suffix == ".zst":  # fsspec's reader takes a file that was cut short for a whole one
            file = pyarrow.input_stream(path, compression="zstd")
        else:
            compression = "infer" if suffix in COMPRESSED_SUFFIXES else None
            file = fsspec.filesystem("file").open(str(path.absolute()), compression=compression)
        with file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"cannot be read, or is cut short ({error})") from error


def check_encodings(encodings: Sequence[str], paths: Sequence[Path]) -> None:
    for files, _, name in (each.rpartition("=") for each in encodings):
        try:
            "a".encode(name, errors="surrogateescape")
        except (LookupError, UnicodeError):
            raise ValueError(f"--encoding {name} is not an encoding of text; try cp1252, latin-1 or gbk") from None
        if files and not any(path.absolute().match(files) for path in paths):
            raise ValueError(f"--encoding {files}={name}: no file that is read has such a name")


def declared_encoding(path: Path, encodings: Sequence[str]) -> str | None:
    """Each is `NAME` or `FILES=NAME`. The first pattern that fits counts, and a bare name after them all."""
    choices = sorted((each.rpartition("=")[::2] for each in encodings), key=lambda choice: not choice[0])
    return next((name for files, name in choices if path.absolute().match(files or "*")), None)


def read_lines(path: Path, encodings: Sequence[str], longest: int | None = None) -> Iterator[str]:
    """Lines that all end in a plain line feed, without the byte-order marks that joining files leaves inside.

    A long line comes in parts, of which only the last has the line feed.
    """
    longest = longest or Shelf.LONG
    with open_bytes(path) as file:
        found = json.detect_encoding(file.read(4))
    encoding = found if found in ENCODINGS_OF_A_BYTE_ORDER_MARK else declared_encoding(path, encodings) or found
    name, number, is_start = encoding.removesuffix("-sig").upper(), 1, True

    def fault(cause: str, likely: str = "cp1252") -> DataError:
        return DataError(f"{cause}; save it as UTF-8, or name its encoding, as in --encoding '{path.name}={likely}'")

    try:
        with open_bytes(path) as file:
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            while part := text.readline(longest):
                if "\0" in part:
                    raise fault(f"line {number}: a NUL character, so this is not {name} text", "utf-16-le")
                if not is_unicode(part):
                    raise fault(f"line {number}: not {name} text")
                part += "\n" if len(part) < longest and not part.endswith("\n") else ""
                yield part.lstrip("\ufeff") if is_start else part
                is_start = part.endswith("\n")
                number += is_start
    except UnicodeError as error:
        raise fault(f"not {name} text, or cut short") from error
    if not is_start:
        yield "\n"


def rest_of(unit: str, first: str, parts: Iterator[str]) -> Iterator[str]:
    """The parts of the line, paragraph or file that starts with `first`."""
    is_start = True
    for part in chain([first], parts):
        yield part
        is_blank, is_start = is_start and part.isspace(), part.endswith("\n")
        if is_start and (unit == "line" or (unit == "paragraph" and is_blank)):
            return


def text_records(parts: Iterator[str], unit: str, shelf: Shelf) -> Iterator[Record]:
    for number, first in enumerate(parts, 1):
        yield f"{unit} {number}", shelf.join(rest_of(unit, first, parts))


class Scanner:
    """Reads on through the parts of lines, and holds little of them."""

    def __init__(self, parts: Iterator[str], line: int = 1) -> None:
        self.parts, self.text, self.position, self.line = parts, "", 0, line

    def run(self, pattern: re.Pattern[str]) -> Iterator[str]:
        """In pieces, as much as a pattern of the form `(...)*` matches. It reads no line that it need not."""
        while True:
            found = pattern.match(self.text, self.position, self.position + Shelf.PART)
            left = len(self.text) - self.position
            if found and found[0]:
                self.move_to(found.end())
                yield found[0]
            elif left > LOOKAHEAD or (left and self.text.endswith("\n")) or not self.read_more():
                return

    def skip(self, character: str) -> bool:
        is_there = self.text.startswith(character, self.position)
        self.position += is_there
        return is_there

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def read_more(self, wanted: int = 1) -> bool:
        parts = [self.text[self.position :]]
        while wanted > 0 and (part := next(self.parts, None)) is not None:
            parts.append(part)
            wanted -= len(part)
        self.text, self.position = "".join(parts), 0
        return len(parts) > 1


def clean(text: str) -> str:
    """Without Windows line ends, or the blank lines around it. The first line keeps its indentation."""
    text = plain_line_ends(text)
    first = VISIBLE.search(text)
    return text[text.rfind("\n", 0, first.start()) + 1 :].rstrip() if first else ""


def plain_line_ends(text: str) -> str:
    if not is_unicode(text):
        raise DataError("the text has half of a surrogate pair, which is no character")
    return text.replace("\r\n", "\n")


def folded(name: str) -> str:
    """The form in which names of columns and roles are compared."""
    return name.strip().casefold()


def shown(value: Any, most_characters: int = 60) -> str:
    text = repr(value[: most_characters + 1] if isinstance(value, str) else value)
    return text if len(text) <= most_characters else text[:most_characters] + "..."
