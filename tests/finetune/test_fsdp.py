"""`--fsdp` loads, merges and saves in shards, and gives what whole models give."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ringattn_nn.finetune import FinetuneOptions, finetune, fsdp
from ringattn_nn.finetune.trainer import RunTrainer
from tests.finetune.test_inference import write_adapter
from tests.finetune.test_models import CONFIGS
from tests.finetune.tiny import run_command, sentence, word_tokenizer, write_model
from tests.hf.models import ONE_LAYER
from tests.hf.tiny import tiny_model
from tests.support.ranks import RankPool
from tests.support.sweeps import only


def options_in(folder, model):
    (folder / "a.txt").write_text("\n".join(map(sentence, range(4))))
    return FinetuneOptions(
        model=model, data=folder / "a.txt", seq_len=24, steps=2, lr=0.1, optimizer="sgd", device="cpu", backend="openmp"
    )


def in_small_files(options):
    with mock.patch.object(fsdp, "SMALLEST_FILE", 1):
        return finetune(options).losses


def all_weights(folder):
    return {name: weight for file in folder.glob("*.safetensors") for name, weight in load_file(file).items()}


def check_same_as_whole(pool, folder, options, auto_class=AutoModelForCausalLM):
    whole, sharded = (
        pool.run(in_small_files, replace(options, output=folder / name, fsdp=name == "sharded"))[0]
        for name in ("whole", "sharded")
    )
    assert sharded == pytest.approx(whole, rel=1e-4)
    torch.testing.assert_close(all_weights(folder / "sharded"), all_weights(folder / "whole"), atol=1e-5, rtol=1e-4)
    for config in (folder / "whole").glob("config.json"):
        assert json.loads((folder / "sharded" / config.name).read_text()) == json.loads(config.read_text())
    _, loading = auto_class.from_pretrained(folder / "sharded", output_loading_info=True)
    assert not any(loading.values())


def test_an_adapter_on_tied_weights_is_continued_and_merged(pair, tmp_path):
    base = write_model(tmp_path / "base", tie_word_embeddings=True)
    weights = load_file(base / "model.safetensors")  # some published models store both
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, base / "model.safetensors")
    options = options_in(tmp_path, write_adapter(tmp_path / "adapter", base))
    check_same_as_whole(pair, tmp_path, replace(options, lora=True, merge=True))
    assert len(list((tmp_path / "sharded").glob("model-*.safetensors"))) > 1


def test_verify_checks_the_first_step_on_the_shards(pair, tmp_path):
    options = options_in(tmp_path, write_model(tmp_path / "base"))
    places = ["--model", options.model, "--data", *options.data, "--output", tmp_path / "out"]
    flags = "--fsdp --verify --steps 2 --seq-len 24 --no-checkpoints --device cpu --backend openmp"
    assert pair.run(run_command, "finetune", *places, *flags.split())[0].count("stock attention: match") == 1


@pytest.mark.sweep
@pytest.mark.parametrize("changes", [{"lora": 2, "verify": True}, {}], ids=["a new adapter", "all weights"])
def test_an_adapter_is_made_or_merged_in(pair, tmp_path, changes):
    base = write_model(tmp_path / "base")
    model = base if changes else write_adapter(tmp_path / "adapter", base)
    check_same_as_whole(pair, tmp_path, replace(options_in(tmp_path, model), **changes))


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt2", "qwen3_5_text"])
def test_weights_that_are_joined_or_renamed_as_they_load(pair, tmp_path, family):
    tiny_model(family).save_pretrained(base := tmp_path / "model")
    word_tokenizer().save_pretrained(base)
    check_same_as_whole(pair, tmp_path, options_in(tmp_path, base))


@pytest.mark.sweep
@pytest.mark.parametrize(("family", "lora"), [("gemma3", 2), ("gemma4", None), ("qwen3_vl", None)])
def test_a_multimodal_model(pair, tmp_path, family, lora):
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **CONFIGS[family]))
    model.save_pretrained(base := tmp_path / "model")
    word_tokenizer().save_pretrained(base)
    options = replace(options_in(tmp_path, base), lora=lora, merge=bool(lora), ring=1)
    check_same_as_whole(pair, tmp_path, options, AutoModelForImageTextToText)


@pytest.mark.sweep
def test_weights_in_torchs_own_format(pair, tmp_path):
    base = write_model(tmp_path / "base")
    torch.save(all_weights(base), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    check_same_as_whole(pair, tmp_path, options_in(tmp_path, base))


RESUMED = [
    {"lora": 1},  # the second rank's shards of it are empty
    {"lora": 1, "load_in_4bit": True},
    {"dtype": "bf16"},
    *({"optimizer": name} for name in ("sgd", "adagrad", "rmsprop")),
]


@pytest.mark.parametrize("changes", only(RESUMED[:1], RESUMED), ids=str)
def test_a_sharded_run_resumes_to_the_same_weights(pair, tmp_path, changes):
    base = write_model(tmp_path / "base", **ONE_LAYER)
    options = replace(options_in(tmp_path, base), fsdp=True, optimizer="adamw", lr=0.01)
    options = replace(options, schedule="constant", warmup=0, resume=True, **changes)
    for name, steps in (("whole", 4), ("resumed", 2), ("resumed", 4)):
        pair.run(finetune, replace(options, output=tmp_path / name, steps=steps))
    expected = all_weights(tmp_path / "whole")
    assert expected
    torch.testing.assert_close(all_weights(tmp_path / "resumed"), expected, atol=1e-7, rtol=1e-6)


class Loaded(Exception):
    pass


def bytes_added_by_loading(warm_up, options):
    def resident(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024

    finetune(warm_up)  # imports
    before = resident("VmRSS")
    with mock.patch.object(RunTrainer, "training_step", side_effect=Loaded), pytest.raises(Loaded):
        finetune(options)
    return resident("VmHWM") - before


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("dtype", "layers"), [(torch.float32, 16), (torch.bfloat16, 32)])
def test_a_model_of_1_gb_adds_under_half_of_its_fp32_size_to_each_of_4_ranks(tmp_path, dtype, layers):
    small = replace(options_in(tmp_path, write_model(tmp_path / "small")), fsdp=True, output=tmp_path / "out", steps=1)
    config = AutoModelForCausalLM.from_pretrained(small.model).config
    config.update({"hidden_size": 1024, "intermediate_size": 5120, "num_hidden_layers": layers})
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    config.save_pretrained(large := tmp_path / "large")
    word_tokenizer().save_pretrained(large)
    save_file({name: torch.ones(meta.shape, dtype=dtype) for name, meta in shapes.items()}, large / "model.safetensors")
    assert (large / "model.safetensors").stat().st_size > 1e9
    with RankPool(4) as fresh:
        added = fresh.run(bytes_added_by_loading, small, replace(small, model=large, overwrite=True))
    (large / "model.safetensors").unlink()
    in_fp32 = 4 * sum(meta.numel() for meta in shapes.values())
    print(f"{dtype}: {max(added) / in_fp32:.2f} of {in_fp32 / 1e9:.2f} GB")
    assert max(added) < in_fp32 / 2
