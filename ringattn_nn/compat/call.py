"""One call in yunchang's terms, made through this package's module."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ringattn_nn.config import SPConfig
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.sequence_plan import SequencePlan

PLANS_KEPT = 32
UNBOUNDED = -1


class AttnType(Enum):
    """yunchang's kernels. This package's own kernel serves for every exact one."""

    AITER = "aiter"
    FA = "fa"
    FA3 = "fa3"
    FLASHINFER = "flashinfer"
    TORCH_MATH = "torch_math"
    TORCH_FLASH = "torch_flash"
    TORCH_EFFICIENT = "torch_efficient"
    TORCH_CUDNN = "torch_cudnn"
    SAGE_AUTO = "sage_auto"
    SAGE_FP16 = "sage_fp16"
    SAGE_FP16_TRITON = "sage_fp16_triton"
    SAGE_FP8 = "sage_fp8"
    SAGE_FP8_SM90 = "sage_fp8_sm90"
    SPARSE_SAGE = "sparse_sage"
    NPU = "npu"

    @classmethod
    def from_string(cls, s: str) -> AttnType:
        return cls(s)


@dataclass
class Options:
    """What follows the tensors in every call, in yunchang's order."""

    dropout_p: float = 0.0
    softmax_scale: float | None = None
    causal: bool = False
    window_size: tuple[int, int] = (UNBOUNDED, UNBOUNDED)
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    deterministic: bool = False
    return_attn_probs: bool = False


class Groups(NamedTuple):
    ring: Any = None
    ulysses: Any = None


def group_or_world(group: Any) -> Any:
    return dist.group.WORLD if group is None else group


def check_kernel(attn_type: AttnType, attn_processor: object = None) -> None:
    kernel = AttnType(getattr(attn_type, "value", attn_type))
    if kernel is AttnType.NPU or "SAGE" in kernel.name:
        raise ValueError(f"attn_type={kernel} is not supported: want an exact kernel, such as AttnType.FA")
    if attn_processor is not None:
        raise ValueError("attn_processor is not supported: it belongs to sparse attention, and this is exact")


@cache
def _planner(groups: Groups, deterministic: bool) -> tuple[SPConfig, Callable[[str, int], SequencePlan]]:
    """Plans are kept, so that ranks compare their arguments once per shape and later calls need no host sync.

    Each group has its own store, so that all its ranks forget a plan at the same call.
    """
    config = SPConfig(*groups, deterministic=deterministic)

    @lru_cache(PLANS_KEPT)
    def plan(layout: str, tokens: int) -> SequencePlan:
        per_ring_rank = tokens * config.ulysses_size
        if layout == "zigzag" and per_ring_rank % 2:
            raise ValueError(f"a zigzag shard is two equal chunks, but a ring rank has {per_ring_rank} tokens")
        return config.plan(tokens * config.size, layout=layout)

    return config, plan


def attend(groups: Groups, layout: str, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    """The output, or `(output, lse, None)` with `return_attn_probs`."""
    if q.ndim != 4 or k.ndim != 4:
        raise ValueError(f"want [batch, tokens, heads, head_dim], got q {tuple(q.shape)} and k {tuple(k.shape)}")
    config, plan = _planner(groups, options.deterministic)
    left, right = (None if side == UNBOUNDED else side for side in options.window_size)
    attention = HybridSPAttention(
        config,
        causal=options.causal,
        window=None if left is None and right is None else (left, right),
        scale=options.softmax_scale,
        softcap=options.softcap or None,
        dropout=options.dropout_p,
    )
    result = attention(
        q,
        k,
        v,
        plan(layout, q.shape[1]),
        kv_plan=None if k.shape[1] == q.shape[1] else plan(layout, k.shape[1]),
        alibi_slopes=options.alibi_slopes,
        return_lse=options.return_attn_probs,
    )
    return (*result, None) if options.return_attn_probs else result


def unpack(name: str, packed: Tensor) -> tuple[Tensor, ...]:
    """`name` is "kv" or "qkv": one letter for each tensor."""
    if packed.ndim < 4 or packed.shape[-3] != len(name):
        raise ValueError(f"{name} must be [..., tokens, {len(name)}, heads, head_dim], got {tuple(packed.shape)}")
    return packed.unbind(-3)
