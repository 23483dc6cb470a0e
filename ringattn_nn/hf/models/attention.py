"""The attention and mask functions that transformers calls. A call that is not sharded goes to the stock pair."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ringattn_nn.hf.models.mask import ShardedMask
from ringattn_nn.modules import HybridSPAttention

# FlashAttention's wrapper picks its kernel by the model's implementation name, so it cannot run under ours.
USABLE_UNDER_OUR_NAME = ("sdpa", "eager", "flex_attention")
NAME_PREFIX = "ringattn_nn_over_"
UNSUPPORTED_SCORE_TERMS = ("position_bias", "alibi", "head_mask", "indices")


def register(stock: str) -> str:
    """Register the pair of functions that leave unsharded calls to `stock`, and return their name."""
    name = NAME_PREFIX + stock
    AttentionInterface.register(name, partial(attend, stock))
    AttentionMaskInterface.register(name, partial(make_mask, stock))
    return name


def make_mask(stock: str, /, *, attention_mask: Any = None, **request: Any) -> Any:
    if not isinstance(attention_mask, ShardedMask):
        return AttentionMaskInterface()[stock](attention_mask=attention_mask, **request)
    # transformers clears this flag whenever the pattern is more than causal with a window.
    if not request.get("allow_is_causal_skip", True):
        raise ValueError(
            "the model asks for a bidirectional or custom attention mask; only causal masks, with or without a "
            "sliding window, can be sharded"
        )
    return attention_mask.with_window(request.get("local_size"))


def attend(
    stock: str, module: nn.Module, /, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes `[batch, heads, tokens, head_dim]`; returns `[batch, tokens, heads, head_dim]` and the weights, if any."""
    if not isinstance(attention_mask, ShardedMask):
        if options.get("sp_plan") is not None:
            raise ValueError(f"{type(module).__name__} builds an attention mask of its own, which cannot be sharded")
        return stock_attention(stock, module)(module, query, key, value, attention_mask, **options)

    refuse_unsupported(module, options)
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    attention = HybridSPAttention(
        attention_mask.config,
        causal=True,
        window=None if attention_mask.window is None else (attention_mask.window - 1, 0),
        scale=options.get("scaling"),
        softcap=options.get("softcap"),
        dropout=options.get("dropout", 0.0),  # the model passes 0 in eval mode
    )
    return attention_mask.attend(attention, q, k, v, options.get("s_aux")), None


def stock_attention(stock: str, module: nn.Module) -> Callable[..., tuple[Tensor, Tensor | None]]:
    if stock == "eager":  # each model has its own, beside its attention class
        return sys.modules[type(module).forward.__module__].eager_attention_forward
    return AttentionInterface()[stock]


def refuse_unsupported(module: nn.Module, options: dict[str, Any]) -> None:
    for name in UNSUPPORTED_SCORE_TERMS:
        if options.get(name) is not None:
            raise ValueError(f"{type(module).__name__} passes {name} to attention, which cannot be sharded")
