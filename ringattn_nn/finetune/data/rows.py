"""Packed rows on disk, and batches of them in which no document sees another."""

from __future__ import annotations

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ringattn_nn.finetune.data.packing import Piece
from ringattn_nn.hf.enable.batch import IGNORE_INDEX

Packer = Callable[[Iterable[Piece], int], Iterator[list[Piece]]]
Row = list[np.ndarray]  # the tokens of each piece

# tokens: int32. pieces: int64 pairs of a start and a length, row after row. rows: int64, the first piece of each.
TOKENS, PIECES, ROWS, COUNTS = "tokens", "pieces", "rows", "counts.json"


@dataclass
class Counts:
    documents: int = 0
    cut_documents: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    left_out_pieces: int = 0  # with no token to train on
    left_out_tokens: int = 0
    rows: int = 0
    first_piece: int = 0  # its length
    longest_piece: int = 0


class Rows(torch.utils.data.Dataset[Row]):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.counts = Counts(**json.loads((folder / COUNTS).read_text()))

    @classmethod
    def cached(cls, folder: Path, documents: Iterable[Iterator[np.ndarray]], seq_len: int, pack: Packer) -> Rows:
        """The first rank to come writes them. The others wait on a lock, which unlike a barrier has no time limit.

        The lock only saves work: on some file systems it fails, or holds on one node alone.
        """
        whole, partial = folder / "whole", folder / f"partial-{dist.get_rank() if dist.is_initialized() else 0}"
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("ab") as lock:
            with suppress(OSError):
                os.lockf(lock.fileno(), os.F_LOCK, 0)
            if not whole.exists():
                partial.mkdir(exist_ok=True)
                counts = write_rows(partial, documents, seq_len, pack)
                (partial / COUNTS).write_text(json.dumps(asdict(counts)))
                publish(partial, whole)
        return cls(whole)

    def __len__(self) -> int:
        return self.counts.rows

    def __getitem__(self, index: int) -> Row:
        if not 0 <= index < len(self):
            raise IndexError(index)
        first, end = self.read(ROWS, np.int64, index, 2)
        pieces = self.read(PIECES, np.int64, 2 * first, 2 * (end - first)).reshape(-1, 2)
        return [self.read(TOKENS, np.int32, start, length) for start, length in pieces]

    def first_piece(self) -> np.ndarray:
        return self.read(TOKENS, np.int32, 0, self.counts.first_piece)

    def read(self, name: str, dtype: type, start: int, count: int) -> np.ndarray:
        return np.fromfile(self.folder / name, dtype, count, offset=start * np.dtype(dtype).itemsize)


def publish(partial: Path, whole: Path) -> None:
    """If another rank was quicker, its rows stay: they are the same, and it may be reading them."""
    try:
        partial.rename(whole)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        shutil.rmtree(partial)


def write_rows(folder: Path, documents: Iterable[Iterator[np.ndarray]], seq_len: int, pack: Packer) -> Counts:
    counts, pieces_written = Counts(), 0
    with (
        (folder / TOKENS).open("wb") as tokens,
        (folder / PIECES).open("wb") as pieces,
        (folder / ROWS).open("wb") as rows,
    ):
        rows.write(np.int64(0).tobytes())
        for row in pack(write_pieces(tokens, documents, seq_len, counts), seq_len):
            counts.rows += 1
            pieces_written += len(row)
            pieces.write(np.array(row, np.int64).tobytes())
            rows.write(np.int64(pieces_written).tobytes())
    return counts


def write_pieces(
    file: IO[bytes], documents: Iterable[Iterator[np.ndarray]], seq_len: int, counts: Counts
) -> Iterator[Piece]:
    for document in documents:
        counts.documents += 1
        for number, piece in enumerate(cut(document, seq_len)):
            counts.cut_documents += number == 1
            if trained := count_targets(piece):
                file.write(piece.tobytes())
                yield Piece(counts.tokens, len(piece))
                counts.first_piece = counts.first_piece or len(piece)
                counts.longest_piece = max(counts.longest_piece, len(piece))
                counts.tokens += len(piece)
                counts.trained_tokens += trained
            else:
                counts.left_out_pieces += 1
                counts.left_out_tokens += len(piece)


def count_targets(piece: np.ndarray) -> int:
    return int(np.count_nonzero(piece[1:] >= 0))  # nothing predicts the first token


def cut(parts: Iterator[np.ndarray], seq_len: int) -> Iterator[np.ndarray]:
    rest = np.zeros(0, np.int32)
    for part in parts:
        rest = np.concatenate([rest, part])
        while len(rest) >= seq_len:
            yield rest[:seq_len]
            rest = rest[seq_len:]
    if len(rest):
        yield rest


def collate(rows: list[Row]) -> dict[str, Tensor]:
    marked = pad_sequence([torch.from_numpy(np.concatenate(row)).long() for row in rows], batch_first=True)
    counts = [torch.cat([torch.arange(len(piece)) for piece in row]) for row in rows]
    positions = pad_sequence(counts, batch_first=True, padding_value=-1)
    return {
        "input_ids": torch.where(marked < 0, ~marked, marked),
        "position_ids": positions.clamp(min=0),
        "attention_mask": (positions >= 0).long(),
        "labels": marked.masked_fill((positions <= 0) | (marked < 0), IGNORE_INDEX),
    }
