"""What `--model` may name, and how its context is lengthened."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ringattn_nn.finetune import FinetuneOptions, finetune
from ringattn_nn.finetune.models import Pretrained
from ringattn_nn.finetune.options import ModelOptions
from ringattn_nn.finetune.rope import lengthen
from tests.finetune.tiny import WORDS, sentence, stock_losses, word_tokenizer
from tests.hf.models import SHAPE
from tests.hf.tiny import tiny_model

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA_4 = SHAPE | {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 4,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": SHAPE["vocab_size"],
    "hidden_size_per_layer_input": 4,
    "pad_token_id": 1,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
CONFIGS = {
    "gemma4_text": GEMMA_4,
    "gemma4": {"text_config": GEMMA_4, "vision_config": VISION | {"head_dim": 8, "num_key_value_heads": 2}},
    "gemma3": {"text_config": SHAPE | {"sliding_window": 4}, "vision_config": VISION},
    "mistral3": {"text_config": SHAPE | {"model_type": "mistral"}, "vision_config": VISION | {"head_dim": 8}},
    "qwen3_vl": {
        "text_config": SHAPE | {"rope_parameters": MROPE},
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
        | {"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    },
}
QUICK = [("gemma4_text", None), ("mistral3", 2), ("qwen3_vl", None)]
CASES = [
    pytest.param(family, lora, marks=() if (family, lora) in QUICK else pytest.mark.sweep)
    for family in CONFIGS
    for lora in (None, 2)
]


def call(options):
    return finetune(options)


@pytest.mark.parametrize(("family", "lora"), CASES)
def test_the_language_model_trains_and_the_towers_stay(pair, tmp_path, family, lora):
    torch.manual_seed(0)
    auto_class = AutoModelForCausalLM if family.endswith("_text") else AutoModelForImageTextToText
    model = auto_class.from_config(AutoConfig.for_model(family, **CONFIGS[family])).eval()
    model.save_pretrained(base := tmp_path / "model")
    word_tokenizer().save_pretrained(base)
    (base / "preprocessor_config.json").write_text("{}")
    (tmp_path / "a.txt").write_text("\n".join(texts := [sentence(1), sentence(2)]))
    options = FinetuneOptions(
        model=base, data=tmp_path / "a.txt", output=tmp_path / "out", device="cpu", backend="openmp"
    )
    options = replace(options, seq_len=32, steps=2, lr=0.001, lora=lora, merge=bool(lora), no_checkpoints=True)
    if lora is None:  # two micro-batches of unequal token counts, which Qwen3-VL ignores in transformers 5.16
        options = replace(options, seq_len=20, accumulate=2)
    outcome = pair.run(call, options)[0]

    documents = [torch.tensor([[WORDS.index(word) for word in (*text.split(), "<end>")]]) for text in texts]
    summed = sum(model(input_ids=ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in documents)
    assert outcome.losses[1] == pytest.approx(summed / sum(ids.shape[1] - 1 for ids in documents), rel=1e-4)
    assert outcome.losses[2] < outcome.losses[1]
    before, after = (load_file(folder / "model.safetensors") for folder in (base, options.output))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and not [name for name in changed if "vis" in name or "projector" in name]
    assert (options.output / "preprocessor_config.json").exists() != family.endswith("_text")


@pytest.mark.sweep
@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize(
    "family", ["qwen3_5_text", "lfm2", "qwen3_moe", "deepseek_v3", "llama4_text", "gpt_oss", "gpt2", "qwen4_text"]
)
def test_hybrids_and_mixtures_of_experts_train(pair, tmp_path, family, lora):
    tiny_model(family).save_pretrained(base := tmp_path / "model")
    word_tokenizer().save_pretrained(base)
    (data := tmp_path / "a.txt").write_text("\n".join(texts := [sentence(1), sentence(2)]))
    options = FinetuneOptions(model=base, data=data, eval_data=data, output=tmp_path / "out", device="cpu")
    outcome = pair.run(call, replace(options, seq_len=32, steps=2, lr=0.001, lora=lora, backend="openmp"))[0]
    for step, folder in ((0, base), (2, options.output)):
        assert outcome.eval_losses[step] == pytest.approx(
            torch.cat(stock_losses(folder, texts)).mean().item(), rel=1e-4
        )
    assert outcome.eval_losses[2] < outcome.eval_losses[0]


@pytest.mark.sweep
def test_a_model_with_no_attention_trains(pair, tmp_path):
    test_hybrids_and_mixtures_of_experts_train(pair, tmp_path, "mamba", None)


def test_no_kernel_is_fetched_from_the_hub(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    assert not Pretrained.find(tmp_path, ModelOptions()).load_base(torch.float32).train().use_kernels


def rope_after(config, tokens, **options):
    lengthen(config, ModelOptions(**options), tokens)
    return config.get_text_config().rope_parameters, config.get_text_config().max_position_embeddings


@pytest.mark.parametrize("scaling", ["linear", "yarn"])
def test_a_second_scaling_counts_from_the_original_context(scaling):
    config = AutoConfig.for_model("llama", max_position_embeddings=100)
    assert rope_after(config, 50, rope_scaling=scaling, rope_factor=2)[1] == 200
    rope, context = rope_after(config, 800, rope_scaling=scaling)
    assert (rope["rope_type"], rope["factor"], context) == (scaling, 8, 800)


def test_only_layers_that_see_everything_are_changed():
    config = AutoConfig.for_model("gemma3", text_config={"max_position_embeddings": 100})
    window = dict(config.text_config.rope_parameters["sliding_attention"])
    rope, context = rope_after(config, 400, rope_theta=5e6)
    assert (rope["full_attention"]["rope_theta"], rope["sliding_attention"], context) == (5e6, window, 400)


def test_a_scaling_that_would_spoil_the_model_is_refused():
    with pytest.raises(ValueError, match="opt has none"):
        rope_after(AutoConfig.for_model("opt"), 9999, rope_scaling="yarn")
    config = AutoConfig.for_model("llama", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(ValueError, match="would undo the linear scaling"):
        rope_after(config, 9999, rope_scaling="yarn")
