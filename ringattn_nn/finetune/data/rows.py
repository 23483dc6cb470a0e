"""Packed rows on disk, and batches of them in which no document sees another."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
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
    """What `dry_run` returns.

    Attributes:
        documents: those that were read.
        cut_documents: those that are longer than a row, and were cut into pieces.
        tokens, trained_tokens: those in the rows, and those of them that are in the loss.
        left_out_pieces, left_out_tokens: documents or pieces with no token in the loss, and their tokens.
        rows: the packed rows.
    """

    documents: int = 0
    cut_documents: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    left_out_pieces: int = 0
    left_out_tokens: int = 0
    rows: int = 0
    first_piece: int = 0  # its length


class PackedRows(torch.utils.data.Dataset[Row]):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.counts = Counts(**json.loads((folder / COUNTS).read_text()))

    @classmethod
    def cached(cls, folder: Path, documents: Iterable[Iterator[np.ndarray]], seq_len: int, pack: Packer) -> PackedRows:
        """Those in the folder. If there is none, it is written."""
        if not folder.exists():
            (partial := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
            (partial / COUNTS).write_text(json.dumps(asdict(write_rows(partial, documents, seq_len, pack))))
            partial.rename(folder)
        return cls(folder)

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
        "seq_idx": (positions == 0).cumsum(1),
        "labels": marked.masked_fill((positions <= 0) | (marked < 0), IGNORE_INDEX),
    }
