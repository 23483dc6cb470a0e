"""The lines of a file, and the texts in them."""

from __future__ import annotations

import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Any

from ringattn_nn.finetune.data.sources import COMPRESSED_SUFFIXES

Record = tuple[str, Any]  # "line 3", and what is there

ENCODINGS_OF_A_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
SURROGATE = re.compile("[\ud800-\udfff]")
VISIBLE = re.compile(r"\S")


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


def read_lines(path: Path, declared: str | None, longest: int = -1) -> Iterator[str]:
    """Lines that end in a plain line feed, without the byte-order marks that joining files leaves inside.

    A line comes in parts of `longest` characters, if that is given.
    """
    with open_bytes(path) as file:
        found = json.detect_encoding(file.read(4))
    encoding = found if declared is None or found in ENCODINGS_OF_A_BYTE_ORDER_MARK else declared
    name = encoding.removesuffix("-sig").upper()
    advice = "save it as UTF-8, or name its encoding, as in --encoding cp1252"

    def checked(number: int, line: str) -> str:
        if "\0" in line:
            raise DataError(f"line {number}: a NUL character, so this is not {name} text; {advice}")
        if not is_unicode(line):
            raise DataError(f"line {number}: not {name} text; {advice}")
        return line.lstrip("\ufeff")

    try:
        with open_bytes(path) as file:
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            # A loop's variable would keep each line alive while it is worked on, and a line may be a book.
            yield from map(checked, count(1), iter(lambda: text.readline(longest), ""))
    except UnicodeError as error:
        raise DataError(f"not {name} text, or cut short; {advice}") from error


def text_records(lines: Iterator[str], unit: str) -> Iterator[Record]:
    if unit == "line":
        yield from map(lambda number, line: (f"line {number}", line), count(1), lines)
        return
    # Bytes, as Python gives every character of a string the width of its widest. Blank lines at either end are left
    # out here, so that `clean` need not copy a book.
    gathered, end = bytearray(), 0
    for line in lines:
        if not line.isspace():
            gathered += line.encode()
            end = len(gathered) - len(line[len(line.rstrip()) :].encode())
        elif unit == "paragraph":
            yield "a paragraph", take_text(gathered, end)
        elif gathered:
            gathered += line.encode()
        del line
    yield "the end", take_text(gathered, end)


def take_text(gathered: bytearray, end: int) -> str:
    del gathered[end:]
    text = gathered.decode()
    gathered.clear()
    return text


def clean(text: str) -> str:
    """Without Windows line ends, or the blank lines around it. The first line keeps its indentation."""
    text = plain_line_ends(text)
    first = VISIBLE.search(text)
    return text[text.rfind("\n", 0, first.start()) + 1 :].rstrip() if first else ""


def plain_line_ends(text: str) -> str:
    if not is_unicode(text):
        raise DataError("the text has half of a surrogate pair, which is no character")
    return text.replace("\r\n", "\n")


def is_unicode(text: str) -> bool:
    return text.isascii() or not SURROGATE.search(text)


def folded(name: str) -> str:
    """The form in which names of columns and roles are compared."""
    return name.strip().casefold()


def shown(value: Any, most_characters: int = 60) -> str:
    text = repr(value[: most_characters + 1] if isinstance(value, str) else value)
    return text if len(text) <= most_characters else text[:most_characters] + "..."
