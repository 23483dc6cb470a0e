"""RoPE types such as `dynamic` and `longrope` choose their frequencies by the largest position that they are shown."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ringattn_nn.config import SPConfig

FIXED_FREQUENCY_TYPES = {"default", "linear", "llama3", "proportional", "yarn"}


def goes_by_length(module: nn.Module) -> bool:
    """Whether it is a rotary embedding of such a type."""
    rope_type = getattr(module, "rope_type", "default")
    return not (set(rope_type.values()) if isinstance(rope_type, dict) else {rope_type}) <= FIXED_FREQUENCY_TYPES


class GlobalRope:
    """Shows rotary embeddings the group's largest position as one more token, and drops that token again."""

    def __init__(self) -> None:
        self.group: SPConfig | None = None  # set while a sharded call runs
        self.largest: int | None = None  # set instead while generate feeds a prompt piece by piece
        self.modules: list[nn.Module] = []

    def attach(self, decoder: nn.Module) -> list[RemovableHandle]:
        handles = []
        for module in decoder.modules():
            if goes_by_length(module):
                self.modules.append(module)
                handles.append(module.register_forward_pre_hook(self.append_largest, with_kwargs=True))
                handles.append(module.register_forward_hook(self.drop_largest))
        return handles

    def regime(self, largest: int) -> list[int]:
        """Equal for two largest positions only if they give the same frequencies."""
        regimes = []
        for module in self.modules:
            config: Any = getattr(module, "config", None)
            parameters = getattr(config, "rope_parameters", None) or {}
            for settings in [parameters] if "rope_type" in parameters else list(parameters.values()) or [{}]:
                kind = (settings or {}).get("rope_type")
                if kind == "longrope":
                    regimes.append(int(largest >= settings["original_max_position_embeddings"]))
                elif kind == "dynamic":
                    regimes.append(max(largest + 1, config.max_position_embeddings))
                elif kind not in FIXED_FREQUENCY_TYPES:
                    regimes.append(largest)
        return regimes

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
