"""Making every rank of a group take rank 0's token and rank 0's decision to stop, inside transformers' loop.

That loop has no hook between sampling and streaming. So the ranks sample alike instead, from rank 0's scores and
the state of its generator, and then compare.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, MaxLengthCriteria, StoppingCriteria

from ringattn_nn.comm.agreement import RankMismatchError
from ringattn_nn.config import SPConfig
from ringattn_nn.noise import take_first_ranks_generator


class FollowFirstRank(LogitsProcessor):
    """Comes after the caller's processors. Only transformers' warpers follow, which draw nothing."""

    def __init__(self, config: SPConfig) -> None:
        self.config = config

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        if self.config.size == 1:
            return scores
        take_first_ranks_generator(self.config, scores.device)
        return self.config.all_reduce(scores.clone() if self.config.rank == 0 else torch.zeros_like(scores))


class StopWithFirstRank(StoppingCriteria):
    """The caller's criteria may look at a clock or a signal, and so differ from rank to rank."""

    def __init__(self, config: SPConfig, criteria: Sequence[StoppingCriteria]) -> None:
        self.config, self.own = config, criteria

    def __call__(self, input_ids: Tensor, scores: Any, **options: Any) -> Any:
        done = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        for criterion in self.own:
            done = done | criterion(input_ids, scores, **options)
        tokens, done = self.config.all_gather(torch.stack([input_ids[:, -1], done.to(input_ids.dtype)])).unbind(1)
        if self.config.size > 1 and (tokens != tokens[0]).any():
            raise RankMismatchError(
                f"the ranks of the group drew different tokens, {tokens.tolist()}, from the same scores; "
                "they must run the same torch on the same kind of device"
            )
        return done[0].bool()


def shared_criteria(config: SPConfig, criteria: Sequence[StoppingCriteria]) -> list[StoppingCriteria]:
    """Criteria that go by the tokens alone stay in transformers' sight: they replace its own, and make it pad."""
    by_token = [rule for rule in criteria if isinstance(rule, MaxLengthCriteria) or hasattr(rule, "eos_token_id")]
    return [*by_token, StopWithFirstRank(config, [rule for rule in criteria if rule not in by_token])]


def own_generator_kept(config: SPConfig, device: torch.device) -> AbstractContextManager[None]:
    """The other ranks get their own generator's state back afterwards."""
    if device.type == "cpu":
        return torch.random.fork_rng([], enabled=config.rank > 0)
    return torch.random.fork_rng([device], enabled=config.rank > 0, device_type=device.type)
