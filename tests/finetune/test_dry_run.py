"""What a run reads, and which options it refuses, before any weights are loaded."""

import json
import shutil
from dataclasses import replace

import pytest

from ringattn_nn.cli import main
from ringattn_nn.finetune import dry_run
from tests.finetune.test_runs import CHAT, tiny_options


@pytest.fixture
def options(tmp_path):
    return tiny_options(tmp_path)


def test_a_dry_run_shows_the_data_and_needs_no_weights(tmp_path, options, capsys):
    (options.model / "model.safetensors").unlink()
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "README.md").write_text("about")
    (tmp_path / "data" / "a.jsonl").write_text(json.dumps({"messages": CHAT}) + '\n{"text": "' + "dog " * 20 + '"}')
    words = (
        f"--model {options.model} --data {tmp_path}/data --output {options.output} --seq-len 16 --train-on assistant"
    )
    assert main(["finetune", *words.split(), "--dry-run", "--nproc", "2"]) == 0
    assert capsys.readouterr().out.replace(f"{tmp_path}/data/", "").splitlines() == [
        "skipped README.md: it describes the data",
        "read a.jsonl: 2 document(s)",
        "data: 2 document(s), packed into 2 row(s) of up to 16 tokens, 93.8% full",
        "      30 tokens, 24 of them in the loss; 1 document(s) cut, as longer than a row",
        "the first document, with the tokens in the loss in [[ ]]:",
        "user the fox <end>[[assistant a lazy dog <end>]]",
    ]
    assert not options.output.exists()


@pytest.mark.parametrize(("train_on", "sample"), [(None, "the[[fox a dog <end>]]"), ("assistant", "[[assistant a dog")])
def test_alpaca_rows_that_are_also_written_out_as_text(options, capsys, train_on, sample):
    options.data[0].write_text(json.dumps({"instruction": "the fox", "output": "a dog", "text": "the fox a dog"}))
    dry_run(replace(options, train_on=train_on))
    assert sample in capsys.readouterr().out


def test_a_training_file_beside_a_folder_is_not_in_its_held_out_split(tmp_path, options, capsys):
    (tmp_path / "set").mkdir()
    for name in ("train.txt", "test.txt"):
        (tmp_path / "set" / name).write_text("the fox")
    assert dry_run(replace(options, data=[tmp_path / "set", *options.data], eval_split="test")).documents == 13
    assert "held out: 1 document(s)" in capsys.readouterr().out


def test_a_held_out_file_in_the_data_folder_is_not_trained_on(tmp_path, options, capsys):
    (tmp_path / "data").mkdir()
    for name in ("a.jsonl", "b.jsonl"):
        shutil.copy(options.data[0], tmp_path / "data" / name)
    assert dry_run(replace(options, data=tmp_path / "data", eval_data=tmp_path / "data" / "b.jsonl")).documents == 12
    assert f"held out: read {tmp_path}/data/b.jsonl" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seq_len": 1}, "--seq-len must be at least 2"),
        ({"steps": 0}, "--steps must be a whole number"),
        ({"seed": -1}, "--seed must be from 0"),
        ({"warmup": 1.5}, "--warmup must be a share"),
        ({"weight_decay": float("nan")}, "--weight-decay must be a number from 0"),
        ({"eval_share": 5}, "--eval-share must be a share below 1"),
        ({"eval_every": 5}, "--eval-every needs"),
        ({"schedule": "steps"}, "--schedule must be one of"),
        ({"merge": True}, "--merge needs --lora"),
        ({"lora_dropout": 0.0}, "--lora-dropout needs --lora"),
        ({"load_in_4bit": True}, "--load-in-4bit needs --lora"),
        ({"fsdp": True, "optimizer": "adafactor"}, "cannot step the shards"),
        ({"epochs": 2}, "--steps and --epochs exclude"),
        ({"columns": ["a"]}, "--columns must be two names"),
        ({"rope_factor": 2}, "needs --rope-scaling"),
        ({"rope_scaling": "yarn"}, "nothing to lengthen"),
        ({"train_on": "assistant"}, "only plain text"),
        ({"text_unit": "file"}, "--text-unit is for plain text"),
        ({"quoting": "none"}, "--quoting is for CSV"),
        ({"subset": "en"}, "--subset is for a data set on the Hub"),
        *(({"encoding": name}, f"--encoding {name} is not") for name in ("base64", "rot13", "idna", "nothing")),
        ({"encoding": "old*.csv=cp1252"}, "no file that is read has such a name"),
        ({"model": "./absent"}, "no such folder"),
    ],
)
def test_an_option_is_honoured_or_refused_by_name(options, changes, cause):
    with pytest.raises(ValueError, match=cause):
        dry_run(replace(options, **changes))
