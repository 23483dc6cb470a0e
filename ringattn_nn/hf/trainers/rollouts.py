"""For trainers that sample, as GRPO and RLOO do: a group shares its prompts, seeds and completions."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from transformers import set_seed

from ringattn_nn.config import SPConfig
from ringattn_nn.hf.models.noise import default_generator
from ringattn_nn.hf.trainers.replicas import Replicas

logger = logging.getLogger(__name__)


def samples_completions(args: Any) -> bool:
    return hasattr(args, "max_completion_length")


def count_generations_by_replica(args: Any, replicas: Replicas) -> None:
    """TRL's config has multiplied the batch sizes by the number of ranks, where only groups have their own batches.

    It has also derived one of `generation_batch_size` and `steps_per_generation` from the other, and does not record
    which. The steps are kept: by default they are the accumulation steps, which keeps training on-policy.
    """
    if getattr(args, "steps_per_generation", None) is None:
        return
    size = args.per_device_train_batch_size * replicas.count * args.steps_per_generation
    if size % args.num_generations:
        raise ValueError(
            f"num_generations ({args.num_generations}) must divide the {size} completions of a round: "
            f"per_device_train_batch_size ({args.per_device_train_batch_size}) x groups ({replicas.count}) x "
            f"steps_per_generation ({args.steps_per_generation}, by default gradient_accumulation_steps)"
        )
    if size != args.generation_batch_size and args.process_index == 0:
        logger.warning(
            "generation_batch_size is %d, not the %d of the config, which counted ranks instead of groups. To choose "
            "it, set steps_per_generation (now %d)",
            *(size, args.generation_batch_size, args.steps_per_generation),
        )
    args.generation_batch_size = size


def check_eval_generations(args: Any, replicas: Replicas) -> None:
    generations = getattr(args, "num_generations_eval", None) or getattr(args, "num_generations", 1)
    if samples_completions(args) and (args.per_device_eval_batch_size * replicas.count) % generations:
        raise ValueError(
            f"num_generations ({generations} in evaluation) must divide per_device_eval_batch_size "
            f"({args.per_device_eval_batch_size}) x groups ({replicas.count})"
        )


def seed_by_replica(args: Any, replicas: Replicas) -> None:
    """Undoes `set_seed(device_specific=True)`, after which the ranks of a group would shuffle differently."""
    seeds = replicas.from_all_ranks(torch.initial_seed())
    if replicas.count < replicas.world and seeds == [args.seed + rank for rank in range(replicas.world)]:
        set_seed(args.seed + replicas.index)


def take_first_ranks_generator(config: SPConfig, device: torch.device) -> None:
    """Only its generator has moved on with the sampling, and the ranks go on to shuffle the samples alike."""
    generator = default_generator(device)
    states = config.all_gather_bytes(bytes(generator.get_state().tolist()), "sharing the generator's state")
    generator.set_state(torch.frombuffer(bytearray(states[0]), dtype=torch.uint8))


def shared_rollout(rollout_func: Callable[..., Any], config: SPConfig, replicas: Replicas, /, *args: Any) -> Any:
    """Every rank runs it, as it may call the model; but a server or an environment may answer each differently."""
    rollout = rollout_func(*args)
    take_first_ranks_generator(config, torch.device("cpu"))
    return replicas.from_leaders(rollout)[replicas.index]
