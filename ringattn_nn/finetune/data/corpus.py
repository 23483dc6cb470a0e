"""The documents of all that `--data` names, with an account of what was read and what was not."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ringattn_nn.finetune.data.arrow_rows import arrow_records
from ringattn_nn.finetune.data.cells import Cells, is_filled
from ringattn_nn.finetune.data.chats import USUAL_FIELDS, USUAL_ROLES, Chat
from ringattn_nn.finetune.data.csv_rows import csv_records
from ringattn_nn.finetune.data.dialects import is_message
from ringattn_nn.finetune.data.documents import Completion, Document, document_of, main_columns
from ringattn_nn.finetune.data.json_rows import READ_AT_ONCE, json_line_records, json_records
from ringattn_nn.finetune.data.lines import (
    LONGEST_ROW,
    DataError,
    Record,
    clean,
    folded,
    read_lines,
    read_parts,
    shown,
    text_records,
)
from ringattn_nn.finetune.data.sources import TEXT_SUFFIXES, TRAIN, Skipped, Source, find, has_splits

DEFAULT_TEXT_UNITS = {".txt": "line", ".text": "line"}  # otherwise the file
DELIMITER_OF = {".csv": ",", ".tsv": "\t"}
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
SNIFFED_CHARACTERS = 1000
MOST_COLUMNS_NOTED = 20


@dataclass
class FileReport:
    """What one source gave."""

    source: Source
    documents: int = 0
    notes: Counter[str] = field(default_factory=Counter)
    unread_columns: dict[str, None] = field(default_factory=dict)
    unusual_fields: dict[str, None] = field(default_factory=dict)  # of messages
    unusual_role: str = ""

    def __str__(self) -> str:
        parts = [f"{self.documents:,} document(s)", *(f"{n:,} {what}" for what, n in self.notes.items() if n)]
        if self.unread_columns:
            parts.append(f"columns not read: {', '.join(map(repr, self.unread_columns))}")
        if self.unusual_fields:
            parts.append(f"fields of messages that a template may ignore: {', '.join(map(repr, self.unusual_fields))}")
        return f"read {self.source.path}: {'; '.join(parts)}"


class Summary(NamedTuple):
    documents: int
    kinds: Counter[type]
    digest: str  # of the documents, however they were saved
    listing: list[str]  # a line for each file, read or skipped
    notes: list[str]


@dataclass(frozen=True)
class Corpus:
    entries: tuple[Source | Skipped, ...]
    column: str | None = None
    columns: Sequence[str] = ()  # a question and its answer
    text_unit: str | None = None
    encoding: Sequence[str] = ()
    quoting: str | None = None
    train_on: str | None = None
    usual_text_unit: str | None = None  # in the place of each suffix's own
    longest_row: int = LONGEST_ROW
    is_version_2: bool = False  # of the output folder: a run that began so goes on reading as it did

    @classmethod
    def of(
        cls,
        names: Sequence[str | Path],
        *,
        split: str | None = None,
        usual_splits: tuple[str, ...] = TRAIN,
        subset: str | None = None,
        **options: Any,
    ) -> Corpus:
        found = (entry for name in names for entry in find(Path(name), split, usual_splits, subset))
        corpus = cls(tuple(found), **options)
        if split is not None and not any(has_splits(Path(name)) for name in names):
            raise ValueError(f"the split {split} was asked for, but {names[0]} has no splits")
        return corpus

    @property
    def sources(self) -> list[Source]:
        return [entry for entry in self.entries if isinstance(entry, Source)]

    @property
    def chosen(self) -> Sequence[str]:
        return self.columns if self.column is None else [self.column]

    def summary(self) -> Summary:
        """Reads everything, so that any fault shows now."""
        kinds: Counter[type] = Counter()
        digest, listing = hashlib.sha256(), []
        for entry in self.entries:
            if isinstance(entry, Skipped):
                listing.append(f"skipped {entry.path}: {entry.reason}")
                continue
            for _, document in self.read(report := FileReport(entry)):
                kinds[type(document)] += 1
                digest.update(serialised(document).encode())
            listing.append(str(report))
        by_line = self.text_unit is None and any(self.unit_of(source.kind) == "line" for source in self.sources)
        notes = ["each line of a .txt file is a document; --text-unit file keeps a file whole"] * by_line
        notes += ["this run is of version 2, and goes on reading its rows as it began"] * self.is_version_2
        return Summary(kinds.total(), kinds, digest.hexdigest(), listing, notes)

    def __iter__(self) -> Iterator[Document]:
        return (document for _, document in self.with_places())

    def with_places(self) -> Iterator[tuple[str, Document]]:
        """Each document after its file and line."""
        for source in self.sources:
            yield from self.read(FileReport(source))

    def read(self, report: FileReport) -> Iterator[tuple[str, Document]]:
        path = report.source.path
        try:
            is_text, records = self.records_in(report.source, report.notes)
            for place, content in records:
                try:
                    document = clean(content) if is_text else self.document_of(content, report)
                except DataError as error:
                    raise DataError(f"{place}: {error}") from error
                report.notes["row(s) with nothing to train on"] += not (document or is_text)
                if document:
                    report.documents += 1
                    yield f"{path}: {place}", document
            if not report.documents:
                why = "its rows have nothing in the columns to train on" if +report.notes else "it has no text"
                raise DataError(f"the file is empty: {why}")
        except DataError as error:
            raise ValueError(f"{path}: {error}") from error

    def document_of(self, cells: Any, report: FileReport) -> Document:
        row = Cells({"messages": cells} if isinstance(cells, list) else cells, self.is_version_2)
        document = document_of(row, self.chosen, needs_answer=self.train_on == "assistant")
        if document and len(report.unread_columns) < MOST_COLUMNS_NOTED:
            report.unread_columns |= row.unread
        if isinstance(document, Completion):
            report.notes["completion(s) with no prompt"] += not document.prompt.strip()
        if isinstance(document, Chat):
            report.notes["chat(s) with an empty message"] += any(
                not (turn["content"] or "tool_calls" in turn or turn["role"] == "system") for turn in document.messages
            )
            if len(report.unusual_fields) < MOST_COLUMNS_NOTED:
                filled = (name for turn in document.messages for name, value in turn.items() if is_filled(value))
                report.unusual_fields |= {name: None for name in filled if name not in USUAL_FIELDS}
            unusual = [turn["role"] for turn in document.messages if turn["role"] not in USUAL_ROLES]
            if unusual:
                report.unusual_role = report.unusual_role or unusual[0]
                report.notes[f"message(s) with an unknown role, such as {shown(report.unusual_role)}"] += len(unusual)
        return document

    def records_in(self, source: Source, notes: Counter[str]) -> tuple[bool, Iterator[Record]]:
        """Whether they are plain text, and the records."""
        if source.path.is_file() and not source.path.stat().st_size:
            return True, iter(())
        kind = self.kind_by_content(source) if source.is_text else source.kind
        lines = read_lines(source.path, self.encoding, longest := self.longest_row)
        if kind in ("", *TEXT_SUFFIXES):
            return True, text_records(lines, self.unit_of(kind), longest)
        if kind in (".jsonl", ".ndjson") and not self.start_of(source).startswith("["):
            return False, json_line_records(lines)
        if kind in (".jsonl", ".ndjson", ".json"):
            may_be_chat = not (self.chosen or self.is_version_2)

            def starts_chat(item: Any) -> bool:
                return may_be_chat and is_message(item, may_be_row=kind == ".json")

            return False, json_records(read_parts(source.path, self.encoding, READ_AT_ONCE), longest, starts_chat)
        if kind in DELIMITER_OF:
            return False, csv_records(lines, self.is_wanted, DELIMITER_OF[kind], self.quoting, notes, longest)
        return False, arrow_records(source, longest)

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
        for part in read_parts(source.path, self.encoding, SNIFFED_CHARACTERS):
            if len(start := (start + part).lstrip()) >= SNIFFED_CHARACTERS:
                break
        return start

    def is_wanted(self, name: str) -> bool:
        return folded(name) in (set(map(folded, self.chosen)) or main_columns(self.is_version_2))


def serialised(document: Document) -> str:
    """As JSON. finetune.json stores a hash of this."""
    if not isinstance(document, Chat):
        return "+" + "".join(map(json.dumps, document)) if isinstance(document, Completion) else json.dumps(document)
    more = (
        "" if document == Chat(document.messages) else json.dumps([document.tools, document.prompt_turns], default=str)
    )
    if document.variables or document.overrides:
        more += json.dumps([document.variables, document.overrides], sort_keys=True, default=str)
    return json.dumps(document.messages, sort_keys=True, default=str) + more
