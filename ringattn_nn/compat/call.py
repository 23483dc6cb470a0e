"""One call in yunchang's terms, made through this package's module."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from ringattn_nn.attention.plan_state import PlanState
from ringattn_nn.config import SPConfig
from ringattn_nn.modes import unobserved
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.plan.layouts import lay_out_each
from ringattn_nn.plan.masks import MaskArguments, read_tokens
from ringattn_nn.sequence_plan import SequencePlan

PLANS_KEPT = 32
UNBOUNDED = -1
SOFTCAP_POSITION = 4
# Rings on which this rank has cut its shard by its world rank, though its place in the sequence is another.
misplaced_shards: WeakSet[Any] = WeakSet()

Result = Tensor | tuple[Tensor, Tensor, None]  # the output, or with `return_attn_probs` also its lse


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
        """The member whose value is `s`."""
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


@dataclass
class FunctionOptions(Options):
    group: Any = None
    attn_type: AttnType = AttnType.FA
    attn_processor: None = None


def function_options(*args: Any, **kwargs: Any) -> FunctionOptions:
    # sp_aurora's functions have no softcap, so their slopes (a tensor or None) stand where yunchang has a number.
    if len(args) > SOFTCAP_POSITION and not isinstance(args[SOFTCAP_POSITION], int | float):
        args = (*args[:SOFTCAP_POSITION], 0.0, *args[SOFTCAP_POSITION:])
    options = FunctionOptions(*args, **kwargs)
    check_kernel(options.attn_type, options.attn_processor)
    return options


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


class Planner:
    """Plans are kept, so that a later layer finds its schedule made and needs no host sync."""

    def __init__(self, groups: Groups, deterministic: bool) -> None:
        self.config = SPConfig(*groups, deterministic=deterministic)
        self.of_shards = lru_cache(PLANS_KEPT)(self._of_shards)
        self.of_sharded_documents = lru_cache(PLANS_KEPT)(self._of_sharded_documents)
        self.of_documents = lru_cache(PLANS_KEPT)(self._of_documents)

    def _of_shards(self, layout: str, tokens: int) -> SequencePlan:
        _check_halves(layout, tokens * self.config.ulysses_size)
        return self.config.plan(tokens * self.config.size, layout=layout)

    @unobserved
    def _of_sharded_documents(self, layout: str, lengths: tuple[int, ...]) -> SequencePlan:
        """`lengths` are those of a rank's shards."""
        ranks, rank = self.config.size, self.config.rank
        _check_halves(layout, *lengths)
        offsets = [0, *accumulate(length * ranks for length in lengths)]
        tokens = read_tokens(offsets[-1], MaskArguments(cu_seqlens=offsets), torch.device("cpu"))
        return SequencePlan(self.config, PlanState(tokens, ranks, 1, rank, lay_out_each(layout, ranks, lengths)))

    def _of_documents(self, offsets: tuple[int, ...]) -> SequencePlan:
        return self.config.plan(offsets[-1], layout="contiguous", cu_seqlens=offsets)


planner = cache(Planner)


def _check_halves(layout: str, *lengths: int) -> None:
    if layout == "zigzag" and (odd := next((length for length in lengths if length % 2), None)):
        raise ValueError(f"a zigzag shard is two equal chunks, but a ring rank has {odd} tokens")


def attend(groups: Groups, layout: str, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Result:
    if q.ndim != 4 or k.ndim != 4:
        raise ValueError(f"want [batch, tokens, heads, head_dim], got q {tuple(q.shape)} and k {tuple(k.shape)}")
    plans = planner(groups, options.deterministic)
    order_matters = options.causal or max(options.window_size) != UNBOUNDED or options.alibi_slopes is not None
    if order_matters and groups.ring in misplaced_shards and (agreement := plans.config.agreement) is not None:
        advice = f"cut it with rank={plans.config.rank}, its place in the sequence"
        agreement.fail("attention", ValueError(f"with use_ulysses_low=False this rank has the wrong shard: {advice}"))
    return attend_with(plans.of_shards(layout, q.shape[1]), plans.of_shards(layout, k.shape[1]), q, k, v, options)


def attend_with(
    plan: SequencePlan, kv_plan: SequencePlan | None, q: Tensor, k: Tensor, v: Tensor, options: Options
) -> Result:
    """The output, or `(output, lse, None)` with `return_attn_probs`."""
    left, right = (None if side == UNBOUNDED else side for side in options.window_size)
    attention = HybridSPAttention(
        plan.config,
        causal=options.causal,
        window=None if left is None and right is None else (left, right),
        scale=options.softmax_scale,
        softcap=options.softcap or None,
        dropout=options.dropout_p,
    )
    result = attention(
        q, k, v, plan, kv_plan=kv_plan, alibi_slopes=options.alibi_slopes, return_lse=options.return_attn_probs
    )
    return (result[0], result[1], None) if options.return_attn_probs else result


def unpack(name: str, packed: Tensor) -> tuple[Tensor, ...]:
    """`name` is "kv" or "qkv": one letter for each tensor."""
    if packed.ndim < 4 or packed.shape[-3] != len(name):
        raise ValueError(f"{name} must be [..., tokens, {len(name)}, heads, head_dim], got {tuple(packed.shape)}")
    return packed.unbind(-3)
