"""accelerate's `parallelism_config` and transformers' `DistributedConfig`, against the stock trainer in one process."""

import os
from itertools import product
from unittest import mock

import pytest
import torch.distributed as dist
from accelerate import ParallelismConfig
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from ringattn_nn import hf
from ringattn_nn.hf.trainers.parallelism import Degrees, group_config
from tests.hf.models import make_model, relative_error
from tests.hf.references import as_torchs
from tests.hf.trainers.runs import FSDP, MOE, weights_of
from tests.hf.trainers.test_trainer import CHECKPOINTING, SAMPLES, make_trainer
from tests.support.ranks import config_of
from tests.support.sweeps import only


def train(folder, replicas=None, *, sizes=None, degrees=None, loading=None, variables=None, is_own=False, **arguments):
    """Returns losses, the update, the degrees, and the shape of the weights' mesh. Stock without `replicas`."""
    with mock.patch.dict(os.environ, variables or {}):
        loading = {"distributed_config": DistributedConfig(**loading)} if loading else {}
        model = AutoModelForCausalLM.from_pretrained(folder / "model", **loading)
        arguments |= {"parallelism_config": ParallelismConfig(**sizes)} if sizes else {}
        extra = {"sp_config": config_of(*degrees)} if degrees else {}
        extra |= {"mlp_slice": arguments.pop("mlp_slice")} if "mlp_slice" in arguments else {}
        options = {"trainer_class": replicas and hf.SPTrainer, "model": model, "extra": extra}
        trainer = make_trainer(folder, None, 4 // (replicas or 1), **options, **arguments)
        start, widths = weights_of(trainer.model), []
        trainer.train()

        def note(layer, args):
            assert trainer.accelerator.parallelism_config is None  # transformers 5.18 divides the loss by its tp_size
            widths.append(args[0].shape[1])

        with model.model.layers[0].register_forward_pre_hook(note if is_own else as_torchs(note)):
            losses = [entry["loss"] for entry in trainer.state.log_history[:3]]
            losses.append(trainer.evaluate(SAMPLES)["eval_loss"])
    mesh = getattr(model.model.layers[0].self_attn.q_proj.weight, "device_mesh", None)
    groups = replicas and (trainer.sp_config.ring_size, trainer.sp_config.ulysses_size)
    return losses, weights_of(trainer.model) - start, widths[-1], groups, mesh and mesh.shape


LAUNCHER = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_CP_SIZE": "2"}
LAUNCHER |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
TP, EP = {"tp_size": 2, "fsdp_size": 2}, {"fsdp_size": 4, "ep_size": 2}
# replicas, options, the degrees that result, and the mesh
LAYOUTS = {
    "cp_size and dp_shard_size": (2, {"sizes": {"cp_size": 2, "dp_shard_size": 2}, **FSDP}, (2, 1), (4,)),
    "dp_replicate_size and sp_config": (
        2,
        {"sizes": {"dp_replicate_size": 2}, "degrees": (2, 1), **FSDP},
        (2, 1),
        (2, 2),
    ),
    "tp_size and cp_size": (1, {"sizes": {"cp_size": 2, "tp_size": 2}, "loading": TP}, (2, 1), (2, 2)),
    "sp_size under DDP": (2, {"sizes": {"sp_size": 2, "dp_replicate_size": 2}}, (1, 2), None),
    "accelerate launch's file": (2, {"variables": LAUNCHER}, (2, 1), (4,)),
    "weights sharded as they load": (2, {"degrees": (2, 1), "loading": {"fsdp_size": 4}}, (2, 1), (4,)),
    "experts": (2, {"degrees": (2, 1), "loading": EP}, (2, 1), (4,)),
    "experts in slices": (2, {"degrees": (2, 1), "loading": EP, "mlp_slice": 3, CHECKPOINTING: True}, (2, 1), (4,)),
}
QUICK = [("cp_size and dp_shard_size", False), ("tp_size and cp_size", False)]


@pytest.mark.parametrize(("name", "is_own"), only(QUICK, list(product(LAYOUTS, (False, True)))))
def test_it_matches_one_process(ranks, tmp_path, name, is_own):
    """With `is_own` there are two layers, and a hook of the user's has the evaluation probed and checked."""
    replicas, options, degrees, mesh = LAYOUTS[name]
    if "loading" in options:
        pytest.importorskip("transformers", minversion="5.18" if "tp_size" in name else "5.19")
    if "experts" in name and not hasattr(DistributedConfig, "ep_size"):
        pytest.skip("needs a newer transformers")
    make_model(vocab_size=64, **MOE if "experts" in name else {}, num_hidden_layers=1 + is_own).save_pretrained(
        tmp_path / "model"
    )
    losses, update, width, *_ = train(tmp_path)
    for found in ranks.run(train, tmp_path, replicas, is_own=is_own, **options):
        assert found[0] == pytest.approx(losses, rel=1e-5)
        assert relative_error(found[1], update) < 1e-4
        assert found[2] <= 6 < width and found[3:] == (degrees, mesh)


def refusals():
    world = dist.get_world_size()
    with pytest.raises(ValueError, match=r"cp_size=4.*ring=2"):
        group_config(config_of(2), ParallelismConfig(cp_size=4), world, "cpu")
    with pytest.raises(ValueError, match="tp_size=2 does not divide the 4 ranks"):
        group_config(Degrees(4), ParallelismConfig(tp_size=2), world, "cpu")


def test_degrees_that_contradict_each_other_are_refused(ranks):
    ranks.run(refusals)
