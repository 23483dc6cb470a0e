"""Which files and data sets the names in `--data` stand for, and which files are skipped."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ringattn_nn.finetune.folder import is_run

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
KNOWN_SUFFIXES = (
    ", ".join((*TEXT_SUFFIXES, *TABLE_SUFFIXES)) + f" (then {', '.join(COMPRESSED_SUFFIXES)} if compressed)"
)
SAVED, HUB = "save_to_disk", "hub"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
DESCRIPTION = re.compile(r"(readme|licen[cs]e)(\.\w+)*|(dataset_infos?|dataset_dict|config)\.json", re.IGNORECASE)
# The words by which `datasets` knows a split in a file's name.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")
TRAIN, HELD_OUT = ("train",), ("validation", "test")


class Source(NamedTuple):
    path: Path
    kind: str  # a suffix, without that of the compression; or SAVED or HUB
    splits: tuple[str, ...] = ()  # of a Hub data set: the first that it has is read
    subset: str | None = None

    @property
    def is_text(self) -> bool:
        return self.kind in ("", *TEXT_SUFFIXES)


class Skipped(NamedTuple):
    path: Path
    reason: str


def find(name: Path, split: str | None, usual_splits: tuple[str, ...], subset: str | None) -> list[Source | Skipped]:
    if is_saved_dataset(name):
        return [Source(name, SAVED)]
    if name.is_dir():
        return find_in_folder(name, split, usual_splits)
    kind = kind_of(name)
    is_known = kind in (*TEXT_SUFFIXES, *TABLE_SUFFIXES)
    if name.is_file():
        if kind and not is_known:
            raise ValueError(f"{name}: unknown kind of file; its name must end in one of {KNOWN_SUFFIXES}")
        return [Source(name, kind)]
    if HUB_NAME.fullmatch(name.as_posix()) and not is_known:
        return [Source(name, HUB, (split,) if split else usual_splits, subset)]
    is_word = name.name == str(name) and not kind
    raise ValueError(f"{name}: no such file or folder" + "; a data set on the Hub is named OWNER/NAME" * is_word)


def kind_of(path: Path) -> str:
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSED_SUFFIXES else suffix


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def has_splits(name: Path) -> bool:
    """Of a name that `find` takes: whether it is a folder of files, or a data set on the Hub."""
    return not (name.is_file() or is_saved_dataset(name))


def find_in_folder(folder: Path, split: str | None, usual_splits: tuple[str, ...]) -> list[Source | Skipped]:
    found = list(walk(folder, {folder.resolve()}))
    has_tables = any(isinstance(entry, Source) and not entry.is_text for entry in found)
    reasons = {  # deeper in a tree of prose, a README is one more page
        entry.path: "it describes the data"
        for entry in found
        if DESCRIPTION.fullmatch(entry.path.name) and (has_tables or entry.path.parent == folder)
    }
    sources = [entry for entry in found if isinstance(entry, Source) and entry.path not in reasons]
    if not sources:
        raise ValueError(f"{folder}: the folder has no data file that ends in one of {KNOWN_SUFFIXES}")
    reasons |= other_splits(folder, sources, split, usual_splits)
    return [Skipped(entry.path, reasons[entry.path]) if entry.path in reasons else entry for entry in found]


def walk(folder: Path, seen: set[Path]) -> Iterator[Source | Skipped]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            yield Skipped(path, "it is hidden")
        elif not path.exists():
            raise ValueError(f"{path}: a link to {path.readlink()}, which is not there")
        elif is_run(path):
            yield Skipped(path, "it is the output of a run")
        elif is_saved_dataset(path):
            yield Source(path, SAVED)
        elif path.is_dir() and path.resolve() in seen:
            yield Skipped(path, "it leads to a folder that is read already")
        elif path.is_dir():
            seen.add(path.resolve())
            yield from walk(path, seen)
        elif path.is_file() and kind_of(path) in (*TEXT_SUFFIXES, *TABLE_SUFFIXES):
            yield Source(path, kind_of(path))
        else:
            yield Skipped(path, "unknown kind of file")


def other_splits(folder: Path, sources: Sequence[Source], split: str | None, usual: tuple[str, ...]) -> dict[Path, str]:
    """Why each source that is not of the wanted split is skipped."""
    labels = {source.path: split_of(source.path.relative_to(folder)) for source in sources}
    if (folder / "dataset_dict.json").is_file():
        labels = {path: label or path.name for path, label in labels.items()}
    elif "train" in labels.values():  # beside train-00000-of-00001.parquet, any shard's name is that of a split
        labels |= {path: shard[1] for path, label in labels.items() if not label and (shard := SHARD.match(path.name))}
    if split is not None and split in (path.name for path in labels):
        kept = [path for path in labels if path.name == split]
    elif split is not None:
        words = next((words for words in SPLIT_WORDS.values() if split.lower() in words), (split,))
        kept = [path for path in labels if has_word(path.relative_to(folder), words)]
    elif "train" not in labels.values() and all(source.is_text for source in sources):
        kept = list(labels)  # among books, dev.md is a title
    elif usual == TRAIN:
        kept = [path for path, label in labels.items() if label in ("train", None)]
    else:
        best = next((name for name in (*usual, None) if name in labels.values()), "")
        kept = [path for path, label in labels.items() if label == best]
    if not kept:
        there = ", ".join(sorted(set(filter(None, labels.values())))) or "none"
        raise ValueError(
            f"{folder}: no file of the split {split or ' or '.join(usual)}; its splits are: {there}. "
            "Name the split or the files"
        )
    others = labels.keys() - set(kept)
    return {path: f"it is of the {labels[path]} split" if labels[path] else "it is of no split" for path in others}


def split_of(relative: Path) -> str | None:
    """The file's own name counts before its folders'."""
    for part in reversed(relative.parts):
        for name, words in SPLIT_WORDS.items():
            if has_word(Path(part), words):
                return name
    return None


def has_word(relative: Path, words: Sequence[str]) -> bool:
    pattern = rf"(^|[-_./\d])({'|'.join(map(re.escape, words))})($|[-_./\d])"
    return re.search(pattern, relative.as_posix(), re.IGNORECASE) is not None
