"""`merge`: attention over all keys, from attention over disjoint sets of them."""

from __future__ import annotations

import torch
from torch import Tensor


def merge(*parts: tuple[Tensor, Tensor], heads_first: bool = False) -> tuple[Tensor, Tensor]:
    """Join the results of the same queries over disjoint sets of keys. Differentiable.

    Use it for keys that every rank holds whole, such as a prompt: attend to those with `attention`, to the sharded
    ones with a module, both with `return_lse=True`, and merge. Give any sinks to one part only.

    Args:
        parts: pairs of an output, `[batch, queries, heads, head_dim]`, and its `lse`, `[batch, heads, queries]`.
        heads_first: the outputs are `[batch, heads, queries, head_dim]`.

    Returns:
        The output, in the parts' dtype, and its `lse`. A query that saw no key in any part gets 0 and -inf.
    """
    _check(parts, heads_first)
    lses = torch.stack([lse for _, lse in parts])
    # A query that saw nothing is kept from -inf - -inf, whose gradient is NaN even where it is not used.
    saw_nothing = (lses == -torch.inf).all(0)
    lses = lses.masked_fill(saw_nothing, 0).to(torch.promote_types(lses.dtype, parts[0][0].dtype))
    weights = lses.softmax(0) if heads_first else lses.softmax(0).mT
    merged = parts[0][0] * weights[0, ..., None]
    for (out, _), weight in zip(parts[1:], weights[1:], strict=True):
        merged = merged.addcmul(out, weight[..., None])
    lse = lses.logsumexp(0).masked_fill(saw_nothing, -torch.inf)
    return merged.to(parts[0][0].dtype), lse.to(parts[0][1].dtype)


def _check(parts: tuple[tuple[Tensor, Tensor], ...], heads_first: bool) -> None:
    if not parts:
        raise TypeError("merge needs at least one (out, lse) pair")
    for number, part in enumerate(parts):
        if not isinstance(part, (tuple, list)) or len(part) != 2 or not all(isinstance(x, Tensor) for x in part):
            raise TypeError(f"part {number} of merge is no (out, lse) pair; call attention with return_lse=True")
        (out, lse), first = part, parts[0][0]
        if out.dim() != 4 or out.shape != first.shape or out.dtype != first.dtype:
            raise ValueError(
                f"part {number} has an output of {out.dtype} {list(out.shape)}, and part 0 of {first.dtype} "
                f"{list(first.shape)}; they must be alike, with four dimensions"
            )
        wanted = list((out if heads_first else out.transpose(1, 2)).shape[:3])
        if list(lse.shape) != wanted:
            raise ValueError(
                f"part {number} has an lse of shape {list(lse.shape)}; it must be {wanted}, [batch, heads, queries], "
                f"for an output of shape {list(out.shape)} with heads_first={heads_first}"
            )
