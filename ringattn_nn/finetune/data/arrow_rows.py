"""The rows of Parquet and Arrow files, `save_to_disk` folders and Hub data sets."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ringattn_nn.finetune.data.json_rows import parse
from ringattn_nn.finetune.data.lines import DataError, Record, check_length, open_bytes
from ringattn_nn.finetune.data.sources import COMPRESSED_SUFFIXES, SAVED, Source

ROWS_AT_ONCE = 16  # each may hold a book
PARQUET_BUFFER = 1 << 20  # bytes; without one, a whole row group is read at once


class ArrowRow(dict[str, Any]):
    """Arrow gives each object of a column the fields of all the others, as nulls."""


def arrow_records(source: Source, longest: int) -> Iterator[Record]:
    is_file, number = source.kind in (".parquet", ".arrow"), 0
    for batch in file_batches(source.path, source.kind) if is_file else dataset_batches(source):
        with_json = {field.name: field.type for field in batch.schema if "arrow.json" in str(field.type)}
        for start in range(0, len(batch), ROWS_AT_ONCE):
            some = batch.slice(start, ROWS_AT_ONCE)
            for index in range(len(some) if some.nbytes > longest else 0):
                check_length(some.slice(index, 1).nbytes, longest, f"row {number + index + 1}")
            for row in some.to_pylist():
                number += 1
                parsed = {name: with_json_parsed(row[name], kind) for name, kind in with_json.items()}
                yield f"row {number}", ArrowRow(row | parsed)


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
        split = next((wanted for wanted in source.splits if wanted in there), split)
    return datasets.load_dataset(name, source.subset, split=split)


def with_json_parsed(value: Any, kind: Any) -> Any:
    """`datasets` stores mixed types as JSON text."""
    if isinstance(value, dict):
        return {name: with_json_parsed(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [with_json_parsed(item, kind.value_type) for item in value]
    return parse(value) if value is not None and getattr(kind, "extension_name", None) == "arrow.json" else value
