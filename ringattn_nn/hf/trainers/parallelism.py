"""A trainer's groups, and the mesh that shards its weights, from accelerate's `parallelism_config`."""

from __future__ import annotations

from typing import NamedTuple

from accelerate import ParallelismConfig
from torch.distributed.device_mesh import init_device_mesh

from ringattn_nn.config import SPConfig


class Degrees(NamedTuple):
    """The flags of `ringattn-nn run`. Without `ring`, the ring takes the ranks that are left."""

    ring: int | None = None
    ulysses: int | None = None


def group_config(
    given: SPConfig | Degrees | None, parallelism: ParallelismConfig, world: int, device_type: str
) -> SPConfig:
    """`given` if it is a config, or else groups of its degrees, or of `cp_size` and `sp_size`."""
    tp, asked = parallelism.tp_size, parallelism.cp_size * parallelism.sp_size
    if asked > 1 and given in (None, Degrees()):
        given = Degrees(parallelism.cp_size, parallelism.sp_size)
    if given is None:
        raise TypeError("a sequence-parallel trainer needs sp_config, or a parallelism_config with cp_size or sp_size")
    if isinstance(given, SPConfig):
        ring, ulysses = given.ring_size, given.ulysses_size
    else:
        ulysses = given.ulysses or 1
        ring = given.ring or max(1, world // tp // ulysses)
    if asked not in (1, ring * ulysses):
        raise ValueError(
            f"parallelism_config has cp_size={parallelism.cp_size} and sp_size={parallelism.sp_size}, but the groups "
            f"are of ring={ring} and ulysses={ulysses}; give the degrees in one place"
        )
    if world % (ring * ulysses * tp):
        raise ValueError(f"ring={ring} x ulysses={ulysses} x tp_size={tp} does not divide the {world} ranks")
    if isinstance(given, SPConfig):
        return given
    if tp == 1:
        return SPConfig.from_degrees(ring, ulysses) if world > 1 else SPConfig()
    shape = {"replica": world // (ring * ulysses * tp), "ring": ring, "ulysses": ulysses, "tp": tp}
    mesh = init_device_mesh(device_type, tuple(shape.values()), mesh_dim_names=tuple(shape))
    return SPConfig.from_mesh(mesh, ring="ring", ulysses="ulysses")


def for_weights(parallelism: ParallelismConfig, world: int) -> ParallelismConfig:
    """What accelerate is told. To it a group's ranks are data-parallel, so weights and gradients span them."""
    replicate, tp = parallelism.dp_replicate_size, parallelism.tp_size
    if world % (replicate * tp):
        raise ValueError(f"dp_replicate_size={replicate} x tp_size={tp} does not divide the {world} ranks")
    return ParallelismConfig(replicate, world // (replicate * tp), tp, 1, sp_size=1, tp_handler=parallelism.tp_handler)
