"""The attention and mask functions that transformers calls. A call that is not sharded goes to the stock pair."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.call import CallMask, LayerMask
from ringattn_nn.hf.enable.foreign import is_foreign
from ringattn_nn.hf.enable.swaps import namespaces_of
from ringattn_nn.modules import HybridSPAttention

# FlashAttention's wrapper picks its kernel by the model's implementation name, so it cannot run under ours.
USABLE_UNDER_OUR_NAME = ("sdpa", "eager", "flex_attention")
NAME_PREFIX = "ringattn_nn_over_"
# Any other tensor that a layer hands to attention is a term of the scores, or a choice of keys, that we do not know.
KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position", "logits_to_keep")


def register(stock: str) -> str:
    """Register the pair of functions that leave unsharded calls to `stock`, and return their name."""
    name = NAME_PREFIX + stock
    AttentionInterface.register(name, partial(attend, stock))
    AttentionMaskInterface.register(name, partial(make_mask, stock))
    return name


def is_users_own(name: str) -> bool:
    """Whether that implementation was registered by the user. Kernels from the Hub have a slash in their names."""
    return "/" not in name and is_foreign(AttentionInterface().get(name))


@contextmanager
def named(config: Any, name: str) -> Iterator[None]:
    """For a while, the layers that have this config attend with that implementation."""
    attribute = upstream.ATTENTION_NAME.checked()
    before = getattr(config, attribute)
    setattr(config, attribute, name)
    try:
        yield
    finally:
        setattr(config, attribute, before)


def make_mask(stock: str, /, *, attention_mask: Any = None, **request: Any) -> Any:
    """The `AttentionMaskInterface` function."""
    if not isinstance(attention_mask, CallMask):
        return AttentionMaskInterface()[stock](attention_mask=attention_mask, **request)
    return LayerMask(attention_mask.call, attention_mask.call.pattern(request))


def attend(
    stock: str, module: nn.Module, /, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes `[batch, heads, tokens, head_dim]`; returns `[batch, tokens, heads, head_dim]` and the weights, if any."""
    if not isinstance(attention_mask, LayerMask) or attention_mask.pattern is None:
        if options.get("sp_plan") is not None or isinstance(attention_mask, (CallMask, LayerMask)):
            raise ValueError(f"{type(module).__name__} builds an attention mask of its own, of an unknown kind")
        return stock_attention(stock, module)(module, query, key, value, attention_mask, **options)

    call, pattern = attention_mask.call, attention_mask.pattern
    call.has_attended = True
    refuse_unsupported(module, attention_mask, options)
    if key.shape[2] != query.shape[2]:
        raise ValueError(f"{type(module).__name__} attends to keys that are not one per token, which cannot be sharded")
    if stock == "eager":
        call.check_eager(partial(eager_attention, module), query, key, value, options)
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if len(q) == 1 < len(call.real):  # CountingForward has laid the rows end to end
        q, k, v = (tensor[0].unflatten(0, (len(call.real), -1)) for tensor in (q, k, v))
    attention = HybridSPAttention(
        call.config,
        causal=pattern.causal,
        window=pattern.window,
        scale=options.get("scaling"),
        softcap=options.get("softcap"),
        dropout=options.get("dropout", 0.0),  # the model passes 0 in eval mode
    )
    output = attention_mask.attend(attention, q, k, v, options.get("s_aux")).contiguous()  # some models view it
    return output.view(len(query), -1, *output.shape[2:]), None


def stock_attention(stock: str, module: nn.Module) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """transformers' attention function of that name."""
    return eager_attention if stock == "eager" else AttentionInterface()[stock]


def eager_attention(module: nn.Module, /, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    """Each model has its own, beside its attention class."""
    for namespace in namespaces_of(module):
        if upstream.EAGER_ATTENTION in namespace:
            return namespace[upstream.EAGER_ATTENTION](module, *args, **options)
    raise ValueError(f"{type(module).__name__} has no eager_attention_forward; load it with attn_implementation='sdpa'")


def refuse_unsupported(module: nn.Module, mask: LayerMask, options: dict[str, Any]) -> None:
    """Raise for a tensor among the options that would change the scores."""
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in (*KNOWN_TENSORS, *mask.STANDS_FOR, *mask.call.keywords):
            raise ValueError(f"{type(module).__name__} passes {name} to attention, which cannot be sharded")
