"""The memory that preparing data takes."""

import json
import sys
import tracemalloc
from pathlib import Path

import pytest

from ringattn_nn.finetune.data import packing, tokens
from ringattn_nn.finetune.data.corpus import Corpus
from ringattn_nn.finetune.data.rows import Rows
from ringattn_nn.finetune.data.shelf import Shelf
from tests.finetune.test_long_rows import write
from tests.finetune.test_tokens import UNMARKED, said
from tests.finetune.tiny import sentence, word_tokenizer
from tests.support.ranks import RankPool


def prepare(path, tokenizer, train_on=None):
    corpus = Corpus.of([path])
    corpus.summary()
    documents = tokens.Encoder(tokenizer, train_on).encode(corpus.found())
    return Rows.cached(path.with_suffix(".rows"), documents, 4096, packing.pack).counts


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "SORTED_AT_ONCE", 50)
    monkeypatch.setattr(tokens, "WINDOW", 2048)
    monkeypatch.setattr(Shelf, "PART", 2048)
    tokenizer, peaks = word_tokenizer(), []
    for count in (10, 200, 1600):  # the first only imports
        path = write(tmp_path / f"{count}.json", [{"text": sentence(number)} for number in range(count)])
        tracemalloc.start()
        assert prepare(path, tokenizer).documents == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def write_book(path, shape):
    """50 MB in numbered lines, so that no two parts are equal. The emoji make Python take four bytes a character."""
    line = "{:07} the quick brown fox jumps over a \u201clazy\u201d dog, and the fox says \U0001f600\n"
    lines = [line.format(number) for number in range(50_000_000 // len(line.format(0).encode()))]
    text = "".join(lines)
    if path.suffix == ".md":
        path.write_text(text, encoding="utf-8")
    elif shape == "escaped":
        path.write_text(json.dumps({"text": text}))
    else:
        turns = ("".join(lines[start : start + 50]) for start in range(0, len(lines), 50))
        row = {
            "text": lambda: {"text": text},
            "one line": lambda: {"text": text.replace("\n", " ")},
            "completion": lambda: {"prompt": text[: len(text) // 2], "completion": text[len(text) // 2 :]},
            "Alpaca": lambda: {"instruction": "the fox", "input": "a dog", "output": text},
            "chat": lambda: {"messages": [said("user", "the fox"), said("assistant", text)]},
            "many turns": lambda: {"messages": [said(("user", "assistant")[n % 2], t) for n, t in enumerate(turns)]},
        }[shape]()
        write(path, [row])


def added_megabytes(path, train_on):
    def megabytes(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6

    tokenizer = word_tokenizer(UNMARKED)
    prepare(write(path.with_name("short.parquet"), [{"messages": [said("user", "the fox")]}]), tokenizer)
    before = megabytes("VmRSS")
    counts = prepare(path, tokenizer, train_on)
    assert counts.tokens + counts.left_out_tokens > 9_000_000
    return megabytes("VmHWM") - before


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("suffix", "shape"),
    [
        (".md", "text"),
        *((".jsonl", shape) for shape in ("text", "escaped", "completion", "Alpaca", "chat", "many turns")),
        (".json", "chat"),
        *((".csv", shape) for shape in ("text", "one line", "chat")),
        *((".parquet", shape) for shape in ("text", "chat", "many turns")),
    ],
)
def test_a_document_of_50_megabytes_adds_under_300(tmp_path, suffix, shape):
    write_book(path := tmp_path / f"book{suffix}", shape)
    with RankPool(1) as fresh_process:
        [added] = fresh_process.run(added_megabytes, path, "assistant" if shape == "chat" else None)
    print(f"{suffix}, {shape}: {added:.0f} MB")
    assert added < 300
