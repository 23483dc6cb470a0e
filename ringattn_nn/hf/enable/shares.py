"""Results that every rank has whole, whose gradient is a share: summed over the group, it is the stock gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ringattn_nn.config import SPConfig


def with_share_of_gradient(value: Any, config: SPConfig) -> Any:
    """If each rank takes the same loss from it, their gradients sum to that loss's."""
    if not isinstance(value, Tensor) or not value.requires_grad:
        return value
    return ScaledGradient.apply(value, 1 / config.size)


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None
