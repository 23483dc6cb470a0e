"""DeepSpeed ZeRO on the real library, against stock TRL and the stock Trainer without it. Run by `make frameworks`."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from ringattn_nn import hf
from ringattn_nn.hf.trainers.outputs import Shard
from tests.hf.models import WIDE, make_model, relative_error, tokens
from tests.hf.trainers.runs import CHECKPOINTING, MOE, Run, assert_same, peft, save_model, trl, weights_of
from tests.hf.trainers.test_step_check import stops
from tests.hf.trainers.test_trainer import make_trainer
from tests.hf.trainers.test_trl import ALIKE
from tests.support.ranks import RankPool, config_of, on_the_first_gpu

pytestmark = [pytest.mark.sweep, pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")]
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
# A tiny model would stay gathered. With these, a weight is there only inside its module's call, as a large model's is.
AS_IF_LARGE = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0, "stage3_max_live_parameters": 0}


@pytest.fixture(scope="module")
def ranks():
    """DeepSpeed changes a process for good."""
    with RankPool(4) as pool:
        yield pool


@pytest.fixture(scope="module")
def pair():
    with RankPool(2) as pool:
        yield pool


def zero(stage, **options):
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    small = {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000, "stage3_param_persistence_threshold": 600}
    zero_optimization = {"stage": stage, **small, **options}
    return dict.fromkeys(automatic, "auto") | {
        "zero_optimization": zero_optimization,
        "zero_force_ds_cpu_optimizer": False,
    }


def with_deepspeed(function, *args, **arguments):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled, and gloo does as well
    deepspeed.init_distributed()  # as accelerate does on GPUs alone
    try:
        with mock.patch.dict(os.environ):
            return function(*args, **arguments)
    finally:
        unset_hf_deepspeed_config()


class Subclass(trl.SFTTrainer):
    """Its step is checked against an unsharded one."""


JOBS = {
    "SFT, stage 1": (Run("SFT"), zero(1)),
    "SFT, stage 2, offload": (ALIKE["SFT"], zero(2, **OFFLOAD)),
    "SFT, stage 3, offload": (Run("SFT", {CHECKPOINTING: True}), zero(3, **OFFLOAD)),
    "a subclass, stage 2": (Run("SFT", stock_class=Subclass), zero(2)),
    "a subclass, stage 3": (Run("SFT", stock_class=Subclass), zero(3, **AS_IF_LARGE)),
    "DPO, stage 3": (Run("DPO"), zero(3, **AS_IF_LARGE)),
}


@pytest.mark.parametrize("name", JOBS)
def test_two_groups_match_one_process(ranks, tmp_path, name):
    (run, settings), where = JOBS[name], (save_model(tmp_path / "model"), tmp_path / "out")
    results = ranks.run(with_deepspeed, run, *where, (2, 1), deepspeed=settings)
    assert_same(results, run(*where), 2, but=("total_flos", "eval_loss"))


def test_grpo_samples_and_trains_as_one_process(pair, tmp_path):
    run, where = Run("GRPO", {"beta": 0.1}), (save_model(tmp_path / "model"), tmp_path / "out")
    results = pair.run(with_deepspeed, run, *where, (2, 1), deepspeed=zero(3, **AS_IF_LARGE))
    assert_same(results, run(*where), 2, but=("total_flos",))


def generate_from_prompts_of_two_lengths(changes, options):
    import deepspeed

    stock, model = make_model(**changes).eval(), hf.enable(make_model(**changes).eval(), config_of(2), **options)
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero(3, **AS_IF_LARGE)["zero_optimization"]}
    deepspeed.initialize(model=model, config=settings)
    ids, options = tokens(1, 1 if torch.distributed.get_rank() < 2 else 9), {"max_new_tokens": 3, "min_new_tokens": 3}
    assert torch.equal(hf.generate(model, ids, prefill_chunk_size=3, **options), stock.generate(ids, **options))


@pytest.mark.parametrize(("changes", "options"), [({}, {}), (MOE, {"mlp_slice": 1})])
def test_groups_whose_prompts_take_different_numbers_of_passes(ranks, changes, options):
    ranks.run(with_deepspeed, generate_from_prompts_of_two_lengths, changes, options)


def train(folder, degrees, resume=None, **arguments):
    trainer = make_trainer(folder, degrees and config_of(*degrees), 4, **arguments)
    trainer.train(resume)
    return weights_of(trainer.model)


@pytest.mark.parametrize("stage", [2, 3])
def test_trainer_resumes_from_deepspeeds_checkpoint(pair, tmp_path, stage):
    start, expected = weights_of(make_model(tie_word_embeddings=True)), train(tmp_path / "stock", None)
    sharded = partial(pair.run, with_deepspeed, train, deepspeed=zero(stage, **AS_IF_LARGE))
    straight = sharded(tmp_path / "first", (2, 1), save_strategy="steps", save_steps=1)
    resumed = sharded(tmp_path / "second", (2, 1), str(tmp_path / "first" / "checkpoint-1"))
    assert relative_error(straight[0] - start, expected - start) < 1e-4
    assert torch.equal(resumed[0], straight[0])


def train_in_pieces(folder, degrees, kind, **arguments):
    model = make_model()
    if kind == "a hook on the head":
        model.lm_head.register_forward_hook(lambda _, args, logits: logits / 2)
    if kind == "an adapter on the head":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False))
    extra = {"mlp_slice": 3} if kind == "mlp_slice" and degrees else {}
    start = weights_of(model)
    return train(folder, degrees, model=model, extra=extra, **arguments) - start


@pytest.mark.parametrize("kind", ["mlp_slice", "an adapter on the head", "a hook on the head"])
def test_ranks_whose_batches_make_different_numbers_of_pieces(ranks, tmp_path, kind):
    expected = train_in_pieces(tmp_path, None, kind)
    for update in ranks.run(with_deepspeed, train_in_pieces, tmp_path, (2, 1), kind, deepspeed=zero(3, **AS_IF_LARGE)):
        assert relative_error(update, expected) < 1e-4


class ReadsTheLossAlone(hf.SPTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs, num_items_in_batch=num_items_in_batch)
        assert "logits" in output and (isinstance(dict(output.items())["logits"], Shard) or self.step_check.is_running)
        return output.loss * self.accelerator.num_processes


def test_stage_3_gathers_no_logits_that_nobody_reads(pair, tmp_path):
    start, expected = weights_of(make_model(tie_word_embeddings=True)), train(tmp_path, None)
    options = {"trainer_class": ReadsTheLossAlone, "deepspeed": zero(3, **AS_IF_LARGE)}
    assert (
        relative_error(pair.run(with_deepspeed, train, tmp_path, (2, 1), **options)[0] - start, expected - start) < 1e-4
    )


def test_a_loss_that_reads_a_shard_between_two_checks_is_never_saved(pair, tmp_path):
    """DeepSpeed updates the weights in the backward pass, before the ranks compare their losses."""
    options = {"deepspeed": zero(2), "save_strategy": "steps", "save_steps": 1}
    pair.run(with_deepspeed, stops, tmp_path, "from a later step on", **options)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_stage_3_on_ranks_that_share_the_gpu(tmp_path):
    run, source = Run("SFT", stock_class=Subclass, device="cuda"), save_model(tmp_path / "model", **WIDE)
    with RankPool(2, "cuda") as pool, ThreadPoolExecutor(1) as meanwhile:
        job = with_deepspeed, run, source, tmp_path / "ours", (2, 1)
        sharded = meanwhile.submit(pool.run, on_the_first_gpu, *job, deepspeed=zero(3))
        expected, results = run(source, tmp_path / "stock"), sharded.result()
    print(f"\nerror of the update against stock: {relative_error(results[0].update, expected.update):.1e}")
    assert_same(results, expected, 2, tolerance=1e-3, but=("total_flos",))
