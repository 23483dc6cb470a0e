"""From files and folders to documents."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma

import datasets
import pytest
import zstandard

from ringattn_nn.finetune.data.chats import Chat
from ringattn_nn.finetune.data.corpus import Corpus
from ringattn_nn.finetune.data.sources import HELD_OUT

TEXTS = ["First, with a comma.", 'Café “curly” and "plain"', "Two\n\nparagraphs", "NA", "007"]
LINES = ["First line.", "Café au lait", "    indented"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
QUOTES_AS_TEXT = 'id\ttext\n1\t"It begins\n2\tgoes on\n3\tit ends"\n'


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
    "one_line.json": (json.dumps([{"text": text} for text in TEXTS]), TEXTS),
    "list.jsonl": (json.dumps([{"text": text} for text in TEXTS], indent=2), TEXTS),
    "no_suffix": (as_json_lines("text"), TEXTS),
    "table_with_no_suffix": (as_csv("text"), TEXTS),
    "title_says_text.csv": ("Text,\n" + as_csv("text"), TEXTS),
    "title_with_a_comma.csv": ("Export, March 2024\n" + as_csv("text"), TEXTS),
    "title_with_both.csv": ("Text, with ids\n,\n" + as_csv("text"), TEXTS),
    "indented.csv": ("id,text\n" + "".join(f"1,{line}\n" for line in LINES), LINES),
    "indented.tsv": ("text\n" + "\n".join(LINES), LINES),
    "typed.csv": ('id, text\n1, plain\n2, "with, comma"\n', ["plain", "with, comma"]),
    "code.tsv": ('id\ttext\n1\t"def f():\n\treturn 1"\n', ["def f():\n\treturn 1"]),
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
    assert read(tmp_path, "a.csv", as_csv("Body").encode("cp1252"), column="body", encoding=["cp1252"]) == TEXTS
    assert read(tmp_path, "a.txt", "a\nb\n\nc\n", text_unit="paragraph") == ["a\nb", "c"]
    assert read(tmp_path, "a.txt", "a\nb\n\nc\n", text_unit="file") == ["a\nb\n\nc"]


def test_a_csv_cell_may_hold_a_book(tmp_path):
    assert read(tmp_path, "a.csv", "text\n" + "x" * 200_000) == ["x" * 200_000]


def test_chats_in_every_format(tmp_path):
    table = datasets.Dataset.from_list([{"Messages": CHAT}])
    table.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.jsonl").write_text(json.dumps({"messages": CHAT}))
    (tmp_path / "c.csv").write_text('messages\n"' + json.dumps(CHAT).replace('"', '""') + '"')
    sharegpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    (tmp_path / "d.json").write_text(json.dumps([{"conversations": sharegpt}]))
    assert list(Corpus.of([tmp_path])) == [Chat(CHAT)] * 4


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
        ("a.tsv", QUOTES_AS_TEXT, "line 2: a double quote opens here.*--quoting none"),
        ("a.csv", "Text,\nid,body\n1,a\n", "line 2: 2 field"),
        ("a.csv", "```csv\ntext\na\n```\n", "line 1: a Markdown fence"),
        ("a.txt", '{"text": "a"}\n', "this looks like a table"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON.*cut short"),
        ("a.json", '[{"text": "a"},\n\n{"text": b}]', "line 3: not valid JSON"),
        ("a.json", '[{"text": "a"},\n]', "line \\d: not valid JSON.*comma"),
        ("a.jsonl", '```json\n{"text": "a"}\n```', "line 1: not valid JSON.*at '```json'"),
        ("a.jsonl", '{"messages": [{"role": " ", "content": "a"}]}', "line 1: a chat message must"),
        ("a.csv", "id,text\n1,\n", "the file is empty: its rows have nothing"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}', mtime=0)[:-9], "cannot be read, or is cut short"),
        ("a.txt.zst", zstandard.compress(b"a line\n" * 50_000)[:-4], "cannot be read, or is cut short"),
        ("a.txt.xz", "not compressed", "cannot be read"),
        ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}', "line 1: the columns 'chosen' and 'rejected'"),
        ("a.jsonl", '{"text": "a", "chosen": "b", "rejected": "c"}', "line 1: the columns 'chosen' and 'rejected'"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "label": false}', "line 1: .*preference data"),
        ("a.jsonl", json.dumps({"text": "a", "messages": CHAT}), "line 1: the columns 'text' and 'messages'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "line 1: only text"),
        *(
            ("a.jsonl", json.dumps(row), "line 1: only text can be trained on")
            for row in (
                {"messages": [CHAT[0] | {"content": "<audio> Hi"}, CHAT[1]], "audios": ["a.wav"]},
                {"messages": CHAT, "images": ["a.png"]},
                {"messages": [CHAT[0] | {"images": ["a.png"]}, CHAT[1]]},
                {"instruction": "Describe it", "output": "A dog", "video": "a.mp4"},
                {"text": "<image> A dog", "image": "a.png"},
            )
        ),
        ("a.jsonl", json.dumps({"messages": [CHAT[1] | {"weight": 0.5}]}), "line 1: 'weight' must be true or false"),
        ("a.jsonl", json.dumps({"messages": [CHAT[1] | {"train_detail": [[0, 2]]}]}), "line 1: a range must look"),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}', "line 1: each of 'labels' .* not shifted"),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [1]}', "line 1: column 'labels' has 1 numbers"),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}', "line 1: the row is packed"),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}', "line 1: the row is packed"),
        ("a.jsonl", '{"text": "a", "input_ids": [1, 2], "labels": [1, -100]}', "line 1: .*'text' and 'input_ids'"),
        ("a.jsonl", '{"contents": [{"parts": [{"fileData": {}}]}]}', "line 1: only text"),
        ("a.jsonl", '{"system": "a", "messages": [{"role": "system", "content": "b"}]}', "line 1: .*differ"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_a_fault_names_the_file_and_the_cause(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}: {cause}"):
        read(tmp_path, name, content)


def test_a_tag_or_a_picture_alone_is_no_reason_to_refuse(tmp_path):
    rows = [{"text": "HTML has <audio>", "audios": []}, {"text": "News", "image": "a.png"}]
    assert read(tmp_path, "a.json", json.dumps(rows)) == ["HTML has <audio>", "News"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("indent", [None, 2])
def test_bare_lists_of_messages(tmp_path, name, indent):
    sorted_chat = json.dumps(CHAT, indent=indent, sort_keys=True)
    assert read(tmp_path, name, f"{sorted_chat}\n{sorted_chat}\n") == [Chat(CHAT)] * 2
    assert read(tmp_path, name, json.dumps([CHAT, CHAT], indent=indent)) == [Chat(CHAT)] * 2
    assert read(tmp_path, name, sorted_chat, column="content") == ["Hi", "Hello"]


def test_messages_with_other_fields_are_a_chat_on_a_line_and_rows_in_a_json_file(tmp_path):
    messages = [message | {"chat_id": number} for number, message in enumerate(CHAT)]
    assert read(tmp_path, "a.jsonl", json.dumps(messages)) == [Chat(messages)]
    with pytest.raises(ValueError, match="no column 'text'"):
        read(tmp_path, "a.json", json.dumps(messages))


@pytest.mark.parametrize(
    ("row", "advice", "options"),
    [
        ({"Frage": "Hi", "Antwort": "Hello"}, "--columns", {"columns": ["frage", "antwort"]}),
        ({"prompt": "Hi", "chosen": "Hello", "rejected": "No"}, "--columns prompt chosen", {}),
        ({"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": "No"}, "--columns prompt chosen", {}),
        ({"prompt": "Hi", "chosen": CHAT, "rejected": CHAT}, "--column chosen", {"column": "chosen"}),
    ],
)
def test_the_advice_of_a_refusal_works(tmp_path, row, advice, options):
    with pytest.raises(ValueError, match=advice):
        read(tmp_path, "a.jsonl", json.dumps(row))
    [chat] = read(tmp_path, "a.jsonl", json.dumps(row), **options or {"columns": advice.split()[1:]})
    assert chat.messages == CHAT


def test_tokens_without_labels_do_not_show_the_answer(tmp_path):
    with pytest.raises(ValueError, match="line 1: --train-on assistant needs 'labels'"):
        read(tmp_path, "a.jsonl", '{"input_ids": [1, 2]}', train_on="assistant")


def test_a_table_of_questions_and_answers(tmp_path):
    [known] = read(tmp_path, "a.csv", "An export\nid;Query;Response\n1;Hi;Hello\n")
    [named] = read(tmp_path, "a.csv", "An export\nid;Q;A\n1;Hi;Hello\n", columns=["q", "a"])
    assert known.messages == named.messages == CHAT


def test_quotes_are_text_or_not_as_the_option_says(tmp_path):
    assert read(tmp_path, "a.tsv", QUOTES_AS_TEXT, quoting="none") == ['"It begins', "goes on", 'it ends"']
    assert read(tmp_path, "a.tsv", QUOTES_AS_TEXT, quoting="csv") == ["It begins\n2\tgoes on\n3\tit ends"]


def test_each_file_may_have_its_own_encoding(tmp_path):
    for name, encoding in {"a.txt": "utf-8", "old1.txt": "cp1252", "z.txt": "utf-16-le"}.items():
        (tmp_path / name).write_bytes("“Café”".encode(encoding))
    with pytest.raises(ValueError, match=r"--encoding 'z\.txt=utf-16-le'"):
        list(Corpus.of([tmp_path], encoding=["old*=cp1252"]))
    assert list(Corpus.of([tmp_path], encoding=["utf-8", "old*=cp1252", "z.txt=utf-16-le"])) == ["“Café”"] * 3


def test_notes_under_no_name_are_listed_and_the_rest_of_a_sentence_is_refused(tmp_path):
    assert read(tmp_path, "a.csv", "id,text,\n1,a,check this\n2,b,\n") == ["a", "b"]
    assert "1 row(s) with a value under no column's name" in listing_of(tmp_path)[0]
    with pytest.raises(ValueError, match="line 2: 3 field"):
        read(tmp_path, "a.csv", "id,text,\n1,Hello, world\n")


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma), ("zst", zstandard)])
def test_compressed_files_even_when_joined(tmp_path, suffix, library):
    assert read(tmp_path, f"a[1].jsonl.{suffix}", library.compress(as_json_lines("text").encode()) * 2) == TEXTS * 2


def write_folder(folder, *names):
    """Each file's one document is its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            datasets.Dataset.from_list([{"text": name}]).to_parquet(folder / name)
        else:
            content = (json.dumps({"text": name}) if ".json" in name else name).encode()
            (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)


def listing_of(folder, **options):
    return [line.replace(f"{folder}/", "") for line in Corpus.of([folder], **options).summary().listing]


def test_a_folder_gives_its_training_data_and_lists_the_rest(tmp_path):
    write_folder(tmp_path / "set", "README.md", "train.jsonl.gz", "test.jsonl", "cover.png", ".git/a.txt")
    write_folder(tmp_path / "elsewhere", "more.txt")
    (tmp_path / "set" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set" / "loop").symlink_to(tmp_path / "set")
    assert list(Corpus.of([tmp_path / "set"])) == ["more.txt", "train.jsonl.gz"]
    assert listing_of(tmp_path / "set") == [
        "skipped .git: it is hidden",
        "skipped README.md: it describes the data",
        "skipped cover.png: unknown kind of file",
        "read linked/more.txt: 1 document(s)",
        "skipped loop: it leads to a folder that is read already",
        "skipped test.jsonl: it is of the test split",
        "read train.jsonl.gz: 1 document(s)",
    ]


def test_the_splits_of_a_hub_layout(tmp_path):
    train, test, other = (f"data/{split}-00000-of-00001.parquet" for split in ("train", "test", "unsupervised"))
    write_folder(tmp_path, "README.md", train, test, other)
    assert list(Corpus.of([tmp_path])) == [train]
    assert list(Corpus.of([tmp_path], usual_splits=HELD_OUT)) == [test]
    assert list(Corpus.of([tmp_path], split="unsupervised")) == [other]
    with pytest.raises(ValueError, match="no file of the split dev; its splits are: test, train, unsupervised"):
        Corpus.of([tmp_path], split="dev")
    with pytest.raises(ValueError, match="has no splits"):
        Corpus.of([tmp_path / train], split="test")


def test_titles_of_books_are_not_splits(tmp_path):
    names = ["dev.md", "guide/README.md", "night train.txt", "the test.txt"]
    write_folder(tmp_path, *names)
    assert list(Corpus.of([tmp_path])) == names


def test_what_a_table_holds_besides_its_documents_is_listed(tmp_path):
    (tmp_path / "a.csv").write_text("Title\nid,text,answer\n1,a,b\nid,text,answer\n2,,c\n")
    assert listing_of(tmp_path) == [
        "read a.csv: 1 document(s); 1 line(s) above the header; 1 row(s) with nothing to train on; "
        "1 repeated header(s); columns not read: 'id', 'answer'"
    ]


def test_unknown_roles_are_listed(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [{"role": "Agent", "content": "Hi"}, *CHAT]}))
    assert listing_of(tmp_path) == ["read a.jsonl: 1 document(s); 1 message(s) with an unknown role, such as 'agent'"]


def test_unknown_fields_of_messages_are_listed(tmp_path):
    messages = [CHAT[0] | {"functions": "[f]", "images": []}, CHAT[1] | {"train": False, "weight": 1}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    assert listing_of(tmp_path) == [
        "read a.jsonl: 1 document(s); fields of messages that a template may ignore: 'functions'"
    ]


@pytest.mark.parametrize(
    "fields",
    [
        *({"tool_calls": [{"name": "f", key: {"a": 1}}]} for key in ("args", "parameters", "input")),
        {"tool_calls": [{"function": {"name": "f"}, "arguments": {"a": 1}}]},
        {"tool_calls": [{"function": "f", "arguments": {"a": 1}}]},
        {"tool_calls": [{"name": "f"}], "function_call": {"name": "g"}},
    ],
)
def test_a_tool_call_that_would_lose_a_part_is_refused(tmp_path, fields):
    with pytest.raises(ValueError, match=r"line 1: .*tool call"):
        read(tmp_path, "a.jsonl", json.dumps({"messages": [CHAT[1] | fields]}))


@pytest.mark.parametrize("older_field", ["", [], {"name": "f"}])
def test_an_empty_or_equal_function_call_leaves_the_tool_calls(tmp_path, older_field):
    message = CHAT[1] | {"tool_calls": [{"id": "1", "type": "function", "function": {"name": "f"}}]}
    row = {"messages": [message | {"function_call": older_field}]}
    assert read(tmp_path, "a.jsonl", json.dumps(row)) == [Chat([message])]


def test_functions_make_a_chat_of_a_prompt_and_completion(tmp_path):
    row = {"prompt": "Hi", "completion": "Hello", "functions": [{"name": "f"}]}
    assert read(tmp_path, "a.jsonl", json.dumps(row)) == [Chat(CHAT, [{"name": "f"}], prompt_turns=1)]


def test_empty_prompts_and_messages_are_listed(tmp_path):
    rows = [{"prompt": "", "completion": "a"}, {"instruction": None, "output": "a"}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert listing_of(tmp_path) == [
        "read a.json: 2 document(s); 1 completion(s) with no prompt; 1 chat(s) with an empty message"
    ]


def test_save_to_disk_folders(tmp_path):
    parts = {split: datasets.Dataset.from_dict({"text": [split, *TEXTS]}) for split in ("train", "holdout")}
    datasets.DatasetDict(parts).save_to_disk(tmp_path, num_shards={"train": 2, "holdout": 1})
    assert list(Corpus.of([tmp_path])) == ["train", *TEXTS]
    assert (
        list(Corpus.of([tmp_path], split="holdout")) == list(Corpus.of([tmp_path / "holdout"])) == ["holdout", *TEXTS]
    )


def test_arrow_adds_nothing_to_tool_calls(tmp_path):
    calls = [{"name": "f", "arguments": {"city": "Oslo"}}, {"name": "g", "arguments": {"days": 2}}]
    rows = [{"messages": [{"role": "assistant", "content": "ok", "tool_calls": [call]}]} for call in calls]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "structs.parquet")
    as_json = datasets.Features(messages=datasets.List(datasets.Json()))
    datasets.Dataset.from_list(rows, features=as_json).to_parquet(tmp_path / "json.parquet")
    assert list(Corpus.of([tmp_path])) == [Chat(row["messages"]) for row in rows] * 2


def test_a_hub_data_set_by_name_and_split(tmp_path, monkeypatch):
    """A folder stands in for the Hub, from which `datasets` loads in the same way."""
    write_folder(tmp_path / "repo", "train.jsonl", "test.jsonl")
    load, names = datasets.load_dataset, datasets.get_dataset_split_names
    hub = {"someone/books": str(tmp_path / "repo")}

    def load_dataset(name, subset, split):
        if name not in hub:
            raise datasets.exceptions.DatasetNotFoundError(f"{name} is not on the Hub")
        return load(hub[name], subset, split=split, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets, "get_dataset_split_names", lambda name, subset: names(hub[name], subset))
    assert list(Corpus.of(["someone/books"])) == ["train.jsonl"]
    assert list(Corpus.of(["someone/books"], split="test[:1]+train")) == ["test.jsonl", "train.jsonl"]
    assert list(Corpus.of(["someone/books"], usual_splits=HELD_OUT)) == ["test.jsonl"]
    with pytest.raises(ValueError, match="someone/bokks: no file, folder or readable Hub data set"):
        list(Corpus.of(["someone/bokks"]))
