"""The flags and files of version 1 (commit a88539a). test_stored_runs.py resumes a run of it."""

import hashlib
import json
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from ringattn_nn.finetune.data import version_1
from tests.finetune.tiny import losses, run_command, write_model
from tests.hf.models import ONE_LAYER


def test_every_flag_still_works(ranks, tmp_path):
    model, out = write_model(tmp_path / "model", **ONE_LAYER), tmp_path / "out"
    (tmp_path / "a.csv").write_bytes("id,Body\n1,the café fox\n2,a lazy dog\n".encode("cp1252"))
    (tmp_path / "b.txt").write_text("the quick\nbrown fox\n\njumps over\n")
    command = ["finetune", "--model", model, "--data", tmp_path / "a.csv", tmp_path / "b.txt", "--output", out]
    command += [
        "--column",
        "body",
        "--text-unit",
        "paragraph",
        "--encoding",
        "cp1252",
        "--seq-len",
        "5",
        "--device",
        "cpu",
        "--timeout",
        "200",
    ]

    first = "--epochs 2 --accumulate 2 --seed 1 --lora --dtype bf16 --verify --ring 2 --ulysses 2 --save-every 3"
    printed = ranks.run(run_command, *command, *first.split(), "--backend", "openmp", "--nproc", 4)[0]
    assert "4 document(s)" in printed and "ring 2 x Ulysses 2" in printed and "openmp" in printed
    assert "unsharded stock attention" in printed and len(losses(out)) == 4
    assert json.loads((out / "adapter_config.json").read_text())["r"] == 16
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]

    second = "--steps 1 --batch-size 2 --lr 0.1 --fsdp --activation-checkpointing --mlp-slice 4 --dtype fp32 --ring 2"
    printed = ranks.run(run_command, *command, *second.split(), "--overwrite", "--no-checkpoints")[0]
    assert "2 replica(s)" in printed and len(losses(out)) == 1 and (out / "model.safetensors").exists()
    assert not [*out.glob("checkpoint-*"), *out.glob("adapter_*")]


# Files that today's readers take in another way, or refuse; and the documents that version 1 found in them.
READ_OTHERWISE = {
    "quotes.tsv": ('id\ttext\n1\t  indented\n2\t"It begins\n3\tit ends"\n', ["indented", "It begins\n3\tit ends"]),
    "unnamed.csv": ("id,text,\n1,Hello, world\n", ["Hello"]),
    "title.csv": ("Text,\nid,text\n1,a\n", ["id", "1"]),
    "fence.csv": ("```csv\ntext\na\n```\n", ["a", "```"]),
    "other_names.csv": ("Prompt\nprompt,prompt,text\na,b,c\n", ["c"]),
    "table.txt": ('{"text": "a"}\n', ['{"text": "a"}']),
    "pairs.jsonl": ('{"text": "a", "chosen": "b", "rejected": "c", "messages": []}', ["a"]),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", READ_OTHERWISE)
def test_a_resumed_run_gets_the_documents_that_it_began_with(tmp_path, name, encoding):
    content, documents = READ_OTHERWISE[name]
    (tmp_path / name).write_bytes(content.encode(encoding))
    corpus = version_1.Corpus([tmp_path])
    assert list(corpus.documents()) == documents
    assert corpus.digest() == hashlib.sha256("".join(map(json.dumps, documents)).encode()).hexdigest()


def test_utf_16_with_no_mark_whose_start_does_not_show_it(tmp_path):
    (tmp_path / "a.txt").write_bytes("\u201cThe fox,\u201d she said.".encode("utf-16-le"))
    assert list(version_1.Corpus([tmp_path]).documents()) == ["\u201cThe fox,\u201d she said."]


def test_json_in_parquet_stays_text(tmp_path):
    parquet.write_table(pyarrow.table({"text": pyarrow.array(['"a"'], pyarrow.json_())}), tmp_path / "a.parquet")
    assert list(version_1.Corpus([tmp_path]).documents()) == ['"a"']


def test_it_depends_on_no_live_code():
    assert "ringattn_nn" not in Path(version_1.__file__).read_text()
