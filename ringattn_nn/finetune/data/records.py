"""The rows of JSON and Arrow data, each with its place.

Local text files do not go through the readers of `datasets`, which give no line numbers, and turn text such as "NA",
"007" or a date into a null, a number or a timestamp.
"""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from ringattn_nn.finetune.data.lines import VISIBLE, DataError, Record, open_bytes
from ringattn_nn.finetune.data.sources import COMPRESSED_SUFFIXES, SAVED, Source

JSON_BLOCK = 1 << 16  # characters
# An error this near the end of what has been read may be a word or an escape that was cut in two.
LONGEST_JSON_WORD = 16
ROWS_AT_ONCE = 16  # each may hold a book
PARQUET_BUFFER = 1 << 20  # bytes; without one, a whole row group is read at once
DECODER = json.JSONDecoder(strict=False)
BLANK = object()


def json_line_records(lines: Iterator[str]) -> Iterator[Record]:
    return filter(lambda record: record[1] is not BLANK, map(parse_line, count(1), lines))


def parse_line(number: int, line: str) -> Record:
    try:
        return f"line {number}", DECODER.decode(line) if VISIBLE.search(line) else BLANK
    except json.JSONDecodeError as error:
        if line != line.rstrip():  # JSON knows fewer kinds of space
            return parse_line(number, line.rstrip())
        raise DataError(f"line {number}: not valid JSON ({fault_of(error)}, column {error.pos + 1})") from error
    except RecursionError as error:
        raise DataError(f"line {number}: JSON that is nested too deeply") from error


def fault_of(error: json.JSONDecodeError) -> str:
    return re.sub(r"( starting)? at$", "", error.msg)


def json_records(parts: Iterator[str]) -> Iterator[Record]:
    """Lists of objects, or one object after another. Only one object is in memory at a time."""
    stream = JsonStream(parts)
    items = count(1)
    while stream.peek():
        if not stream.take("["):
            yield f"line {stream.line}", stream.value()
        elif not stream.take("]"):
            yield f"item {next(items)}", stream.value()
            while stream.take(","):
                yield f"item {next(items)}", stream.value()
            if not stream.take("]"):
                raise DataError(f"line {stream.line}: not valid JSON (expecting ',' or ']'); is the file cut short?")


class JsonStream:
    def __init__(self, parts: Iterator[str]) -> None:
        self.parts, self.text, self.position, self.line = parts, "", 0, 1

    def peek(self) -> str:
        """Moves to the next character that is no space; "" at the end."""
        while not (found := VISIBLE.search(self.text, self.position)):
            if not self.read_more():
                return ""
        self.move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        is_there = self.peek() == character
        self.position += is_there
        return is_there

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                fault, line = fault_of(error), self.line + self.text.count("\n", self.position, error.pos)
                may_go_on = fault.startswith("Unterminated") or error.pos > len(self.text) - LONGEST_JSON_WORD
            except RecursionError as error:
                raise DataError(f"line {self.line}: JSON that is nested too deeply") from error
            else:
                self.move_to(end)
                return value
            if not (may_go_on and self.read_more()):
                raise DataError(f"line {line}: not valid JSON ({fault})")

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position
        if position > max(JSON_BLOCK, len(self.text) // 2):
            self.text, self.position = self.text[position:], 0

    def read_more(self) -> bool:
        """Doubles what is left, so that a long value is parsed only a few times."""
        wanted, parts = max(JSON_BLOCK, len(self.text) - self.position), [self.text]
        while wanted > 0 and (part := next(self.parts, None)) is not None:
            parts.append(part)
            wanted -= len(part)
        self.text = "".join(parts)
        return len(parts) > 1


def arrow_records(source: Source) -> Iterator[Record]:
    """Of Parquet and Arrow files, `save_to_disk` folders and Hub data sets."""
    is_file = source.kind in (".parquet", ".arrow")
    rows = file_rows(source.path, source.kind) if is_file else dataset_rows(source)
    return map(lambda number, row: (f"row {number}", row), count(1), rows)


def file_rows(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    with ExitStack() as stack:
        file = stack.enter_context(open_bytes(path))
        if path.suffix.lower() in COMPRESSED_SUFFIXES:  # these readers seek
            packed, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, file)
            file.seek(0)
        try:
            if kind == ".parquet":
                table = parquet.ParquetFile(file, buffer_size=PARQUET_BUFFER, pre_buffer=False)
                yield from rows_of(table.iter_batches(batch_size=ROWS_AT_ONCE, use_threads=False))
            else:
                yield from rows_of(pyarrow.ipc.open_stream(file))
        except (pyarrow.ArrowException, OSError) as error:
            raise DataError(f"not a readable {kind[1:].title()} file ({error})") from error


def dataset_rows(source: Source) -> Iterator[dict[str, Any]]:
    import datasets

    try:
        dataset = datasets.load_from_disk(source.path) if source.kind == SAVED else load_from_hub(source)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        what = "readable save_to_disk folder" if source.kind == SAVED else "file, folder or readable Hub data set"
        raise DataError(f"no {what} ({' '.join(str(error).split())})") from error
    if source.kind != SAVED:
        yield from rows_of(dataset.with_format("arrow").iter(ROWS_AT_ONCE))
        return
    for file in dataset.cache_files:  # read as streams: pages of a memory map would count as this process's
        yield from file_rows(Path(file["filename"]), ".arrow")


def load_from_hub(source: Source) -> Any:
    import datasets

    name, split = source.path.as_posix(), source.splits[0]
    if len(source.splits) > 1:
        there = datasets.get_dataset_split_names(name, source.subset)
        split = next((each for each in source.splits if each in there), split)
    return datasets.load_dataset(name, source.subset, split=split)


def rows_of(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        # `datasets` stores values of mixed types as JSON text.
        encoded = [field for field in batch.schema if "arrow.json" in str(field.type)]
        for start in range(0, len(batch), ROWS_AT_ONCE):
            rows = batch.slice(start, ROWS_AT_ONCE).to_pylist()[::-1]
            while rows:
                rows[-1] |= {field.name: decoded(rows[-1][field.name], field.type) for field in encoded}
                yield ArrowRow(rows.pop())


def decoded(value: Any, arrow_type: Any) -> Any:
    if isinstance(value, list):
        return [decoded(item, arrow_type.value_type) for item in value]
    if isinstance(value, dict):
        return {name: decoded(item, arrow_type.field(name).type) for name, item in value.items()}
    is_json = value is not None and getattr(arrow_type, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json else value


class ArrowRow(dict[str, Any]):
    """Arrow gives each object of a column the fields of all the others, as nulls."""
