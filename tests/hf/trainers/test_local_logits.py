"""TRL's trainers that read logits, against stock TRL. No rank may form more than its share of them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ringattn_nn.exactness import tensors_in
from ringattn_nn.hf.trainers.local_logits import LocalLogits
from tests.hf.models import ONE_LAYER
from tests.hf.trainers.runs import FSDP, Run, assert_same, save_model
from tests.support.ranks import config_of
from tests.support.sweeps import only

VOCABULARY = 67  # no other dimension has this size
PAIRS, TEACHER = {"remove_unused_columns": False}, {"teacher_model": True}
RUNS = {
    "ORPO": Run("ORPO", PAIRS, data="DPO"),
    "CPO": Run("CPO", PAIRS, data="DPO"),
    "GKD": Run("GKD", {"max_new_tokens": 4, "lmbda": 0.0}, keywords=TEACHER, data="chats"),
    "GKD, on policy": Run("GKD", {"max_new_tokens": 4, "lmbda": 1.0, "beta": 0.0}, keywords=TEACHER, data="chats"),
    "Distillation": Run("Distillation", {"max_completion_length": 12}, keywords=TEACHER),
}


class LargestLogits(TorchDispatchMode):
    tokens = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in tensors_in(result):
            if tensor.shape[-1:] == (VOCABULARY,) and tensor.shape[-2:] != (32, VOCABULARY):  # that is the head
                self.tokens = max(self.tokens, tensor.numel() // VOCABULARY)
        return result


def largest_logits(run, *where):
    """In the second step, as the first has the probe."""
    trainer, largest = run.trainer(*where, max_steps=2, gradient_accumulation_steps=1), LargestLogits()
    step = trainer.compute_loss

    def watched(*args, **options):
        largest.tokens = 0
        with largest:
            return step(*args, **options)

    trainer.compute_loss, trainer.check_own_code = watched, False
    trainer.train()
    return largest.tokens


@pytest.mark.parametrize("name", only(["ORPO"], list(RUNS)))
def test_two_ranks_match_one_process_with_half_the_logits(pair, tmp_path, name):
    run, where = RUNS[name], (save_model(tmp_path / "model", vocab_size=VOCABULARY, **ONE_LAYER), tmp_path / "out")
    assert_same(pair.run(run, *where, (2, 1)), run(*where), 2)
    assert 0 < max(pair.run(largest_logits, run, *where, (2, 1))) <= 0.55 * largest_logits(run, *where, None)


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "wrapper"), [("ORPO", FSDP), ("CPO", {}), ("GKD", {}), ("Distillation", {})])
def test_two_groups_match_two_stock_processes(ranks, pair, tmp_path, name, wrapper):
    run, where = RUNS[name], (save_model(tmp_path / "model"), tmp_path / "out")
    assert_same(ranks.run(run, *where, (2, 1), **wrapper), pair.run(run, *where)[0], 2, but=("total_flos",))


def other_uses():
    config, whole = config_of(2), torch.arange(42.0).view(2, 7, 3)
    plan = config.plan(7, layout="zigzag")
    logits = LocalLogits(plan.shard(whole), plan.indices % 8, 7, config)
    for use in (lambda x: x[1:, 2:-1][:, 1:].float(), lambda x: x[0], lambda x: torch.argmax(x[:, :-1], -1)):
        assert torch.equal(use(logits), use(whole))


def test_any_other_use_gets_the_whole_tensor(pair):
    pair.run(other_uses)
