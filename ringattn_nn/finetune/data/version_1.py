"""How version 1 of the output folder read and packed data.

A run that began so must go on with the same rows, so nothing here follows the improvements of the other readers.
"""

from __future__ import annotations

import csv
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from ringattn_nn.finetune.data.arrow_rows import file_batches
from ringattn_nn.finetune.data.chats import Chat, Message
from ringattn_nn.finetune.data.corpus import DELIMITER_OF, Corpus, Reading
from ringattn_nn.finetune.data.csv_rows import LONGEST_FIELD
from ringattn_nn.finetune.data.documents import Document
from ringattn_nn.finetune.data.lines import DataError, Record, clean, folded, read_lines, shown
from ringattn_nn.finetune.data.packing import Piece
from ringattn_nn.finetune.data.shelf import Shelf
from ringattn_nn.finetune.data.sources import Source
from ringattn_nn.finetune.data.tokens import Encoder, Text

SUFFIXES = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
CHAT_COLUMNS = ("messages", "conversations")
ROLES = {"human": "user", "gpt": "assistant"}
DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 10
OPEN_ROWS = 64


class CorpusV1(Corpus):
    """Every file of a folder, and of each row one column."""

    @classmethod
    def of_paths(cls, names: Sequence[str | Path], **options: Any) -> Corpus:
        files = (file for name in names for file in files_in(Path(name)))
        return cls(tuple(Source(file, file.suffix.lower()) for file in files), **options)

    @property
    def columns(self) -> tuple[str, ...]:
        return ("text", *CHAT_COLUMNS) if self.column is None else (self.column,)

    def is_wanted(self, name: str) -> bool:
        return folded(name) in map(folded, self.columns)

    def kind_by_content(self, source: Source) -> str:
        return source.kind

    def records_in(self, source: Source, notes: Counter[str], shelf: Shelf) -> tuple[bool, Iterator[Record]]:
        if source.kind in DELIMITER_OF:
            rows = self.csv_rows(read_lines(source.path, self.encoding, sys.maxsize), DELIMITER_OF[source.kind])
        elif source.kind == ".parquet":
            rows = (row for batch in file_batches(source.path, source.kind) for row in batch.to_pylist())
        else:
            return super().records_in(source, notes, shelf)
        return False, ((f"row {number}", row) for number, row in enumerate(rows, 1))

    def csv_rows(self, lines: Iterator[str], usual: str) -> Iterator[dict[str, str]]:
        """A row of the wrong width needs no message: the hash of the documents tells if the file has changed."""
        csv.field_size_limit(LONGEST_FIELD)
        start = list(islice(dropwhile(str.isspace, lines), HEADER_SEARCH_LINES))
        titles, delimiter = self.find_header(start, usual)
        reader = csv.reader(chain(start[titles:], lines), delimiter=delimiter, skipinitialspace=True)
        header = next(reader, [])
        return (dict(zip(header, row, strict=False)) for row in reader if "".join(row).strip() and row != header)

    def find_header(self, start: list[str], usual: str) -> tuple[int, str]:
        for number in range(len(start)):
            for delimiter in usual + DELIMITERS:
                *above, cells = (next(csv.reader([line], delimiter=delimiter), []) for line in start[: number + 1])
                are_titles = all(sum(map(bool, row)) <= 1 for row in above)
                if are_titles and any(self.is_wanted(cell.strip().strip('"')) for cell in cells):
                    return number, delimiter
        return 0, max(usual + DELIMITERS, key="".join(start[:1]).count)

    def document_of(self, cells: Any, shelf: Shelf, reading: Reading) -> Document:
        columns, row = self.columns, shelf.restore(cells) if isinstance(cells, dict) else {}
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


class EncoderV1(Encoder):
    """Gives a chat to the template as it is."""

    def text_of_chat(self, chat: Chat) -> Text:
        return Text(self.template.render(chat), None, is_whole=True)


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
