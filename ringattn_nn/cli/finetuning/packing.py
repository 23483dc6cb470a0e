"""From documents to rows of tokens, and from rows to batches in which no document sees another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ringattn_nn.cli.finetuning.documents import Corpus, Document, shown
from ringattn_nn.hf.models.batch import IGNORE_INDEX

OPEN_ROWS = 64
TOKENIZED_AT_ONCE = 256
TOKENS_PER_WRITE = 1 << 22


def packed_dataset(corpus: Corpus, digest: str, tokenizer: Any, seq_len: int, cache: Path) -> Any:
    """A memory-mapped `datasets.Dataset`. One rank writes it, under the library's lock, and the others open it."""
    import datasets

    def rows() -> Iterator[dict[str, list[int]]]:
        is_empty = True
        for row in pack(tokenize(corpus, tokenizer), seq_len):
            is_empty = False
            yield {"input_ids": list(chain.from_iterable(row)), "lengths": list(map(len, row))}
        if is_empty:
            raise ValueError(f"{corpus.files[0]}: no document has two tokens, so there is nothing to predict")

    datasets.disable_progress_bars()
    integers = datasets.Sequence(datasets.Value("int32"))
    try:
        return datasets.Dataset.from_generator(
            rows,
            features=datasets.Features(input_ids=integers, lengths=integers),
            cache_dir=str(cache),
            fingerprint=datasets.fingerprint.Hasher.hash((digest, seq_len, tokenizer.name_or_path)),
            writer_batch_size=max(1, TOKENS_PER_WRITE // seq_len),
        )
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None


def tokenize(documents: Iterable[Document], tokenizer: Any) -> Iterator[list[int]]:
    remaining = iter(documents)
    while some := list(islice(remaining, TOKENIZED_AT_ONCE)):
        texts = [document for document in some if isinstance(document, str)]
        tokenized = iter(tokenizer(texts, verbose=False)["input_ids"] if texts else ())
        for document in some:
            if isinstance(document, str):
                tokens, end = next(tokenized), tokenizer.eos_token_id
                yield tokens if end is None or tokens[-1:] == [end] else [*tokens, end]
            else:
                yield tokenize_chat(document, tokenizer)


def tokenize_chat(messages: list[dict[str, Any]], tokenizer: Any) -> list[int]:
    from jinja2 import TemplateError

    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
    except TemplateError as error:
        opening = shown(messages[0]["content"])
        raise ValueError(f"the model's chat template refuses the chat that starts {opening}: {error}") from error
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def pack(documents: Iterable[list[int]], seq_len: int) -> Iterator[list[list[int]]]:
    """Best fit among a few open rows. Only a document that is longer than a row is cut."""
    open_rows: list[list[list[int]]] = []
    room: list[int] = []
    for document in documents:
        for start in range(0, len(document) - 1, seq_len):  # a last piece of one token would predict nothing
            piece = document[start : start + seq_len]
            fitting = [index for index, free in enumerate(room) if free >= len(piece)]
            if not fitting:
                fitting = [len(room)]
                open_rows.append([])
                room.append(seq_len)
            best = min(fitting, key=room.__getitem__)
            open_rows[best].append(piece)
            room[best] -= len(piece)
            if len(room) > OPEN_ROWS:
                fullest = room.index(min(room))
                del room[fullest]
                yield open_rows.pop(fullest)
    yield from open_rows


def collate(rows: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    tokens = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    counts = [torch.cat([torch.arange(length) for length in row["lengths"]]) for row in rows]
    positions = pad_sequence(counts, batch_first=True, padding_value=-1)
    return {
        "input_ids": tokens,
        "position_ids": positions.clamp(min=0),
        "attention_mask": (positions >= 0).long(),
        "labels": tokens.masked_fill(positions <= 0, IGNORE_INDEX),
    }
