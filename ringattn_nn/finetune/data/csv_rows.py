"""CSV and TSV files as people save and type them."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from ringattn_nn.finetune.data.lines import VISIBLE, DataError, Record, check_length, folded

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 10
LONGEST_HEADER = 1 << 16  # characters
LONGEST_FIELD = 2**31 - 1  # csv's own limit of 128 KiB is less than one long document


def csv_records(
    lines: Iterator[str],
    is_wanted: Callable[[str], bool],
    usual: str,
    quoting: str | None,
    notes: Counter[str],
    longest: int,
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
    titles, delimiter = find_header([line[:LONGEST_HEADER] for line in start], is_wanted, usual)
    notes["line(s) above the header"] += sum(not line.isspace() for line in start[:titles])
    number += titles
    # Under "id, text", a space after the delimiter is the typist's. Otherwise it is the text's indentation.
    keep_indent = f"{delimiter} " not in start[titles]
    rows = RowReader(chain(start[titles:], lines), delimiter, quoting, longest)
    try:
        header, used = rows.read(number, keep_indent=False)
        wanted = [folded(name) for name in header if is_wanted(name)]
        if len(wanted) != len(set(wanted)):
            raise RowError(f"two columns have the same name: {header}")
        width = max((index for index, name in enumerate(header, 1) if name.strip()), default=0)
        is_first = True
        while used:
            number += used
            row, used = rows.read(number, keep_indent, width)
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


class RowReader:
    def __init__(self, lines: Iterator[str], delimiter: str, quoting: str | None, longest: int) -> None:
        self.lines, self.delimiter, self.quoting, self.longest = lines, delimiter, quoting, longest
        self.dialect: dict[str, Any] = {"delimiter": delimiter}
        self.dialect["quoting"] = csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL

    def read(self, number: int, keep_indent: bool, width: int = 0) -> tuple[list[str], int]:
        """The cells of the row that starts in that line, and how many lines it took: 0 at the end."""
        raw: list[str] = []

        def kept() -> Iterator[str]:
            length = 0
            for line in self.lines:
                check_length(length := length + len(line), self.longest, f"line {number}")
                raw.append(line)
                yield line

        row = next(csv.reader(kept(), strict=True, skipinitialspace=True, **self.dialect), [])
        are_rows = (line.isspace() or (line.count("\t") >= width - 1 and line[0] != "\t") for line in raw)
        if self.quoting is None and self.delimiter == "\t" and width > 1 and len(raw) > 1 and all(are_rows):
            raise RowError(
                f"a double quote opens here and closes {len(raw) - 1} line(s) later, but each of these lines is a "
                "whole row. Pass --quoting none if quotes are part of the text, or --quoting csv if this is one row"
            )
        return self.indented(row, raw) if keep_indent else row, len(raw)

    def indented(self, row: list[str], raw: list[str]) -> list[str]:
        """With the spaces before each cell that has no quotes."""
        if any(line.startswith(" ") or f"{self.delimiter} " in line for line in raw):
            spaced = next(csv.reader(raw, **self.dialect))
            if len(spaced) == len(row):
                return [full if full.lstrip(" ") == cell else cell for full, cell in zip(spaced, row, strict=True)]
        return row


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
