"""TRL's trainers on groups, against stock TRL."""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch

from ringattn_nn import hf
from ringattn_nn.hf.trainers.replicas import Replicas
from ringattn_nn.hf.trainers.rollouts import count_generations_by_replica
from tests.hf import test_images
from tests.hf.models import ONE_LAYER, relative_error
from tests.hf.tiny import QWEN4
from tests.hf.trainers.runs import CHECKPOINTING, FSDP, MOE, Run, assert_same, save_model, trl
from tests.support.ranks import config_of
from tests.support.sweeps import only

sweep = pytest.mark.sweep
PRECOMPUTE = {"precompute_ref_log_probs": True}
ROUTER = {"router_aux_loss_coef": 0.5}
INDEXED = QWEN4 | {"family": "qwen4_text", "layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 4}
INDEXED |= {"indexer_n_heads": 32, "linear_key_head_dim": 4, "linear_value_head_dim": 4}  # no two scores are equal
PACKING = {"packing": True, "max_length": 80}
DPO_LOSSES = [
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired"),
    *("apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"),
]


def squared_loss(outputs, labels, num_items_in_batch):
    picked = outputs.logits[:, :-1].gather(2, labels[:, 1:, None].clamp(min=0))[..., 0]
    return (picked - 1)[labels[:, 1:] != -100].square().sum() / (num_items_in_batch or 50)


def fixed_completions(prompts, trainer):
    """Two for each prompt. Ranks other than a group's first get them wrong, as from a server that samples."""
    prompt_ids = trainer.processing_class(prompts).input_ids
    error = trainer.sp_config.rank if hasattr(trainer, "sp_config") else 0
    completions = [[*ids[error : 2 + row % 2], 4 + (ids[0] + row % 2) % 50, 1] for row, ids in enumerate(prompt_ids)]
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}


def own_sampling(prompts, trainer):
    batch = trainer.processing_class(prompts, padding=True, padding_side="left", return_tensors="pt")
    generate = partial(hf.generate, trainer.model) if isinstance(trainer, hf.SPTrainer) else trainer.model.generate
    options = {"do_sample": True, "min_new_tokens": 4, "max_new_tokens": 4, "use_cache": True}
    completions = generate(batch.input_ids, attention_mask=batch.attention_mask, **options)[:, -4:].tolist()
    return {"prompt_ids": trainer.processing_class(prompts).input_ids, "completion_ids": completions, "logprobs": None}


class FocalSFT(trl.SFTTrainer):
    """A user's own loss, with a term that does not pass through the model."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        scores = model(**inputs, fused_lm_head=True, score_ids=inputs["input_ids"][..., None] // 2)
        focal = -((1 - scores.log_probs.exp()) ** 2 * scores.log_probs + 0.1 * scores.score_log_probs[..., 0]).sum()
        decay = self.model.model.norm.weight.square().mean()
        return focal / (num_items_in_batch or 50) * self.accelerator.num_processes + decay


class TrlFirst(trl.SFTTrainer, hf.SPTrainer):
    pass


RUNS = {
    "SFT": Run("SFT"),
    "SFT, packed chats, assistant only, LoRA": Run(
        "SFT", PACKING | {"assistant_only_loss": True, CHECKPOINTING: True}, data="chats", lora={}
    ),
    "SFT, padding-free, dft": Run("SFT", {"padding_free": True, "max_length": None, "loss_type": "dft"}),
    "SFT, wrapped": Run("SFT", {"packing": True, "packing_strategy": "wrapped", "max_length": 22}),
    "SFT, streamed": Run("SFT", streams=True),
    "SFT, convolutions": Run("SFT", {}, {"family": "lfm2", "layer_types": ["conv", "full_attention"]}),
    "SFT, an indexer": Run("SFT", {CHECKPOINTING: True}, INDEXED),
    "DPO, an indexer, LoRA": Run("DPO", {}, INDEXED, lora={}),
    "GRPO, an indexer": Run("GRPO", {}, INDEXED),
    "SFT, smoothing": Run("SFT", {"label_smoothing_factor": 0.1}),
    "SFT, compute_loss_func": Run("SFT", keywords={"compute_loss_func": squared_loss}),
    "SFT, own token count": Run("SFT", {"average_tokens_across_devices": False}),
    "SFT, router": Run("SFT", ROUTER, MOE),
    "SFT, packed, router": Run("SFT", ROUTER | PACKING, MOE, data="chats"),
    "SFT, a subclass": Run("SFT", stock_class=FocalSFT),
    "class T(SFTTrainer, SPTrainer)": Run("SFT", ROUTER, MOE, parallel_class=TrlFirst),
    "DPO": Run("DPO"),
    "DPO, a given reference": Run("DPO", {CHECKPOINTING: True}, keywords={"ref_model": True}),
    "DPO, precomputed": Run("DPO", PRECOMPUTE),
    "DPO, adapter off": Run("DPO", lora={}),
    "DPO, every loss": Run("DPO", {"loss_type": DPO_LOSSES, "label_smoothing": 0.1, "ld_alpha": 0.5}),
    "DPO, weighted, synced": Run("DPO", {"use_weighting": True, "sync_ref_model": True, "ref_model_sync_steps": 1}),
    "DPO, router": Run("DPO", ROUTER, MOE),
    "KTO": Run("KTO"),
    "KTO, precomputed": Run("KTO", PRECOMPUTE, keywords={"ref_model": True}),
    "KTO, adapter off": Run("KTO", {"loss_type": "apo_zero_unpaired"}, lora={}),
    "Reward": Run("Reward", {"center_rewards_coefficient": 0.1}),
    "Reward, LoRA": Run("Reward", lora={}),
    "GRPO": Run("GRPO", {"beta": 0.1, "temperature": 0.8, "log_completions": True}),
    "GRPO, off-policy, LoRA": Run(
        "GRPO", {"beta": 0.1, "num_iterations": 2, "top_entropy_quantile": 0.5, CHECKPOINTING: True}, lora={}
    ),
    "GRPO, per sequence": Run(
        "GRPO", {"loss_type": "grpo", "importance_sampling_level": "sequence", "scale_rewards": "batch"}
    ),
    "GRPO, own sampling": Run("GRPO", keywords={"rollout_func": own_sampling}),
    "GRPO, streamed": Run("GRPO", streams=True),
    "RLOO": Run("RLOO"),
    "Distillation": Run("Distillation", keywords={"teacher_model": True}),
}
# Runs that TRL itself computes alike in one process and in two. KTO's KL term pairs rows within a process, GRPO samples
# with a seed per process and sorts each process's completions into micro-batches.
ALIKE = {
    "SFT": Run("SFT", PACKING | {"assistant_only_loss": True, "padding_free": True}, data="chats"),
    "DPO": Run("DPO"),
    "KTO": Run("KTO", {"loss_type": "apo_zero_unpaired"}),
    "Reward": Run("Reward"),
    "GRPO": Run("GRPO", {"beta": 0.1, "gradient_accumulation_steps": 1}, keywords={"rollout_func": fixed_completions}),
}
# Both are means of each process's own figure, which depends on its padding or its number of targets.
BY_PROCESS = {"SFT": ("total_flos", "eval_loss")}


@pytest.fixture
def paths(request, tmp_path):
    depth = {} if request.node.get_closest_marker("sweep") else ONE_LAYER
    return lambda run: (save_model(tmp_path / "model", **depth | run.model), tmp_path / "out")


@pytest.mark.parametrize("name", only(["SFT"], list(ALIKE)))
def test_two_groups_of_two_match_one_process(ranks, paths, name):
    run = ALIKE[name]
    where = paths(run)
    assert_same(ranks.run(run, *where, (2, 1)), run(*where), 2, but=BY_PROCESS.get(name, ("total_flos",)))


@pytest.mark.parametrize("name", only(["DPO", "KTO", "Reward"], list(RUNS)))
def test_two_ranks_match_one_process(pair, paths, name):
    run = RUNS[name]
    where = paths(run)
    assert_same(pair.run(run, *where, (2, 1)), run(*where), 2)


@sweep
@pytest.mark.parametrize("name", [name for name in RUNS if "precomputed" not in name])
def test_two_groups_of_two_match_two_stock_processes(ranks, pair, paths, name):
    """Everything that is logged, also what depends on how a batch is cut, and the very samples of GRPO."""
    # Its 9 rows leave a round of evaluation short, and there stock processes count some twice.
    run = replace(RUNS[name], evaluates=False) if name == "SFT, wrapped" else RUNS[name]
    where = paths(run)
    stock = partial(run, ddp_find_unused_parameters=True) if "indexer" in name else run  # that gets no gradient
    assert_same(ranks.run(run, *where, (2, 1)), pair.run(stock, *where)[0], 2)


@sweep
@pytest.mark.parametrize("kind", ["ORPO", "CPO"])
def test_metrics_that_average_over_padding_match_two_stock_processes(ranks, pair, paths, kind):
    run = Run(kind, {"remove_unused_columns": False}, data="DPO")
    where = paths(run)
    assert_same(ranks.run(run, *where, (2, 1)), pair.run(run, *where)[0], 2)


@sweep
@pytest.mark.parametrize("name", ["SFT", "DPO", "Reward", "GRPO"])
def test_a_hybrid_group_matches_one_process(ranks, paths, name):
    run = RUNS[name]
    where = paths(run)
    assert_same(ranks.run(run, *where, (2, 2)), run(*where), 4)


@sweep
@pytest.mark.parametrize("wrapper", [{}, FSDP], ids=["ddp", "fsdp2"])
@pytest.mark.parametrize("name", ["DPO, precomputed", "KTO, precomputed"])
def test_replicas_precompute_the_reference(ranks, pair, paths, name, wrapper):
    """Stock TRL cannot do that for a dataset in memory on two processes, so it scores the reference at each step."""
    run = RUNS[name]
    where = paths(run)
    expected = pair.run(run, *where, precompute_ref_log_probs=False)[0]
    assert_same(ranks.run(run, *where, (2, 1), **wrapper), expected, 2)


@sweep
@pytest.mark.parametrize(
    "name",
    [
        *("SFT", "SFT, packed chats, assistant only, LoRA", "SFT, smoothing", "SFT, router", "DPO", "DPO, adapter off"),
        *("KTO", "Reward", "GRPO", "GRPO, off-policy, LoRA"),
    ],
)
def test_fsdp2_matches_stock_ddp(ranks, pair, paths, name):
    run = RUNS[name]
    where = paths(run)
    assert_same(ranks.run(run, *where, (2, 1), **FSDP), pair.run(run, *where)[0], 2, but=("total_flos",))


@sweep
@pytest.mark.parametrize("wrapper", [{}, FSDP], ids=["ddp", "fsdp2"])
@pytest.mark.parametrize("name", ["SFT, packed chats, assistant only, LoRA", "DPO"])
def test_bf16(ranks, pair, paths, name, wrapper):
    run = RUNS[name]
    where = paths(run)
    expected = pair.run(run, *where, bf16=True)[0]
    results = ranks.run(run, *where, (2, 1), bf16=True, **wrapper)
    for result in results:
        assert relative_error(result.update, expected.update) < 0.1
        assert result.logs[0]["loss"] == pytest.approx(expected.logs[0]["loss"], rel=2e-2)


@sweep
@pytest.mark.parametrize("wrapper", [{}, FSDP], ids=["ddp", "fsdp2"])
@pytest.mark.parametrize("name", ALIKE)
def test_resume_with_dropout_is_exact(ranks, paths, name, wrapper):
    noisy = {} if name == "SFT" else {"disable_dropout": False}
    run = Run(name, noisy | wrapper, lora={"lora_dropout": 0.3}, evaluates=False)
    source, folder = paths(run)
    straight = ranks.run(run, source, folder, (2, 1), save_strategy="steps", save_steps=1)
    resumed = ranks.run(run, source, folder / "again", (2, 1), str(folder / "checkpoint-1"))
    for result, expected in zip(resumed, straight, strict=True):
        assert relative_error(result.update, expected.update) < 1e-6
        assert [entry["loss"] for entry in result.logs[:3]] == [entry["loss"] for entry in expected.logs[:3]]


def with_images(kind, rows):
    batch = test_images.batch_of(kind)
    batch.pop("labels", None)
    return batch | {"completion_mask": (torch.arange(21) > 16).long().expand(2, -1)}


@sweep
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "gemma3"])
def test_dpo_with_images(pair, paths, kind):
    run = Run("DPO", keywords={"data_collator": partial(with_images, kind)})
    source, folder = paths(run)
    test_images.model_of(kind).save_pretrained(source)
    assert_same(pair.run(run, source, folder, (2, 1)), run(source, folder), 2)


def random_reward(completions, **_):
    return [os.urandom(1)[0] / 256 for _ in completions]


def completions_and_table(source, folder):
    trainer = Run("GRPO", keywords={"reward_funcs": random_reward}).trainer(source, folder, (2, 1), max_steps=1)
    seen, stock = [], trainer._compute_loss
    trainer._compute_loss = lambda model, inputs: (
        seen.append([inputs[name].tolist() for name in ("prompt_ids", "completion_ids", "advantages")])
        or stock(model, inputs)
    )
    trainer.train()
    return seen, list(trainer._logs["prompt"]), trainer.args.generation_batch_size


def test_a_group_shares_its_samples_and_rewards(ranks, paths):
    results = ranks.run(completions_and_table, *paths(RUNS["GRPO"]))
    assert results[0] == results[1] and results[2] == results[3]
    assert results[0][0] != results[2][0]
    _, logged_prompts, generation_batch_size = results[0]
    assert generation_batch_size == len(logged_prompts) == 8 and len(set(logged_prompts)) == 4


def too_few_completions(source, folder):
    with pytest.raises(ValueError, match=r"num_generations \(8\) must divide the 4 completions"):
        Run("GRPO", {"num_generations": 8, "gradient_accumulation_steps": 1}).trainer(source, folder, (2, 1))


def test_generations_that_only_ranks_could_fill_are_refused(ranks, paths):
    ranks.run(too_few_completions, *paths(RUNS["GRPO"]))


def generation_sizes(folder):
    """Two groups of two rows, with two accumulation steps."""
    on_cpu = {"use_cpu": True, "bf16": False, "report_to": "none"}

    def sizes(cleared=None, **given):
        args = trl.GRPOConfig(folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, **on_cpu | given)
        if cleared:
            setattr(args, cleared, None)
        for _ in range(2):  # a second trainer may get the same config
            count_generations_by_replica(args, Replicas(config_of(2)))
        return args.generation_batch_size, args.steps_per_generation

    assert sizes() == (8, 2)
    assert sizes("steps_per_generation", generation_batch_size=16) == (16, 4)
    assert sizes("generation_batch_size", steps_per_generation=4) == (16, 4)
    for given in ({"generation_batch_size": 32}, {"steps_per_generation": 4}):
        with pytest.raises(ValueError, match=r"generation_batch_size \(32\) and steps_per_generation \(4\) cannot"):
            sizes(**given)


def test_a_given_generation_size_is_honoured_or_refused(ranks, tmp_path):
    ranks.run(generation_sizes, str(tmp_path))


def test_continuous_batching_is_refused_by_name(paths):
    run = Run("GRPO", {"use_transformers_continuous_batching": True})
    with pytest.raises(ValueError, match="use_transformers_continuous_batching"):
        run.trainer(*paths(run), (1, 1))


def test_an_asynchronous_trainer_is_refused_by_name():
    with pytest.raises(ValueError, match="AsyncGRPOTrainer"):
        hf.sequence_parallel(trl.AsyncGRPOTrainer)
