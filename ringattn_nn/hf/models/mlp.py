"""An MLP computed in slices of the sequence, so that its wide activations exist for one slice at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ringattn_nn.hf.models.swaps import WrappedForward


def find_mlps(decoder: nn.Module) -> list[nn.Module]:
    mlps = [module for name, module in decoder.named_modules() if name.rpartition(".")[2] in ("mlp", "feed_forward")]
    if not mlps:
        raise ValueError(f"mlp_slice needs layers named mlp or feed_forward, and {type(decoder).__name__} has none")
    return mlps


def join_router_logits(decoder: nn.Module, args: Any, output: Any) -> None:
    """A hook for the decoder. transformers has recorded them once per slice, and expects them once per layer."""
    logits = output.get("router_logits") if isinstance(output, dict) else None
    if logits and all(isinstance(each, Tensor) and each.ndim == 2 for each in logits):
        output["router_logits"] = torch.cat(logits).split(output[0].shape[:2].numel())


class SlicedForward(WrappedForward):
    """Each slice is computed again in the backward pass."""

    def __init__(self, mlp: nn.Module, tokens: int) -> None:
        super().__init__(mlp)
        self.tokens = tokens

    def __call__(self, hidden: Tensor) -> Any:
        slices = hidden.reshape(1, -1, hidden.shape[-1]).split(self.tokens, dim=1)
        if len(slices) == 1:
            return self.stock(hidden)
        results = [checkpoint(self.stock, piece, use_reentrant=False) for piece in slices]
        if isinstance(results[0], Tensor):
            return torch.cat(results, dim=1).view_as(hidden)
        # A mixture of experts also returns its router's scores, a row per token.
        output, *scores = (torch.cat(pieces, dim=-2) for pieces in zip(*results, strict=True))
        return output.view_as(hidden), *scores
