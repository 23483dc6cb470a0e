"""Long rows and large corpora."""

import csv
import io
import json
import random
import re
import tracemalloc

import pyarrow
import pytest
from pyarrow import parquet

from ringattn_nn.finetune.data import corpus, json_rows, packing, tokens
from ringattn_nn.finetune.data.corpus import Corpus
from ringattn_nn.finetune.data.rows import PackedRows
from tests.finetune.tiny import sentence, word_tokenizer

WORDS = [*re.split("( )", "it rains in Oslo") * 4, *'"\\,;\t\n\u2028é“😀', "\n\n", '""', "\\u0041", "q" * 50]


def prose(generator, words):
    return f"a {''.join(generator.choices(WORDS, k=words))} z"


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


@pytest.mark.parametrize(
    ("name", "place"),
    [("a.jsonl", "line 2"), ("a.json", "line 5"), ("a.csv", "line 3"), ("a.tsv", "line 3"), ("a.parquet", "row 2")],
)
def test_a_row_past_the_limit_is_refused_with_its_line(tmp_path, name, place):
    texts = ["short", "a line\n" * 100 + "end"]
    path = write(tmp_path / name, [{"text": text} for text in texts])
    assert list(Corpus.of([path], longest_row=900)) == texts
    with pytest.raises(ValueError, match=f"{name}: {place}: a row of over 600 characters"):
        list(Corpus.of([path], longest_row=600))


@pytest.mark.parametrize(("unit", "line"), [("line", 4), ("paragraph", 3), ("file", 1)])
def test_a_text_past_the_limit_is_refused_with_its_first_line(tmp_path, unit, line):
    (path := tmp_path / "a.txt").write_text("one\n\ntwo\n" + "x" * (60 if unit == "line" else 48))
    with pytest.raises(ValueError, match=f"line {line}: a row of over 50 characters"):
        list(Corpus.of([path], text_unit=unit, longest_row=50))


def test_the_limit_is_on_a_row_and_not_on_a_list_in_one_line(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([{"text": "a dog"}] * 9000))
    assert list(Corpus.of([path], longest_row=50)) == ["a dog"] * 9000


@pytest.mark.parametrize("kind", ["large_string", "string_view", "dictionary", "json"])
def test_every_arrow_type_of_text(tmp_path, kind):
    texts = [prose(random.Random(0), 150), "", None]
    column = {
        "dictionary": lambda: pyarrow.array(texts).dictionary_encode(),
        "json": lambda: pyarrow.array(list(map(json.dumps, texts)), pyarrow.json_()),
    }.get(kind, lambda: pyarrow.array(texts, getattr(pyarrow, kind)()))()
    parquet.write_table(pyarrow.table({"text": column}), path := tmp_path / "a.parquet")
    assert list(Corpus.of([path])) == texts[:1]


def test_a_damaged_list_that_is_read_in_parts_gives_the_rows_or_the_line_of_json_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "READ_AT_ONCE", 7)
    monkeypatch.setattr(corpus, "READ_AT_ONCE", 7)
    generator, refused, path = random.Random(0), 0, tmp_path / "a.json"
    rows = [{"id": 12345, "text": prose(generator, 40), "more": [True, 1.5]} for _ in range(3)]
    content = json.dumps(rows, indent=1)
    for _ in range(200):
        place = generator.randrange(2, len(content))
        ending = generator.choice(["", *(typo + content[place + 1 :] for typo in ("", '"', "\\", ",", " ", "}"))])
        path.write_text(damaged := content[:place] + ending)
        records = Corpus.of([path]).records_in(Corpus.of([path]).sources[0], {})[1]
        try:
            expected = json.loads(damaged.rstrip(), strict=False)
        except json.JSONDecodeError as error:
            refused += 1
            with pytest.raises(ValueError, match=f"line {error.lineno}: not valid JSON"):
                list(records)
        else:
            assert [row for _, row in records] == expected
    assert 20 < refused < 180


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "SORTED_AT_ONCE", 50)
    monkeypatch.setattr(tokens, "WINDOW", 2048)
    monkeypatch.setattr(json_rows, "READ_AT_ONCE", 2048)
    encoder, peaks = tokens.Encoder(word_tokenizer()), []
    for count in (10, 200, 1600):  # the first only imports
        path = write(tmp_path / f"{count}.json", [{"text": sentence(number)} for number in range(count)])
        tracemalloc.start()
        documents = encoder.encode(Corpus.of([path]).with_places())
        assert PackedRows.cached(tmp_path / str(count), documents, 4096, packing.pack).counts.documents == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
