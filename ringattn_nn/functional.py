"""`attention`: the same kernels and options on one device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringattn_nn.arguments import check_flag, read_inputs, read_options
from ringattn_nn.backends import Backend
from ringattn_nn.engine import jobs, operators, shortcut
from ringattn_nn.engine.autograd import Attention
from ringattn_nn.engine.remainder import keeps_remainder
from ringattn_nn.plan.masks import Window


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
    backend: str | Backend = "auto",
    deterministic: bool = False,
) -> Any:
    """Attention over `[batch, tokens, heads, head_dim]` tensors. Returns the output, or `(output, lse)`.

    The options are those of `HybridSPAttention` and `SPConfig.plan`. With unequal lengths the last query stands at the
    last key, and `attention_mask` covers the keys alone. Dropout applies whenever it is above 0.
    """
    compiling, memo = torch.compiler.is_compiling(), None
    no_other_tensors = alibi_slopes is sinks is attention_mask is document_ids is cu_seqlens is None
    if no_other_tensors and not (compiling or return_lse or dropout):
        memo = shortcut.memo_for(q, k, v, window, causal, scale, softcap, dropout, backend, deterministic)
    if memo:
        return shortcut.OneBlock.apply(memo[0], q, k, v)

    check_flag("deterministic", deterministic)
    options = read_options(causal, window, scale, softcap, dropout)
    inputs = read_inputs(q, k, v, alibi_slopes, sinks)
    masks = jobs.Masks(attention_mask, document_ids, cu_seqlens)
    if isinstance(backend, str) and (compiling or q.is_meta):
        out, lse = operators.local_attention(inputs, options, masks, backend, deterministic)
    else:
        seed = jobs.draw_seed(q.device) if options.dropout else None
        job = jobs.local_job(inputs, options, masks, backend, deterministic, seed)
        out, lse = Attention.apply(job, inputs.q, inputs.k, inputs.v, inputs.sinks, return_lse)
        if memo is not None and q.numel() and k.numel() and not keeps_remainder(q, k, dropout):
            memo.append(job)
    return (out, lse.float()) if return_lse else out
