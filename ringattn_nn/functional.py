"""`attention`: the same kernels and options on one device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ringattn_nn.attention import entry
from ringattn_nn.attention.arguments import check_flag, read_options
from ringattn_nn.attention.group import one_device
from ringattn_nn.attention.handles import handle_to
from ringattn_nn.attention.operators import Site
from ringattn_nn.backends import Backend
from ringattn_nn.plan.masks import Masks, Window


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    attention_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    block_ids: Tensor | None = None,
    backend: str | Backend = "auto",
    deterministic: bool = False,
    heads_first: bool = False,
) -> Any:
    """Attention over `[batch, tokens, heads, head_dim]` tensors. Returns the output, or `(output, lse)`.

    The options are those of `HybridSPAttention` and `SPConfig.plan`. With unequal lengths the last query stands at the
    last key, and `attention_mask` covers the keys alone. Dropout applies whenever it is above 0.
    """
    check_flag("deterministic", deterministic)
    check_flag("heads_first", heads_first)
    options, tensors = read_options(causal, window, scale, softcap, dropout), (q, k, v, alibi_slopes, sinks)
    masks = Masks(attention_mask, document_ids, cu_seqlens, block_ids)
    if not entry.is_traced(q):
        group, given = one_device(backend, deterministic), None if masks.are_absent else masks
        return entry.attend(group, tensors, options, (None, None), given, heads_first, return_lse)
    if isinstance(backend, str):
        site = Site(backend=backend, deterministic=deterministic)
    else:
        site = Site(handle_to(one_device(backend, deterministic)))
    return entry.attend_as_operator(lambda _: site, tensors, options, masks, heads_first, return_lse)
