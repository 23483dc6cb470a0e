"""The options in the trainers, in `finetune`, in `plan --model` and in the benchmark."""

import json
import re
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig, TrainingArguments

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.bench import llama
from ringattn_nn.cli import main
from ringattn_nn.finetune import FinetuneOptions, finetune
from ringattn_nn.finetune.models import with_new_adapter
from ringattn_nn.hf.memory import offload, saving
from ringattn_nn.hf.memory.advice import count_parameters
from ringattn_nn.hf.trainers.trainer import CHECKPOINTING
from tests.finetune.tiny import sentence, write_model
from tests.hf.memory.steps import checkpointed, counting, offloading_on_the_cpu
from tests.hf.models import ONE_LAYER, make_model, tokens
from tests.hf.test_images import model_of
from tests.hf.tiny import tiny_model


def trainer(folder, model, arguments=(), **options):
    settings = {"max_steps": 1, "use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    rows = [{"input_ids": row, "labels": row} for row in tokens(8, 12)]
    args = TrainingArguments(str(folder), **settings, **dict(arguments))
    return hf.SPTrainer(model=model, args=args, train_dataset=rows, sp_config=ra.SPConfig(), **options)


def test_a_trainer_passes_the_options_on_and_keeps_those_of_enable(tmp_path):
    model = hf.enable(checkpointed(), ra.SPConfig(), offload=True)
    stored = mock.patch.object(offload, "Stored", wraps=offload.Stored)
    with offloading_on_the_cpu(), stored as made, counting() as counts:
        trainer(tmp_path, model, keep_attention=True).train()
    assert made.called and counts["compute", "forward"] == counts["compute", "backward"] == 2


def test_a_checkpointing_trainer_slices_the_norms(tmp_path, monkeypatch):
    name = next(name for name in CHECKPOINTING if name in TrainingArguments.__dataclass_fields__)
    monkeypatch.setattr(saving, "NORM_SLICE", 40)
    results = []
    for is_on in (False, True):
        model, gradients = make_model(), []
        norm = model.model.layers[0].input_layernorm
        norm.weight.register_hook(lambda gradient, gradients=gradients: gradients.append(gradient.clone()))
        trainer(tmp_path, model, {name: is_on}).train()
        assert ("forward" in vars(norm)) == is_on
        assert "forward" not in vars(hf.disable(model).model.norm)
        results.append(sum(gradients))
    torch.testing.assert_close(*results)


def test_a_trainer_gets_ligers_kernels_without_its_loss_and_still_slices(tmp_path, monkeypatch):
    pytest.importorskip("liger_kernel")
    with pytest.raises(ValueError, match="use_liger_kernel needs a GPU"):
        trainer(tmp_path, make_model(), {"use_liger_kernel": True})
    monkeypatch.setattr("ringattn_nn.hf.memory.liger.check_liger", lambda *_: None)
    with pytest.raises(ValueError, match="fused_linear_cross_entropy"):
        config = {"fused_linear_cross_entropy": True}
        trainer(tmp_path, make_model(), {"use_liger_kernel": True, "liger_kernel_config": config})
    sizes = []

    def apply_a_stand_in(model, config):
        assert config == {"rope": False, "fused_linear_cross_entropy": False, "cross_entropy": False}
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda hidden: sizes.append(hidden.shape[:2].numel()) or type(mlp).forward(mlp, hidden)

    monkeypatch.setattr("transformers.trainer.apply_liger_kernel", apply_a_stand_in)
    model, arguments = make_model(), {"use_liger_kernel": True, "liger_kernel_config": {"rope": False}}
    trainer(tmp_path, model, arguments, mlp_slice=7).train()
    assert max(sizes) == 7
    assert hf.disable(model).model.layers[0].mlp.forward.__name__ == "<lambda>"


def finetune_with_and_without(folder):
    def run(**changes):
        places = {"model": folder / "model", "data": folder / "data.jsonl", "output": folder / "out"}
        settings = {"seq_len": 16, "steps": 2, "lr": 0.01, "device": "cpu", "overwrite": True, "no_checkpoints": True}
        with counting() as counts:
            losses = finetune(FinetuneOptions(**places, **settings, ulysses=2, fsdp=True, **changes)).losses
        return losses, counts

    with offloading_on_the_cpu():
        assert run(keep_attention=True, offload=True) == run()
    too_large = mock.patch.object(hf.SPTrainer, "train", side_effect=torch.OutOfMemoryError)
    with too_large, pytest.raises(ValueError, match=r"in order: add --offload; add --mlp-slice 4096; drop --keep"):
        run(keep_attention=True)


def test_finetune_takes_the_options_and_says_which_to_switch_on(ranks, tmp_path):
    write_model(tmp_path / "model", max_position_embeddings=16, **ONE_LAYER)
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": sentence(each)}) + "\n" for each in range(12)))
    ranks.run(finetune_with_and_without, tmp_path)


@pytest.fixture
def plan(tmp_path, capsys):
    LlamaConfig(**llama.LLAMA_3_8B, num_hidden_layers=32).save_pretrained(tmp_path)

    def run(flags):
        assert main(["plan", "--model", str(tmp_path), "--gpu-memory", "79", *flags.split()]) == 0
        text = capsys.readouterr().out
        rows = re.findall(r"^ +([\d.]+) +([\d.]+)  (?:yes|no) +(.*?)(?:  <- given)?$", text, re.MULTILINE)
        return {options: (float(gpu), float(host)) for gpu, host, options in rows}, text.splitlines()[-1]

    return run


def test_plan_names_the_cheapest_options_that_fit(plan):
    assert plan("--seq-len 2048 --no-optimizer")[1].endswith("none are needed")
    assert plan("--seq-len 32768 --no-optimizer")[1].endswith(": --keep-attention")
    assert plan("--seq-len 32768")[1].startswith("Nothing fits")  # Adam's state alone is too large
    assert plan("--seq-len 262144 --ring 8 --fsdp")[1].endswith(": --keep-attention")
    rows, verdict = plan("--seq-len 500000 --no-optimizer --host-memory 160")
    assert verdict.endswith(": --offload --mlp-slice 4096")
    assert rows["--offload --mlp-slice 4096"][1] == pytest.approx(33 * 500_000 * 4096 * 2 / 2**30, abs=0.1)
    on_a_ring, _ = plan("--seq-len 1000000 --ring 2 --no-optimizer")  # in groups of heads, which save no KV block
    assert [host for _, host in on_a_ring.values()] == [host for _, host in rows.values()]
    assert plan("--seq-len 500000 --no-optimizer --host-memory 100")[1].startswith("Nothing fits")


def test_plan_counts_the_memory_of_loading(plan):
    job = "--seq-len 2048 --ring 8 --gpu-memory 999 --host-memory 20"
    assert plan(job)[1].startswith("Loading takes 29.9 GiB")  # 8.03B weights in fp32
    assert plan(f"{job} --fsdp")[1].endswith("none are needed") and plan(f"{job} --lora")[1].endswith("none are needed")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "llava", "qwen3_vl"])
def test_plan_counts_the_weights_that_finetune_would_have(kind):
    model = tiny_model(kind) if kind in ("llama", "gpt2") else model_of(kind)
    counted, frozen = count_parameters(model.config, 4), model.num_parameters()
    assert counted == (
        frozen,
        with_new_adapter(model, 4, FinetuneOptions(model="", data="a")).num_parameters(only_trainable=True),
    )


def test_plan_takes_an_adapter_for_its_base(plan, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path)}))
    assert plan(f"--seq-len 2048 --model {adapter}") == plan("--seq-len 2048")


@pytest.mark.parametrize("flags", ["--offload", "--lora 8", "--model . --heads 4"])
def test_plan_refuses_what_it_would_ignore(flags, tmp_path, capsys, monkeypatch):
    LlamaConfig().save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(["plan", "--seq-len", "64", *flags.split()]) == 1
    assert "--model" in capsys.readouterr().err


@pytest.mark.parametrize("suite", llama.SUITES)
def test_the_benchmarks_run_on_a_toy(suite):
    bench = llama.Bench(llama.TOY, torch.device("cpu"), 1, 32, 3)
    plain = bench.ours(32, llama.Choices())
    with offloading_on_the_cpu():
        rows = list(llama.SUITES[suite](bench))
    assert rows
    for row in rows:
        assert (row["loss"], row["gradient_norm"]) == pytest.approx((plain["loss"], plain["gradient_norm"]), rel=1e-2)
        assert (row["pinned_gib"] > 0) == ("--offload" in row["options"])
