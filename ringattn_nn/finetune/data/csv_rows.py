"""CSV and TSV files as people save and type them."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from ringattn_nn.finetune.data.lines import VISIBLE, DataError, Record, Scanner, folded
from ringattn_nn.finetune.data.shelf import Shelf

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 10
LONGEST_HEADER = 1 << 16  # characters
LONGEST_FIELD = 2**31 - 1  # csv's own limit of 128 KiB is less than one long document
SPACES, INSIDE_QUOTES = re.compile(" *"), re.compile('(?:[^"]+|"")*')


def csv_records(
    lines: Iterator[str],
    is_wanted: Callable[[str], bool],
    usual: str,
    quoting: str | None,
    notes: Counter[str],
    shelf: Shelf,
) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_FIELD)
    number, start = 1, list(islice(lines, 1))
    while start and start[0].isspace():
        number, start = number + 1, list(islice(lines, 1))
    start += islice(lines, HEADER_SEARCH_LINES - 1)
    if not start:
        return
    if start[0].startswith("```"):
        raise DataError(f"line {number}: a Markdown fence; delete it and the one that closes it")
    whole = next((count for count, part in enumerate(start, 1) if not part.endswith("\n")), len(start))
    titles, delimiter = find_header([line[:LONGEST_HEADER] for line in start[:whole]], is_wanted, usual)
    notes["line(s) above the header"] += sum(not line.isspace() for line in start[:titles])
    number += titles
    # Under "id, text", a space after the delimiter is the typist's. Otherwise it is the text's indentation.
    keep_indent = f"{delimiter} " not in start[titles]
    rows = Rows(chain(start[titles:], lines), delimiter, quoting, shelf)
    try:
        header, used = rows.read(keep_indent=False)
        wanted = [folded(name) for name in header if is_wanted(name)]
        if len(wanted) != len(set(wanted)):
            raise RowError(f"two columns have the same name: {header}")
        width = max((index for index, name in enumerate(header, 1) if name.strip()), default=0)
        is_first = True
        while used:
            number += used
            row, used = rows.read(keep_indent, width)
            if [cell.lstrip(" ") for cell in row] == header:  # files that were joined
                notes["repeated header(s)"] += 1
            elif any(map(VISIBLE.search, row)):
                unnamed = [cell for cell in row[width:] if VISIBLE.search(cell)]
                may_be_header, is_first = is_first and width == 1, False  # below a title that says "Text"
                may_be_notes = keep_indent and len(row) == len(header) and not may_be_header
                # Right of the names, a spreadsheet may have notes. What starts with a space is the rest of a sentence.
                if len(row) < width or any(cell[0] == " " or not may_be_notes for cell in unnamed):
                    raise RowError(
                        f"{len(row)} field(s) under a header of {width}; text that holds {delimiter!r} or a line "
                        "break needs double quotes around it"
                    )
                notes["row(s) with a value under no column's name, which is not read"] += bool(unnamed)
                if used > 1 and delimiter == "\t" and quoting is None:
                    notes["row(s) with a line break in quotes (--quoting none takes quotes as text)"] += 1
                yield f"line {number}", dict(zip(header[:width], row, strict=False))
    except csv.Error as error:
        advice = "is a double quote missing? If quotes are part of the text, pass --quoting none"
        raise DataError(f"line {number}: not valid CSV ({error}); {advice}") from error
    except RowError as error:
        raise DataError(f"line {number}: {error}") from error


class RowError(DataError):
    """A fault in the row that is being read."""


class RowIsLong(Exception):
    """`csv` would keep four bytes for each character of a cell, besides the cell."""


class Rows:
    def __init__(self, lines: Iterator[str], delimiter: str, quoting: str | None, shelf: Shelf) -> None:
        self.lines, self.delimiter, self.quoting, self.shelf = lines, delimiter, quoting, shelf
        self.dialect: dict[str, Any] = {"delimiter": delimiter}
        self.dialect["quoting"] = csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL

    def read(self, keep_indent: bool, width: int = 0) -> tuple[list[str], int]:
        """The cells of the next row, and how many lines it took: 0 at the end."""
        raw: list[str] = []
        used, length, are_rows = 0, 0, self.quoting is None and self.delimiter == "\t" and width > 1

        def noted(line: str) -> str:
            nonlocal used, are_rows
            used += line.endswith("\n")
            are_rows = are_rows and (line.isspace() or (line.count("\t") >= width - 1 and line[:1] != "\t"))
            return line

        def kept(line: str) -> str:
            nonlocal length
            raw.append(line)
            if (length := length + len(line)) >= Shelf.LONG or not line.endswith("\n"):
                raise RowIsLong
            return line

        lines = map(noted, self.lines)
        try:
            row = next(csv.reader(map(kept, lines), strict=True, skipinitialspace=True, **self.dialect), [])
            row = self.indented(row, raw) if keep_indent else row
        except RowIsLong:
            row = list(self.long_cells(Scanner(chain(raw, lines)), keep_indent))
        if are_rows and used > 1:
            raise RowError(
                f"a double quote opens here and closes {used - 1} line(s) later, but each of these lines is a "
                "whole row. Pass --quoting none if quotes are part of the text, or --quoting csv if this is one row"
            )
        return row, used

    def indented(self, row: list[str], raw: list[str]) -> list[str]:
        """With the spaces before each cell that has no quotes."""
        if any(line.startswith(" ") or f"{self.delimiter} " in line for line in raw):
            spaced = next(csv.reader(raw, **self.dialect))
            if len(spaced) == len(row):
                return [full if full.lstrip(" ") == cell else cell for full, cell in zip(spaced, row, strict=True)]
        return row

    def long_cells(self, scanner: Scanner, keep_indent: bool) -> Iterator[str]:
        unquoted = re.compile(f"[^{self.delimiter}\n]*")
        while True:
            indent = "".join(scanner.run(SPACES))
            if self.quoting != "none" and scanner.skip('"'):
                yield self.shelf.abridge(piece.replace('""', '"') for piece in scanner.run(INSIDE_QUOTES))
                if not scanner.skip('"'):
                    raise csv.Error("unexpected end of data")
            else:
                yield self.shelf.abridge(chain([indent * keep_indent], scanner.run(unquoted)))
            if scanner.skip("\n"):
                return
            if not scanner.skip(self.delimiter):
                raise csv.Error(f"'{self.delimiter}' expected after '\"'")


def find_header(start: list[str], is_wanted: Callable[[str], bool], usual: str) -> tuple[int, str]:
    """The line that names a wanted column below nothing but titles, and its delimiter."""
    candidates = [
        (number, delimiter)
        for number, line in enumerate(start)
        for delimiter in usual + DELIMITERS
        if any(is_wanted(cell.strip().strip('"')) for cell in filled_cells(line, delimiter))
        and all(is_title(above, line, delimiter) for above in start[:number])
    ]
    if not candidates:
        return 0, max(usual + DELIMITERS, key=start[0].count)
    # A title may itself say "Text". Then a later header has more columns, or has them without a sentence's spaces.
    first = candidates[0]
    for number, delimiter in candidates:
        title, header, below = start[first[0]], start[number], start[number + 1 : number + 2]
        if f"{delimiter} " in header:
            continue
        widths = [len(filled_cells(line, delimiter)) for line in (title, header, *below)]
        if (
            widths[1:] == [widths[1]] * 2
            and widths[1] > 1
            and (widths[0] == 1 or is_sentence(title, header, delimiter))
        ):
            return number, delimiter
    return first


def filled_cells(line: str, delimiter: str) -> list[str]:
    return [cell for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()]


def is_title(line: str, header: str, delimiter: str) -> bool:
    """Under a row of its own width, a cell that says "text" is data."""
    width = len(filled_cells(line, delimiter))
    return width <= 1 or width < len(filled_cells(header, delimiter)) or is_sentence(line, header, delimiter)


def is_sentence(line: str, header: str, delimiter: str) -> bool:
    return f"{delimiter} " in line and f"{delimiter} " not in header
