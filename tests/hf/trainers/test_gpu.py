"""TRL on one GPU. Needs no network. Run with -s for the figures."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PrinterCallback

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf.models import WIDE, relative_error
from tests.hf.trainers.runs import (
    CHECKPOINTING,
    FSDP,
    QLORA,
    WORDS,
    Run,
    assert_same,
    datasets,
    even_tokens,
    save_model,
    trl,
    weights_of,
)
from tests.support.ranks import RankPool, on_the_first_gpu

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


def peak_memory_and_logs(folder, rejected_tokens, **ours):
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
    if not ours:
        trainer = trl.DPOTrainer(model, reference, **options)
    else:
        trainer = hf.sequence_parallel(trl.DPOTrainer)(model, reference, **options, **ours)
    trainer.remove_callback(PrinterCallback)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    return torch.cuda.max_memory_allocated(), trainer.state.log_history[0]


def peaks(folder, rejected_tokens, *options):
    """Stock TRL's, and then ours with each set of options."""
    runs = [{}, *({"sp_config": ra.SPConfig(), **each} for each in options)]
    memory, logs = zip(*(peak_memory_and_logs(folder, rejected_tokens, **each) for each in runs), strict=True)
    print(f"\npeak GiB at {TOKENS} and {rejected_tokens} tokens, of stock and of {options}:")
    print(*(f"{each / 2**30:.6f}" for each in memory))
    for logged in logs:
        assert logged["num_tokens"] == TOKENS + rejected_tokens
        assert logged["logps/chosen"] == pytest.approx(logs[0]["logps/chosen"], rel=1e-3)
    return memory


def test_one_rank_takes_no_more_memory_than_stock_trl(tmp_path):
    stock, ours = peaks(save_model(tmp_path), TOKENS * 3 // 4, {})
    assert ours <= stock


def test_without_padding_it_takes_no_more_memory_either(tmp_path):
    """Stock then needs no mask."""
    stock, ours, sliced = peaks(save_model(tmp_path), TOKENS, {}, {"mlp_slice": TOKENS // 4})
    assert sliced < ours <= stock


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
def test_ranks_that_share_the_gpu_match_one_process(tmp_path, bf16):
    run = Run("DPO", keywords={"ref_model": True}, device=DEVICE)
    source = save_model(tmp_path / "model", **WIDE)
    with RankPool(2, DEVICE) as pool, ThreadPoolExecutor(1) as meanwhile:
        sharded = meanwhile.submit(pool.run, on_the_first_gpu, run, source, tmp_path / "ours", (2, 1), bf16=bf16)
        exact = run(source, tmp_path / "stock")
        stock = run(source, tmp_path / "stock", bf16=True) if bf16 else exact
        results = sharded.result()
    errors = [relative_error(each.update, exact.update) for each in (results[0], stock)]
    print("\nerror of the update against stock in fp32: ours {:.1e}, stock {:.1e}".format(*errors))
    if bf16:
        assert errors[0] <= 2 * errors[1] and results[0].widest <= -(-exact.widest // 2)
    else:
        assert_same(results, exact, 2, tolerance=1e-3)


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


@pytest.mark.parametrize("wrapper", [{}, FSDP], ids=["ddp", "fsdp2"])
def test_qlora_on_ranks_that_share_the_gpu(tmp_path, wrapper):
    pytest.importorskip("bitsandbytes")
    run, source = replace(QLORA, device=DEVICE), save_model(tmp_path / "model", **WIDE)
    with RankPool(2, DEVICE) as pool, ThreadPoolExecutor(1) as meanwhile:
        sharded = meanwhile.submit(pool.run, on_the_first_gpu, run, source, tmp_path / "ours", (2, 1), **wrapper)
        expected, results = run(source, tmp_path / "stock"), sharded.result()
    print(f"\nerror of the update against stock: {relative_error(results[0].update, expected.update):.1e}")
    assert_same(results, expected, 2, tolerance=1e-3, but=("total_flos",))


@pytest.mark.parametrize("lora", [None, {}], ids=["weights", "adapter"])
def test_grpo_samples_the_same_from_a_cuda_graph(tmp_path, monkeypatch, lora):
    """With TRL's autocast and checkpointing, and with weights that change between the rounds."""
    source, replay, replays, samples = save_model(tmp_path / "model", **WIDE), torch.cuda.CUDAGraph.replay, [], {}
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(is_off) or replay(graph))

    def reward(completion_ids, **_):
        samples.setdefault(is_off, []).extend(completion_ids)
        return even_tokens(completion_ids)

    for is_off in (False, True):
        run = Run(
            "GRPO", {"bf16": True, CHECKPOINTING: True}, keywords={"reward_funcs": reward}, lora=lora, device=DEVICE
        )
        torch.manual_seed(0)
        trainer = run.trainer(source, tmp_path / "out", (1, 1), max_completion_length=9, max_steps=2)
        trainer.model.generation_config.disable_compile = is_off
        trainer.train()
    assert samples[False] == samples[True] and set(replays) == {False}
