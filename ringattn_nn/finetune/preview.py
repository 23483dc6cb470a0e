"""`--dry-run`: what a run would train on, without its weights."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ringattn_nn.finetune.data.rows import Counts
from ringattn_nn.finetune.inputs import read_data
from ringattn_nn.finetune.models import Pretrained
from ringattn_nn.finetune.options import FinetuneOptions
from ringattn_nn.finetune.preparation import describe, list_files, prepare
from ringattn_nn.finetune.settings import VERSION, resumed_settings
from ringattn_nn.finetune.world import say

SHOWN_AT_EACH_END = 60  # tokens, of a stretch that is all trained or all not
MOST_STRETCHES = 12


def dry_run(options: FinetuneOptions) -> Counts:
    """Print the files, counts and a sample of what `finetune` would train on. It loads no weights and saves nothing.

    Args:
        options: as for `finetune`; `output` may be left out.

    Returns:
        The counts of the training data.
    """
    training, held_out = read_data(options, stored["version"] if (stored := resumed_settings(options)) else VERSION)
    say(list_files(training, held_out, most=None))
    pretrained = Pretrained.find(options.model, options)
    say(pretrained.lengthen(options, options.seq_len))
    with tempfile.TemporaryDirectory(prefix="ringattn-nn-") as cache:
        rows, eval_rows = prepare(options, training, held_out, pretrained.tokenizer, Path(cache))
        say(describe("data", rows, options.seq_len))
        say(describe("held out", eval_rows, options.seq_len) if eval_rows else ())
        say(
            [
                "the first document, with the tokens in the loss in [[ ]]:",
                marked(rows.first_piece(), pretrained.tokenizer),
            ]
        )
        return rows.counts


def marked(piece: np.ndarray, tokenizer: Any) -> str:
    is_trained = (piece >= 0) & (np.arange(len(piece)) > 0)
    edges = np.flatnonzero(np.diff(is_trained)) + 1
    stretches = np.split(np.where(piece < 0, ~piece, piece), edges)
    texts = []
    for number, ids in enumerate(stretches[:MOST_STRETCHES]):
        ends = [ids[:SHOWN_AT_EACH_END], ids[-SHOWN_AT_EACH_END:]] if len(ids) > 3 * SHOWN_AT_EACH_END else [ids]
        text = f" ... {len(ids) - 2 * SHOWN_AT_EACH_END:,} tokens ... ".join(
            tokenizer.decode(end.tolist(), clean_up_tokenization_spaces=False) for end in ends
        )
        texts.append(f"[[{text}]]" if number % 2 else text)
    return "".join(texts) + (" ..." if len(stretches) > MOST_STRETCHES else "")
