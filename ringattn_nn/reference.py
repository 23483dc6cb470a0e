"""The oracle: dense attention with an explicit mask, written from the definitions. It shares no code with the rest."""

from __future__ import annotations

import torch
from torch import Tensor


def visible_pairs(
    queries: int,
    keys: int,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    query_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    block_ids: Tensor | None = None,
) -> Tensor:
    """Boolean `[batch or 1, queries, keys]`, on the CPU. The last query stands at the last key."""
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    visible = torch.ones(1, queries, keys, dtype=torch.bool)
    left, right = window or (None, None)
    if causal:
        visible = visible & (ahead <= 0)
    if right is not None:
        visible = visible & (ahead <= right)
    if block_ids is not None:
        visible = visible | (_in_one_run(block_ids) & (block_ids.cpu() >= 0)[:, None, :])
    if left is not None:
        visible = visible & (-ahead <= left)
    if query_mask is not None:
        visible = visible & query_mask.cpu().bool()[:, :, None]
    if key_mask is not None:
        visible = visible & key_mask.cpu().bool()[:, None, :]
    if document_ids is not None:
        visible = visible & _in_one_run(document_ids)
    return visible


def _in_one_run(ids: Tensor) -> Tensor:
    ids = ids.cpu()
    run = (ids.diff(prepend=ids[:, :1]) != 0).cumsum(1)
    return run[:, :, None] == run[:, None, :]


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    weight_factors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and `lse`, differentiable, computed in the dtype of the inputs: pass fp64 for the truth.

    `weight_factors`, `[batch, heads, queries, keys]`, multiplies the weights after the softmax, as dropout does.
    """
    batch, queries, heads, head_dim = q.shape
    keys = k.shape[1]
    k, v = (x.repeat_interleave(heads // k.shape[2], dim=2) for x in (k, v))
    scores = _product("bqhd,bkhd->bhqk", q, k) * (head_dim**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        distance = (torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]).abs().to(q.device)
        scores = scores - (alibi_slopes.to(_at_least_fp32(q))[..., None, None] * distance).to(q.dtype)
    visible = visible.to(q.device)[:, None]
    # One more column takes the sink's weight. A row with nothing at all puts its weight there too, to avoid 0 / 0.
    blind = ~visible.any(-1, keepdim=True) & (sinks is None)
    extra = torch.where(blind, 0.0, -torch.inf) if sinks is None else sinks[:, None, None]
    logits = torch.cat(
        [scores.masked_fill(~visible, -torch.inf), extra.to(q.dtype).expand(batch, heads, queries, 1)], -1
    )
    weights = logits.softmax(-1)[..., :keys]
    if weight_factors is not None:
        weights = weights * weight_factors.to(weights)
    return _product("bhqk,bkhd->bqhd", weights, v), logits.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)


def _product(equation: str, left: Tensor, right: Tensor) -> Tensor:
    """What a half-precision matrix product gives (fp32 sums, rounded once), without its slowness on most CPUs."""
    wide = _at_least_fp32(left)
    return torch.einsum(equation, left.to(wide), right.to(wide)).to(left.dtype)


def _at_least_fp32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
