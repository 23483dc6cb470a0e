"""`--config`, and the flags that are made from the options."""

import argparse

import pytest

import ringattn_nn
from ringattn_nn.cli import finetune, main
from ringattn_nn.cli.model_flags import options_of
from ringattn_nn.finetune import FinetuneOptions

CONFIG = """# A run
model: my/model
data: [a.txt, b.txt]
split: no
seq-len: 8_192
lr: 1e-4
steps: 40
lora: true
lora_target_modules:
  - q_proj
fsdp: yes
merge: false
eval_data: held.txt
rope_theta:
"""
FLAGS = "--model my/model --data a.txt b.txt --split no --seq-len 8192 --lr 1e-4 --lora --fsdp --eval-data held.txt"


def options_from(*words):
    finetune.add_arguments(parser := argparse.ArgumentParser())
    return options_of(FinetuneOptions, parser.parse_args(list(map(str, words))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_gives_the_options_of_its_flags(tmp_path, encoding):
    (path := tmp_path / "run.yaml").write_text(CONFIG, encoding, newline="\r\n")
    assert options_from("--config", path) == options_from(*FLAGS.split(), "--steps", 40, "--lora-target", "q_proj")


def test_flags_win(tmp_path):
    (path := tmp_path / "run.yaml").write_text(CONFIG)
    options = options_from("--config", path, "--data", "c.txt", "--epochs", 2, "--lora", 8)
    assert (options.data, options.steps, options.epochs, options.lora, options.lr) == (["c.txt"], None, 2, 8, 1e-4)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("model: a\nseq_length: 9", "line 2: seq_length is not an option here; is it seq_len"),
        ("nproc: 2", "line 1: nproc .* pass it as a flag"),
        ("lr: 1e-4\nlr: 1e-5", "line 2: lr is given twice"),
        ("lr: 0,001", "line 1: lr must be a number above 0"),
        ("fsdp: full_shard", "line 1: fsdp must be true or false"),
        ("steps: [1, 2]", "line 1: steps must be one value"),
        ("data:\n  - path: a", "line 1: data must be a list of names"),
        ("model: a\n\tdata: b", "not valid YAML.*line 2"),
        ("--model a", "must have a line for each option"),
        ("data: a", "--model is needed"),
    ],
)
def test_a_fault_in_a_config_is_named(tmp_path, content, cause):
    (path := tmp_path / "run.yaml").write_text(content)
    with pytest.raises(ValueError, match=cause):
        options_from("--config", path)


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        ("--version", f"ringattn-nn {ringattn_nn.__version__}\n"),
        ("finetune --help", "(default: 4096)"),
        ("evaluate --help", "--columns NAME NAME"),
        ("generate --help", "--question"),
    ],
)
def test_help_and_version(capsys, monkeypatch, words, printed):
    monkeypatch.setenv("COLUMNS", "200")
    with pytest.raises(SystemExit, match="0"):
        main(words.split())
    assert printed in capsys.readouterr().out
