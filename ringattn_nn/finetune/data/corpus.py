"""The documents of all that `--data` names, with an account of what was read and what was not."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ringattn_nn.finetune.data import records
from ringattn_nn.finetune.data.chats import USUAL_ROLES, Chat
from ringattn_nn.finetune.data.documents import MAIN_COLUMNS, Completion, Document, Row, document_of
from ringattn_nn.finetune.data.lines import DataError, Record, clean, folded, read_lines, shown, text_records
from ringattn_nn.finetune.data.sources import HUB, TEXT_SUFFIXES, TRAIN, Skipped, Source, find, is_saved_dataset
from ringattn_nn.finetune.data.tables import csv_records

DEFAULT_TEXT_UNITS = {".txt": "line", ".text": "line"}  # otherwise the file
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
SNIFFED_CHARACTERS = 1000
HASHED_AT_ONCE = 1 << 20
MOST_COLUMNS_NOTED = 20


@dataclass
class Reading:
    """What one source gave."""

    source: Source
    documents: int = 0
    notes: Counter[str] = field(default_factory=Counter)
    unread_columns: dict[str, None] = field(default_factory=dict)
    unusual_role: str = ""

    def __str__(self) -> str:
        parts = [f"{self.documents:,} document(s)", *(f"{n:,} {what}" for what, n in self.notes.items() if n)]
        if self.unread_columns:
            parts.append(f"columns not read: {', '.join(map(repr, self.unread_columns))}")
        return f"read {self.source.path}: {'; '.join(parts)}"


class Summary(NamedTuple):
    documents: int
    kinds: Counter[type]
    digest: str  # of the documents, however they were saved
    listing: list[str]  # a line for each file, read or skipped


@dataclass(frozen=True)
class Corpus:
    entries: tuple[Source | Skipped, ...]
    column: str | None = None
    text_unit: str | None = None
    encoding: str | None = None
    quoting: str | None = None
    usual_text_unit: str | None = None  # in the place of each suffix's own

    @classmethod
    def of(
        cls,
        names: Sequence[str | Path],
        *,
        split: str | None = None,
        usual_splits: tuple[str, ...] = TRAIN,
        subset: str | None = None,
        **options: str | None,
    ) -> Corpus:
        found = (entry for name in names for entry in find(Path(name), split, usual_splits, subset))
        corpus = cls(tuple(found), **options)
        check_encoding(corpus.encoding)
        has_splits = any(source.kind == HUB for source in corpus.sources) or any(
            Path(name).is_dir() and not is_saved_dataset(Path(name)) for name in names
        )
        if split is not None and not has_splits:
            raise ValueError(f"the split {split} was asked for, but {names[0]} has no splits")
        return corpus

    @property
    def sources(self) -> list[Source]:
        return [entry for entry in self.entries if isinstance(entry, Source)]

    def summary(self) -> Summary:
        """Reads everything, so that any fault shows now."""
        kinds: Counter[type] = Counter()
        digest, listing = hashlib.sha256(), []
        for entry in self.entries:
            if isinstance(entry, Skipped):
                listing.append(f"skipped {entry.path}: {entry.reason}")
                continue
            for _, document in self.read(reading := Reading(entry)):
                kinds[type(document)] += 1
                for part in serialised(document):
                    digest.update(part.encode())
                del document  # before the next one is read
            listing.append(str(reading))
        return Summary(kinds.total(), kinds, digest.hexdigest(), listing)

    def __iter__(self) -> Iterator[Document]:
        return (document for _, document in self.with_places())

    def with_places(self) -> Iterator[tuple[str, Document]]:
        for source in self.sources:
            yield from self.read(Reading(source))

    def read(self, reading: Reading) -> Iterator[tuple[str, Document]]:
        path = reading.source.path
        try:
            is_text, found = self.records_in(reading.source, reading.notes)
            yield from filter(lambda each: each[1], map(partial(self.document_at, reading, is_text), found))
            if not reading.documents:
                raise DataError("the file is empty: it has no text to train on")
        except DataError as error:
            raise ValueError(f"{path}: {error}") from error

    def document_at(self, reading: Reading, is_text: bool, record: Record) -> tuple[str, Document]:
        place, content = record
        try:
            document = clean(content) if is_text else self.document_of(content, reading)
        except DataError as error:
            raise DataError(f"{place}: {error}") from error
        reading.documents += bool(document)
        reading.notes["row(s) with nothing to train on"] += not (document or is_text)
        return f"{reading.source.path}: {place}", document

    def document_of(self, cells: Any, reading: Reading) -> Document:
        document = document_of(row := Row(cells), self.column)
        if document and len(reading.unread_columns) < MOST_COLUMNS_NOTED:
            reading.unread_columns |= row.unread
        if isinstance(document, Chat):
            unusual = [each["role"] for each in document.messages if each["role"] not in USUAL_ROLES]
            if unusual:
                reading.unusual_role = reading.unusual_role or unusual[0]
                reading.notes[f"message(s) with an unknown role, such as {shown(reading.unusual_role)}"] += len(unusual)
        return document

    def records_in(self, source: Source, notes: Counter[str]) -> tuple[bool, Iterator[Record]]:
        """Whether they are plain text, and the records."""
        if source.path.is_file() and not source.path.stat().st_size:
            return True, iter(())
        kind = self.kind_by_content(source) if source.is_text else source.kind
        lines = partial(read_lines, source.path, self.encoding)
        if kind in ("", *TEXT_SUFFIXES):
            return True, text_records(lines(), self.unit_of(kind))
        if kind in (".jsonl", ".ndjson") and not self.start_of(source).startswith("["):
            return False, records.json_line_records(lines())
        if kind in (".jsonl", ".ndjson", ".json"):
            return False, records.json_records(lines(records.JSON_BLOCK))
        if kind in (".csv", ".tsv"):
            return False, self.table_records(lines(), "," if kind == ".csv" else "\t", notes)
        return False, records.arrow_records(source)

    def table_records(self, lines: Iterator[str], delimiter: str, notes: Counter[str]) -> Iterator[Record]:
        return csv_records(lines, self.is_wanted, delimiter, self.quoting, notes)

    def unit_of(self, kind: str) -> str:
        return self.text_unit or self.usual_text_unit or DEFAULT_TEXT_UNITS.get(kind, "file")

    def kind_by_content(self, source: Source) -> str:
        """A table must not be trained on as if it were prose, unless --text-unit says that it is."""
        if self.text_unit is not None and source.kind:
            return source.kind
        start = self.start_of(source)
        cells = re.split(r"[,;\t]", start.partition("\n")[0])
        if JSON_START.match(start) and (not source.kind or any(map(self.is_wanted, re.findall(r'"(\w+)"\s*:', start)))):
            kind = ".json"
        elif len(cells) > 1 and any(map(self.is_wanted, cells)) and all(cell.isidentifier() for cell in cells):
            kind = ".csv"
        else:
            return source.kind
        if source.kind:
            raise DataError(f"this looks like a table; end its name in {kind}, or pass --text-unit if it is plain text")
        return kind

    def start_of(self, source: Source) -> str:
        start = ""
        for part in read_lines(source.path, self.encoding, SNIFFED_CHARACTERS):
            if len(start := (start + part).lstrip()) >= SNIFFED_CHARACTERS:
                break
        return start

    def is_wanted(self, name: str) -> bool:
        return folded(name) in (MAIN_COLUMNS if self.column is None else (folded(self.column),))


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8", errors="surrogateescape")
    except (LookupError, UnicodeError):
        raise ValueError(f"--encoding {encoding} is not an encoding of text; try cp1252, latin-1 or gbk") from None


def serialised(document: Document) -> Iterator[str]:
    """As JSON, in parts. finetune.json stores a hash of this."""
    if isinstance(document, str):
        yield '"'
        for start in range(0, len(document), HASHED_AT_ONCE):
            yield json.dumps(document[start : start + HASHED_AT_ONCE])[1:-1]
        yield '"'
    elif isinstance(document, Completion):
        yield "+"
        for text in document:
            yield from serialised(text)
    else:
        yield from json.JSONEncoder(sort_keys=True, default=str).iterencode(document.messages)
        if document != Chat(document.messages):
            yield json.dumps([document.tools, document.prompt_turns], default=str)
