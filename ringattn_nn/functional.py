"""`attention`: the same kernels and options on one device."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ringattn_nn.attention import entry
from ringattn_nn.attention.arguments import check_flag
from ringattn_nn.attention.calls import outside_graph
from ringattn_nn.attention.group import one_device
from ringattn_nn.attention.handles import handle_to
from ringattn_nn.attention.operators import OneDevice, is_operand
from ringattn_nn.backends import Backend
from ringattn_nn.plan.masks import Mask, MaskArguments, Window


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
    mask: Mask | None = None,
    indices: Tensor | None = None,
    attention_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    block_ids: Tensor | None = None,
    backend: str | Backend = "auto",
    deterministic: bool = False,
    heads_first: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention on one device, with the modules' kernels and options.

    Args:
        q: `[batch, queries, heads, head_dim]`.
        k, v: `[batch, keys, kv_heads, head_dim]`; v may have a head size of its own. With unequal lengths the last
            query stands at the last key, and `attention_mask` covers the keys alone.
        causal, window, scale, softcap, heads_first: as for `HybridSPAttention`.
        dropout: the share of weights that is dropped. It applies whenever it is above 0.
        indices, alibi_slopes, sinks, return_lse: as for `HybridSPAttention.forward`.
        mask, attention_mask, document_ids, cu_seqlens, block_ids: as for `SPConfig.plan`.
        backend, deterministic: as for `SPConfig`.

    Returns:
        The output, with the shape of q and the head size of v; with `return_lse`, also fp32 `[batch, heads, queries]`.
    """
    check_flag("deterministic", deterministic)
    check_flag("heads_first", heads_first)
    options = causal, window, scale, softcap, dropout, heads_first, return_lse
    masks = MaskArguments(attention_mask, document_ids, cu_seqlens, block_ids, mask)
    given = entry.Arguments(q, k, v, alibi_slopes, sinks, indices, *options, None, None, masks)
    if not entry.is_traced(q):
        return entry.attend(one_device(backend, deterministic), given)
    if torch.compiler.is_dynamo_compiling() and not is_operand(mask):
        return outside_graph(lambda: entry.attend(one_device(backend, deterministic), given))
    if isinstance(backend, str):
        return entry.attend_as_operator(OneDevice(backend, deterministic), given)
    return entry.attend_as_operator(OneDevice("", deterministic, handle_to(one_device(backend, deterministic))), given)
