"""`SequencePlan`: one batch's layout and mask, shared by all layers."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringattn_nn.agreement import agree, fingerprint, wants_gradient
from ringattn_nn.engine.reshard import Permutation, Resharding, head_shares
from ringattn_nn.handles import handle_to
from ringattn_nn.plan.layouts import deal
from ringattn_nn.plan.masks import Tokens, WindowSize, key_bounds
from ringattn_nn.plan.schedule import Schedule, local_schedule, ring_schedule

if TYPE_CHECKING:
    from ringattn_nn.config import SPConfig

_HOST = torch.device("cpu")
_Schedules = dict[tuple[WindowSize, torch.device, bool], Schedule]


class _Memory:
    """What a plan learns as it is used. It is apart so that copies of the plan share it."""

    def __init__(self) -> None:
        self.compared = False
        self.also_compared: dict[str, str] = {}
        self.schedules: _Schedules = {}
        self.cross_schedules: WeakKeyDictionary[_Memory, _Schedules] = WeakKeyDictionary()
        self.real_indices: dict[torch.device, Tensor] = {}


# Not a dataclass: FSDP2 would copy one that is passed to a model.
class SequencePlan:
    """Which tokens this rank holds, and which of them are padding or share a document. Made by `SPConfig.plan`."""

    def __init__(self, config: SPConfig, tokens: Tokens, layout: str) -> None:
        self.config = config
        self.tokens = tokens
        self.layout = layout
        self.seq_len = tokens.length
        self.local_len = -(-tokens.length // config.size)
        self.memory = _Memory()
        with torch.inference_mode(False):  # a plan made for evaluation must serve for training too
            self._blocks = deal(layout, config.ring_size, self.local_len * config.ulysses_size)
            mine = self._blocks.view(config.size, self.local_len)[config.rank].long()
            self.indices = mine.masked_fill(mine >= self.seq_len, -1)
            self._real_count = int((mine < self.seq_len).sum())  # positions are sorted, so filler comes last
            self.handle = handle_to(copy.copy(self))

    def __repr__(self) -> str:
        return f"SequencePlan(seq_len={self.seq_len}, local_len={self.local_len}, layout={self.layout!r})"

    def __deepcopy__(self, memo: dict[int, object]) -> SequencePlan:
        return self

    def shard(self, x: Tensor, dim: int = 1, *, fill: float = 0) -> Tensor:
        """This rank's part of a whole tensor, with `fill` in the spare slots. Never communicates."""
        dim = _sequence_dim(x, dim, self.seq_len, "the plan's seq_len")
        if x.device not in self.memory.real_indices:
            with torch.inference_mode(False):
                self.memory.real_indices[x.device] = self.indices[: self._real_count].to(x.device)
        real = x.index_select(dim, self.memory.real_indices[x.device])
        if self._real_count == self.local_len:
            return real
        spare = (*x.shape[:dim], self.local_len - self._real_count, *x.shape[dim + 1 :])
        return torch.cat([real, x.new_full(spare, fill)], dim)

    def gather(self, x: Tensor, dim: int = 1, *, grad: str = "slice") -> Tensor:
        """The whole tensor in its own order, from every rank's shard.

        `grad="slice"` is right when every rank goes on to compute the same loss; `"sum"` when the ranks' losses are
        shares, or the result is sharded again.
        """

        def check() -> dict[str, object]:
            if grad not in ("slice", "sum"):
                raise ValueError(f"grad is {grad!r}; choose from 'slice', 'sum'")
            along = _sequence_dim(x, dim, self.local_len, "the plan's local_len")
            tensor = {"shape": list(x.shape), "dtype": x.dtype, "dim": along, "grad": grad}
            tensor["requires_grad"] = grad == "sum" and wants_gradient(x)  # only that backward pass communicates
            return {"seq_len": self.seq_len, "layout": self.layout, **tensor}

        agree(self.config, "plan.gather", check)
        return _Gather.apply(x, self, dim % x.dim(), grad == "sum")

    def own_heads(self, heads: int) -> range:
        """The heads that `to_heads` gives this rank: consecutive in rank order, and as equally many as they go."""
        return head_shares(heads, self.config.size)[self.config.rank]

    def to_heads(self, x: Tensor) -> Tensor:
        """From `[batch, local_len, heads, ...]` to the whole sequence, in order, for this rank's heads."""
        moves = self._resharding(x, x.shape[2])
        return Permutation.apply(x, moves.to_heads, moves.to_tokens)

    def to_tokens(self, x: Tensor, heads: int) -> Tensor:
        """The inverse of `to_heads`, with 0 in the spare slots. `heads` counts those of all ranks."""
        moves = self._resharding(x, heads)
        return Permutation.apply(x, moves.to_tokens, moves.to_heads)

    def _resharding(self, x: Tensor, heads: int) -> Resharding:
        groups = self.config.ring_transport, self.config.ulysses_transport
        return Resharding(*groups, heads, self.local_len, self._slot_of_position().to(x.device))

    def compare_also(self, **tensors: Tensor) -> None:
        """Add whole-batch tensors, such as the token ids, to what the ranks compare at the plan's first use."""
        if self.config.check and self.config.size > 1:
            self.memory.also_compared |= {name: fingerprint(tensor) for name, tensor in tensors.items()}

    def description(self) -> dict[str, object]:
        """What must be the same on all ranks."""
        spans = self.tokens.spans
        masks = "none" if spans is None else fingerprint(spans)
        fields = {"seq_len": self.seq_len, "layout": self.layout, "documents and padding": masks}
        return fields | self.memory.also_compared

    def schedule(
        self, reach: WindowSize, kv_plan: SequencePlan | None, device: torch.device, with_positions: bool
    ) -> Schedule:
        """This rank's ring steps, worked out once per mask and device."""
        known = self.memory.schedules if kv_plan is None else self.memory.cross_schedules.setdefault(kv_plan.memory, {})
        key = reach, device, with_positions
        if key not in known:
            known[key] = self._new_schedule(reach, kv_plan, device, with_positions)
        return known[key]

    def _new_schedule(
        self, reach: WindowSize, kv_plan: SequencePlan | None, device: torch.device, with_positions: bool
    ) -> Schedule:
        key_side, keys = (self, None) if kv_plan is None else (kv_plan, kv_plan.tokens)
        if not self.seq_len or not key_side.seq_len:
            return (None,)
        if all(plan.tokens.spans is None and plan._blocks.shape == (1, plan.seq_len) for plan in (self, key_side)):
            return local_schedule(reach, self.tokens, keys, device, with_positions)
        bounds = key_bounds(reach, self.tokens, keys, self._blocks.numel(), _HOST)
        offset = key_side.seq_len - self.seq_len
        return ring_schedule(bounds, self._blocks, key_side._blocks, offset, self.config.ring_rank, device)

    def _slot_of_position(self) -> Tensor:
        """Where each position lies in the ranks' shards, laid end to end."""
        return self._blocks.flatten().argsort()[: self.seq_len]


def _sequence_dim(x: Tensor, dim: int, length: int, source: str) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}; it must be a tensor")
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim is {dim}, but x has shape {list(x.shape)}; it must name the dimension of the tokens")
    if x.shape[dim] != length:
        raise ValueError(f"x has shape {list(x.shape)}; its dim {dim} must have {length} tokens, {source}")
    return dim % x.dim()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: SequencePlan, dim: int, summed: bool) -> Tensor:
        ctx.plan, ctx.dim, ctx.summed = plan, dim, summed
        shards = plan.config.all_gather(x).movedim(0, dim).flatten(dim, dim + 1)
        return shards.index_select(dim, plan._slot_of_position().to(x.device))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        if ctx.summed:
            grad = ctx.plan.config.all_reduce(grad.clone(memory_format=torch.contiguous_format))
        return ctx.plan.shard(grad, ctx.dim), None, None, None
