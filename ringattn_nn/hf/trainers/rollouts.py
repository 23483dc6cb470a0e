"""For trainers that sample, as GRPO and RLOO do: a group shares its prompts, seeds and completions."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers import set_seed

from ringattn_nn.config import SPConfig
from ringattn_nn.exactness import replaced
from ringattn_nn.hf.trainers.replicas import Replicas
from ringattn_nn.hf.trainers.vllm import GroupSampler
from ringattn_nn.noise import take_first_ranks_generator

logger = logging.getLogger(__name__)
SAMPLER = "ringattn_sampler"


def samples_completions(args: Any) -> bool:
    """Whether they are the arguments of a trainer that generates."""
    return hasattr(args, "max_completion_length")


def count_generations_by_replica(args: Any, replicas: Replicas) -> None:
    """TRL's config derives one of `generation_batch_size` and `steps_per_generation` from the other, counting ranks.

    Only groups have batches of their own, so both cannot hold, and the config does not record which one was given.
    """
    if not hasattr(args, "steps_per_generation"):
        return
    size, steps = args.generation_batch_size, args.steps_per_generation
    rows = args.per_device_train_batch_size * replicas.count
    per_step = f"per_device_train_batch_size ({args.per_device_train_batch_size}) x groups ({replicas.count})"
    if None not in (size, steps) and size != rows * steps:
        if steps != args.gradient_accumulation_steps:
            raise ValueError(
                f"generation_batch_size ({size}) and steps_per_generation ({steps}) cannot both hold, as a step takes "
                f"{per_step} completions. TRL's config does not record which one you gave, so clear the other after "
                "making it: `args.steps_per_generation = None` or `args.generation_batch_size = None`"
            )
        if args.process_index == 0:  # TRL's default, which keeps training on-policy
            logger.warning(
                "generation_batch_size is %d, one optimizer step of the groups. To have the config's %d, which counts "
                "ranks, set `args.steps_per_generation = None` after making it",
                *(rows * steps, size),
            )
    if steps is None and size is not None:
        if size % rows:
            raise ValueError(f"generation_batch_size ({size}) must be a multiple of {per_step}")
        steps = size // rows
    steps = steps or args.gradient_accumulation_steps
    if rows * steps % args.num_generations:
        raise ValueError(
            f"num_generations ({args.num_generations}) must divide the {rows * steps} completions of a round: "
            f"{per_step} x steps_per_generation ({steps}, by default gradient_accumulation_steps)"
        )
    args.generation_batch_size, args.steps_per_generation = rows * steps, steps


def check_eval_generations(args: Any, replicas: Replicas) -> None:
    """TRL's config has checked this too, but counting ranks."""
    generations = getattr(args, "num_generations_eval", None) or getattr(args, "num_generations", 1)
    if samples_completions(args) and (args.per_device_eval_batch_size * replicas.count) % generations:
        raise ValueError(
            f"num_generations ({generations} in evaluation) must divide per_device_eval_batch_size "
            f"({args.per_device_eval_batch_size}) x groups ({replicas.count})"
        )


def seed_by_replica(args: Any, replicas: Replicas) -> None:
    """Undoes TRL's seed for each rank, or after it a colocated vLLM's, with which a group would shuffle differently."""
    seeds, ranks = replicas.from_all_ranks(torch.initial_seed()), range(replicas.world)
    if replicas.count == replicas.world:
        return
    if seeds == [args.seed + rank for rank in ranks]:
        set_seed(args.seed + replicas.index)
    elif uses_vllm(args) and seeds == [rank // args.vllm_tensor_parallel_size for rank in ranks]:
        set_seed(sorted({seeds[leader] for leader in replicas.leaders}).index(seeds[replicas.leader]))


def uses_vllm(args: Any) -> bool:
    """Whether they are those of a trainer that samples from vLLM."""
    return getattr(args, "use_vllm", False)


@contextmanager
def sampling_by_group(trainer: Any) -> Iterator[None]:
    """Inside, all ranks of a group get the same from vLLM and from the user's `rollout_func`."""
    with ExitStack() as stack:
        if (rollout_func := getattr(trainer, "rollout_func", None)) is not None:
            shared = partial(shared_rollout, rollout_func, trainer.sp_config, trainer.replicas)
            stack.enter_context(replaced(trainer, rollout_func=shared))
        if uses_vllm(trainer.args) and trainer.sp_config.size > 1:
            if SAMPLER not in vars(trainer):  # TRL makes its backend after our __init__ has run
                vars(trainer)[SAMPLER] = GroupSampler(trainer, trainer.sp_config)
            stack.enter_context(vars(trainer)[SAMPLER].in_place())
        yield


def shared_rollout(rollout_func: Callable[..., Any], config: SPConfig, replicas: Replicas, /, *args: Any) -> Any:
    """Every rank runs it, as it may call the model; but a server or an environment may answer each differently."""
    rollout = rollout_func(*args)
    take_first_ranks_generator(config, torch.device("cpu"))
    return replicas.from_leaders(rollout)[replicas.index]
