"""RoPE types such as `dynamic` and `longrope` choose their frequencies by the largest position that they are shown."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ringattn_nn.config import SPConfig

FIXED_FREQUENCY_TYPES = {"default", "linear", "llama3", "yarn"}


class GlobalRope:
    """Shows rotary embeddings the group's largest position as one more token, and drops that token again."""

    def __init__(self) -> None:
        self.group: SPConfig | None = None  # set while a sharded call is inside the decoder
        self.largest: int | None = None  # set instead while generate feeds a prompt piece by piece

    def attach(self, decoder: nn.Module) -> list[RemovableHandle]:
        handles = []
        for module in decoder.modules():
            rope_type = getattr(module, "rope_type", "default")
            types = set(rope_type.values()) if isinstance(rope_type, dict) else {rope_type}
            if not types <= FIXED_FREQUENCY_TYPES:
                handles.append(module.register_forward_pre_hook(self.append_largest, with_kwargs=True))
                handles.append(module.register_forward_hook(self.drop_largest))
        return handles

    def append_largest(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.group is None and self.largest is None:
            return None
        by_name = "position_ids" in kwargs
        positions = kwargs["position_ids"] if by_name else args[1]
        if self.group is None:
            largest = positions.new_full((), self.largest)
        else:
            largest = self.group.all_gather(positions.max().reshape(1)).max()
        positions = torch.cat([positions, largest.expand(*positions.shape[:-1], 1)], dim=-1)
        return (args, {**kwargs, "position_ids": positions}) if by_name else ((args[0], positions, *args[2:]), kwargs)

    def drop_largest(self, module: nn.Module, args: tuple[Any, ...], output: Tensor | tuple[Tensor, ...]) -> Any:
        if self.group is None and self.largest is None:
            return None
        if isinstance(output, Tensor):
            return output[..., :-1, :]
        return tuple(table[..., :-1, :] for table in output)
