"""Cutting the arguments of a decoder to some tokens, after the model has prepared them for the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


def check_mask_is_ours(arguments: Mapping[str, Any]) -> None:
    """Raise if the model has turned the call's mask into a tensor."""
    if isinstance(arguments.get("attention_mask"), Tensor):
        raise ValueError("the model builds an attention_mask of its own for its text layers, which cannot be sharded")


def cut_arguments(
    arguments: Mapping[str, Any], shape: tuple[int, ...], take: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """`take` picks the tokens from a tensor that starts with `shape`, `[batch, tokens]`, with 0 in spare slots."""
    selections = [
        value
        for value in arguments.values()
        if isinstance(value, Tensor) and value.dtype == torch.bool and value.shape == shape
    ]

    def cut(name: str, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(cut(name, part) for part in value)
        if not isinstance(value, Tensor) or value.ndim < 2:
            return value
        if name == "position_ids":
            return cut_positions(value, shape[0], take)
        for selected in selections:  # a row for each selected token, as Qwen3-VL's features for deeper layers
            if value.ndim == 2 and value.is_floating_point() and len(value) == selected.sum():
                row_of_token = selected.flatten().cumsum(0).view_as(selected) - 1
                return value[take(row_of_token)[take(selected)].to(value.device)]
        if value.shape[:2] == shape:
            return take(value)
        raise ValueError(
            f"{name} cannot be sharded: it reaches the text layers with shape {list(value.shape)}, which does not "
            f"start with [batch, tokens] = {list(shape)}"
        )

    return {name: cut(name, value) for name, value in arguments.items()}


def cut_positions(positions: Tensor, batch_size: int, take: Callable[[Tensor], Tensor]) -> Tensor:
    """From `[batch or 1, tokens]`, or with a first dimension for the axes of a multimodal RoPE."""
    positions = positions.expand(*positions.shape[:-2], batch_size, -1)
    return take(positions) if positions.ndim == 2 else take(positions.movedim(0, 2)).movedim(2, 0).contiguous()
