"""`evaluate` and `generate`, against stock transformers in one process."""

import csv
import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from ringattn_nn.finetune import EvaluateOptions, GenerateOptions, evaluate, generate
from ringattn_nn.finetune.inputs import read_evaluation_data
from ringattn_nn.finetune.plots import Bin, write_losses_by_position
from tests.finetune.tiny import WORDS, run_command, sentence, stock_losses, word_tokenizer, write_model

TEXTS = [" ".join(map(sentence, numbers)) for numbers in ((1, 2, 3, 4), (5, 6), (7,))]
ON_CPU = {"device": "cpu", "backend": "openmp"}


def call(function, options):
    return function(options)


def write_adapter(folder, base):
    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).save_pretrained(folder)
    return folder


def test_the_loss_by_position_of_a_model_and_an_adapter(ranks, tmp_path):
    base = write_model(tmp_path / "base")
    models = [base, write_adapter(tmp_path / "adapter", base)]
    (tmp_path / "books").mkdir()
    for number, text in enumerate(TEXTS):
        (tmp_path / "books" / f"{number}.txt").write_text(text.replace(" fox ", " fox\n"))
    options = EvaluateOptions(models=models, data=tmp_path / "books", output=tmp_path / "out", ring=2, **ON_CPU)
    results, *others = ranks.run(call, evaluate, options)
    assert others == [results] * 3 and results[0].loss != pytest.approx(results[1].loss, rel=1e-3)
    for folder, result in zip(models, results, strict=True):
        expected = stock_losses(folder, TEXTS)
        assert result.tokens == sum(map(len, expected))
        assert result.perplexity == pytest.approx(torch.cat(expected).mean().exp().item(), rel=1e-4)
        for start, end, tokens, loss in result.by_position:  # the first token has no loss
            there = torch.cat([losses[max(0, start - 1) : end - 1] for losses in expected])
            assert (tokens, loss) == (len(there), pytest.approx(there.mean().item(), rel=1e-4))
    table = list(csv.DictReader((tmp_path / "out" / "loss_by_position.csv").read_text().splitlines()))
    assert [float(row["loss"]) for row in table] == [part.loss for result in results for part in result.by_position]
    assert (tmp_path / "out" / "loss_by_position.png").read_bytes().startswith(b"\x89PNG")


def test_an_evaluation_writes_over_no_table_but_its_own(tmp_path):
    (tmp_path / "a.txt").write_text("the fox")
    options = EvaluateOptions(models="any", data=tmp_path / "a.txt", output=tmp_path / "loss.png")
    write_losses_by_position([("earlier", [Bin(0, 1, 1, 1.0)], None)], options.output)
    assert read_evaluation_data(options)[1].documents == 1
    (tmp_path / "loss.csv").write_text("step,loss\n1,2.5\n")
    with pytest.raises(ValueError, match=r"would write over .*loss\.csv"):
        read_evaluation_data(options)


def test_the_command_evaluates_the_assistants_part(ranks, tmp_path):
    model = write_model(tmp_path / "model")
    (tmp_path / "a.jsonl").write_text(json.dumps({"instruction": "the fox", "output": "a dog"}))
    command = ["evaluate", "--model", model, "--data", tmp_path / "a.jsonl", "--output", tmp_path / "plot.png"]
    printed = ranks.run(run_command, *command, "--train-on", "assistant", "--device", "cpu", "--backend", "openmp")[0]
    _, tokens, loss, _ = printed.splitlines()[-2].split()
    expected = stock_losses(model, ["user the fox <end> assistant a dog"])[0][-4:]
    assert (int(tokens), float(loss)) == (4, pytest.approx(expected.mean().item(), abs=1e-4))
    assert (tmp_path / "plot.png").exists() and (tmp_path / "plot.csv").exists()


@pytest.mark.parametrize("is_chat", [False, True], ids=["an adapter on a base model", "a chat model"])
def test_an_answer_is_the_stock_models(ranks, tmp_path, is_chat):
    model = write_model(tmp_path / "base", vocab_size=len(WORDS), **({} if is_chat else {"template": None}))
    model = model if is_chat else write_adapter(tmp_path / "adapter", model)
    (tmp_path / "notes.log").write_text(TEXTS[0], encoding="utf-16")
    prompt = f"user {TEXTS[0]} the dog <end>" if is_chat else f"{TEXTS[0]} the dog"
    ids = word_tokenizer()(prompt, return_tensors="pt")["input_ids"]
    tokens = AutoModelForCausalLM.from_pretrained(model).generate(ids, max_new_tokens=5, eos_token_id=0)
    expected = word_tokenizer().decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)
    assert expected
    if is_chat:
        options = GenerateOptions(
            model=model, files=tmp_path / "notes.log", prompt="the dog", max_new_tokens=5, **ON_CPU
        )
        assert ranks.run(call, generate, options) == [expected] * 4
    else:
        command = ["generate", "--model", model, "--data", tmp_path / "notes.log", "--prompt", "the dog"]
        command += ["--max-new-tokens", 5, "--prefill-chunk", 20, "--device", "cpu", "--backend", "openmp"]
        assert ranks.run(run_command, *command) == [expected + "\n", "", "", ""]
