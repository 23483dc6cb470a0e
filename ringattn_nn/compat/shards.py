"""yunchang's helpers that cut one rank's shard out of a whole `[batch, tokens, ...]` tensor."""

from __future__ import annotations

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor

from ringattn_nn.compat.call import misplaced_shards
from ringattn_nn.compat.groups import PROCESS_GROUP, current_groups
from ringattn_nn.config import SPConfig


def basic_extract_local(value: Tensor, rank: int, world_size: int, rd: int = 1, ud: int = 1) -> Tensor:
    """Chunk `rank` of `world_size` of a `[batch, tokens, ...]` tensor. The degrees do not change this order."""
    _note_misplaced_shard(rank, world_size)
    return _pieces(value, world_size, 1)[rank].detach().clone()


def stripe_extract_local(value: Tensor, rank: int, world_size: int, rd: int, ud: int) -> Tensor:
    """Rank's shard of a `[batch, tokens, ...]` tensor, whose tokens go round a ring of `rd` groups of `ud` ranks."""
    _check_degrees(world_size, rd, ud)
    _note_misplaced_shard(rank, world_size)
    _check_length(value, world_size, 1)
    by_ring_rank = rearrange(value, "batch (turn ring) ... -> batch (ring turn) ...", ring=rd)
    return by_ring_rank.chunk(world_size, 1)[rank].contiguous()


def zigzag_extract_local(value: Tensor, rank: int, world_size: int, rd: int, ud: int, dim: int = 1) -> Tensor:
    """This process's zigzag shard along `dim`, for a ring of `rd` groups of `ud`. Its place comes from the groups."""
    _check_degrees(world_size, rd, ud)
    place = SPConfig(*current_groups()).rank
    if rank not in (place, dist.get_rank(), dist.get_rank() % world_size):
        raise ValueError(f"rank={rank}, but zigzag_extract_local gives only this process's shard ({dist.get_rank()})")
    ring_rank, ulysses_rank = divmod(place, ud)
    chunks = _pieces(value, 2 * rd, dim)
    return _pieces(torch.cat([chunks[ring_rank], chunks[-1 - ring_rank]], dim), ud, dim)[ulysses_rank].contiguous()


def _check_length(value: Tensor, count: int, dim: int) -> None:
    if value.shape[dim] % count:
        raise ValueError(f"{value.shape[dim]} tokens do not make {count} equal pieces; SPConfig.plan takes any length")


def _pieces(value: Tensor, count: int, dim: int) -> tuple[Tensor, ...]:
    _check_length(value, count, dim)
    return value.chunk(count, dim)


def _check_degrees(world_size: int, rd: int, ud: int) -> None:
    config = SPConfig(*current_groups())
    ring, ulysses = config.ring_size, config.ulysses_size
    if (world_size, rd, ud) != (ring * ulysses, ring, ulysses):
        raise ValueError(f"got world_size={world_size}, rd={rd}, ud={ud}, but the groups are {ring} x {ulysses} ranks")


def _note_misplaced_shard(rank: int, world_size: int) -> None:
    if PROCESS_GROUP.RING_PG is None or not dist.is_initialized():
        return
    config = SPConfig(*current_groups())
    if world_size == config.size and rank == dist.get_rank() % world_size != config.rank:
        misplaced_shards.add(PROCESS_GROUP.RING_PG)
    elif rank == config.rank:
        misplaced_shards.discard(PROCESS_GROUP.RING_PG)


EXTRACT_FUNC_DICT = {
    "basic": basic_extract_local,
    "basic_pytorch": basic_extract_local,
    "basic_flashinfer": basic_extract_local,
    "strip": stripe_extract_local,
    "zigzag": zigzag_extract_local,
}
