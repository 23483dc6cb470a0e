"""Runs from files to a model, with a tiny model in a local folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer

from ringattn_nn.cli import main
from ringattn_nn.finetune import EvaluateOptions, FinetuneOptions, evaluate, finetune, world
from ringattn_nn.finetune.data import lines, packing
from ringattn_nn.finetune.data.corpus import Corpus
from ringattn_nn.finetune.folder import OutputFolder
from ringattn_nn.finetune.progress import Progress
from tests.finetune.tiny import TEMPLATE, WORDS, losses, run_command, sentence, stock_losses, write_model
from tests.hf.models import ONE_LAYER

TEXTS = [sentence(number) for number in range(12)]
CHAT = [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": "a lazy dog"}]


def tiny_options(tmp_path):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    model = write_model(tmp_path / "model", max_position_embeddings=16, **ONE_LAYER)
    places = {"model": model, "data": tmp_path / "data.jsonl"}
    return FinetuneOptions(
        **places, output=tmp_path / "out", seq_len=16, steps=2, lr=0.01, device="cpu", backend="openmp"
    )


@pytest.fixture
def options(tmp_path):
    return tiny_options(tmp_path)


def attempt(options, **changes):
    """The outcome, or the refusal."""
    try:
        return finetune(replace(options, **changes))
    except (ValueError, OSError) as error:
        return str(error)


def run(ranks, options, function=attempt, **changes):
    first, *others = ranks.run(function, options, **changes)
    assert others == [first] * (ranks.size - 1)
    return first


def weights(folder):
    return load_file(folder / "model.safetensors")


def attempt_with_sigterm_in_step_3(options, **changes):
    """On one rank only."""

    def on_step_begin(self, args, state, control, **_):
        self.step_start = time.perf_counter()
        if state.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    with mock.patch.object(Progress, "on_step_begin", on_step_begin):
        return attempt(options, **changes)


def test_a_run_that_sigterm_stopped_resumes_to_the_same_model(ranks, tmp_path, options):
    options = replace(options, steps=6, save_every=2, ring=2, eval_share=0.25, eval_every=4)
    whole = run(ranks, options, output=tmp_path / "whole", verify=True)
    assert whole.finished and losses(tmp_path / "whole") == list(whole.losses.values()) and len(whole.losses) == 6
    assert list(whole.eval_losses) == [0, 4, 6] and whole.eval_losses[6] < whole.eval_losses[0]
    assert (tmp_path / "whole" / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert AutoTokenizer.from_pretrained(tmp_path / "whole")("the fox")["input_ids"] == [2, 5]

    out = options.output
    assert not run(ranks, options, attempt_with_sigterm_in_step_3).finished
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    assert "--resume" in run(ranks, options)
    assert "same --schedule" in run(ranks, options, resume=True, schedule="cosine")
    for shorter in ({"steps": 4}, {"steps": None, "epochs": 0.1}):
        assert "has a schedule of 6 steps" in run(ranks, options, resume=True, **shorter)
    for _ in range(2):  # the second time there is nothing left to do
        resumed = run(ranks, options, resume=True, steps=None)
        assert resumed.losses == pytest.approx(whole.losses) and resumed.eval_losses == pytest.approx(whole.eval_losses)
        torch.testing.assert_close(weights(out), weights(tmp_path / "whole"))

    (out / "checkpoint-6" / "optimizer.pt").unlink()
    assert "has reached step 6" in run(ranks, options, resume=True, steps=4)
    (out / "checkpoint-4" / "optimizer.pt").unlink()
    before = sorted(out.rglob("*"))
    assert "has lost files" in run(ranks, options, resume=True) and sorted(out.rglob("*")) == before


def attempt_with_no_readers(options, **changes):
    with mock.patch.object(Corpus, "read", side_effect=AssertionError), mock.patch.object(packing, "pack", None):
        return attempt(options, **changes)


def test_a_run_resumes_without_the_readers_unless_its_files_have_changed(one_rank, tmp_path, options):
    options, data = replace(options, schedule="constant", warmup=0, eval_share=0.25), options.data[0]
    whole = run(one_rank, options, steps=4, output=tmp_path / "whole")
    run(one_rank, options)
    assert not (options.output / ".packed").exists() and not (options.output / "packed").exists()
    moved = shutil.copytree(options.output, tmp_path / "moved")
    options = replace(options, output=moved, resume=True, steps=4)
    assert run(one_rank, options, attempt_with_no_readers, steps=3).finished

    content = data.read_text()
    data.write_text(content.replace("fox", "dog"))
    assert "same --data" in run(one_rank, options)
    data.write_text(content, encoding="utf-16")
    resumed = run(one_rank, options)
    assert resumed.losses == pytest.approx(whole.losses) and resumed.eval_losses[4] == whole.eval_losses[4]


def test_a_quantized_model_is_refused_a_merge_before_the_first_step(one_rank, tmp_path, options):
    pytest.importorskip("bitsandbytes")
    in_4_bits = BitsAndBytesConfig(load_in_4bit=True)
    model = AutoModelForCausalLM.from_pretrained(options.model, quantization_config=in_4_bits, device_map="cpu")
    model.save_pretrained(options.model)
    for changes in ({"lora": 2, "merge": True}, {"lora": 2, "rope_theta": 500.0}, {}):
        assert "is quantized" in run(one_rank, options, **changes)
        assert not list(options.output.glob("[!.]*"))
    assert run(one_rank, options, lora=2).finished


def test_every_split_gives_the_same_curves_and_the_held_out_loss_is_the_stock_models(ranks, tmp_path, options):
    (tmp_path / "held.txt").write_text("\n".join(held_out := [sentence(number) for number in (20, 22, 23, 25, 28)]))
    options = replace(options, overwrite=True, eval_data=tmp_path / "held.txt", seq_len=24)
    ring = run(ranks, options, batch_size=2)
    fsdp = run(ranks, options, ring=1, ulysses=2, fsdp=True, mlp_slice=8, activation_checkpointing=True)
    assert fsdp.losses == pytest.approx(ring.losses, rel=1e-4)
    assert fsdp.eval_losses == pytest.approx(ring.eval_losses, rel=1e-4)
    assert run(ranks, options, ring=1, ulysses=2, fsdp=True, overwrite=False, resume=True) == fsdp
    for step, folder in ((0, options.model), (2, options.output)):
        assert fsdp.eval_losses[step] == pytest.approx(
            torch.cat(stock_losses(folder, held_out)).mean().item(), rel=1e-5
        )


def attempt_with_a_pause_in_step_2(options, **changes):
    """For as long as the file `paused`, which it makes, lies beside the output folder."""

    def on_step_begin(self, args, state, control, **_):
        self.step_start, paused = time.perf_counter(), options.output.with_name("paused")
        if state.global_step == 1:
            paused.touch()
        while paused.exists():
            time.sleep(0.01)

    with mock.patch.object(Progress, "on_step_begin", on_step_begin):
        return attempt(options, **changes)


def test_a_second_run_keeps_out_of_a_folder_that_is_in_use(one_rank, ranks, tmp_path, options, capsys):
    out, paused = options.output, tmp_path / "paused"
    command = f"finetune --model {options.model} --data {options.data[0]} --output {out} --seq-len 16 --nproc 2"
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run, one_rank, options, attempt_with_a_pause_in_step_2, save_every=1)
        while not (paused.exists() or first.done()):
            time.sleep(0.01)
        try:
            before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
            for flag in ("resume", "overwrite"):
                assert "another run is using" in run(ranks, options, **{flag: True})
                assert main([*command.split(), f"--{flag}"]) == 1 and "another run is using" in capsys.readouterr().err
            assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before
        finally:
            paused.unlink(missing_ok=True)
    assert first.result().finished and run(one_rank, options, resume=True) == first.result()


def test_of_two_runs_that_start_together_in_a_new_folder_one_is_refused(one_rank, options):
    with OutputFolder(options.output).claimed():
        assert "another run is using" in run(one_rank, options)


def attempt_on_a_full_disk(options, **changes):
    def save(self, folder):
        raise RuntimeError("[enforce fail at inline_container.cc:664] . unexpected pos 64 vs 0\nframe #0")

    with mock.patch.object(Trainer, "_save_optimizer_and_scheduler", save):
        return attempt(options, **changes)


def test_a_failed_run_says_why_and_its_tokens_do_not_outlive_the_template(one_rank, tmp_path, options):
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": CHAT}))
    options = replace(options, steps=1, overwrite=True)
    before = run(one_rank, options)
    message = one_rank.run(attempt_on_a_full_disk, options)[0]
    assert message.startswith("could not write checkpoint-1") and "the disk is full" in message and "\n" not in message
    assert (options.output / ".replaced" / "model.safetensors").exists()

    (options.model / "chat_template.jinja").write_text("the quick fox " + TEMPLATE)
    [expected] = stock_losses(options.model, ["the quick fox user the fox <end> assistant a lazy dog"])
    assert run(one_rank, options).losses[1] == pytest.approx(expected.mean().item(), rel=1e-5) != before.losses[1]
    assert not (options.output / ".replaced").exists()


def test_an_adapter_is_trained_continued_and_merged(one_rank, tmp_path, options):
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": CHAT}))
    options, text = replace(options, train_on="assistant"), "user the fox <end> assistant a lazy dog"

    def loss_of_the_answer(folder):
        return pytest.approx(stock_losses(folder, [text])[0][-5:].mean().item(), rel=1e-4)

    adapter = options.output
    assert (
        run(one_rank, options, lora=2).losses[1]
        == loss_of_the_answer(options.model)
        != loss_of_the_answer(adapter).expected
    )
    options = replace(options, model=adapter, output=tmp_path / "more", overwrite=True)
    assert "adapter of rank 2" in run(one_rank, options, lora=4)
    assert run(one_rank, options, steps=1).losses[1] == loss_of_the_answer(adapter)
    assert run(one_rank, options, lora=True, merge=True).losses[1] == loss_of_the_answer(adapter)
    assert not (options.output / "adapter_config.json").exists() and weights(options.output)
    assert loss_of_the_answer(options.output).expected == loss_of_the_answer(options.output / "adapter")


def test_an_adapters_options_and_the_optimizer_give_stock_pefts_step(one_rank, options):
    options.data[0].write_text(json.dumps({"text": TEXTS[1]}))
    options = replace(
        options, lora=2, lora_alpha=6, lora_target_modules=["q_proj", "down_proj"], optimizer="sgd", steps=1
    )
    assert "--lora-target-modules qproj: no such layer" in run(one_rank, options, lora_target_modules="qproj")
    run(one_rank, options)

    model = AutoModelForCausalLM.from_pretrained(options.model)
    torch.manual_seed(options.seed)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "down_proj"]))
    ids = torch.tensor([[WORDS.index(word) for word in (*TEXTS[1].split(), "<end>")]])
    model(ids, labels=ids).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), lr=options.lr).step()
    trained = load_file(options.output / "adapter_model.safetensors")
    torch.testing.assert_close(trained, peft.get_peft_model_state_dict(model), atol=1e-7, rtol=1e-4)

    assert "same --lora-dropout" in run(one_rank, options, lora_dropout=0.5, resume=True)
    assert "is for a new adapter" in run(one_rank, options, model=options.output, output=options.output / "more")
    run(one_rank, options, lora_dropout=0.5, overwrite=True)
    assert json.loads((options.output / "adapter_config.json").read_text())["lora_dropout"] == 0.5


def test_a_model_is_saved_in_the_dtypes_that_it_came_in(one_rank, options):
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model.model.norm.float()
    model.save_pretrained(options.model)
    run(one_rank, options)
    trained, came = weights(options.output / "checkpoint-2"), weights(options.model)
    assert {weight.dtype for weight in trained.values()} == {torch.float32}
    expected = {name: weight.to(came[name].dtype) for name, weight in trained.items()}
    torch.testing.assert_close(weights(options.output), expected, atol=0, rtol=0)
    assert AutoConfig.from_pretrained(options.output).dtype == torch.bfloat16
    run(one_rank, options, resume=True, save_dtype="fp32")
    torch.testing.assert_close(weights(options.output), trained, atol=0, rtol=0)


@pytest.mark.parametrize("fsdp", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_qlora_has_the_stock_quantized_models_loss_and_merges_into_the_original(pair, options, fsdp):
    pytest.importorskip("bitsandbytes")
    options.data[0].write_text(json.dumps({"text": TEXTS[1]}))
    optimizer = "adamw" if fsdp else "adamw_8bit"
    outcome = run(pair, options, load_in_4bit=True, lora=2, merge=True, fsdp=fsdp, optimizer=optimizer)
    in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(options.model, quantization_config=in_4_bits, device_map="cpu").train()
    ids = torch.tensor([[WORDS.index(word) for word in (*TEXTS[1].split(), "<end>")]])
    [unquantized] = stock_losses(options.model, TEXTS[1:2])
    assert outcome.losses[1] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-4) != unquantized.mean().item()
    assert outcome.losses[2] < outcome.losses[1]
    merged, beside = (stock_losses(folder, TEXTS[1:2]) for folder in (options.output, options.output / "adapter"))
    torch.testing.assert_close(merged, beside, atol=1e-4, rtol=1e-4)


def test_a_longer_context_is_trained_and_saved(pair, tmp_path, options):
    (tmp_path / "data.jsonl").write_text(json.dumps({"text": (text := " ".join(TEXTS[:4]))}))
    outcome = run(pair, options, seq_len=64, rope_scaling="yarn", rope_theta=500.0, lora=2)
    config = AutoConfig.from_pretrained(options.output)
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0, "original_max_position_embeddings": 16}
    assert config.max_position_embeddings == 64 and config.rope_parameters == rope
    assert AutoConfig.from_pretrained(options.output / "checkpoint-2").rope_parameters == rope
    assert AutoModelForCausalLM.from_pretrained(options.output).config.rope_parameters == rope
    scaled, plain = (stock_losses(options.model, [text], **how)[0].mean().item() for how in ({"config": config}, {}))
    assert outcome.losses[1] == pytest.approx(scaled, rel=1e-5) != plain


@pytest.mark.sweep
@pytest.mark.parametrize("lora", [None, 2])
def test_fsdp_resumes_after_sigterm_and_merges(ranks, tmp_path, options, lora):
    options = replace(options, steps=4, fsdp=True, lora=lora, merge=bool(lora), rope_theta=500.0)
    run(ranks, options, output=tmp_path / "whole")
    assert not run(ranks, options, attempt_with_sigterm_in_step_3).finished
    for _ in range(2):
        assert run(ranks, options, resume=True).finished
        torch.testing.assert_close(weights(options.output), weights(tmp_path / "whole"))
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(weights(options.output)[name], weights(options.model)[name])


def test_the_schedule_and_tensorboard(one_rank, options):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    words = (
        "--steps 5 --lr 0.01 --warmup 2 --schedule cosine --weight-decay 0.1 --report-to tensorboard --eval-share 0.2"
    )
    command = ["finetune", "--model", options.model, "--data", *options.data, "--output", options.output]
    command += ["--device", "cpu", "--backend", "openmp"]
    assert "--report-to" in one_rank.run(run_command, *command, "--report-to", "nowhere")[0]
    assert "held-out loss" in one_rank.run(run_command, *command, *words.split())[0]
    log = events.EventAccumulator(str(next(options.output.glob("runs/*")))).Reload()
    assert [event.value for event in log.Scalars("train/learning_rate")] == pytest.approx(
        [0, 0.005, 0.01, 0.0075, 0.0025]
    )
    assert [event.value for event in log.Scalars("eval/loss")] == pytest.approx(losses(options.output, "eval_loss.csv"))
    assert torch.load(options.output / "checkpoint-5" / "optimizer.pt")["param_groups"][0]["weight_decay"] == 0.1


def test_bad_data_is_reported_before_the_model_is_looked_for(pair, tmp_path):
    (tmp_path / "data.csv").write_text("id,body\n1,words\n")
    command = ["finetune", "--model", "./absent", "--data", str(tmp_path / "data.csv"), "--device", "cpu"]
    for printed in pair.run(run_command, *command, "--output", tmp_path / "out"):
        assert "data.csv: line 2: no column 'text'" in printed
    assert not (tmp_path / "out").exists()


def count_reads(options):
    """The first rank is slower than a heartbeat."""
    reads = []

    def open_bytes(path, stock=lines.open_bytes):
        reads.append(time.sleep(0.01))
        return stock(path)

    with mock.patch.object(lines, "open_bytes", open_bytes), mock.patch.object(world, "HEARTBEAT_SECONDS", 0.005):
        finetune(options)
        evaluate(EvaluateOptions(models=options.output, data=options.data, device="cpu", backend="openmp"))
    return len(reads)


def test_one_rank_reads_the_data(pair, options):
    first, second = pair.run(count_reads, replace(options, steps=1, no_checkpoints=True))
    assert first > second == 0


@pytest.mark.sweep
def test_sigterm_to_the_command_leaves_a_checkpoint(options, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)  # TRL's tests set it, and the bar shows that training has begun
    words = f"--model {options.model} --data {options.data[0]} --output {options.output} --seq-len 16 --device cpu"
    command = [sys.executable, "-m", "ringattn_nn", "finetune", *words.split(), "--nproc", "2", "--steps", "99999"]
    with subprocess.Popen(
        [*command, "--save-every", "99999"], stderr=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        try:
            shown = b""
            while b"tokens/s" not in shown:
                more = process.stderr.read1()
                assert more, shown
                shown += more
        finally:
            process.terminate()
        printed, _ = process.communicate()
    assert process.returncode == 128 + signal.SIGTERM and b"--resume goes on from" in printed
    assert len(list(options.output.glob("checkpoint-*/manifest.json"))) == 1
