"""TRL's trainers on rows that share their prompts, against stock TRL, and with a count of the tokens computed."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ringattn_nn.hf.prefixes.sharing import METRIC
from tests.hf.models import ONE_LAYER, relative_error
from tests.hf.trainers.runs import CHECKPOINTING, FSDP, MOE, WORDS, Run, assert_same, datasets, save_model, weights_of
from tests.hf.trainers.test_scripts import run_script
from tests.support.sweeps import only

EXAMPLE = Path(__file__).parents[3] / "examples" / "policy_gradient.py"
PROMPT_WORDS, MOST_ANSWER_WORDS = 40, 4


def long_prompts(kind, count):
    """The prompts differ in length, so that rows are padded. KTO has each prompt twice."""
    draw = random.Random(0)

    def text(words):
        return " " + " ".join(draw.choices(WORDS, k=words))

    def answer():
        return text(draw.randint(1, MOST_ANSWER_WORDS))

    prompts = [text(PROMPT_WORDS - draw.randint(0, 3)) for _ in range(count)]
    if kind == "KTO":
        rows = [{"prompt": prompts[row // 2], "completion": answer(), "label": row % 2 == 0} for row in range(count)]
    elif kind in ("GRPO", "RLOO"):
        rows = [{"prompt": prompt} for prompt in prompts]
    else:
        rows = [{"prompt": prompt, "chosen": answer(), "rejected": answer()} for prompt in prompts]
    return datasets.Dataset.from_list(rows)


def run_of(kind, arguments=None, model=None, **options):
    arguments = {"max_steps": 2, "gradient_accumulation_steps": 1} | (arguments or {})
    return Run(kind, arguments, model or {}, make_rows=long_prompts, **options)


RUNS = {
    "DPO": run_of("DPO", {CHECKPOINTING: True}, keywords={"ref_model": True}),
    "DPO, adapter off": run_of("DPO", lora={}),
    "DPO, router": run_of("DPO", {"router_aux_loss_coef": 0.5}, MOE),
    "DPO, window": run_of("DPO", model={"family": "mistral"}),
    "DPO, convolutions": run_of("DPO", model={"family": "lfm2", "layer_types": ["conv", "full_attention"]}),
    "KTO": run_of("KTO", streams=True),  # it would shuffle a Dataset
    "GRPO": run_of("GRPO", {"beta": 0.1}),
    "GRPO, one layer": run_of("GRPO", {"beta": 0.1}, ONE_LAYER),
    "RLOO": run_of("RLOO"),
    "ORPO": run_of("ORPO", {"remove_unused_columns": False}),
    "Reward": run_of("Reward"),
}


def assert_same_with_fewer_tokens(results, expected, **options):
    assert_same(results, expected, 2, **options)
    for result in results:
        assert result.tokens < 0.65 * expected.tokens, "two rows share nine tenths, in the policy and the reference"
        assert len(result.saved) == 2 and all(0.35 < share < 0.5 for share in result.saved), METRIC


@pytest.mark.parametrize("name", only(["DPO"], list(RUNS)))
def test_two_ranks_match_one_process(pair, tmp_path, name):
    run, where = RUNS[name], (save_model(tmp_path / "model", **RUNS[name].model), tmp_path / "out")
    assert_same_with_fewer_tokens(pair.run(run, *where, (2, 1)), run(*where))


@pytest.mark.parametrize(
    ("name", "wrapper"),
    only([("GRPO, one layer", "ddp")], [*((name, "ddp") for name in RUNS), ("DPO", "fsdp2"), ("GRPO", "fsdp2")]),
)
def test_two_groups_of_two_match_two_stock_processes(ranks, pair, tmp_path, name, wrapper):
    run, where = RUNS[name], (save_model(tmp_path / "model", **RUNS[name].model), tmp_path / "out")
    results = ranks.run(run, *where, (2, 1), **FSDP if wrapper == "fsdp2" else {})
    assert_same_with_fewer_tokens(results, pair.run(run, *where)[0], but=("total_flos",))


@pytest.mark.sweep
def test_a_router_in_slices(pair, tmp_path):
    run, where = RUNS["DPO, router"], (save_model(tmp_path / "model", **MOE), tmp_path / "out")
    assert_same_with_fewer_tokens(pair.run(replace(run, keywords={"mlp_slice": 8}), *where, (2, 1)), run(*where))


def test_trls_own_config_does_not_switch_the_graph_off(tmp_path, caplog):
    trainer = Run("GRPO").trainer(save_model(tmp_path), tmp_path, (1, 1), max_steps=1)
    with caplog.at_level("INFO", "ringattn_nn"):
        trainer.train()
    assert "decoding without a CUDA graph: the model is not on one CUDA device" in caplog.text


def test_the_policy_gradient_example_takes_stocks_steps(pair, tmp_path):
    source, prompts = save_model(tmp_path / "model"), [tmp_path / name for name in "ab"]
    for path, row in zip(prompts, long_prompts("GRPO", 2), strict=True):
        path.write_text(row["prompt"])
    arguments = [source, tmp_path / "out", *prompts, "--answers=4", "--answer-tokens=12", "--learning-rate=0.1"]
    pair.run(run_script, EXAMPLE.read_text(), list(map(str, arguments)))

    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    start, optimizer = weights_of(model), torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(0)
    for path in prompts:
        ids = tokenizer(path.read_text(), return_tensors="pt").input_ids
        rewards, sums, length = [], [], ids.shape[1]
        options = {"do_sample": True, "num_return_sequences": 4, "max_new_tokens": 12}
        for row in model.generate(ids, attention_mask=torch.ones_like(ids), **options):
            answer = row[length:].tolist()
            answer = answer[: [*answer, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1]
            logprobs = model(row[None]).logits[0, length - 1 :].log_softmax(-1)
            sums.append(logprobs[range(len(answer)), answer].sum())
            rewards.append(len(set(answer)) / 12)
        rewards = torch.tensor(rewards)
        ((rewards.mean() - rewards) * torch.stack(sums)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    ours = weights_of(AutoModelForCausalLM.from_pretrained(tmp_path / "out"))
    assert relative_error(ours - start, weights_of(model) - start) < 1e-4
