"""Data-parallel replicas, where a replica is one sequence-parallel group."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ringattn_nn.config import SPConfig

Value = TypeVar("Value")


class Replicas:
    """Which replica this rank is in, whose leader is its lowest rank. Every rank of the world must make one.

    With tensor parallelism over `tp` neighbouring ranks, a replica is that many groups.
    """

    def __init__(self, config: SPConfig, tp: int = 1) -> None:
        self.config = config
        self.world = dist.get_world_size() if dist.is_initialized() else 1
        own = (dist.get_rank() if dist.is_initialized() else 0).to_bytes(4, "big")
        self.leader = int.from_bytes(min(config.all_gather_bytes(own, "finding the group's leader")), "big") // tp * tp
        self.leaders: list[int] = sorted(set(self.from_all_ranks(self.leader)))
        self.count = len(self.leaders)
        self.index = self.leaders.index(self.leader)

    def from_all_ranks(self, value: Value) -> list[Value]:
        values: list[Any] = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value)
        return values

    def on_any_rank(self, flags: list[bool], device: torch.device) -> list[bool]:
        if self.world == 1:
            return flags
        dist.all_reduce(counts := torch.tensor(flags, dtype=torch.int32, device=device))
        return counts.bool().tolist()

    def from_leaders(self, value: Value) -> list[Value]:
        """Each replica's value, which is its leader's."""
        values = self.from_all_ranks(value if self.world == 1 or dist.get_rank() == self.leader else None)
        return [values[leader] for leader in self.leaders]  # type: ignore[misc]

    def from_rank_zero(self, value: Value) -> Value:
        box = [value]
        if self.world > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]
