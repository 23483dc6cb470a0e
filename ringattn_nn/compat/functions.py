"""The `*_func` calls. Their options are those of `FunctionOptions`, by position or by name."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ringattn_nn.attention.decode import merge_stacked
from ringattn_nn.compat.call import Groups, Result, attend, function_options, group_or_world, unpack
from ringattn_nn.compat.varlen import llama3_flash_attn_varlen_func, ring_varlen


def _bound(function: Callable[..., Result], first: object) -> Callable[..., Result]:
    bound = partial(function, first)
    bound.__doc__ = function.__doc__
    return bound


def _ring(layout: str, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Result:
    """Ring attention over `group`. Takes and returns `[batch, local tokens, heads, head_dim]` shards.

    The function's name says in which order they were cut. docs/compat.md lists the options.
    """
    options = function_options(*args, **kwargs)
    return attend(Groups(ring=group_or_world(options.group)), layout, q, k, v, options)


def ulysses_flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Result:
    """Ulysses attention over `group`. Takes and returns contiguous `[batch, local tokens, heads, head_dim]` shards."""
    options = function_options(*args, **kwargs)
    return attend(Groups(ulysses=group_or_world(options.group)), "contiguous", q, k, v, options)


def _kvpacked(function: Callable[..., Result], q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Result:
    """As the function without `kvpacked` in its name, with k and v as `[..., tokens, 2, heads, head_dim]`."""
    return function(q, *unpack("kv", kv), *args, **kwargs)


def _qkvpacked(function: Callable[..., Result], qkv: Tensor, *args: Any, **kwargs: Any) -> Result:
    """As the function without `qkvpacked` in its name, with q, k and v as `[..., tokens, 3, heads, head_dim]`."""
    return function(*unpack("qkv", qkv), *args, **kwargs)


ring_flash_attn_func = ring_pytorch_attn_func = ring_flashinfer_attn_func = _bound(_ring, "contiguous")
ring_flash_attn_kvpacked_func = ring_flashinfer_attn_kvpacked_func = _bound(_kvpacked, ring_flash_attn_func)
ring_flash_attn_qkvpacked_func = ring_flashinfer_attn_qkvpacked_func = _bound(_qkvpacked, ring_flash_attn_func)

zigzag_ring_flash_attn_func = _bound(_ring, "zigzag")
zigzag_ring_flash_attn_kvpacked_func = _bound(_kvpacked, zigzag_ring_flash_attn_func)
zigzag_ring_flash_attn_qkvpacked_func = _bound(_qkvpacked, zigzag_ring_flash_attn_func)

stripe_flash_attn_func = _bound(_ring, "striped")
stripe_flash_attn_kvpacked_func = _bound(_kvpacked, stripe_flash_attn_func)
stripe_flash_attn_qkvpacked_func = _bound(_qkvpacked, stripe_flash_attn_func)

ring_flash_attn_varlen_func = _bound(ring_varlen, "contiguous")
ring_flash_attn_varlen_kvpacked_func = _bound(_kvpacked, ring_flash_attn_varlen_func)
ring_flash_attn_varlen_qkvpacked_func = _bound(_qkvpacked, ring_flash_attn_varlen_func)

zigzag_ring_flash_attn_varlen_func = _bound(ring_varlen, "zigzag")
zigzag_ring_flash_attn_varlen_kvpacked_func = _bound(_kvpacked, zigzag_ring_flash_attn_varlen_func)
zigzag_ring_flash_attn_varlen_qkvpacked_func = _bound(_qkvpacked, zigzag_ring_flash_attn_varlen_func)

ulysses_flash_attn_kvpacked_func = _bound(_kvpacked, ulysses_flash_attn_func)
ulysses_flash_attn_qkvpacked_func = _bound(_qkvpacked, ulysses_flash_attn_func)

llama3_flash_attn_varlen_kvpacked_func = _bound(_kvpacked, llama3_flash_attn_varlen_func)
llama3_flash_attn_varlen_qkvpacked_func = _bound(_qkvpacked, llama3_flash_attn_varlen_func)

RING_IMPL_DICT = {
    "basic": ring_flash_attn_func,
    "basic_pytorch": ring_pytorch_attn_func,
    "basic_flashinfer": ring_flashinfer_attn_func,
    "strip": stripe_flash_attn_func,
    "zigzag": zigzag_ring_flash_attn_func,
}
RING_IMPL_QKVPACKED_DICT = {name: _bound(_qkvpacked, function) for name, function in RING_IMPL_DICT.items()}


def update_out_and_lse(
    out: Tensor | None, lse: Tensor | None, block_out: Tensor, block_lse: Tensor, slice_: Any = None
) -> tuple[Tensor, Tensor]:
    """Merge one block into a running fp32 result, or into `slice_` of it in place.

    `block_lse` is `[batch, heads, tokens]`, and the running `lse` is `[batch, tokens, heads, 1]`.
    """
    block_lse = rearrange(block_lse, "... heads tokens -> ... tokens heads 1")
    if out is None or lse is None:
        if slice_ is not None:
            raise ValueError("slice_ needs a running result, but out or lse is None")
        return block_out.float(), block_lse
    if slice_ is not None:
        out[slice_], lse[slice_] = _merge(out[slice_], lse[slice_], block_out, block_lse)
        return out, lse
    return _merge(out, lse, block_out, block_lse)


def _merge(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> tuple[Tensor, Tensor]:
    return merge_stacked(torch.stack([out, block_out.float()]), torch.stack([lse, block_lse]))
