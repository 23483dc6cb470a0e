"""`MultiheadAttention`: torch's module on our kernels, on one device or on shards."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from ringattn_nn.attention.merging import merge
from ringattn_nn.attention.plan_state import PlanState
from ringattn_nn.attention.spec import refuse_forgotten_plan
from ringattn_nn.config import SPConfig
from ringattn_nn.sdpa import Placing, attend, read_mask
from ringattn_nn.sequence_plan import SequencePlan
from ringattn_nn.upstream import disable_dynamo


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with its arguments and its state dict. It never forms the attention weights.

    Args:
        args, kwargs: those of `torch.nn.MultiheadAttention`.
        config: the ranks that share each sequence. None is one device, or the ranks of the plan that `forward` gets.
    """

    def __init__(self, *args: Any, config: SPConfig | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not (config is None or isinstance(config, SPConfig)):
            raise TypeError(f"config is a {type(config).__name__}; it must be an SPConfig")
        self.config = config
        self.register_forward_pre_hook(_keep_off_the_fast_path)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        plan: SequencePlan | None = None,
        *,
        kv_plan: SequencePlan | None = None,
    ) -> tuple[Tensor, None]:
        """Attend with this rank's shards. Every rank of the group must call it.

        Args:
            query, key, value: `[tokens, batch, features]`; with `batch_first`, `[batch, tokens, features]`.
            key_padding_mask: `[batch, keys]`, whole or sharded like the keys. True, or -1000 and below, is padding.
            attn_mask: `[queries, keys]` or `[batch * heads, queries, keys]`, of the whole sequence. True hides a key,
                as does -1000 and below. Any other bias is refused.
            need_weights, average_attn_weights: taken for torch's callers. There are no weights to return.
            is_causal: says that `attn_mask` is the causal mask, which may then be left out.
            plan: the plan that made the shards. Without one, rank r holds the r-th contiguous chunk.
            kv_plan: the plan that sharded `key` and `value`, if they are another sequence.

        Returns:
            `(output, None)`. The output has the shape of `query`.
        """
        placing = Placing.of(self.config, plan, kv_plan)
        if query.is_nested or key.is_nested or value.is_nested:
            if not (query is key is value and self.batch_first and key_padding_mask is attn_mask is plan is None):
                raise ValueError(
                    "a nested tensor is only taken for self-attention with batch_first, and no mask or plan"
                )
            return self._attend_nested(query, placing, is_causal), None
        if not (query.dim() == key.dim() == value.dim() and query.dim() in (2, 3)):
            shapes = [list(x.shape) for x in (query, key, value)]
            raise ValueError(f"query, key and value have shapes {shapes}; all must have 3 dimensions, or unbatched 2")
        is_batched = query.dim() == 3
        projected = self._project(query, key, value)
        q, k, v = (x[None] if not is_batched else x if self.batch_first else x.transpose(0, 1) for x in projected)
        real, is_whole = None, False
        if key_padding_mask is not None:
            real = _seen("key_padding_mask", key_padding_mask).expand(key_padding_mask.shape)
            real = real if is_batched else real[None]
            if real.dim() != 2 or len(real) != len(k):
                raise ValueError(f"key_padding_mask has shape {list(key_padding_mask.shape)}; it must be [batch, keys]")
            if placing.config.size > 1 and real.shape[1] == k.shape[1]:
                _longest(placing.config, k.shape[1], k.device)  # as a rank does that was given a nested tensor
                real = _gathered(real, placing)
            else:
                is_whole = True
        # Under this hint torch never looks at the mask, and so hides its added keys.
        has_added_keys = not is_causal or key_padding_mask is not None or need_weights
        out = self._attend(q, k, v, real, attn_mask, is_causal, placing, has_added_keys, is_whole)
        return self.out_proj(out[0] if not is_batched else out if self.batch_first else out.transpose(0, 1)), None

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        if self.in_proj_weight is None:
            weights: Any = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        elif query is key and key is value:
            return linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(linear(x, weights[at], biases[at]) for at, x in enumerate((query, key, value)))

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        real: Tensor | None,
        attn_mask: Tensor | None,
        is_causal: bool,
        placing: Placing,
        has_added_keys: bool = True,
        order_matters: bool = False,
    ) -> Tensor:
        """On `[batch, tokens, embed_dim]`. The masks are of the whole sequence."""
        config, plan, kv_plan, _ = placing
        local = q.shape[1], k.shape[1]
        lengths = _told_lengths(config, local, real, attn_mask)
        if plan is not None:
            lengths = plan.seq_len, (kv_plan or plan).seq_len
        if real is not None and real.shape[1] not in (lengths[1], local[1] * config.size):
            raise ValueError(f"key_padding_mask covers {real.shape[1]} keys; the whole sequence has {lengths[1]}")
        seen = None if real is None else real[:, None, None, : lengths[1]]
        if attn_mask is not None:
            shapes = lengths, (len(q) * self.num_heads, *lengths)
            if attn_mask.shape != shapes[0] and attn_mask.shape != shapes[1]:
                raise ValueError(
                    f"attn_mask has shape {list(attn_mask.shape)}; for the whole sequence it must be "
                    f"{list(shapes[0])} or {list(shapes[1])}"
                )
            if not (is_causal := is_causal and lengths[0] == lengths[1]):
                mask = _seen("attn_mask", attn_mask)
                is_shared = mask.dim() == 2 or len(mask) == 1
                mask = mask[(None,) * (4 - mask.dim())] if is_shared else mask.unflatten(0, (len(q), -1))
                seen = mask if seen is None else mask & seen
        is_plain = seen is attn_mask is None and local[0] == local[1]
        if plan is None and config.size > 1 and not is_plain:
            placing = _as_chunks(config, lengths, real, order_matters or is_causal or attn_mask is not None)
        q, k, v = (self._heads(x) for x in (q, k, v))
        added = self._added_keys(k) if has_added_keys else None
        dropout = self.dropout if self.training else 0.0
        out, lse = attend(q, k, v, seen, placing, added is not None, causal=is_causal, dropout=dropout)
        out = out.transpose(1, 2)
        if added is not None:  # every rank has these
            more, more_lse = attend(
                q, *added, None, Placing(config, is_local=True), True, causal=False, dropout=dropout
            )
            out = merge((out, lse), (more.transpose(1, 2), more_lse))[0]
        return out.flatten(2)

    def _attend_nested(self, rows: Tensor, placing: Placing, is_causal: bool) -> Tensor:
        """In evaluation `nn.TransformerEncoder` passes these in place of a padding mask, as each rank sees fit."""
        parts = rows.unbind()
        counts = [len(part) for part in parts]
        width = _longest(placing.config, max(counts), rows.device)
        x = torch.stack([pad(part, (0, 0, 0, width - len(part))) for part in parts])
        real = torch.arange(width, device=x.device) < torch.tensor(counts, device=x.device)[:, None]
        q, k, v = self._project(x, x, x)
        out = self.out_proj(self._attend(q, k, v, _gathered(real, placing), None, is_causal, placing))
        return torch.nested.as_nested_tensor(
            [row[:count] for row, count in zip(out, counts, strict=True)], layout=rows.layout
        )

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _added_keys(self, like: Tensor) -> tuple[Tensor, Tensor] | None:
        """The keys and values of `add_bias_kv` and `add_zero_attn`."""
        if self.bias_k is None and not self.add_zero_attn:
            return None
        none = like.new_zeros(1, 0, self.embed_dim)
        added = (
            pad(none if bias is None else bias.to(like.dtype), (0, 0, 0, int(self.add_zero_attn)))
            for bias in (self.bias_k, self.bias_v)
        )
        k, v = (self._heads(x.expand(len(like), -1, -1)) for x in added)
        return k, v

    def extra_repr(self) -> str:
        return "" if self.config is None else repr(self.config)


def _keep_off_the_fast_path(module: nn.Module, args: tuple[Any, ...]) -> None:
    """In evaluation `nn.TransformerEncoderLayer` takes the weights and attends by itself, unless there is a hook."""


def _seen(name: str, mask: Tensor) -> Tensor:
    seen = read_mask(name, mask)
    return ~seen if mask.dtype == torch.bool else seen


def _told_lengths(
    config: SPConfig, local: tuple[int, int], real: Tensor | None, attn_mask: Tensor | None
) -> tuple[int, int]:
    """Of all queries and all keys. A mask may tell that they do not divide by the ranks."""
    told = attn_mask.shape[-2:] if attn_mask is not None else (0, 0 if real is None else real.shape[1])
    queries, keys = (
        whole if -(-whole // config.size) == own else own * config.size for whole, own in zip(told, local, strict=False)
    )
    return queries, keys


@disable_dynamo
def _as_chunks(config: SPConfig, lengths: tuple[int, int], real: Tensor | None, order_matters: bool) -> Placing:
    """For a call without a plan. If some plan has cut the shards, the masks must say all that it would."""
    plan, kv_plan = (_chunks(config, length) for length in lengths)

    def hides_filler(maker: PlanState) -> bool:
        hidden = real is not None and not real[:, maker.tokens.length :].any()
        return not maker.is_masked or (not maker.is_reordered and (hidden or maker.tokens.length == lengths[1]))

    def misplaces(maker: PlanState) -> bool:
        return maker.has_own_masks or (maker.is_reordered and order_matters)

    refuse_forgotten_plan(config.group, plan.local_len, misplaces)
    refuse_forgotten_plan(config.group, kv_plan.local_len, lambda maker: misplaces(maker) or not hides_filler(maker))
    return Placing(config, plan, None if kv_plan is plan else kv_plan)


@disable_dynamo
def _longest(config: SPConfig, length: int, device: torch.device) -> int:
    """Of the ranks' rows, which a nested tensor has without their padding."""
    lengths = config.all_gather(torch.tensor(length, device=device))
    if not lengths.all():
        raise ValueError(
            "a rank has nothing but padding, which nn.TransformerEncoder's nested tensors cannot hold; make the "
            "encoder with enable_nested_tensor=False, or set its use_nested_tensor to False"
        )
    return int(lengths.max())


@disable_dynamo
def _gathered(real: Tensor, placing: Placing) -> Tensor:
    plan = placing.kv_plan or placing.plan or _chunks(placing.config, real.shape[1] * placing.config.size)
    return plan.gather(real.to(torch.uint8)).bool()


@lru_cache(8)
def _chunks(config: SPConfig, length: int) -> SequencePlan:
    return config.plan(length, layout="contiguous", causal=False)
