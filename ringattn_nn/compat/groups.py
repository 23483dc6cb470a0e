"""Start-up, and the groups that `set_seq_parallel_pg` implies: the package's only ones that are not an argument."""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from ringattn_nn.comm import init_distributed, make_groups
from ringattn_nn.comm.launchers import detect_launch
from ringattn_nn.compat.call import Groups

PROCESS_GROUP = SimpleNamespace(RING_PG=None, ULYSSES_PG=None)


def setup_mpi_distributed(backend: str | None = None) -> dict[str, Any]:
    """Call `init_distributed(backend)`. Returns this rank's `rank`, `world_size`, `device`, `launcher`, `backend`."""
    launch = detect_launch(os.environ)
    device = init_distributed(backend)
    return {
        "rank": dist.get_rank(),
        "world_size": dist.get_world_size(),
        "device": device,
        "launcher": launch.launcher if launch else "none",
        "backend": str(dist.get_backend()),
    }


def set_seq_parallel_pg(
    sp_ulysses_degree: int, sp_ring_degree: int, rank: int, world_size: int, use_ulysses_low: bool = True
) -> None:
    """Make the groups of `PROCESS_GROUP`. `use_ulysses_low` makes Ulysses' ranks the neighbours, else the ring's."""
    if not dist.is_initialized():
        raise RuntimeError("set_seq_parallel_pg needs torch.distributed: call setup_mpi_distributed() first")
    if (rank, world_size) != (dist.get_rank(), dist.get_world_size()):
        raise ValueError(
            f"got rank={rank} and world_size={world_size}, but this is rank {dist.get_rank()} "
            f"of {dist.get_world_size()}"
        )
    ring, ulysses = make_groups(sp_ring_degree, sp_ulysses_degree, None, ulysses_neighbours=use_ulysses_low)
    # Callers ask these groups for their size, and to torch None would mean the world.
    alone = dist.new_subgroups(1)[0] if ring is None or ulysses is None else None
    PROCESS_GROUP.RING_PG, PROCESS_GROUP.ULYSSES_PG = ring or alone, ulysses or alone


def current_groups() -> Groups:
    if PROCESS_GROUP.RING_PG is None and PROCESS_GROUP.ULYSSES_PG is None:
        raise RuntimeError("there are no sequence-parallel groups yet: call set_seq_parallel_pg() first")
    return Groups(PROCESS_GROUP.RING_PG, PROCESS_GROUP.ULYSSES_PG)
