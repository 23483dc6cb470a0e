"""From data files to documents: texts, or lists of chat messages."""

from __future__ import annotations

import codecs
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ringattn_nn.cli.finetuning import records
from ringattn_nn.cli.finetuning.records import DataError, Record, folded

Document = str | list[dict[str, Any]]

TEXT_UNITS = ("line", "paragraph", "file")
DEFAULT_TEXT_UNITS = {".txt": "line", ".text": "line", ".md": "file", ".rst": "file", "": "file"}
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (*JSON_LINES_SUFFIXES, ".json", ".csv", ".tsv", ".parquet")
CHAT_COLUMNS = ("messages", "conversations")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Summary(NamedTuple):
    documents: int
    has_chats: bool
    digest: str  # of the documents, however they were saved


@dataclass(frozen=True)
class Corpus:
    files: tuple[Path, ...]
    column: str | None = None
    text_unit: str | None = None
    encoding: str | None = None

    @classmethod
    def of(cls, paths: Sequence[Path], **options: str | None) -> Corpus:
        corpus = cls(tuple(file for path in paths for file in data_files(path)), **options)
        try:
            codecs.lookup(corpus.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"--encoding {corpus.encoding} is not known; try cp1252, latin-1 or gbk") from None
        are_tables = [file.suffix.lower() in TABLE_SUFFIXES for file in corpus.files]
        if corpus.column is not None and not any(are_tables):
            raise ValueError(f"--column {corpus.column} was given, but {corpus.files[0]} is plain text")
        if corpus.text_unit is not None and all(are_tables):
            raise ValueError(f"--text-unit is for plain text, but in {corpus.files[0]} each row is a document")
        return corpus

    def summary(self) -> Summary:
        """Reads everything, so that any fault shows now."""
        count, has_chats, digest = 0, False, hashlib.sha256()
        for document in self:
            count += 1
            has_chats |= not isinstance(document, str)
            digest.update(json.dumps(document, sort_keys=True, default=str).encode())
        return Summary(count, has_chats, digest.hexdigest())

    def __iter__(self) -> Iterator[Document]:
        for path in self.files:
            try:
                yield from self.documents_in(path)
            except DataError as error:
                raise ValueError(f"{path}: {error}") from error

    def documents_in(self, path: Path) -> Iterator[Document]:
        is_empty = True
        for place, record in self.records_in(path) if path.stat().st_size else ():
            try:
                document = self.document_of(record) if path.suffix.lower() in TABLE_SUFFIXES else clean(record)
            except DataError as error:
                raise DataError(f"{place}: {error}") from error
            if document:
                is_empty = False
                yield document
        if is_empty:
            raise DataError("the file is empty: it has no text to train on")

    def records_in(self, path: Path) -> Iterator[Record]:
        suffix = path.suffix.lower()
        if suffix == ".parquet":
            return records.parquet_records(path)
        lines = records.read_lines(path, self.encoding)
        if suffix in JSON_LINES_SUFFIXES:
            return records.json_line_records(lines)
        if suffix == ".json":
            return records.json_records(lines)
        if suffix in (".csv", ".tsv"):
            return records.csv_records(lines, self.is_wanted, "," if suffix == ".csv" else "\t")
        return records.text_records(lines, self.unit_of(path))

    def unit_of(self, path: Path) -> str:
        return self.text_unit or DEFAULT_TEXT_UNITS[path.suffix.lower()]

    @property
    def columns(self) -> tuple[str, ...]:
        return ("text", *CHAT_COLUMNS) if self.column is None else (self.column,)

    def is_wanted(self, name: str) -> bool:
        return folded(name) in map(folded, self.columns)

    def document_of(self, row: Any) -> Document:
        if not isinstance(row, dict):
            raise DataError(f'want an object such as {{"{self.columns[0]}": "..."}}, got {shown(row)}')
        names = [name for column in self.columns for name in row if folded(name) == folded(column)]
        if not names:
            raise DataError(
                f"no column {' or '.join(map(repr, self.columns))}; it has {', '.join(map(shown, row)) or 'none'}. "
                "Choose one with --column"
            )
        names.sort(key=lambda name: name not in self.columns)  # the exact spelling first
        name = next((name for name in names if row[name] not in (None, "")), names[0])
        value = row[name]
        if isinstance(value, str) and value.strip() and folded(name) in CHAT_COLUMNS:  # a CSV cell
            try:
                value = json.loads(value)
            except json.JSONDecodeError as error:
                raise DataError(f"column {name!r} is not a JSON list of messages ({error.msg})") from error
        if value is None or isinstance(value, str):
            return clean(value or "")
        if isinstance(value, list):
            return [message_of(item) for item in value]
        raise DataError(f"column {name!r} must hold text or a list of chat messages, got {shown(value)}")


def data_files(path: Path) -> list[Path]:
    suffixes = [suffix for suffix in (*DEFAULT_TEXT_UNITS, *TABLE_SUFFIXES) if suffix]
    if path.is_dir():
        visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
        if files := sorted(file for file in visible if file.is_file() and file.suffix.lower() in suffixes):
            return files
        raise ValueError(f"{path}: the folder has no file that ends in {', '.join(suffixes)}")
    if not path.is_file():
        raise ValueError(f"{path}: no such file or folder")
    if path.suffix and path.suffix.lower() not in suffixes:
        raise ValueError(f"{path}: unknown kind of file; its name must end in one of {', '.join(suffixes)}")
    return [path]


def message_of(item: Any) -> dict[str, Any]:
    fields = (
        {folded(name): value for name, value in item.items() if value is not None} if isinstance(item, dict) else {}
    )
    if "from" in fields and "value" in fields:
        speaker = str(fields.pop("from"))
        fields |= {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": fields.pop("value")}
    if not isinstance(fields.get("role"), str) or not ("content" in fields or "tool_calls" in fields):
        raise DataError(f'a chat message must look like {{"role": "user", "content": "..."}}, got {shown(item)}')
    content = fields.get("content", "")
    if not isinstance(content, str):
        raise DataError(f"a chat message's content must be text, got {shown(content)}")
    return fields | {"role": folded(fields["role"]), "content": clean(content)}


def clean(text: str) -> str:
    """Without Windows line ends, or the blank lines around it. The first line keeps its indentation."""
    if not records.is_unicode(text):
        raise DataError("the text has half of a surrogate pair, which is no character")
    text = text.replace("\r\n", "\n").rstrip()
    first_character = len(text) - len(text.lstrip())
    return text[text.rfind("\n", 0, first_character) + 1 :]


def shown(value: Any, most_characters: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= most_characters else text[:most_characters] + "..."
