"""What goes into a transformer and comes out of it is whole, and the same on every rank."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ringattn_nn.comm.agreement import RankMismatchError, agree
from ringattn_nn.comm.agreement.reports import checksum
from ringattn_nn.config import SPConfig
from ringattn_nn.diffusion.shards import gathered, is_sharded
from ringattn_nn.diffusion.upstream import tree_flatten, tree_map_only

HOW_TO_SEED = (
    "The ranks of a group share one sample, so all need the same prompts, noise and timesteps. Call "
    "torch.manual_seed(seed) with one seed on all of them, or give the pipeline "
    "generator=torch.Generator().manual_seed(seed). In training, the seed and the data loader's shard go by the "
    "replica, torch.distributed.get_rank() // config.size"
)


def check_same_inputs(model: nn.Module, config: SPConfig, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if config.agreement is None:
        return

    def describe() -> dict[str, object]:
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        named = {**dict(zip(names, args, strict=False)), **kwargs}
        return {name: ", ".join(map(_summary, tree_flatten(value)[0])) for name, value in named.items()}

    try:
        agree(config, f"the call of {type(model).__name__}", describe)
    except RankMismatchError as error:
        raise RankMismatchError(f"{error}. {HOW_TO_SEED}") from None


def _summary(value: object) -> str:
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
    content = value.new_empty(value.numel()).copy_(value.detach().flatten()).view(torch.uint8)
    digest = bytes(checksum(pad(content, (0, -len(content) % 4))).tolist()).hex()
    return f"{list(value.shape)} with checksum {digest}"


def with_mean_gradient(inputs: Any, config: SPConfig) -> Any:
    """An input's gradient comes whole on every rank: nothing averages it later, if it is used for guidance."""
    if config.size == 1 or not torch.is_grad_enabled() or not any(map(_requires_grad, tree_flatten(inputs)[0])):
        return inputs
    return tree_map_only(Tensor, lambda x: _MeanGradient.apply(x, config) if x.requires_grad else x, inputs)


def first_ranks(x: Tensor, config: SPConfig) -> Tensor:
    """The values that the group's first rank has for `x`, with this rank's gradient."""
    if config.size == 1 or is_sharded(x) or not x.is_floating_point():
        return x
    first = config.all_gather(x := gathered(x))[0].clone()
    return first + (x - x.detach()) if x.requires_grad else first


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, config: SPConfig) -> Tensor:
        ctx.config = config
        return x.view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.config.all_reduce(grad / ctx.config.size), None
