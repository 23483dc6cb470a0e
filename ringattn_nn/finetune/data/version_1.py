"""How version 1 of the output folder read and packed data. A run that began so must go on with the same rows."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ringattn_nn.finetune.data.chats import Chat, Message
from ringattn_nn.finetune.data.corpus import Corpus, Reading
from ringattn_nn.finetune.data.documents import Document
from ringattn_nn.finetune.data.lines import DataError, Record, clean, folded, shown
from ringattn_nn.finetune.data.packing import Piece
from ringattn_nn.finetune.data.sources import Source
from ringattn_nn.finetune.data.tables import csv_records

SUFFIXES = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
CHAT_COLUMNS = ("messages", "conversations")
ROLES = {"human": "user", "gpt": "assistant"}
OPEN_ROWS = 64


class CorpusV1(Corpus):
    """Every file of a folder, and of each row one column."""

    @classmethod
    def of_paths(cls, names: Sequence[str | Path], **options: str | None) -> Corpus:
        files = (file for name in names for file in files_in(Path(name)))
        return cls(tuple(Source(file, file.suffix.lower()) for file in files), **options)

    def kind_by_content(self, source: Source) -> str:
        return source.kind

    def table_records(self, lines: Iterator[str], delimiter: str, notes: Counter[str]) -> Iterator[Record]:
        return csv_records(lines, self.is_wanted, delimiter, "csv", notes, keep_indent=False)

    def document_of(self, cells: Any, reading: Reading) -> Document:
        columns = ("text", *CHAT_COLUMNS) if self.column is None else (self.column,)
        row = cells if isinstance(cells, dict) else {}
        names = [name for column in columns for name in row if folded(name) == folded(column)]
        if not names:
            raise DataError(f"no column {' or '.join(map(repr, columns))}, which this run began with")
        names.sort(key=lambda name: name not in columns)
        name = next((name for name in names if row[name] not in (None, "")), names[0])
        value = row[name]
        try:
            if isinstance(value, str) and value.strip() and folded(name) in CHAT_COLUMNS:
                value = json.loads(value)
            return Chat(list(map(message_of, value))) if value and isinstance(value, list) else clean(value or "")
        except (json.JSONDecodeError, AttributeError, KeyError) as error:
            raise DataError(f"column {name!r} holds {shown(value)}, which this run cannot have begun with") from error


def files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    return sorted(file for file in visible if file.is_file() and file.suffix.lower() in SUFFIXES)


def message_of(item: dict[str, Any]) -> Message:
    fields = {folded(name): value for name, value in item.items() if value is not None}
    if "from" in fields and "value" in fields:
        speaker = str(fields.pop("from"))
        fields |= {"role": ROLES.get(speaker, speaker), "content": fields.pop("value")}
    return fields | {"role": folded(fields["role"]), "content": clean(fields.get("content", ""))}


def pack(pieces: Iterable[Piece], seq_len: int) -> Iterator[list[Piece]]:
    """Best fit among a few open rows, in the order of the data."""
    open_rows: list[list[Piece]] = []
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
