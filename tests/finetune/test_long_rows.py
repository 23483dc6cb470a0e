"""A long row is read abridged. With the limits made tiny, it must give what it gives when it is read whole."""

import contextlib
import csv
import io
import json
import random
import re
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from ringattn_nn.finetune.data import shelf, tokens
from ringattn_nn.finetune.data.corpus import Corpus
from tests.finetune.test_tokens import MARKED, UNMARKED, said, tokenizer_with

WORDS = [*re.split("( )", "it rains in Oslo") * 4, *'"\\,;\t\n\u2028é“😀', "\r\n", "\n\n", '""', "\\u0041", "q" * 50]
TEMPLATES = {
    "marked": MARKED,
    "unmarked": UNMARKED,
    "JSON": "{% for m in messages %}{{ m | tojson }}{% endfor %}",
    "rewriting": UNMARKED.replace("m.content", "m.content.replace('\\n\\n', '\\n') | trim"),
    "counting": UNMARKED.replace("{{ m.content }}", "{{ m.content }}{{ m.content.count('s') }}"),
}


@contextlib.contextmanager
def tiny_limits(long):
    with pytest.MonkeyPatch.context() as patch:
        for owner, limits in (
            (shelf.Shelf, {"LONG": long, "PART": 37}),
            (shelf, {"SHORTEST_PART": 14, "HEAD": 8}),
            (tokens, {"WINDOW": 512, "OVERLAP": 128}),
        ):
            for name, value in limits.items():
                patch.setattr(owner, name, value)
        yield


def prose(generator, words=150):
    return "".join(generator.choices(WORDS, k=words))


def rows_of_every_shape(generator):
    def text():
        return prose(generator)

    system, call = text(), {"name": "f", "arguments": {"page": text()}}
    answer = said("assistant", f"<think>{text()}</think>{text()}")
    chat = [said("system", system), said("user", text()), answer, said("user", system), said("assistant", text())]
    calling = [said("user", text()), said("function_call", json.dumps(call)), said("tool", text()), answer]
    return {
        "text": {"id": -12345.678e9, "html": text(), "text": text()},
        "completion": {"prompt": text(), "completion": text()},
        "Alpaca": {"instruction": text(), "input": text(), "output": text()},
        "chat": {"system": system, "messages": chat},
        "tools": {"messages": calling, "tools": [{"name": "f", "description": text()}]},
    }


def as_table(rows, delimiter):
    file = io.StringIO()
    cells = [[json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows]
    csv.writer(file, delimiter=delimiter).writerows([list(rows[0]), *cells])
    return file.getvalue()


def write(path, rows):
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return path
    content = {
        ".jsonl": lambda: "\n".join(json.dumps(row, ensure_ascii=bool(n % 2)) for n, row in enumerate(rows)),
        ".json": lambda: json.dumps(rows, indent=1),
        ".csv": lambda: as_table(rows, ","),
        ".tsv": lambda: as_table(rows, "\t"),
    }[path.suffix]()
    path.write_bytes(content.encode())
    return path


def outcome(path, **options):
    try:
        corpus = Corpus.of([path], **options)
        return list(corpus), corpus.summary()
    except ValueError as error:
        return re.match(r".*?: (line \d+)?", str(error))[0]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet"])
@pytest.mark.parametrize("shape", ["text", "completion", "Alpaca", "chat", "tools"])
def test_the_same_documents_and_hash(tmp_path, shape, suffix):
    path = write(tmp_path / f"a{suffix}", [rows_of_every_shape(random.Random(seed))[shape] for seed in range(3)])
    whole = outcome(path)
    assert len(whole[0]) == 3
    for long in (64, 201):
        with tiny_limits(long):
            assert outcome(path) == whole and all(found.shelf for found in Corpus.of([path]).found())


@pytest.mark.parametrize("kind", ["large_string", "string_view", "dictionary", "json"])
def test_every_arrow_type_of_text(tmp_path, kind):
    texts = [f"a {prose(random.Random(0))} z".replace("\r", ""), "", None]
    column = {
        "dictionary": lambda: pyarrow.array(texts).dictionary_encode(),
        "json": lambda: pyarrow.array(list(map(json.dumps, texts)), pyarrow.json_()),
    }.get(kind, lambda: pyarrow.array(texts, getattr(pyarrow, kind)()))()
    parquet.write_table(pyarrow.table({"text": column}), path := tmp_path / "a.parquet")
    with tiny_limits(64):
        [document] = found(path)
        assert document.shelf and document.unabridged() == texts[0]


@pytest.mark.parametrize("unit", ["line", "paragraph", "file"])
def test_the_same_documents_of_a_text_file(tmp_path, unit):
    (path := tmp_path / "a.txt").write_bytes((prose(random.Random(0), 2000) + "q" * 64 + " \n\n" + "q" * 64).encode())
    whole = outcome(path, text_unit=unit)
    with tiny_limits(64):
        assert outcome(path, text_unit=unit) == whole and whole[1].documents


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv"])
def test_a_damaged_file_gives_the_same_documents_or_the_same_line(tmp_path, suffix):
    generator, refused = random.Random(0), 0
    rows = [{"id": 12345, "text": prose(generator, 40), "more": [prose(generator, 9), 1.5]} for _ in range(3)]
    content = write(path := tmp_path / f"a{suffix}", rows).read_bytes().decode()
    for _ in range(100):
        place = generator.randrange(20, len(content))
        ending = generator.choice(["", *(each + content[place + 1 :] for each in ("", '"', "\\", ",", " ", "}"))])
        path.write_bytes((content[:place] + ending).encode())
        whole = outcome(path)
        refused += isinstance(whole, str)
        with tiny_limits(64):
            assert outcome(path) == whole
    assert 10 < refused < 90


def tokens_in(path, tokenizer, train_on):
    return [np.concatenate(list(parts)).tolist() for parts in tokens.Encoder(tokenizer, train_on).encode(found(path))]


def found(path):
    return Corpus.of([path]).found()


@pytest.mark.parametrize(
    ("template", "train_on"),
    [("marked", "assistant"), ("unmarked", "assistant"), ("JSON", None), ("rewriting", None), ("counting", None)],
)
def test_the_same_tokens_and_labels(tmp_path, template, train_on):
    path = write(tmp_path / "a.jsonl", list(rows_of_every_shape(random.Random(0)).values()))
    tokenizer = tokenizer_with(TEMPLATES[template])
    if template == "JSON":
        tokenizer.chat_template += "{{ tools | tojson }}"
    whole = tokens_in(path, tokenizer, train_on)
    with tiny_limits(400):
        assert tokens_in(path, tokenizer, train_on) == whole
        chat = list(found(path))[3]
        stays_abridged = tokens.Encoder(tokenizer).template.written_parts(chat.document, chat.shelf) is not None
        assert stays_abridged == (template != "counting")


@pytest.mark.sweep
@pytest.mark.parametrize("train_on", ["all", "assistant"])
def test_published_templates_take_a_chat_abridged(tmp_path, train_on):
    generator = random.Random(0)
    path = write(tmp_path / "a.jsonl", [{"messages": [said(r, prose(generator)) for r in ("user", "assistant") * 2]}])
    for file in (Path(pytest.importorskip("trl").__file__).parent / "chat_templates").glob("*.jinja"):
        tokenizer = tokenizer_with(source := file.read_text())
        tokenizer.add_tokens(re.findall(r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|</s>", source))
        whole = tokens_in(path, tokenizer, train_on)
        with tiny_limits(400):
            assert tokens_in(path, tokenizer, train_on) == whole, file.name
            [chat] = found(path)
            assert tokens.Encoder(tokenizer).template.written_parts(chat.document, chat.shelf), file.name
