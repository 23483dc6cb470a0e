"""Ranks that share out a model's weights must run its layers equally often, whatever their batches and hooks."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn

from ringattn_nn.hf import upstream


def most_among_shards(module: nn.Module, *counts: int) -> list[int]:
    """The largest of each count, or flag, on those ranks. With whole weights, nothing is sent."""
    return most_among_holders(module.parameters(), *counts)


def most_among_holders(parameters: Iterable[nn.Parameter], *counts: int) -> list[int]:
    """The same, on the ranks that share out the first of these weights that is sharded."""
    for parameter in parameters:
        if (groups := upstream.groups_that_shard(parameter)) is not None:
            shared = torch.tensor(counts, dtype=torch.int32, device=groups[0])
            for group in groups[1]:
                dist.all_reduce(shared, dist.ReduceOp.MAX, group)
            return shared.tolist()
    return list(counts)


def gathered_by_parts(module: nn.Module) -> list[nn.Parameter]:
    """The weights that its submodules gather at each of their calls: under ZeRO-3, or as FSDP2 units of their own."""
    weights: list[nn.Parameter] = []
    for child in module.children():
        if upstream.is_fsdp_module(child):
            weights += child.parameters()
            continue
        if upstream.hooks_of(child):  # ZeRO-3 has none inside a leaf module, nor while TRL has gathered all to sample
            weights += filter(upstream.is_zero_parameter, child.parameters(False))
        weights += gathered_by_parts(child)
    return weights
