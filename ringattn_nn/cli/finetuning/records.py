"""The rows of a data file, each with its place in it.

The readers of `datasets` give no line numbers, and turn text such as "NA" or "007" into a null or a number.
"""

from __future__ import annotations

import codecs
import csv
import json
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

Record = tuple[str, Any]  # "line 3", and what is there

# UTF-32's little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
SNIFFED_BYTES = 4096
DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 10
PARQUET_ROWS_AT_ONCE = 64  # each may hold a book
LONGEST_FIELD = 2**31 - 1  # csv's own limit of 128 KiB is less than one long document


class DataError(ValueError):
    """A fault in a data file. Whoever knows the file puts its name in front."""


def detect_encoding(path: Path, declared: str | None) -> str:
    with path.open("rb") as file:
        start = file.read(SNIFFED_BYTES)
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    if declared is not None:
        return declared
    if start.count(0) > len(start) // 4:  # UTF-16 with no mark: the high bytes of Latin letters
        return "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    return "utf-8"


def read_lines(path: Path, declared_encoding: str | None) -> Iterator[str]:
    """Lines that end in a plain line feed, without the byte-order marks that joining files leaves inside."""
    encoding = detect_encoding(path, declared_encoding)
    advice = "save it as UTF-8, or name its encoding, as in --encoding cp1252"
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise DataError(f"line {number}: a NUL character, so this is not {encoding.upper()} text; {advice}")
                if not is_unicode(line):
                    raise DataError(f"line {number}: not {encoding.upper()} text; {advice}")
                yield line.lstrip("\ufeff")
    except UnicodeError as error:
        raise DataError(f"not {encoding.upper()} text, or cut short; {advice}") from error


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def folded(name: str) -> str:
    """The form in which names of columns and roles are compared."""
    return name.strip().casefold()


def text_records(lines: Iterator[str], unit: str) -> Iterator[Record]:
    gathered: list[str] = []
    for number, line in enumerate(lines, 1):
        gathered.append(line)
        if unit == "line" or (unit == "paragraph" and line.isspace()):
            yield f"line {number}", "".join(gathered)
            gathered = []
    yield "the end", "".join(gathered)


def json_line_records(lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"line {number}", parse_json(line.rstrip(), number)


def json_records(lines: Iterator[str]) -> Iterator[Record]:
    """A list of objects, one object, or JSON Lines under the shorter name."""
    text = "".join(lines)
    first_line = text.strip().partition("\n")[0].rstrip()
    if not first_line or (first_line.startswith("{") and first_line.endswith("}")):
        yield from json_line_records(iter(text.split("\n")))
        return
    content = parse_json(text, 1)
    for number, item in enumerate(content if isinstance(content, list) else [content], 1):
        yield f"item {number}", item


def parse_json(text: str, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DataError(
            f"line {line}: not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno})"
        ) from error
    except RecursionError as error:
        raise DataError(f"line {first_line}: JSON that is nested too deeply") from error


def csv_records(lines: Iterator[str], is_wanted: Callable[[str], bool], delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_FIELD)
    skipped = 0
    for line in lines:
        if line.strip():
            lines = chain([line], lines)
            break
        skipped += 1
    start = list(islice(lines, HEADER_SEARCH_LINES))
    header_line, delimiter = find_header(start, is_wanted, delimiter)
    skipped += header_line
    reader = csv.reader(chain(start[header_line:], lines), delimiter=delimiter, strict=True, skipinitialspace=True)
    row_start = skipped + 1
    try:
        header = next(reader, [])
        wanted = [folded(name) for name in header if is_wanted(name)]
        if len(wanted) != len(set(wanted)):
            raise DataError(f"line {row_start}: two columns have the same name: {header}")
        row_start = skipped + reader.line_num + 1
        for row in reader:
            if "".join(row).strip() and row != header:  # joined files repeat their header
                if "".join(row[len(header) :]).strip() or len(row) < len(header_without_blanks(header)):
                    raise DataError(
                        f"line {row_start}: {len(row)} field(s) under a header of {len(header)}; text that holds "
                        f"{delimiter!r} or a line break needs double quotes around it"
                    )
                yield f"line {row_start}", dict(zip(header, row, strict=False))
            row_start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"line {row_start}: not valid CSV ({error}); is a double quote missing?") from error


def header_without_blanks(header: list[str]) -> list[str]:
    while header and not header[-1].strip():
        header = header[:-1]
    return header


def find_header(start: list[str], is_wanted: Callable[[str], bool], usual: str) -> tuple[int, str]:
    """The first line that names a wanted column, below any title, and its delimiter."""
    for number in range(len(start)):
        for delimiter in usual + DELIMITERS:
            *above, cells = (next(csv.reader([line], delimiter=delimiter), []) for line in start[: number + 1])
            # Under a full row, a cell that says "text" is data.
            are_titles = all(sum(map(bool, row)) <= 1 for row in above)
            if are_titles and any(is_wanted(cell.strip().strip('"')) for cell in cells):
                return number, delimiter
    return 0, max(usual + DELIMITERS, key="".join(start[:1]).count)


def parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow  # comes with datasets
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(batch_size=PARQUET_ROWS_AT_ONCE) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"not a readable Parquet file ({error})") from error
