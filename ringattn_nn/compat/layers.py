"""The modules. Their options after the tensors are those of `Options`, by position or by name."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ringattn_nn.compat.call import AttnType, Groups, Options, attend, check_kernel, group_or_world, unpack
from ringattn_nn.compat.groups import current_groups

LAYOUTS = {
    "basic": "contiguous",
    "basic_pytorch": "contiguous",
    "basic_flashinfer": "contiguous",
    "strip": "striped",
    "zigzag": "zigzag",
}
TOKENS_DIM, HEADS_DIM, PACKED_HEADS_DIM = 1, 2, 3


class _Layer(nn.Module):
    def __init__(self, groups: Groups, ring_impl_type: str, use_sync: bool) -> None:
        super().__init__()
        if ring_impl_type not in LAYOUTS:
            raise ValueError(f"ring_impl_type must be one of {', '.join(LAYOUTS)}, got {ring_impl_type!r}")
        self._groups, self._layout, self.use_sync = groups, LAYOUTS[ring_impl_type], use_sync

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        # As in yunchang, a module returns the output alone, whatever `return_attn_probs` says.
        out = attend(self._groups, self._layout, query, key, value, replace(options, return_attn_probs=False))
        assert isinstance(out, Tensor)
        if self.use_sync:
            torch.get_device_module(out.device).synchronize(out.device)
        return out


def _check_dims(scatter_idx: int, gather_idx: int, heads_dim: int) -> None:
    if (scatter_idx, gather_idx) != (heads_dim, TOKENS_DIM):
        raise ValueError(
            f"want scatter_idx={heads_dim} (heads) and gather_idx={TOKENS_DIM} (tokens), "
            f"got {scatter_idx} and {gather_idx}"
        )


class LongContextAttention(_Layer):
    """Hybrid attention over the groups of `set_seq_parallel_pg`, on `[batch, local tokens, heads, head_dim]` shards.

    `ring_impl_type` names the order in which they were cut. docs/compat.md lists the other options.
    """

    def __init__(
        self,
        scatter_idx: int = HEADS_DIM,
        gather_idx: int = TOKENS_DIM,
        ring_impl_type: str = "basic",
        use_pack_qkv: bool = False,
        use_sync: bool = False,
        attn_type: AttnType = AttnType.FA,
        attn_processor: None = None,
    ) -> None:
        """`use_pack_qkv` asks for q, k and v in one all-to-all, which changes no result."""
        _check_dims(scatter_idx, gather_idx, HEADS_DIM)
        check_kernel(attn_type, attn_processor)
        super().__init__(current_groups(), ring_impl_type, use_sync)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._attend(query, key, value, Options(*args, **kwargs))


AsyncLongContextAttention = LongContextAttention  # exchanges always overlap with compute here


class LongContextAttentionQKVPacked(_Layer):
    """`LongContextAttention` with q, k and v as one `[batch, local tokens, 3, heads, head_dim]` tensor."""

    def __init__(
        self,
        scatter_idx: int = PACKED_HEADS_DIM,
        gather_idx: int = TOKENS_DIM,
        ring_impl_type: str = "basic",
        use_sync: bool = False,
        attn_type: AttnType = AttnType.FA,
    ) -> None:
        _check_dims(scatter_idx, gather_idx, PACKED_HEADS_DIM)
        check_kernel(attn_type)
        super().__init__(current_groups(), ring_impl_type, use_sync)

    def forward(self, qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        query, key, value = unpack("qkv", qkv)
        return self._attend(query, key, value, Options(*args, **kwargs))


class UlyssesAttention(_Layer):
    """Ulysses attention over a group, by default the world, on contiguous `[batch, tokens, heads, head_dim]` shards."""

    def __init__(
        self,
        sequence_process_group: Any = None,
        scatter_idx: int = HEADS_DIM,
        gather_idx: int = TOKENS_DIM,
        use_sync: bool = False,
        attn_type: AttnType = AttnType.FA,
    ) -> None:
        _check_dims(scatter_idx, gather_idx, HEADS_DIM)
        check_kernel(attn_type)
        super().__init__(Groups(ulysses=sequence_process_group), "basic", use_sync)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # The world may have been made after the module.
        self._groups = Groups(ulysses=group_or_world(self._groups.ulysses))
        return self._attend(query, key, value, Options(*args, **kwargs))
