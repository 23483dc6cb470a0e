"""A checkpoint holds the run's packed rows, so that it resumes with the same tokens whatever becomes of the readers."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ringattn_nn.finetune.data.rows import PackedRows
from ringattn_nn.finetune.folder import is_run
from ringattn_nn.finetune.options import FinetuneOptions

TRAINING, HELD_OUT, FILES = "training", "held-out", "files.sha256"
READING_OPTIONS = ("split", "eval_split", "subset", "column", "columns", "text_unit", "encoding", "quoting")
BYTES_AT_ONCE = 1 << 20


class RunData(NamedTuple):
    rows: PackedRows
    eval_rows: PackedRows | None
    files: str  # `hash_of_files`. While it stays the same, a resumed run reads no document

    @classmethod
    def load(cls, folder: Path) -> RunData | None:
        """None for a checkpoint of version 1 or 2."""
        if not (folder / FILES).exists():
            return None
        eval_rows = PackedRows(folder / HELD_OUT) if (folder / HELD_OUT).exists() else None
        return cls(PackedRows(folder / TRAINING), eval_rows, (folder / FILES).read_text())

    def linked_to(self, folder: Path) -> RunData | None:
        """The same in that folder. Hard links take no room, and outlast the folder that they were made from."""
        shutil.rmtree(folder, ignore_errors=True)
        for name, rows in ((TRAINING, self.rows), (HELD_OUT, self.eval_rows)):
            if rows is not None:
                shutil.copytree(rows.folder, folder / name, copy_function=link_or_copy)
        (folder / FILES).write_text(self.files)
        return self.load(folder)


def link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # a bucket's mount has no hard links
        shutil.copyfile(source, destination)


def hash_of_files(options: FinetuneOptions) -> str:
    """Of the bytes under --data and --eval-data, and the options that say how to read them. It must never change."""
    given = {name: getattr(options, name) for name in READING_OPTIONS if getattr(options, name)}
    words = [f"{name}={value if isinstance(value, str) else list(value)}" for name, value in sorted(given.items())]
    for option, names in (("data", options.data), ("eval_data", options.eval_data or ())):
        for path in map(Path, names):
            words.append(option if path.exists() else f"{option}={path}")  # else it is a name on the Hub
            words += [
                f"{name}={hash_of(file)}" for name, file in files_under(path, "" if path.is_dir() else path.name, set())
            ]
    return hashlib.sha256(ascii(words).encode()).hexdigest()


def files_under(path: Path, name: str, seen: set[Path]) -> Iterator[tuple[str, Path]]:
    if path.is_file():
        yield name, path
    elif path.is_dir() and path.resolve() not in seen:
        seen.add(path.resolve())
        for entry in sorted(path.iterdir()):
            if not (entry.name.startswith(".") or is_run(entry)):
                yield from files_under(entry, f"{name}/{entry.name}", seen)


def hash_of(file: Path) -> str:
    digest = hashlib.sha256()
    with suppress(PermissionError), file.open("rb") as opened:  # no reader can take such a file either
        while block := opened.read(BYTES_AT_ONCE):
            digest.update(block)
    return digest.hexdigest()
