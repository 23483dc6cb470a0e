"""Ranks that share out a model's weights must run its layers equally often, whatever their batches and hooks."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import nn

from ringattn_nn.hf import upstream


def most_among_shards(module: nn.Module, *counts: int) -> list[int]:
    """The largest of each count, or flag, on those ranks. With whole weights, nothing is sent."""
    for parameter in module.parameters():
        if (groups := upstream.groups_that_shard(parameter)) is not None:
            shared = torch.tensor(counts, dtype=torch.int32, device=groups[0])
            for group in groups[1]:
                dist.all_reduce(shared, dist.ReduceOp.MAX, group)
            return shared.tolist()
    return list(counts)
