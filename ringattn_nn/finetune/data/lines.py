"""The lines of a file, and the texts in them."""

from __future__ import annotations

import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ringattn_nn.finetune.data.sources import COMPRESSED_SUFFIXES

Record = tuple[str, Any]  # "line 3", and what is there

ENCODINGS_OF_A_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
VISIBLE = re.compile(r"\S")
SURROGATE = re.compile("[\ud800-\udfff]")
LONGEST_ROW = 100_000_000  # characters: thirty times War and Peace. Reading a row takes about ten times its size


class DataError(ValueError):
    """A fault in the data. Whoever knows the file puts its name in front."""


def check_length(length: int, longest: int, place: str) -> None:
    if length > longest:
        raise DataError(
            f"{place}: a row of over {longest:,} characters. Split it, or for plain text pass --text-unit line"
        )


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
    for files, _, name in (choice.rpartition("=") for choice in encodings):
        try:
            "a".encode(name, errors="surrogateescape")
        except (LookupError, UnicodeError):
            raise ValueError(f"--encoding {name} is not an encoding of text; try cp1252, latin-1 or gbk") from None
        if files and not any(path.absolute().match(files) for path in paths):
            raise ValueError(f"--encoding {files}={name}: no file that is read has such a name")


def declared_encoding(path: Path, encodings: Sequence[str]) -> str | None:
    """Each is `NAME` or `FILES=NAME`. The first pattern that fits counts, and a bare name after them all."""
    choices = sorted((choice.rpartition("=")[::2] for choice in encodings), key=lambda choice: not choice[0])
    return next((name for files, name in choices if path.absolute().match(files or "*")), None)


def read_parts(path: Path, encodings: Sequence[str], longest: int) -> Iterator[str]:
    """Lines that all end in a plain line feed, without the byte-order marks that joining files leaves inside.

    A long line comes in parts, of which only the last has the line feed.
    """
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


def read_lines(path: Path, encodings: Sequence[str], longest: int = LONGEST_ROW) -> Iterator[str]:
    for number, line in enumerate(read_parts(path, encodings, longest + 1), 1):
        check_length(len(line) + (not line.endswith("\n")), longest, f"line {number}")
        yield line


def text_records(lines: Iterator[str], unit: str, longest: int) -> Iterator[Record]:
    """Each line, each paragraph, or the file."""
    text, first = io.StringIO(), 1
    for number, line in enumerate(lines, 1):
        check_length(text.tell() + text.write(line), longest, f"line {first}")
        if unit == "line" or (unit == "paragraph" and line.isspace()):
            yield f"line {first}", text.getvalue()
            text, first = io.StringIO(), number + 1
    yield f"line {first}", text.getvalue()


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
