"""The memory that preparing data takes."""

import csv
import json
import sys
import tracemalloc
from pathlib import Path

import pytest

from ringattn_nn.finetune.data import packing, tokens
from ringattn_nn.finetune.data.corpus import Corpus
from ringattn_nn.finetune.data.rows import Rows
from tests.finetune.tiny import sentence, word_tokenizer
from tests.support.ranks import RankPool


def prepare(path, tokenizer):
    corpus = Corpus.of([path])
    corpus.summary()
    documents = tokens.Encoder(tokenizer).encode(corpus.with_places())
    return Rows.cached(path.with_suffix(".rows"), documents, 4096, packing.pack).counts


def write(path, texts):
    with path.open("w", encoding="utf-8") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([["text"], *([text] for text in texts)])
        elif path.suffix == ".json":
            json.dump([{"text": text} for text in texts], file, ensure_ascii=False)
        else:
            lines = texts if path.suffix == ".md" else (json.dumps({"text": t}, ensure_ascii=False) for t in texts)
            file.writelines(line + "\n" for line in lines)
    return path


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "SORTED_AT_ONCE", 100)
    monkeypatch.setattr(tokens, "WINDOW", 4096)
    monkeypatch.setattr("ringattn_nn.finetune.data.records.JSON_BLOCK", 4096)
    tokenizer, peaks = word_tokenizer(), []
    for count in (10, 400, 3200):  # the first only imports
        path = write(tmp_path / f"{count}.json", map(sentence, range(count)))
        tracemalloc.start()
        assert prepare(path, tokenizer).documents == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def added_megabytes(path):
    def megabytes(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6

    tokenizer = word_tokenizer()
    prepare(write(path.with_name("short.md"), ["the fox"]), tokenizer)
    before = megabytes("VmRSS")
    assert prepare(path, tokenizer).tokens > 9_000_000
    return megabytes("VmHWM") - before


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("suffix", [".md", ".jsonl"])
def test_a_document_of_50_megabytes_adds_under_300(tmp_path, suffix):
    line = "the quick brown fox jumps over a \u201clazy\u201d dog\n"
    path = write(tmp_path / f"book{suffix}", [line * (50_000_000 // len(line.encode()))])
    with RankPool(1) as fresh_process:
        [added] = fresh_process.run(added_megabytes, path)
    print(f"{suffix}: {added:.0f} MB")
    assert added < 300
