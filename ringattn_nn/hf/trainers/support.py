"""Which training arguments work with groups, and what Trainer lacks on CPU ranks. The rest is refused by name."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

from ringattn_nn.config import SPConfig

AFTER_TORCHS_OWN_DEVICES = 917  # a priority among torch.load's handlers; no two may be equal


def trl_bases(trainer_class: type) -> set[str]:
    """The names of TRL's classes from which it derives."""
    return {base.__name__ for base in trainer_class.__mro__ if base.__module__.startswith("trl.")}


def refuse_unsupported(args: Any, config: SPConfig) -> None:
    world = dist.get_world_size() if dist.is_initialized() else 1
    if args.world_size != world or world % config.size:
        raise ValueError(
            f"Trainer sees {args.world_size} process(es), torch.distributed {world}, and sp_config has groups of "
            f"{config.size}, so gradients would not be summed. Call ringattn_nn.init_distributed() before making the "
            "TrainingArguments, and on CPUs pass use_cpu=True"
        )
    refusals = {
        "deepspeed (use DDP or fsdp)": args.deepspeed,
        "parallelism_config (sp_config takes its place)": args.parallelism_config,
        "several GPUs in one process (start a rank for each)": args.n_gpu > 1,
        "dispatch_batches=True (ranks of a group need the same batch)": args.accelerator_config.dispatch_batches,
        "dataloader_in_order=False (ranks of a group need the same batch)": not args.dataloader_in_order,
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


def complete_accelerator(trainer: Any) -> None:
    """Refuses what the launcher's environment has switched on, and lets FSDP2 and resuming work on CPUs."""
    state = trainer.accelerator.state
    if trainer.is_deepspeed_enabled or state.parallelism_config is not None:
        raise ValueError("a sequence-parallel trainer works with DDP and FSDP, not deepspeed or a parallelism_config")
    if state.distributed_type == DistributedType.MULTI_CPU:
        let_torch_load_to_numbered_cpus()
        if trainer.args.fsdp:  # accelerate would quietly use DDP on CPUs, though FSDP2 runs there
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
            if state.mixed_precision != "no":
                state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
            trainer.is_fsdp_enabled = True


@functools.cache
def let_torch_load_to_numbered_cpus() -> None:
    """transformers 5.17 resumes a CPU rank's optimizer to "cpu:0", which torch.load does not know."""
    torch.serialization.register_package(
        AFTER_TORCHS_OWN_DEVICES,
        tagger=lambda storage: None,
        deserializer=lambda storage, location: storage if location.startswith("cpu:") else None,
    )
