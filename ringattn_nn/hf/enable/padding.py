"""Stock's queries at padding see real keys, while a plan skips them.

Where a head or a loss may read the results there, they are computed. Where that cannot be done, reading them raises.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ringattn_nn.hf.enable.mask import ShardedMask
from ringattn_nn.hf.enable.support import mask_hints

READS_PADDING = (
    "a head or a loss that reads the results at padding cannot be sharded with this model and batch. Leave padding out "
    "of the loss, as labels of -100 do; for a head that pools, set the config's pad_token_id to the tokenizer's; "
    "load a model with attn_implementation='sdpa' instead of 'eager'; or use batches with no padding"
)


@torch.compiler.disable
def attend_at_padding(mask: ShardedMask) -> None:
    """As cross-attention from all tokens to the real ones, which takes no documents."""
    if mask.is_padded and mask.documents is None and mask.query_plan is mask.plan:
        mask.query_plan = mask.plan.with_masks()
        mask.exact_padding = "all" if mask.exact_padding == "leading" else "none"


@torch.compiler.disable
def unspecified_tokens(model: nn.Module, mask: ShardedMask) -> Tensor | None:
    """`[batch, seq_len]`, or None for none. Before a causal row's first token, stock's queries see nothing either."""
    if not mask.is_padded:
        return None
    unspecified = torch.zeros_like(mask.real) if mask.exact_padding == "all" else ~mask.real
    if mask.exact_padding == "leading" and mask_hints(model)["causal"]:
        unspecified &= mask.real.cumsum(1) > 0
    for left, right in set(mask.eager_windows or ()):  # eager attention spreads such a query over all keys
        unspecified |= sees_no_key(mask.real, left, right)
    return unspecified if unspecified.any() else None


def sees_no_key(real: Tensor, left: int | None, right: int | None) -> Tensor:
    length = real.shape[1]
    index, real_before = torch.arange(length, device=real.device), pad(real.cumsum(1), (1, 0))
    starts = (index - (length if left is None else left)).clamp(min=0)
    ends = (index + (length if right is None else right) + 1).clamp(max=length)
    return real_before[:, starts] == real_before[:, ends]


def guarded(whole: Tensor, unspecified: Tensor | None) -> Tensor:
    """`whole` is `[batch, tokens, ...]`. A gradient at an unspecified token will stop the backward pass."""
    if unspecified is not None and whole.requires_grad:
        add_check(whole, unspecified)
    return whole


@torch.compiler.disable
def add_check(whole: Tensor, unspecified: Tensor) -> None:
    whole.register_hook(partial(check_gradient, unspecified))


def check_gradient(unspecified: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        largest = torch.linalg.vector_norm(gradient.reshape(*unspecified.shape, -1), torch.inf, dim=2)
        if (largest[unspecified.to(largest.device)] > 0).any():  # not at NaN, which fp16's loss scale may cause
            raise ValueError(READS_PADDING)
