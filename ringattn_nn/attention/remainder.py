"""What rounding takes from a half-precision output, and how the backward pass gets it back."""

from __future__ import annotations

import torch
from torch import Tensor

from ringattn_nn.backends.contract import accumulator_dtype

NARROW_HEAD, FEW_KEYS, FEW_QUERIES = 32, 16, 32
_ABOVE_DEFAULT = 1.1  # for the square of a scale, over that of the default


def keeps_remainder(q: Tensor, v: Tensor, scale: float | None, dropout: float, shards: int = 1) -> bool:
    """Whether the backward pass needs more of the output than its rounded value.

    The output's rounding reaches dq and dk through delta. That matters where many queries add up in few keys; in narrow
    heads, whose few products do not average it out; and where gradients should nearly cancel, since one key has all the
    weight. That is so under dropout, and for all of a call's queries only if it has few keys, or few queries and a
    large scale. Ulysses joins `shards` like q and v before the kernels see them.
    """
    if q.dtype == accumulator_dtype(q.dtype):
        return False
    queries, keys, head_dim, value_dim = q.shape[1] * shards, v.shape[1] * shards, q.shape[3], v.shape[3]
    if dropout > 0 or head_dim < NARROW_HEAD or value_dim < NARROW_HEAD or queries > keys or keys < FEW_KEYS:
        return True
    return scale is not None and scale * scale * head_dim > _ABOVE_DEFAULT and queries < FEW_QUERIES


def round_off(out: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The output in `dtype` and, if it was wider, the remainder. A wider one is used up."""
    if out.dtype == dtype:
        return out, None
    rounded = out.to(dtype)
    return rounded, out.sub_(rounded).to(dtype)


def dlse_with_remainder(dlse: Tensor | None, remainder: Tensor | None, dout: Tensor) -> Tensor | None:
    """The kernels take delta = rowsum(out * dout) - dlse, so `dlse` can carry what the rounded output lacks."""
    if remainder is None or not remainder.numel():
        return dlse
    missing = remainder.float().mul_(dout).sum(-1).mT
    return -missing if dlse is None else dlse - missing
