"""The `*_func` calls. Their options are those of `FunctionOptions`, by position or by name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ringattn_nn.compat.call import AttnType, Groups, Options, attend, check_kernel, group_or_world, unpack
from ringattn_nn.engine.decode import merge

SOFTCAP_POSITION = 4


@dataclass
class FunctionOptions(Options):
    group: Any = None
    attn_type: AttnType = AttnType.FA
    attn_processor: None = None


def _options(*args: Any, **kwargs: Any) -> FunctionOptions:
    # sp_aurora's functions have no softcap, so their slopes (a tensor or None) stand where yunchang has a number.
    if len(args) > SOFTCAP_POSITION and not isinstance(args[SOFTCAP_POSITION], int | float):
        args = (*args[:SOFTCAP_POSITION], 0.0, *args[SOFTCAP_POSITION:])
    options = FunctionOptions(*args, **kwargs)
    check_kernel(options.attn_type, options.attn_processor)
    return options


def _ring(layout: str, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    options = _options(*args, **kwargs)
    return attend(Groups(ring=group_or_world(options.group)), layout, q, k, v, options)


def ulysses_flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    options = _options(*args, **kwargs)
    return attend(Groups(ulysses=group_or_world(options.group)), "contiguous", q, k, v, options)


def _ring_varlen(
    layout: str, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """The caller has sharded every document by itself, so each gets its own ring."""
    bounds = cu_seqlens.tolist()
    lengths = [end - start for start, end in pairwise(bounds) if end != start]
    if q.ndim != 3 or not len(q) == len(k) == len(v):
        raise ValueError(f"want [tokens, heads, head_dim] of one length, got q {tuple(q.shape)}, k {tuple(k.shape)}")
    if not lengths or bounds[0] != 0 or bounds[-1] != len(q) or min(lengths) < 0:
        raise ValueError(f"cu_seqlens must rise from 0 to this rank's {len(q)} tokens, got {bounds}")
    if max(lengths) > max_seqlen:
        raise ValueError(f"max_seqlen is {max_seqlen}, but cu_seqlens has a document of {max(lengths)} tokens")
    documents = zip(*(tensor[None].split(lengths, dim=1) for tensor in (q, k, v)), strict=True)
    results = [_ring(layout, *document, *args, **kwargs) for document in documents]
    if isinstance(results[0], Tensor):
        return torch.cat(results, dim=1)[0]
    outs, lses, _ = zip(*results, strict=True)
    return torch.cat(outs, dim=1)[0], torch.cat(lses, dim=2)[0], None


def _kvpacked(function: Callable[..., Any], q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return function(q, *unpack("kv", kv), *args, **kwargs)


def _qkvpacked(function: Callable[..., Any], qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return function(*unpack("qkv", qkv), *args, **kwargs)


ring_flash_attn_func = ring_pytorch_attn_func = ring_flashinfer_attn_func = partial(_ring, "contiguous")
ring_flash_attn_kvpacked_func = ring_flashinfer_attn_kvpacked_func = partial(_kvpacked, ring_flash_attn_func)
ring_flash_attn_qkvpacked_func = ring_flashinfer_attn_qkvpacked_func = partial(_qkvpacked, ring_flash_attn_func)

zigzag_ring_flash_attn_func = partial(_ring, "zigzag")
zigzag_ring_flash_attn_kvpacked_func = partial(_kvpacked, zigzag_ring_flash_attn_func)
zigzag_ring_flash_attn_qkvpacked_func = partial(_qkvpacked, zigzag_ring_flash_attn_func)

stripe_flash_attn_func = partial(_ring, "striped")
stripe_flash_attn_kvpacked_func = partial(_kvpacked, stripe_flash_attn_func)
stripe_flash_attn_qkvpacked_func = partial(_qkvpacked, stripe_flash_attn_func)

ring_flash_attn_varlen_func = partial(_ring_varlen, "contiguous")
ring_flash_attn_varlen_kvpacked_func = partial(_kvpacked, ring_flash_attn_varlen_func)
ring_flash_attn_varlen_qkvpacked_func = partial(_qkvpacked, ring_flash_attn_varlen_func)

zigzag_ring_flash_attn_varlen_func = partial(_ring_varlen, "zigzag")
zigzag_ring_flash_attn_varlen_kvpacked_func = partial(_kvpacked, zigzag_ring_flash_attn_varlen_func)
zigzag_ring_flash_attn_varlen_qkvpacked_func = partial(_qkvpacked, zigzag_ring_flash_attn_varlen_func)

ulysses_flash_attn_kvpacked_func = partial(_kvpacked, ulysses_flash_attn_func)
ulysses_flash_attn_qkvpacked_func = partial(_qkvpacked, ulysses_flash_attn_func)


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
    return merge(torch.stack([out, block_out.float()]), torch.stack([lse, block_lse]))
