"""`SequencePlan`: one batch's placement and masks, shared by all layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringattn_nn.attention import collectives
from ringattn_nn.attention.arguments import check_plain
from ringattn_nn.attention.calls import call_number
from ringattn_nn.attention.handles import handle_to
from ringattn_nn.attention.plan_state import PlanState
from ringattn_nn.comm.agreement import fingerprint, wants_gradient
from ringattn_nn.exchange.reshard import Permutation, Resharding, head_shares
from ringattn_nn.modes import unobserved
from ringattn_nn.plan.layouts import LAYOUTS
from ringattn_nn.plan.masks import Mask, MaskArguments, read_plan_tokens


# Not a dataclass: FSDP2 would copy one that is passed to a model.
class SequencePlan:
    """Which tokens this rank holds, and which of them are padding or share a document. Made by `SPConfig.plan`.

    Attributes:
        seq_len: the tokens of a whole row.
        local_len: the slots of a shard, the same on every rank. Spare ones are filler, which nothing attends to.
        layout: the layout's name. Given to another plan of that length, it makes the same shards.
        indices: `[local_len]` on the host: the position of each slot in the whole row, or -1 for filler.
    """

    def __init__(self, config: Any, placed: PlanState) -> None:
        self.config, self.placed = config, placed
        self.seq_len, self.local_len, placement = placed.tokens.length, placed.local_len, placed.placement
        self.layout = placement.layout if placement.layout in LAYOUTS else placement.name
        self._placement_text = str(placement)
        mine = placement.positions(config.ring_rank).reshape(config.ulysses_size, -1)[config.ulysses_rank]
        self._real_count = int((mine < self.seq_len).sum())  # positions are sorted, so filler comes last
        self._on_device: dict[tuple[str, torch.device], Tensor] = {}
        with torch.inference_mode(False):  # a plan made for evaluation must serve for training too
            self.indices = torch.from_numpy(np.where(mine < self.seq_len, mine, -1))
            self._runs = torch.from_numpy(np.stack([placement.starts, placement.first_slots, placement.lengths]))
            self.handle = handle_to(placed)

    def __repr__(self) -> str:
        return repr(self.placed)

    def __deepcopy__(self, memo: dict[int, object]) -> SequencePlan:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (*self.config.reference(), self.placed)

    @unobserved
    def with_masks(
        self,
        *,
        mask: Mask | None = None,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        block_ids: Tensor | None = None,
    ) -> SequencePlan:
        """A plan for the same shards, with these masks in place of its own. For layers that differ in their masks.

        The arguments are those of `SPConfig.plan`.
        """
        tokens = read_plan_tokens(
            self.seq_len, MaskArguments(attention_mask, document_ids, cu_seqlens, block_ids, mask)
        )
        placed = PlanState(tokens, *self.placed.place, self.placed.placement)
        placed.compare_also(self.placed.also_compared)
        return SequencePlan(self.config, placed)

    def shard(self, x: Tensor, dim: int = 1, *, fill: float = 0) -> Tensor:
        """This rank's part of a whole tensor. Differentiable, and never communicates.

        Args:
            x: a tensor with `seq_len` tokens along `dim`.
            dim: the dimension of the tokens.
            fill: the value of the spare slots. Labels take -100.

        Returns:
            A tensor with `local_len` tokens along `dim`.
        """
        dim = _sequence_dim(x, dim, self.seq_len, "the plan's seq_len")
        real = x.index_select(dim, self._index("shard", x.device, lambda: self.indices[: self._real_count]))
        if not torch.compiler.is_compiling():
            self.config.group.last_to_shard[self.local_len] = self.placed
        if self._real_count == self.local_len:
            return real
        spare = (*x.shape[:dim], self.local_len - self._real_count, *x.shape[dim + 1 :])
        return torch.cat([real, x.new_full(spare, fill)], dim)

    def gather(self, x: Tensor, dim: int = 1, *, grad: str = "slice") -> Tensor:
        """The whole tensor in its own order, from every rank's shard.

        Args:
            x: this rank's shard, with `local_len` tokens along `dim`.
            dim: the dimension of the tokens.
            grad: "slice" is right when every rank goes on to compute the same loss; "sum" when the ranks' losses are
                shares, or the result is sharded again.

        Returns:
            A tensor with `seq_len` tokens along `dim`, on every rank.
        """

        def check() -> dict[str, object]:
            if grad not in ("slice", "sum"):
                raise ValueError(f"grad is {grad!r}; choose from 'slice', 'sum'")
            along = _sequence_dim(x, dim, self.local_len, "the plan's local_len")
            # Only that backward pass communicates.
            return {
                **self._describe(x),
                "dim": along,
                "grad": grad,
                "requires_grad": grad == "sum" and wants_gradient(x),
            }

        def run() -> Tensor:
            order = self._slot_of_position(x.device)
            if self.config.size == 1:  # a plain operator, which the compiler can trace for any length
                return x.index_select(dim, order)
            return _Gather.apply(x, self, order, dim % x.dim(), grad == "sum")

        return collectives.collective(self.config.group, "plan.gather", x, check, run, may_be_late=False)

    def own_heads(self, heads: int) -> range:
        """Which of all ranks' `heads` this rank gets from `to_heads`. The ranks take equal runs, as near as can be."""
        if isinstance(heads, bool) or not isinstance(heads, Integral) or heads < 0:
            raise ValueError(f"heads is {heads!r}; it must count the heads of all ranks")
        return head_shares(heads, self.config.size)[self.config.rank]

    def to_heads(self, x: Tensor) -> Tensor:
        """Ulysses' all-to-all over the whole group, for convolutions and recurrent layers. Differentiable.

        Args:
            x: this rank's shard, `[batch, local_len, heads, ...]`.

        Returns:
            The whole sequence, in order, for this rank's heads: `[batch, seq_len, len(own_heads(heads)), ...]`.
        """
        return self._reshard(x, None, to_heads=True)

    def to_tokens(self, x: Tensor, heads: int) -> Tensor:
        """The inverse of `to_heads`.

        Args:
            x: `[batch, seq_len, len(own_heads(heads)), ...]`.
            heads: the number of heads of all ranks.

        Returns:
            This rank's shard, `[batch, local_len, heads, ...]`, with 0 in the spare slots.
        """
        return self._reshard(x, heads, to_heads=False)

    def compare_also(self, **tensors: Tensor) -> None:
        """Add whole-batch tensors, such as the token ids, to what the ranks compare when they attend with this plan."""
        for name, tensor in tensors.items():
            check_plain(tensor, name)
        if self.config.agreement is not None:
            self.placed.compare_also({name: fingerprint(tensor) for name, tensor in tensors.items()})

    def _reshard(self, x: Tensor, heads: Any, to_heads: bool) -> Tensor:
        """A shard of the tokens has all heads, so only `to_tokens` is told their number."""
        group, operation = self.config.group, "plan.to_heads" if to_heads else "plan.to_tokens"

        def check() -> dict[str, object]:
            length = (self.local_len, "the plan's local_len") if to_heads else (self.seq_len, "the plan's seq_len")
            _sequence_dim(x, 1, *length)
            if x.dim() < 3:
                raise ValueError(f"x has shape {list(x.shape)}; it must be [batch, tokens, heads, ...]")
            if not to_heads and x.shape[2] != (own := len(self.own_heads(heads))):
                raise ValueError(f"x has {x.shape[2]} heads, but of {heads} heads this rank has {own}")
            shape = [len(x), self.local_len, x.shape[2] if to_heads else int(heads), *x.shape[3:]]
            return {**self._describe(x), "shape": shape, "requires_grad": wants_gradient(x)}

        def run() -> Tensor:
            grid, count, number = group.grid, x.shape[2] if to_heads else heads, call_number(group)
            moves = Resharding(grid.ring, grid.ulysses, count, self.local_len, self._slot_of_position(x.device))
            there, back = (moves.to_heads, moves.to_tokens) if to_heads else (moves.to_tokens, moves.to_heads)
            if grid.size == 1:  # as in `gather`
                return there(x)
            return Permutation.apply(x, there, lambda grad: collectives.backward(group, operation, number, grad, back))

        return collectives.collective(group, operation, x, check, run)

    def _describe(self, x: Tensor) -> dict[str, object]:
        return {"seq_len": self.seq_len, "layout": self._placement_text, "shape": list(x.shape), "dtype": x.dtype}

    def _slot_of_position(self, device: torch.device) -> Tensor:
        """Where each position lies in the ranks' shards, laid end to end."""

        def make() -> Tensor:  # in torch, which a compiled `gather` can trace
            starts, first_slots, lengths = self._runs[:, self._runs[0].argsort()]
            shift = (first_slots - starts).repeat_interleave(lengths, output_size=self.local_len * self.config.size)
            return shift[: self.seq_len] + torch.arange(self.seq_len, device="cpu")

        return self._index("gather", device, make)

    @unobserved
    def _index(self, name: str, device: torch.device, make: Callable[[], Tensor]) -> Tensor:
        if (index := self._on_device.get((name, device))) is None:
            with torch.inference_mode(False):
                index = make().to(device, non_blocking=True)
            if type(index) is Tensor:  # and not a tracer's fake one, which later calls would get
                self._on_device[name, device] = index
        return index


def _unpickle(find_config: Callable[..., Any], reference: tuple[Any, ...], placed: PlanState) -> SequencePlan:
    return SequencePlan(find_config(*reference), placed)


def _sequence_dim(x: Tensor, dim: int, length: int, source: str) -> int:
    check_plain(x)
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim is {dim}, but x has shape {list(x.shape)}; it must name the dimension of the tokens")
    if x.shape[dim] != length:
        raise ValueError(f"x has shape {list(x.shape)}; its dim {dim} must have {length} tokens, {source}")
    return dim % x.dim()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: SequencePlan, order: Tensor, dim: int, summed: bool) -> Tensor:
        ctx.plan, ctx.dim, ctx.summed, ctx.number = plan, dim, summed, call_number(plan.config.group)
        shards = plan.config.group.grid.all_gather(x.detach().contiguous(), "plan.gather")
        return shards.movedim(0, dim).flatten(dim, dim + 1).index_select(dim, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        plan, group = ctx.plan, ctx.plan.config.group

        def run(whole: Tensor) -> Tensor:
            if ctx.summed:
                whole = whole.clone(memory_format=torch.contiguous_format)
                group.grid.all_reduce(whole, "plan.gather's backward pass")
            return plan.shard(whole, ctx.dim)

        if ctx.summed:
            return collectives.backward(group, "plan.gather", ctx.number, grad, run), None, None, None, None
        return collectives.locally("plan.gather", grad, run), None, None, None, None
