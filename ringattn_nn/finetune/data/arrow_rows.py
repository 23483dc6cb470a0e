"""The rows of Parquet and Arrow files, `save_to_disk` folders and Hub data sets."""

from __future__ import annotations

import codecs
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ringattn_nn.finetune.data.json_rows import parse_text
from ringattn_nn.finetune.data.lines import DataError, Record, open_bytes
from ringattn_nn.finetune.data.shelf import Shelf
from ringattn_nn.finetune.data.sources import COMPRESSED_SUFFIXES, SAVED, Source

ROWS_AT_ONCE = 16  # each may hold a book
PARQUET_BUFFER = 1 << 20  # bytes; without one, a whole row group is read at once


class ArrowRow(dict[str, Any]):
    """Arrow gives each object of a column the fields of all the others, as nulls."""


def arrow_records(source: Source, shelf: Shelf) -> Iterator[Record]:
    is_file = source.kind in (".parquet", ".arrow")
    batches = file_batches(source.path, source.kind) if is_file else dataset_batches(source)
    rows = (row for batch in batches for row in rows_of(batch, shelf))
    yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    release_memory()


def release_memory() -> None:
    """Arrow's allocator keeps what it has freed, which after a long row is several copies of it."""
    import pyarrow

    pyarrow.default_memory_pool().release_unused()


def file_batches(path: Path, kind: str) -> Iterator[Any]:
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
                yield from table.iter_batches(batch_size=ROWS_AT_ONCE, use_threads=False)
            else:
                yield from pyarrow.ipc.open_stream(file)
        except (pyarrow.ArrowException, OSError) as error:
            raise DataError(f"not a readable {kind[1:].title()} file ({error})") from error


def dataset_batches(source: Source) -> Iterator[Any]:
    import datasets

    try:
        dataset = datasets.load_from_disk(source.path) if source.kind == SAVED else load_from_hub(source)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        what = "readable save_to_disk folder" if source.kind == SAVED else "file, folder or readable Hub data set"
        raise DataError(f"no {what} ({' '.join(str(error).split())})") from error
    if source.kind != SAVED:
        yield from dataset.with_format("arrow").iter(ROWS_AT_ONCE)
        return
    for file in dataset.cache_files:  # read as streams: pages of a memory map would count as this process's
        yield from file_batches(Path(file["filename"]), ".arrow")


def load_from_hub(source: Source) -> Any:
    import datasets

    name, split = source.path.as_posix(), source.splits[0]
    if len(source.splits) > 1:
        there = datasets.get_dataset_split_names(name, source.subset)
        split = next((each for each in source.splits if each in there), split)
    return datasets.load_dataset(name, source.subset, split=split)


def rows_of(batch: Any, shelf: Shelf) -> Iterator[ArrowRow]:
    if batch.nbytes >= Shelf.LONG:
        release_memory()
    has_json = any("arrow.json" in str(field.type) for field in batch.schema)
    for start in range(0, len(batch), ROWS_AT_ONCE):
        some = batch.slice(start, ROWS_AT_ONCE)
        if some.nbytes < Shelf.LONG and not has_json:
            yield from map(ArrowRow, some.to_pylist())
            continue
        for row in (some.slice(index, 1) for index in range(len(some))):
            join = shelf.abridge if row.nbytes >= Shelf.LONG else "".join
            yield ArrowRow({name: value_of(row[name][0], join, shelf) for name in row.column_names})


def value_of(scalar: Any, join: Callable[[Iterable[str]], str], shelf: Shelf) -> Any:
    """As `as_py`, but texts go through `join`, and the JSON in which `datasets` stores mixed types is parsed."""
    import pyarrow

    if not scalar.is_valid:
        return None
    if isinstance(scalar, pyarrow.StringScalar):
        data = memoryview(scalar.as_buffer())
        pieces = (bytes(data[start : start + Shelf.PART]) for start in range(0, len(data), Shelf.PART))
        return join(codecs.iterdecode(pieces, "utf-8"))
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: value_of(item, join, shelf) for name, item in scalar.items()}
    if isinstance(scalar, pyarrow.ListScalar) and not isinstance(scalar, pyarrow.MapScalar):
        return [value_of(item, join, shelf) for item in scalar.values]
    if isinstance(scalar, pyarrow.DictionaryScalar):
        return value_of(scalar.value, join, shelf)
    if getattr(scalar.type, "extension_name", None) == "arrow.json":
        return parse_text(value_of(scalar.value, join, shelf), shelf)
    return scalar.as_py()
