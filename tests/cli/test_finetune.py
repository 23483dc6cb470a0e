"""`ringattn-nn finetune` from files to a model, with a tiny model in a local folder."""

import argparse
import csv
import json
import shutil

import pytest

pytest.importorskip("transformers")
pytest.importorskip("datasets")

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from ringattn_nn.cli import finetune, main
from tests.hf.models import make_model

WORDS = ["<end>", "<unknown>", "the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "user", "assistant"]
TEXTS = [" ".join(WORDS[2 : 5 + index % 7]) for index in range(12)]


@pytest.fixture
def words(tmp_path):
    """A command line that lacks only the output folder."""
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(tmp_path / "model")
    make_model().save_pretrained(tmp_path / "model")
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    options = "--seq-len 16 --steps 6 --lr 0.01 --save-every 2 --device cpu"
    return ["--model", str(tmp_path / "model"), "--data", str(tmp_path / "data.jsonl"), *options.split()]


def run_command(words):
    parser = argparse.ArgumentParser()
    finetune.add_arguments(parser)
    args = parser.parse_args([str(word) for word in words])
    try:
        finetune.validate(args)
        torch.distributed.barrier()
        return finetune.run(args)
    except ValueError as error:
        return str(error)


def losses(folder):
    return [float(row["loss"]) for row in csv.DictReader((folder / "loss.csv").read_text().splitlines())]


def test_an_interrupted_run_resumes_to_the_same_model(ranks, tmp_path, words):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    words += ["--ring", 2]
    assert ranks.run(run_command, [*words, "--output", whole, "--verify"]) == [0] * 4
    assert len(losses(whole)) == 6 and losses(whole)[-1] < losses(whole)[0]
    assert (whole / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert AutoTokenizer.from_pretrained(whole)("the fox")["input_ids"] == [2, 5]

    shutil.copytree(whole, cut)
    (cut / "model.safetensors").unlink()
    (cut / "checkpoint-6" / "optimizer.pt").write_bytes(b"cut short")
    assert "--resume" in ranks.run(run_command, [*words, "--output", cut])[0]
    assert "same --seq-len" in ranks.run(run_command, [*words, "--output", cut, "--resume", "--seq-len", 8])[0]
    for _ in range(2):  # the second time there is nothing left to do
        assert ranks.run(run_command, [*words, "--output", cut, "--resume"]) == [0] * 4
        assert losses(cut) == pytest.approx(losses(whole), rel=1e-5)
        resumed, expected = (AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (cut, whole))
        torch.testing.assert_close(resumed, expected)


def test_every_split_gives_the_same_curve(ranks, tmp_path, words):
    curves = []
    for options in ("--ring 4 --batch-size 2", "--ring 1 --ulysses 2 --fsdp --mlp-slice 3 --activation-checkpointing"):
        command = [*words, *options.split(), "--output", tmp_path / "out", "--overwrite", "--steps", 2]
        assert ranks.run(run_command, command) == [0] * 4
        curves.append(losses(tmp_path / "out"))
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)


def test_lora_on_chats(ranks, tmp_path, words):
    pytest.importorskip("peft")
    chat = [{"role": "user", "content": TEXTS[0]}, {"role": "assistant", "content": TEXTS[3]}]
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": chat}))
    command = [*words, "--lora", 2, "--output", tmp_path / "out"]
    assert "no chat template" in ranks.run(run_command, command)[0]
    template = "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    (tmp_path / "model" / "chat_template.jinja").write_text(template)
    assert ranks.run(run_command, command) == [0] * 4
    tuned, base = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("out", "model"))
    ids = torch.tensor([[11, 2, 3, 4, 0]])
    assert tuned(ids, labels=ids).loss < base(ids, labels=ids).loss


def test_bad_data_is_reported_before_the_model_is_looked_for(tmp_path, capsys):
    (tmp_path / "data.csv").write_text("id,body\n1,words\n")
    command = ["finetune", "--model", "./absent", "--data", str(tmp_path / "data.csv"), "--nproc", "2"]
    assert main([*command, "--output", str(tmp_path / "out")]) == 1
    assert "data.csv: line 2: no column 'text'" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
