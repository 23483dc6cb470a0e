"""How version 1 of the output folder read, tokenized and packed data. Frozen: it imports nothing of this package.

A run that began so must go on with the same rows. Faults need no messages here, as the hash of the documents tells
whether the files are those that the run began with.
"""

from __future__ import annotations

import csv
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
CHAT_COLUMNS = ("messages", "conversations")
DELIMITERS = ",;\t|"
OPEN_ROWS = 64


class Corpus(NamedTuple):
    """Every file of a folder, and of each row one column."""

    paths: Sequence[str | Path]
    column: str | None = None
    text_unit: str | None = None
    declared_encoding: Callable[[Path], str | None] = lambda path: None

    def digest(self) -> str:
        digest = hashlib.sha256()
        try:
            for document in self.documents():
                digest.update(json.dumps(document, sort_keys=True, default=str).encode())
        except (ValueError, LookupError, AttributeError, TypeError, csv.Error) as error:
            raise ValueError(f"--resume needs the --data and --encoding that the run began with ({error})") from error
        return digest.hexdigest()

    def tokens(self, tokenizer: Any) -> Iterator[Iterator[np.ndarray]]:
        for document in self.documents():
            if isinstance(document, str):
                ids, end = tokenizer(document, verbose=False)["input_ids"], tokenizer.eos_token_id
                ids += [] if end is None or ids[-1:] == [end] else [end]
            else:
                text = tokenizer.apply_chat_template(document, tokenize=False)
                ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            yield iter([np.array(ids, np.int32)])

    def documents(self) -> Iterator[Any]:
        for file in (file for path in self.paths for file in files_in(Path(path))):
            suffix, lines = file.suffix.lower(), lines_of(file, self.declared_encoding(file))
            if suffix in TABLES:
                yield from filter(None, map(self.document_of, self.rows_in(file, suffix, lines)))
            else:
                unit = self.text_unit or ("line" if suffix in (".txt", ".text") else "file")
                yield from filter(None, map(clean, texts_in(lines, unit)))

    @property
    def columns(self) -> tuple[str, ...]:
        return ("text", *CHAT_COLUMNS) if self.column is None else (self.column,)

    def rows_in(self, file: Path, suffix: str, lines: Iterator[str]) -> Iterable[Any]:
        if suffix == ".parquet":
            from pyarrow import parquet

            return (row for batch in parquet.ParquetFile(file).iter_batches(64) for row in batch.to_pylist())
        if suffix in (".csv", ".tsv"):
            csv.field_size_limit(2**31 - 1)
            start = list(islice(dropwhile(str.isspace, lines), 10))
            titles, delimiter = self.find_header(start, "," if suffix == ".csv" else "\t")
            reader = csv.reader(chain(start[titles:], lines), delimiter=delimiter, skipinitialspace=True)
            header = next(reader, [])
            return (dict(zip(header, row, strict=False)) for row in reader if "".join(row).strip() and row != header)
        first = next(filter(str.strip, lines), "{}").strip()
        if suffix != ".json" or first[0] + first[-1] == "{}":
            return (json.loads(line.rstrip(), strict=False) for line in chain([first], lines) if line.strip())
        content = json.loads("\n".join([first, "".join(lines)]), strict=False)
        return content if isinstance(content, list) else [content]

    def find_header(self, start: list[str], usual: str) -> tuple[int, str]:
        for number in range(len(start)):
            for delimiter in usual + DELIMITERS:
                *above, cells = (next(csv.reader([line], delimiter=delimiter), []) for line in start[: number + 1])
                names = {folded(cell.strip().strip('"')) for cell in cells}
                if all(sum(map(bool, row)) <= 1 for row in above) and names & set(map(folded, self.columns)):
                    return number, delimiter
        return 0, max(usual + DELIMITERS, key="".join(start[:1]).count)

    def document_of(self, row: dict[str, Any]) -> Any:
        names = [name for column in self.columns for name in row if folded(name) == folded(column)]
        names.sort(key=lambda name: name not in self.columns)
        name = next((name for name in names if row[name] not in (None, "")), names[0])
        value = row[name]
        if isinstance(value, str) and value.strip() and folded(name) in CHAT_COLUMNS:
            value = json.loads(value)
        return list(map(message_of, value)) if isinstance(value, list) else clean(value or "")


def files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    suffixes = (".txt", ".text", ".md", ".rst", *TABLES)
    return sorted(file for file in visible if file.is_file() and file.suffix.lower() in suffixes)


def lines_of(file: Path, declared: str | None) -> Iterator[str]:
    with file.open("rb") as opened:
        start = opened.read(4096)
    encoding: str = json.detect_encoding(start)
    if encoding not in ("utf-8-sig", "utf-16", "utf-32"):  # it has no byte-order mark
        wide = "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
        encoding = declared or (wide if start.count(0) > len(start) // 4 else "utf-8")
    with file.open(encoding=encoding) as text:
        yield from (line.lstrip("\ufeff") for line in text)


def texts_in(lines: Iterator[str], unit: str) -> Iterator[str]:
    gathered = []
    for line in lines:
        gathered.append(line)
        if unit == "line" or (unit == "paragraph" and line.isspace()):
            yield "".join(gathered)
            gathered.clear()
    yield "".join(gathered)


def message_of(item: dict[str, Any]) -> dict[str, Any]:
    fields = {folded(name): value for name, value in item.items() if value is not None}
    if "from" in fields and "value" in fields:
        speaker = str(fields.pop("from"))
        fields |= {"role": {"human": "user", "gpt": "assistant"}.get(speaker, speaker), "content": fields.pop("value")}
    return fields | {"role": folded(fields["role"]), "content": clean(fields.get("content", ""))}


def clean(text: str) -> str:
    text = text.replace("\r\n", "\n").rstrip()
    return text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]


def folded(name: str) -> str:
    return name.strip().casefold()


def pack(pieces: Iterable[Any], seq_len: int) -> Iterator[list[Any]]:
    """Best fit among a few open rows, in the order of the data."""
    open_rows: list[list[Any]] = []
    room: list[int] = []
    for piece in pieces:
        fitting = [index for index, free in enumerate(room) if free >= piece.length]
        if not fitting:
            fitting = [len(room)]
            open_rows.append([])
            room.append(seq_len)
        best = min(fitting, key=room.__getitem__)
        open_rows[best].append(piece)
        room[best] -= piece.length
        if len(room) > OPEN_ROWS:
            fullest = room.index(min(room))
            del room[fullest]
            yield open_rows.pop(fullest)
    yield from open_rows
