"""DTensors that are sharded over heads: each tensor-parallel rank attends with its own, in a group of its own."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ringattn_nn.attention.arguments import Inputs, dimensions, is_dtensor, read_inputs


class HeadSplit(NamedTuple):
    mesh: Any
    axis: int | None  # of the mesh, along which the heads are sharded

    def placements(self, along_axis: Any) -> list[Any]:
        from torch.distributed.tensor import Replicate

        return [along_axis if axis == self.axis else Replicate() for axis in range(self.mesh.ndim)]

    def wrap(self, local: Tensor, head_dimension: int) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        return DTensor.from_local(local, self.mesh, self.placements(Shard(head_dimension)), run_check=False)


def read_dtensors(q: Any, k: Any, v: Any, alibi_slopes: Any, sinks: Any, heads_first: bool) -> tuple[Inputs, HeadSplit]:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    along = 1 if heads_first else 2
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not is_dtensor(tensor) or tensor.device_mesh != q.device_mesh:
            raise TypeError(f"q is a DTensor, so {name} must be one too, on the same mesh")
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {dimensions(heads_first)}")
    split = HeadSplit(q.device_mesh, next((axis for axis, how in enumerate(q.placements) if how.is_shard()), None))
    ranks, rank = (1, 0) if split.axis is None else (split.mesh.size(split.axis), split.mesh.get_local_rank(split.axis))
    heads, by_heads, whole = q.shape[along], split.placements(Shard(along)), split.placements(Replicate())

    def own_heads(name: str, tensor: Any) -> Tensor:
        count, placements = tensor.shape[along], list(tensor.placements)
        if placements == by_heads and count % ranks == 0:
            return tensor.to_local()
        if placements != whole or name == "q" or (count % ranks and ranks % count):
            raise ValueError(
                f"{name} is a DTensor with {count} heads and the placements {placements}. Its heads (dimension "
                f"{along}) must be sharded evenly along one axis of the mesh, which k and v may be replicated along "
                "instead. The tokens are sharded by the plan, not by a DTensor"
            )
        local = tensor.to_local(grad_placements=split.placements(Partial()))
        return local.narrow(along, rank * count // ranks, max(count // ranks, 1))

    def own_values(name: str, values: Any) -> Any:
        if not isinstance(values, Tensor):
            return values
        if values.shape[-1:] != (heads,):
            raise ValueError(
                f"{name} has shape {list(values.shape)}; it must cover all {heads} query heads of the mesh"
            )
        if not is_dtensor(values):
            values = DTensor.from_local(values, split.mesh, whole, run_check=False)
        return values.redistribute(split.mesh, split.placements(Shard(values.dim() - 1))).to_local()

    if v.shape[:3] != k.shape[:3]:  # which their local parts may not show
        raise ValueError(f"v has shape {list(v.shape)}, but k has {list(k.shape)}; only their head sizes may differ")
    if heads % k.shape[along]:
        raise ValueError(f"q has {heads} heads, which is not a multiple of the {k.shape[along]} heads of k")
    local = own_heads("q", q), own_heads("k", k), own_heads("v", v)
    inputs = read_inputs(*local, own_values("alibi_slopes", alibi_slopes), own_values("sinks", sinks), heads_first)
    return Inputs(*inputs[:5], rank * heads // ranks), split
