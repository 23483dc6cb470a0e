"""Which training arguments work with groups, and what Trainer lacks on CPU ranks. The rest is refused by name."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin, ParallelismConfig, PartialState
from accelerate.utils import parse_flag_from_env, patch_environment
from torch.distributed.tensor import DTensor

from ringattn_nn.hf.trainers.parallelism import for_weights

CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # the argument's new name, and its old one
AFTER_TORCHS_OWN_DEVICES = 917  # a priority among torch.load's handlers; no two may be equal


def trl_bases(trainer_class: type) -> set[str]:
    """The names of TRL's classes from which it derives."""
    return {base.__name__ for base in trainer_class.__mro__ if base.__module__.startswith("trl.")}


def check_world(args: Any) -> None:
    world = dist.get_world_size() if dist.is_initialized() else 1
    if args.world_size != world:
        raise ValueError(
            f"Trainer sees {args.world_size} process(es) and torch.distributed {world}, so gradients would not be "
            "summed. Call ringattn_nn.init_distributed() before making the TrainingArguments, and on CPUs pass "
            "use_cpu=True"
        )


def refuse_unsupported(args: Any) -> None:
    deepspeed = {} if args.deepspeed_plugin is None else args.deepspeed_plugin.deepspeed_config
    refusals = {
        "DeepSpeed's autotp_size (load the model with a DistributedConfig)": (
            deepspeed.get("tensor_parallel", {}).get("autotp_size", 1) > 1
        ),
        "DeepSpeed's own sequence_parallel_size": deepspeed.get("sequence_parallel_size", 1) > 1,
        "several GPUs in one process (start a rank for each)": args.n_gpu > 1,
        "dispatch_batches=True (ranks of a group need the same batch)": args.accelerator_config.dispatch_batches,
        "dataloader_in_order=False (ranks of a group need the same batch)": vars(args).get("dataloader_in_order")
        is False,
        "train_sampling_strategy='batch_rebalance' (it shards batches by rank)": (
            args.train_sampling_strategy == "batch_rebalance"
        ),
        "eval_use_gather_object (it would count each sample once per rank)": args.eval_use_gather_object,
        "use_transformers_continuous_batching (its paged cache cannot be sharded)": (
            getattr(args, "use_transformers_continuous_batching", False)
        ),
    }
    for option, given in refusals.items():
        if given:
            raise ValueError(f"a sequence-parallel trainer does not support {option}")


def accelerator_environment(args: Any) -> AbstractContextManager[None]:
    """While the accelerator is made. It must not shard sequences too, nor leave DeepSpeed out on CPUs."""
    variables = {"ACCELERATE_USE_PARALLELISM_CONFIG": "false"}
    if args.deepspeed_plugin is not None:
        variables["ACCELERATE_USE_CPU"] = "false"
    if args.device.type == "cpu":  # accelerate sets it for good, and `complete_accelerator` wants the launcher's
        variables["ACCELERATE_USE_FSDP"] = os.environ.get("ACCELERATE_USE_FSDP", "false")
    return patch_environment(**variables)


def complete_accelerator(trainer: Any, parallelism: ParallelismConfig) -> None:
    """Lets FSDP2 and resuming work on CPUs, and gives accelerate the mesh for the weights."""
    state = trainer.accelerator.state
    trainer.accelerator.prepare = functools.partial(keeping_empty_shards, trainer.accelerator.prepare)
    if state.device.type == "cpu":
        let_torch_load_to_numbered_cpus()
    wants_fsdp = trainer.args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP")
    if wants_fsdp and state.distributed_type == DistributedType.MULTI_CPU:  # accelerate would quietly use DDP there
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args or {})
        if state.mixed_precision != "no":
            state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
        trainer.is_fsdp_enabled = True
    state.parallelism_config = state.device_mesh = None
    if parallelism.tp_size > 1 or (trainer.is_fsdp_enabled and 1 < parallelism.dp_replicate_size < state.num_processes):
        state.parallelism_config = for_weights(parallelism, state.num_processes)
        state.device_mesh = state.parallelism_config.get_device_mesh(state.device.type)
    # A tower on rows of text has no gradient, nor has an expert that gets none of this rank's tokens. Trainer stops
    # looking for those under activation checkpointing, though only the reentrant kind is in the way.
    reentrant = any((vars(trainer.args).get(f"{name}_kwargs") or {}).get("use_reentrant") for name in CHECKPOINTING)
    if trainer.args.ddp_find_unused_parameters is None and not reentrant:
        trainer.accelerator.ddp_handler.find_unused_parameters = True


def keeping_empty_shards(prepare: Callable[..., Any], *objects: Any, **options: Any) -> Any:
    """`accelerator.prepare`, also for a model that is sharded already, as by an evaluation before training.

    accelerate finds an optimizer's parameters again by their addresses. Empty shards all have the same one, as where
    an adapter's rank is below the number of ranks, so it would step one of them many times and save that count.
    """
    empty = [
        (optimizer, group, index, weight)
        for optimizer in objects
        if isinstance(optimizer, torch.optim.Optimizer)
        for group, settings in enumerate(optimizer.param_groups)
        for index, weight in enumerate(settings["params"])
        if isinstance(weight, DTensor) and not weight.to_local().numel()
    ]
    prepared = prepare(*objects, **options)
    in_use = {weight for model in objects if isinstance(model, torch.nn.Module) for weight in model.parameters()}
    for optimizer, group, index, weight in empty:
        if weight in in_use:
            optimizer.param_groups[group]["params"][index] = weight
    return prepared


@functools.cache
def let_torch_load_to_numbered_cpus() -> None:
    """transformers 5.16 resumes a CPU rank's optimizer to "cpu:0", which torch.load does not know."""
    torch.serialization.register_package(
        AFTER_TORCHS_OWN_DEVICES,
        tagger=lambda storage: None,
        deserializer=lambda storage, location: storage if location.startswith("cpu:") else None,
    )
