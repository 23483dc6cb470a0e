"""TRL on one GPU. Needs no network. Run with -s for the figures."""

import gc
import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PrinterCallback

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf.models import relative_error
from tests.hf.trainers.runs import CHECKPOINTING, WORDS, Run, assert_same, datasets, save_model, trl, weights_of
from tests.support.ranks import RankPool

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE, TOKENS = "cuda", 32768
# Llama 3.2 1B with 4 of its 16 layers
SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}


def peak_memory_and_logs(folder, rejected_tokens, config):
    """One step on one pair, with TRL's defaults: bf16, activation checkpointing and AdamW."""
    with torch.device(DEVICE):
        torch.manual_seed(0)
        model, reference = (AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE), dtype=torch.bfloat16) for _ in "ab")

    def text(count):
        return "".join(f" {WORDS[index]}" for index in torch.randint(len(WORDS), (count,)))

    pair = {"prompt": text(64), "chosen": text(TOKENS - 65), "rejected": text(rejected_tokens - 65)}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
    args = trl.DPOConfig(
        folder, max_length=TOKENS, per_device_train_batch_size=1, max_steps=1, logging_steps=1, **quiet
    )
    options = {"train_dataset": datasets.Dataset.from_list([pair]), "args": args}
    options["processing_class"] = AutoTokenizer.from_pretrained(folder)
    if config is None:
        trainer = trl.DPOTrainer(model, reference, **options)
    else:
        trainer = hf.sequence_parallel(trl.DPOTrainer)(model, reference, **options, sp_config=config)
    trainer.remove_callback(PrinterCallback)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    return torch.cuda.max_memory_allocated(), trainer.state.log_history[0]


@pytest.mark.parametrize("rejected_tokens", [TOKENS, TOKENS * 3 // 4], ids=["no padding", "padded"])
def test_one_rank_takes_no_more_memory_than_stock_trl(tmp_path, rejected_tokens):
    folder = save_model(tmp_path)
    stock, expected = peak_memory_and_logs(folder, rejected_tokens, None)
    ours, logged = peak_memory_and_logs(folder, rejected_tokens, ra.SPConfig())
    print(f"\npeak GiB at {TOKENS} and {rejected_tokens} tokens: stock {stock / 2**30:.3f}, ours {ours / 2**30:.3f}")
    assert logged["num_tokens"] == TOKENS + rejected_tokens
    assert logged["logps/chosen"] == pytest.approx(expected["logps/chosen"], rel=1e-3)
    assert ours <= stock


def on_the_first_gpu(run, *args, **arguments):
    os.environ["LOCAL_RANK"] = "0"  # each rank poses as a host of its own
    return run(*args, **arguments)


def test_ranks_that_share_the_gpu_match_one_process(tmp_path):
    run = Run("DPO", keywords={"ref_model": True}, device=DEVICE)
    where = save_model(tmp_path / "model", **WIDE), tmp_path / "out"
    with RankPool(2, DEVICE) as pool:
        in_fp32, in_bf16 = (pool.run(on_the_first_gpu, run, *where, (2, 1), bf16=flag) for flag in (False, True))
    exact, stock_in_bf16 = run(*where), run(*where, bf16=True)
    errors = [relative_error(each.update, exact.update) for each in (in_fp32[0], in_bf16[0], stock_in_bf16)]
    print("\nerror of the update: ours in fp32 {:.1e}, ours in bf16 {:.1e}, stock in bf16 {:.1e}".format(*errors))
    assert_same(in_fp32, exact, 2, tolerance=1e-3)
    assert errors[1] <= 2 * errors[2]


def masks_and_weights(source, folder):
    os.environ["LOCAL_RANK"] = "0"
    run = Run("GRPO", {"bf16": True, "beta": 0.1, CHECKPOINTING: True}, lora={"lora_dropout": 0.5}, device=DEVICE)
    trainer, masks = run.trainer(source, folder, (2, 1)), []
    start = weights_of(trainer.model)

    def record(module, args, output):
        if torch.is_grad_enabled() and not masks:
            masks.extend(map(str, (output == 0).flatten(0, 1)[args[0].flatten(0, 1).any(1)].tolist()))

    next(each for each in trainer.model.modules() if isinstance(each, torch.nn.Dropout)).register_forward_hook(record)
    trainer.train()
    return masks, weights_of(trainer.model) - start


def test_grpo_with_dropout_on_one_gpu(tmp_path):
    """The ranks sample and shuffle alike, or they would raise an error; their dropout is their own."""
    with RankPool(2, DEVICE) as pool:
        results = pool.run(masks_and_weights, save_model(tmp_path / "model", **WIDE), tmp_path / "out")
    (first_masks, first), (second_masks, second) = results
    assert len({*first_masks, *second_masks}) == len(first_masks) + len(second_masks) > 20
    assert torch.equal(first, second) and 0 < first.norm() < 10
