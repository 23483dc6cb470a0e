"""TRL's vLLM backend, for which a group is one process: it asks for each completion once, and all its ranks get it."""

from __future__ import annotations

import pickle
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import set_seed

from ringattn_nn.config import SPConfig
from ringattn_nn.exactness import replaced
from ringattn_nn.hf import upstream

Value = TypeVar("Value")
# For each prompt: its tokens, the completion, and where asked for the log-probabilities and the candidates.
Completions = tuple[list[Any] | None, ...]


class GroupSampler:
    """Stands in for `generate` of a trainer's `vllm_generation`, which goes on counting ranks, as its weights need."""

    def __init__(self, trainer: Any, config: SPConfig) -> None:
        if not isinstance(getattr(trainer, "vllm_generation", None), upstream.VLLM_GENERATION.get()):
            raise ValueError(f"use_vllm is not supported for {type(trainer).__name__}, which calls vLLM in its own way")
        self.trainer, self.config, self.backend = trainer, config, trainer.vllm_generation
        self.stock = getattr(self.backend, upstream.VLLM_GENERATE.checked())
        self.calls: Counter[tuple[int, bool]] = Counter()  # at each step, in training and in evaluation

    def in_place(self) -> AbstractContextManager[None]:
        """Inside, every rank of a group must ask for the same prompts."""
        return replaced(self.backend, generate=self.generate)

    def generate(self, prompts: list[Any], images: list[Any] | None, *args: Any, **options: Any) -> Completions:
        """As TRL's. A server hears from the group's first rank. Colocated engines each take a share of the rows."""
        rank, size, count = self.config.rank, self.config.size, len(prompts)
        if self.backend.mode == "server":
            own = slice(count if rank == 0 else 0)
        else:  # neighbours, since an engine reads a prompt once for the samples that it has
            own = slice(count * rank // size, count * (rank + 1) // size)
        with self.engines_own_seed():
            share = self.stock(prompts[own], images and images[own], *args, **options)
        by_field = zip(*from_group(self.config, share), strict=True)
        return tuple(None if None in shares else list(chain.from_iterable(shares)) for shares in by_field)

    @contextmanager
    def engines_own_seed(self) -> Iterator[None]:
        """A colocated engine samples from the process's generators. Those of a group are in step, and must stay so.

        Unless they are set apart meanwhile, its engines all draw the same completions for a prompt. The seed follows
        from what a checkpoint holds.
        """
        args = self.trainer.args
        moment = self.trainer.state.global_step, self.trainer.model.training
        self.calls[moment] += 1
        engine = args.process_index // args.vllm_tensor_parallel_size
        seed = np.random.SeedSequence([args.seed, engine, *moment, self.calls[moment]]).generate_state(1)[0]
        states = random.getstate(), np.random.get_state()
        with torch.random.fork_rng([] if args.device.type == "cpu" else [args.device], device_type=args.device.type):
            set_seed(int(seed))
            try:
                yield
            finally:
                random.setstate(states[0])
                np.random.set_state(states[1])


def from_group(config: SPConfig, value: Value) -> list[Value]:
    """Every rank's value. Other groups take no part, as they may need fewer rounds of tool calls."""
    message = pickle.dumps(value)
    sizes = config.all_gather_bytes(len(message).to_bytes(8, "big"), "sharing completions")
    padded = message.ljust(int.from_bytes(max(sizes), "big"))
    return list(map(pickle.loads, config.all_gather_bytes(padded, "sharing completions")))
