"""What rounding takes from a half-precision output, and how the backward pass gets it back."""

from __future__ import annotations

import torch
from torch import Tensor

from ringattn_nn.backends.contract import accumulator_dtype

NARROW_HEAD = 32


def keeps_remainder(q: Tensor, v: Tensor, dropout: float) -> bool:
    """Whether the backward pass needs more of the output than its rounded value.

    The output's rounding reaches dq and dk through delta. That matters where many queries add up in few keys; in narrow
    heads, whose few products do not average it out; and under dropout, whose scaling rounds even the output of a query
    that sees one key, where the gradients should cancel to 0.
    """
    matters = q.shape[1] > v.shape[1] or q.shape[3] < NARROW_HEAD or v.shape[3] < NARROW_HEAD or dropout > 0
    return matters and q.dtype != accumulator_dtype(q.dtype)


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
