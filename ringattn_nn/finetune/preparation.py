"""From a run's data to its rows for training and evaluation, with an account of both."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any

from ringattn_nn import __version__
from ringattn_nn.finetune.data import packing, version_1
from ringattn_nn.finetune.data.corpus import Corpus, Summary
from ringattn_nn.finetune.data.rows import PackedRows
from ringattn_nn.finetune.data.tokens import Encoder
from ringattn_nn.finetune.inputs import Data
from ringattn_nn.finetune.options import FinetuneOptions

MOST_FILES_LISTED = 100


def prepare(
    options: FinetuneOptions, training: Data, held_out: Data | None, tokenizer: Any, cache: Path
) -> tuple[PackedRows, PackedRows | None]:
    def rows_of(data: Data, is_held_out: bool | None) -> PackedRows:
        encoder, corpus = Encoder(tokenizer, options.train_on), data.corpus
        key = __version__, data.summary.digest, encoder.fingerprint(), options.seq_len, options.eval_share, options.seed
        # The notes name an earlier version's way of reading.
        folder = cache / hashlib.sha256(repr((key, data.summary.notes, is_held_out)).encode()).hexdigest()
        if isinstance(corpus, version_1.Corpus):
            return PackedRows.cached(folder, corpus.tokens(tokenizer), options.seq_len, version_1.pack)
        documents = corpus.with_places()
        if is_held_out is not None:
            drawn = draw(data.summary.documents, options.eval_share or 0, options.seed)
            documents = compress(documents, (is_drawn == is_held_out for is_drawn in drawn))
        return not_empty(PackedRows.cached(folder, encoder.encode(documents), options.seq_len, packing.pack), corpus)

    if options.eval_share is None:
        return rows_of(training, None), None if held_out is None else rows_of(held_out, None)
    if training.summary.documents < 2:
        raise ValueError("--eval-share holds out whole documents, and --data has only one; pass --eval-data")
    return rows_of(training, False), rows_of(training, True)


def draw(documents: int, share: float, seed: int) -> Iterator[bool]:
    """Whether each document is held out: at least one is, and one is not. Selection sampling needs no list."""
    wanted, generator = min(max(1, round(share * documents)), documents - 1), random.Random(seed)
    for left in range(documents, 0, -1):
        is_drawn = generator.random() * left < wanted
        wanted -= is_drawn
        yield is_drawn


def not_empty(rows: PackedRows, corpus: Corpus) -> PackedRows:
    if not len(rows):
        raise ValueError(
            f"{corpus.sources[0].path}: there is nothing to predict: no document has two tokens, or a turn of "
            "the assistant if only those are trained on"
        )
    return rows


def list_files(data: Data, held_out: Data | None = None, most: int | None = MOST_FILES_LISTED) -> Iterator[str]:
    yield from listing_of(data.summary, most)
    if held_out is not None:
        yield from (f"held out: {line}" for line in listing_of(held_out.summary, most))


def listing_of(summary: Summary, most: int | None = MOST_FILES_LISTED) -> list[str]:
    listing = summary.listing
    if most is not None and len(listing) > most:
        listing = sorted(listing, key=lambda line: not line.startswith("skipped"))[:most]
        listing.append(f"and {len(summary.listing) - most:,} more file(s); --dry-run lists them all")
    return [*listing, *summary.notes]


def describe(title: str, rows: PackedRows, seq_len: int) -> Iterator[str]:
    counts, indent = rows.counts, " " * (len(title) + 2)
    yield (
        f"{title}: {counts.documents:,} document(s), packed into {counts.rows:,} row(s) of up to {seq_len:,} tokens, "
        f"{counts.tokens / (counts.rows * seq_len):.1%} full"
    )
    yield (
        f"{indent}{counts.tokens:,} tokens, {counts.trained_tokens:,} of them in the loss; "
        f"{counts.cut_documents:,} document(s) cut, as longer than a row"
    )
    if counts.left_out_pieces:
        yield (
            f"{indent}left out: {counts.left_out_tokens:,} tokens, in {counts.left_out_pieces:,} document(s) or "
            "piece(s) of one that have no token in the loss"
        )
