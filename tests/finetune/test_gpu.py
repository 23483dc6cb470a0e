"""The three jobs with their defaults, over NCCL on two ranks that share a GPU. Needs no network."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from ringattn_nn.finetune import EvaluateOptions, FinetuneOptions, GenerateOptions, evaluate, generate
from tests.finetune.test_runs import attempt, attempt_with_sigterm_in_step_3, weights
from tests.finetune.tiny import WORDS, sentence, stock_losses, word_tokenizer
from tests.hf.models import WIDE, make_model, relative_error
from tests.support.ranks import RankPool, on_the_first_gpu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE, SEQ_LEN = "cuda", 4096  # a layer's input is then large enough to be offloaded
TEXTS = [" ".join(sentence(first + number) for number in range(20 + 37 * first)) for first in range(8)]
# Ranks sum in another order than one process does, and bf16 keeps 8 bits.
LOSS_TOLERANCE = 2e-2


@pytest.fixture(scope="module")
def two():
    with RankPool(2, DEVICE) as pool:
        yield pool


@pytest.fixture(scope="module")
def one():
    with RankPool(1, DEVICE) as pool:
        yield pool


@pytest.fixture
def options(tmp_path):
    model, data = tmp_path / "model", tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    word_tokenizer(None).save_pretrained(model)
    make_model(**WIDE, vocab_size=len(WORDS), max_position_embeddings=SEQ_LEN).save_pretrained(model)
    return FinetuneOptions(model=model, data=data, output=tmp_path / "out", seq_len=SEQ_LEN, steps=6, lr=1e-3)


def run(pool, function, options, **changes):
    first, *others = pool.run(on_the_first_gpu, function, options, **changes)
    assert others == [first] * len(others)
    assert function is generate or not isinstance(first, str), first
    return first


def update(folder, start):
    after, before = weights(folder), weights(start)
    return torch.cat([(after[name].float() - before[name]).flatten() for name in before])


def test_a_stopped_run_resumes_and_matches_one_process(one, two, options, tmp_path):
    options = replace(options, save_every=2, eval_share=0.25)
    alone = run(one, attempt, options, output=tmp_path / "alone")
    assert alone.eval_losses[6] < 0.9 * alone.eval_losses[0]
    assert not run(two, attempt_with_sigterm_in_step_3, options, verify=True).finished
    resumed = run(two, attempt, options, resume=True)
    assert resumed.losses == pytest.approx(alone.losses, rel=LOSS_TOLERANCE)
    assert resumed.eval_losses == pytest.approx(alone.eval_losses, rel=LOSS_TOLERANCE)
    assert relative_error(*(update(folder, options.model) for folder in (options.output, tmp_path / "alone"))) < 0.1


@pytest.mark.parametrize("changes", [{}, {"lora": 4, "ring": 1, "ulysses": 2}], ids=["ring", "Ulysses with LoRA"])
def test_fsdp_and_the_memory_options_leave_the_losses_as_they_are(one, two, options, tmp_path, changes):
    plain = run(one, attempt, options, output=tmp_path / "plain", lora=changes.get("lora"))
    saving = {"fsdp": True, "keep_attention": True, "offload": True, "mlp_slice": 512}
    assert run(two, attempt, options, **saving, **changes).losses == pytest.approx(plain.losses, rel=LOSS_TOLERANCE)


def test_a_sharded_adapter_on_bf16_weights_resumes_and_is_merged(one, two, options, tmp_path):
    AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).save_pretrained(options.model)
    options = replace(options, lora=4, merge=True, lr=1e-2)
    alone = run(one, attempt, options, output=tmp_path / "alone")
    assert not run(two, attempt_with_sigterm_in_step_3, options, fsdp=True, verify=True).finished
    assert run(two, attempt, options, fsdp=True, resume=True).losses == pytest.approx(alone.losses, rel=LOSS_TOLERANCE)
    assert {weight.dtype for weight in weights(options.output).values()} == {torch.bfloat16}
    assert relative_error(*(update(folder, options.model) for folder in (options.output, tmp_path / "alone"))) < 0.1


@pytest.mark.parametrize("changes", [{"optimizer": "paged_adamw_8bit"}, {"fsdp": True}], ids=str)
def test_qlora_on_two_ranks_matches_one_process(one, two, options, tmp_path, changes):
    pytest.importorskip("bitsandbytes")
    options = replace(options, lora=4, load_in_4bit=True)
    alone = run(one, attempt, options, output=tmp_path / "alone")
    assert alone.losses[6] < alone.losses[1]
    assert run(two, attempt, options, **changes).losses == pytest.approx(alone.losses, rel=LOSS_TOLERANCE)


def test_evaluate_gives_the_stock_loss(two, options):
    (result,) = run(two, evaluate, EvaluateOptions(models=options.model, data=options.data))
    assert result.loss == pytest.approx(torch.cat(stock_losses(options.model, TEXTS)).mean().item(), rel=LOSS_TOLERANCE)


def test_generate_gives_the_stock_answer(two, options):
    """In fp32, since bf16 could turn a near tie."""
    ids = word_tokenizer()(TEXTS[1], return_tensors="pt")["input_ids"]
    tokens = AutoModelForCausalLM.from_pretrained(options.model).generate(ids, max_new_tokens=5, eos_token_id=0)
    expected = word_tokenizer().decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)
    asked = GenerateOptions(model=options.model, prompt=TEXTS[1], max_new_tokens=5, prefill_chunk=256, dtype="fp32")
    assert expected and run(two, generate, asked) == expected
