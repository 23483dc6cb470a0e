"""Cutting a rank's tokens out of a tensor, and the shard that stands for the whole tensor between blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ringattn_nn.diffusion.upstream import keep_from_compiler, tree_map_only, without_subclasses
from ringattn_nn.sequence_plan import SequencePlan
from ringattn_nn.upstream import disable_dynamo


class Span(NamedTuple):
    """Where a tensor has the sharded tokens. `others` rows beside them, such as a prompt's, stay whole."""

    dim: int  # negative, so that it survives broadcasting
    start: int = 0
    others: int = 0

    def tokens(self, x: Tensor) -> Tensor:
        return x.narrow(self.dim, self.start, x.shape[self.dim] - self.others)

    def beside(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The rows before the tokens, and those after them."""
        after = self.others - self.start
        return x.narrow(self.dim, 0, self.start), x.narrow(self.dim, x.shape[self.dim] - after, after)

    def replace(self, x: Tensor, tokens: Tensor) -> Tensor:
        if not self.others:
            return tokens
        before, after = self.beside(x)
        return torch.cat([before, tokens, after], self.dim)


class Cut:
    """This rank's run of a sequence, under a contiguous plan."""

    def __init__(self, plan: SequencePlan) -> None:
        self.plan, self.count = plan, int((plan.indices >= 0).sum())
        self.first = int(plan.indices[0]) if self.count else 0

    def among_first(self, count: int) -> int:
        """How many of this rank's tokens are among the sequence's first `count`."""
        return min(max(count - self.first, 0), self.count)

    def take(self, x: Tensor, dim: int) -> Tensor:
        if self.plan.config.size == 1:
            return x
        own = x.narrow(dim, self.first, self.count)
        # A copy, as a view would keep the whole tensor alive.
        return torch.cat([own, filler(x, dim, self.plan.local_len - self.count)], dim)


def filler(x: Tensor, dim: int, count: int) -> Tensor:
    """Copies of a real token. Zeros could turn into NaN in a norm, and that would reach the weights' gradients."""
    shape = list(x.shape)
    shape[dim] = count
    return x.narrow(dim, 0, 1).expand(shape)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names("add sub mul div neg pow rsqrt clip clamp silu gelu __radd__ __rsub__ __rmul__ __truediv__")
CONVERSIONS = _names("to type_as float half bfloat16 contiguous clone detach")
OVER_FEATURES = _names("linear layer_norm rms_norm mean")
UNCHANGED_BY_SHARDING = _names("dtype device ndim dim is_cuda is_floating_point layout is_nested requires_grad")


class Shard(Tensor):
    """A block's result, as the transformer's own forward sees it: the whole tensor, of which `local` is at hand.

    An operation that is known to go token by token runs on `local`. Any other gathers first, so whatever a forward does
    between and after its blocks is exact. The tensor itself is empty, so that code that goes round Python fails.
    """

    local: Tensor
    cut: Cut
    token_dim: int
    gathered: Tensor | None  # once it is set, `local` may be out of date

    @staticmethod
    def of(local: Tensor, cut: Cut, dim: int) -> Tensor:
        if cut.plan.config.size == 1:
            return local
        shard = local.narrow(dim, 0, 0).as_subclass(Shard)
        shard.local, shard.cut, shard.token_dim, shard.gathered = local, cut, dim, None
        return shard

    def own(self) -> Tensor:
        with without_subclasses():
            if self.requires_grad and not self.local.requires_grad:
                raise ValueError(
                    "the transformer passes sharded hidden states through an autograd Function, which would lose their "
                    "gradient. If that is reentrant checkpointing, use enable_gradient_checkpointing()"
                )
        return self.local

    def whole(self) -> Tensor:
        if self.gathered is None:
            # Every rank goes on with the whole, so a sum of their gradients is what an average over them needs.
            with torch.set_grad_enabled(self.local.requires_grad):
                self.gathered = self.cut.plan.gather(self.own(), self.token_dim, grad="sum")
        return self.gathered

    def whole_shape(self) -> torch.Size:
        shape = list(self.local.shape)
        shape[self.token_dim] = self.cut.plan.seq_len
        return torch.Size(shape)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(func, args, kwargs or {})


keep_from_compiler(Shard)


def gathered(value: Any) -> Any:
    """`value`, with every `Shard` in it made whole."""
    return tree_map_only(Shard, Shard.whole, value)


def is_sharded(x: object) -> bool:
    return isinstance(x, Shard) and x.gathered is None


@disable_dynamo
def _run(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    name = cast(Any, func).__self__.__name__ if name == "__get__" else name
    shard = next(filter(is_sharded, args), None)
    if shard is None or any(isinstance(value, Shard) for value in kwargs.values()) or kwargs.get("inplace"):
        return func(*gathered(args), **gathered(kwargs))
    if name in UNCHANGED_BY_SHARDING:
        return func(shard.local)
    if name in ("shape", "size"):
        dims = [*args[1:], *kwargs.values()]
        return shard.whole_shape()[dims[0]] if dims else shard.whole_shape()
    if name in CONVERSIONS:  # any further tensor only lends its dtype
        result = func(*(value.own() if is_sharded(value) else gathered(value) for value in args), **kwargs)
        if shard is not args[0]:
            return result
        return shard if result is shard.local else Shard.of(result, shard.cut, shard.token_dim)
    if name in ELEMENTWISE and not any(isinstance(value, Tensor) for value in kwargs.values()):
        return Shard.of(func(*(_aligned(value, shard) for value in args), **kwargs), shard.cut, shard.token_dim)
    if name in OVER_FEATURES and shard is args[0] and shard.token_dim < -1 and _keeps_tokens(name, args, kwargs):
        return Shard.of(func(shard.own(), *gathered(args[1:]), **kwargs), shard.cut, shard.token_dim)
    return func(*gathered(args), **gathered(kwargs))


def _aligned(operand: Any, shard: Shard) -> Any:
    dim = shard.token_dim
    if is_sharded(operand) and (operand.cut.plan.seq_len, operand.token_dim) == (shard.cut.plan.seq_len, dim):
        return operand.own()
    operand = gathered(operand)
    if not isinstance(operand, Tensor) or operand.dim() < -dim or operand.shape[dim] == 1:
        return operand
    if operand.shape[dim] != shard.cut.plan.seq_len:
        raise RuntimeError(f"shapes {list(shard.whole_shape())} and {list(operand.shape)} do not broadcast")
    return shard.cut.take(operand, dim)


def _keeps_tokens(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "mean":
        return args[1:] == (-1,) and kwargs == {"keepdim": True}
    return len(args) > 1 and (args[1].dim() == 2 if name == "linear" else len(args[1]) == 1)
