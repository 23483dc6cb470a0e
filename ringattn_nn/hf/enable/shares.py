"""Results that every rank has whole, whose gradient is a share: summed over the group, it is the stock gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringattn_nn.config import SPConfig


def with_share_of_gradient(value: Any, config: SPConfig) -> Any:
    """If each rank takes the same loss from it, their gradients sum to that loss's."""
    if not isinstance(value, Tensor) or not value.requires_grad:
        return value
    return ScaledGradient.apply(value, 1 / config.size)


def group_sum(share: Tensor, config: SPConfig) -> Tensor:
    """The sum of the ranks' shares. Each gets the sum of the ranks' gradients."""
    return share if config.size == 1 else GroupSum.apply(share, config, True)


def with_summed_gradient(value: Tensor, config: SPConfig) -> Tensor:
    """For a value that is whole on every rank already, but whose gradient is a share."""
    return value if config.size == 1 else GroupSum.apply(value, config, False)


class GroupSum(torch.autograd.Function):
    """Sums the gradient over the group, and the value too if it is a share."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, config: SPConfig, is_share: bool) -> Tensor:
        ctx.config = config
        return (config.all_reduce(value.flatten().clone()).view_as(value) if is_share else value).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.config.all_reduce(grad.flatten().clone()).view_as(grad), None, None


class ScaledGradient(torch.autograd.Function):
    """The same value, whose gradient is multiplied by a factor."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None
