"""diffusers' caches, on shards. Most decide by the step alone, and need nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ringattn_nn.diffusion.shards import Cut
from ringattn_nn.diffusion.upstream import CACHE_DECISION, diffusers_hooks
from ringattn_nn.exactness import replaced

# These keep the difference between one block's hidden states and another's.
ACROSS_BLOCKS = tuple(f"diffusers.hooks.{name}_cache" for name in ("first_block", "mag", "sea"))


def why_not_cached(block: nn.Module, lengths: set[int]) -> str | None:
    """`lengths` are those of the sequences that cached blocks of this call have had, with this block's."""
    for hook in diffusers_hooks(block).values():
        if getattr(getattr(hook, "config", None), "calibrate", False):
            return "MagCache would calibrate on a shard; calibrate before enable, and pass the mag_ratios"
    return "its cache spans blocks whose sequences differ in length" if len(lengths) > 1 else None


def is_cached_across_blocks(block: nn.Module) -> bool:
    return any(type(hook).__module__ in ACROSS_BLOCKS for hook in diffusers_hooks(block).values())


@contextmanager
def deciding_together(block: nn.Module, cut: Cut) -> Iterator[None]:
    """The first-block cache skips a step if the hidden states have changed little: all of them, not this rank's."""
    with ExitStack() as stack:
        for hook in diffusers_hooks(block).values():
            if hasattr(hook, CACHE_DECISION):
                stack.enter_context(replaced(hook, **{CACHE_DECISION: partial(_has_changed, hook, cut)}))
        yield


@torch.compiler.disable
def _has_changed(hook: Any, cut: Cut, residual: Tensor) -> bool:
    if (previous := hook.state_manager.get_state().head_block_residual) is None:
        return True
    sums = [x[:, : cut.count].abs().sum(dtype=torch.float32) for x in (residual - previous, previous)]
    change, size = cut.plan.config.all_reduce(torch.stack(sums))
    return bool(change / size > hook.threshold)
