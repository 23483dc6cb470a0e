import codecs
import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringattn_nn.cli.finetuning.documents import Corpus
from ringattn_nn.cli.finetuning.folder import OutputFolder
from ringattn_nn.cli.finetuning.packing import collate, pack

TEXTS = ["First, with a comma.", 'Café “curly” and "plain"', "Two\n\nparagraphs", "NA", "007"]
LINES = ["First line.", "Café au lait", "    indented"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def as_csv(column, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([("id", column), *enumerate(TEXTS)])
    return text.getvalue()


def as_json_lines(column):
    return "".join(json.dumps({column: text}, ensure_ascii=False) + "\n" for text in TEXTS)


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(Corpus.of([folder / name], **options))


FILES = {
    "a.jsonl": (as_json_lines("text"), TEXTS),
    "lines.json": (as_json_lines(" TEXT"), TEXTS),
    "list.json": (json.dumps([{"text": text} for text in TEXTS], indent=2), TEXTS),
    "A.CSV": (as_csv("Text"), TEXTS),
    "semicolons.csv": ("An export\n\n" + as_csv("text", ";"), TEXTS),
    "a.tsv": (as_csv("text", "\t"), TEXTS),
    "a.txt": ("\n\n".join(LINES), LINES),
    "a.md": ("\n\n".join(LINES), ["\n\n".join(LINES)]),
}
WAYS_TO_SAVE = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name, way):
    content, expected = FILES[name]
    assert read(tmp_path, name, WAYS_TO_SAVE[way](content)) == expected


def test_options_choose_column_unit_and_encoding(tmp_path):
    assert read(tmp_path, "a.csv", as_csv("Body").encode("cp1252"), column="body", encoding="cp1252") == TEXTS
    assert read(tmp_path, "a.txt", "a\nb\n\nc\n", text_unit="paragraph") == ["a\nb", "c"]
    assert read(tmp_path, "a.txt", "a\nb\n\nc\n", text_unit="file") == ["a\nb\n\nc"]


def test_a_csv_cell_may_hold_a_book(tmp_path):
    assert read(tmp_path, "a.csv", "text\n" + "x" * 200_000) == ["x" * 200_000]


def test_chats_in_every_format(tmp_path):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_list([{"Messages": CHAT}])
    table.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.jsonl").write_text(json.dumps({"messages": CHAT}))
    (tmp_path / "c.csv").write_text('messages\n"' + json.dumps(CHAT).replace('"', '""') + '"')
    sharegpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    (tmp_path / "d.json").write_text(json.dumps([{"conversations": sharegpt}]))
    assert list(Corpus.of([tmp_path])) == [CHAT] * 4


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: no column 'text'.*it has 'body'"),
        ("a.jsonl", '{"text": 3}', "line 1: column 'text' must hold text"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: .*surrogate"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1: a chat message must"),
        ("a.jsonl", '{"text": ""}\n{"text": null}', "the file is empty"),
        ("a.csv", "kind,body\ntext,a\nimage,b\n", "line 2: no column 'text'.*'kind', 'body'"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3: not valid CSV"),
        ("a.csv", "id,text\n1,a, b\n", "line 2: 3 field"),
        ("a.csv", "text,Text\na,b\n", "line 1: two columns"),
        ("a.csv", "text\n", "the file is empty"),
        ("a.txt", "", "the file is empty"),
        ("a.txt", "a line\nwith a NUL\0\n", "line 2: a NUL"),
        ("a.txt", "a\ncafé\n".encode("cp1252"), "line 2: not UTF-8 text.*--encoding"),
        ("a.txt", "cut".encode("utf-16")[:-1], "not UTF-16 text"),
        ("a.parquet", "", "the file is empty"),
        ("a.parquet", "PAR1 and no more", "not a readable Parquet"),
        ("a.xlsx", "PK", "unknown kind of file"),
    ],
)
def test_a_fault_names_the_file_and_the_cause(tmp_path, name, content, cause):
    if name.endswith(".parquet"):
        pytest.importorskip("pyarrow")
    with pytest.raises(ValueError, match=f"{name}: {cause}"):
        read(tmp_path, name, content)


@given(st.lists(st.integers(2, 30), max_size=150), st.integers(2, 20))
def test_packing_keeps_every_target_and_cuts_only_long_documents(lengths, seq_len):
    documents = [[(number, index) for index in range(length)] for number, length in enumerate(lengths)]
    rows = list(pack(documents, seq_len))
    assert all(sum(map(len, row)) <= seq_len for row in rows)
    pieces = [document[start : start + seq_len] for document in documents for start in range(0, len(document), seq_len)]
    assert sorted(piece for row in rows for piece in row) == [piece for piece in pieces if len(piece) > 1]


def test_collate_marks_documents_and_padding():
    batch = collate([{"input_ids": [5, 6, 7, 8], "lengths": [2, 2]}, {"input_ids": [3, 4, 9], "lengths": [3]}])
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1], [0, 1, 2, 0]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 1, 0]]
    assert batch["labels"].tolist() == [[-100, 6, -100, 8], [-100, 4, 9, -100]]


def write_checkpoint(folder, step, seal=True):
    (folder.path / f"checkpoint-{step}").mkdir()
    (folder.path / f"checkpoint-{step}" / "optimizer.pt").write_text("state")
    if seal:
        folder.seal(step)


def test_only_a_whole_checkpoint_is_resumed(tmp_path):
    folder = OutputFolder(tmp_path)
    for step in (8, 9, 10):
        write_checkpoint(folder, step)
    write_checkpoint(folder, 11, seal=False)
    assert [path.name for path in folder.checkpoints()] == ["checkpoint-9", "checkpoint-10", "checkpoint-11"]
    assert folder.last_checkpoint().name == "checkpoint-10"
    (tmp_path / "checkpoint-10" / "optimizer.pt").write_text("st")
    assert folder.last_checkpoint().name == "checkpoint-9"


def test_earlier_work_is_never_overwritten_unasked(tmp_path):
    folder = OutputFolder(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    for resume in (False, True):
        with pytest.raises(ValueError, match="not empty"):
            folder.check(resume=resume, overwrite=False)
    folder.start({"--seq-len": 8})
    (tmp_path / "adapter_model.safetensors").write_text("weights")
    with pytest.raises(ValueError, match="--resume"):
        folder.check(resume=False, overwrite=False)
    with pytest.raises(ValueError, match="finished model"):
        folder.check(resume=True, overwrite=False)
    with pytest.raises(ValueError, match=r"same --seq-len.* 8, not 16"):
        folder.check_same_run({"--seq-len": 16})
    folder.start({})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["finetune.json", "notes.txt"]


def test_overwriting_leaves_the_users_files_of_like_names(tmp_path):
    of_a_run = ["model.safetensors", "model-00001-of-00002.safetensors", "tokenizer.json", "tokenizer_config.json"]
    of_the_user = ["model_best.safetensors", "tokenizer.py", "tokenizer_notes.txt"]
    for name in of_a_run + of_the_user:
        (tmp_path / name).touch()
    (tmp_path / "tokenizers").mkdir()
    OutputFolder(tmp_path).start({})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["finetune.json", *of_the_user, "tokenizers"]


def test_resuming_does_not_start_again_over_checkpoints_that_lost_files(tmp_path):
    folder = OutputFolder(tmp_path)
    folder.start({})
    write_checkpoint(folder, 2, seal=False)
    folder.check(resume=True, overwrite=False)
    folder.seal(2)
    (tmp_path / "checkpoint-2" / "optimizer.pt").unlink()
    with pytest.raises(ValueError, match="checkpoint-2 has lost files"):
        folder.check(resume=True, overwrite=False)


def test_a_run_does_not_replace_its_own_base_model(tmp_path):
    folder = OutputFolder(tmp_path / "out")
    folder.start({})
    write_checkpoint(folder, 2)
    (tmp_path / "link").symlink_to(tmp_path / "out" / "checkpoint-2")
    for model in ("out/checkpoint-2", "link"):
        with pytest.raises(ValueError, match="part of the run"):
            folder.check_spares("--model", tmp_path / model)
    (tmp_path / "out" / "base").mkdir()
    folder.check_spares("--model", tmp_path / "out" / "base")
