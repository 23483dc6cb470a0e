"""The dropout generator of kernels/common/dropout.h, in int64 tensors that hold 32-bit words."""

from __future__ import annotations

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def _mix(word: Tensor) -> Tensor:
    word = word & _WORD
    word = (word ^ (word >> 16)) * 0x85EBCA6B & _WORD
    word = (word ^ (word >> 13)) * 0xC2B2AE35 & _WORD
    return word ^ (word >> 16)


def kept(
    seed: Tensor, probability: float, batch: int, heads: range, query_positions: Tensor, key_positions: Tensor
) -> Tensor:
    """Which weights survive, as `[batch, heads, queries, keys]`. Heads and positions are global."""
    row = torch.arange(batch, device=seed.device)[:, None]
    head = torch.arange(heads.start, heads.stop, device=seed.device)
    of_head = _mix(_mix(_mix(seed ^ row) + head) ^ (seed >> 32))
    of_query = _mix(_mix(query_positions.long()) + of_head[..., None])
    return _mix(of_query[..., None] + key_positions.long() * 0x9E3779B9) >= int(probability * 2**32)
