"""Standing in for SDPA inside a block that runs on a shard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ringattn_nn.attention.merging import merge
from ringattn_nn.config import SPConfig
from ringattn_nn.diffusion.shards import Span
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.sdpa import Placing, attend, has_no_bias, read_mask, visible
from ringattn_nn.sequence_plan import SequencePlan
from ringattn_nn.upstream import assert_on_device

UNSUPPORTED_MASK = "a mask that does more than hide padding"


class SdpaCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


class Route(NamedTuple):
    """How to run the SDPA call that has these lengths. Without `keys`, every rank has them all."""

    query_len: int
    key_len: int
    keys: Span | None = None
    plan: SequencePlan | None = None
    kv_plan: SequencePlan | None = None  # None if the queries and the keys are the sharded tokens and nothing else
    real_keys: Tensor | None = None  # which of this rank's keys `kv_plan` shows, if not all
    has_mask: bool = False  # `plan` holds the call's mask


class ShardedAttention(TorchFunctionMode):
    """It keeps no state, which a recomputation, a compiled block or a cache that skips a layer would upset."""

    def __init__(self, config: SPConfig, routes: Sequence[Route], local_len: int) -> None:
        super().__init__()
        self.config, self.routes, self.local_len = config, routes, local_len

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.unflatten:  # whose Python code the compiler cannot follow
            return torch.unflatten(*args, **(kwargs or {}))
        if func is not scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        call = SdpaCall(*args, **(kwargs or {}))
        route = self.route_of(call.query.shape[-2], call.key.shape[-2])
        if route.keys is not None:
            return self.attend(call, route, route.keys)
        if not self.config.deterministic:
            return func(*args, **(kwargs or {}))
        seen = None if call.attn_mask is None else read_mask("attn_mask", call.attn_mask)
        return self.attend_here(call, None if seen is None else seen[(None,) * (4 - seen.dim())])[0]

    def route_of(self, query_len: int, key_len: int) -> Route:
        for route in self.routes:
            if route.key_len == key_len and (route.keys is None or route.query_len == query_len):
                return route
        route, *rest = self.routes
        if route.keys is None or route.keys.start or not route.keys.others or any(other.keys is None for other in rest):
            raise ValueError(f"a block attends with {query_len} queries and {key_len} keys, as it did not when probed")
        # The prompt comes last, and the block has cut its padding off.
        plan = self.config.plan(query_len * self.config.size, layout="contiguous", causal=False)
        return route._replace(plan=plan, keys=Span(-2, 0, route.keys.others + key_len - route.key_len))

    def attend(self, call: SdpaCall, route: Route, keys: Span) -> Tensor:
        """Over the ring to the sharded keys, and here to those that are whole."""
        q, k, v = call.query.transpose(1, 2), call.key.transpose(1, 2), call.value.transpose(1, 2)
        sharded = HybridSPAttention(self.config, causal=call.is_causal, scale=call.scale, dropout=call.dropout_p)
        own, real_queries, real_keys = slice(keys.start, keys.start + self.local_len), None, None
        if call.attn_mask is not None and not route.has_mask:
            real_queries, real_keys, is_padding = read_padding(
                call.attn_mask, len(q), Span(-1, keys.start, keys.others), route.real_keys
            )
            assert_on_device(is_padding, f"a sharded block gave attention {UNSUPPORTED_MASK}")
        if route.kv_plan is None:
            out = sharded(q[:, own], k[:, own], v[:, own], route.plan)
            out = out if q.shape[1] == self.local_len else pad(out, (0, 0, 0, 0, 0, q.shape[1] - self.local_len))
        elif not keys.others:
            out = sharded(q, k[:, own], v[:, own], route.plan, kv_plan=route.kv_plan)
        else:
            far = sharded(q, k[:, own], v[:, own], route.plan, kv_plan=route.kv_plan, return_lse=True)
            k, v = (torch.cat(keys.beside(x), 2) for x in (call.key, call.value))
            seen = None if real_keys is None else real_keys[:, None, None]
            near, lse = self.attend_here(SdpaCall(call.query, k, v, None, *call[4:]), seen, return_lse=True)
            out = merge(far, (near.transpose(1, 2), lse))[0]
        if real_queries is not None and real_queries.shape[1] > 1:
            out = out * real_queries[:, :, None, None]
        return out.transpose(1, 2)

    def attend_here(self, call: SdpaCall, seen: Tensor | None, return_lse: bool = False) -> tuple[Tensor, Any]:
        options: dict[str, Any] = {"causal": call.is_causal, "scale": call.scale, "dropout": call.dropout_p}
        return attend(*call[:3], seen, Placing(self.config, is_local=True), return_lse, **options)


def read_padding(mask: Tensor, batch: int, keys: Span, real: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """From SDPA's mask: the queries that see anything, the whole keys that are seen, and whether that says it all.

    `real` is what the sharded keys are expected to be, by default all seen. Nothing here waits for the device.
    """
    mask = mask[(None,) * (4 - mask.dim())]
    seen = visible(mask).expand(batch, -1, -1, -1)
    queries, columns = seen[:, 0].any(2), seen[:, 0].any(1)
    own = torch.ones_like(keys.tokens(columns)) if real is None else real.expand(batch, -1)
    is_padding = (seen == (queries[:, :, None] & keys.replace(columns, own)[:, None])[:, None]).all()
    if mask.dtype != torch.bool:  # a query whose keys are all merely very negative would see them all
        is_padding = is_padding & has_no_bias(mask) & (queries | mask.isinf().all(3).all(1)).all()
    return queries, torch.cat(keys.beside(columns), 1), is_padding
