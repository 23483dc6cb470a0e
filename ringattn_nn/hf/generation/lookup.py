"""Which slots of a `KeyStore` some queries see. It is worked out on the host, for many decoding steps at once."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.hf.enable.patterns import Pattern
from ringattn_nn.hf.generation.cache import Reach, SharedPrompts
from ringattn_nn.hf.generation.store import NO_TOKEN, KeyStore


class Lookup(NamedTuple):
    """The slots that any query sees, and each query's interval within them."""

    slots: slice
    bounds: Tensor  # int32 `[steps, 2, rows, queries]`


class SharedLookup(NamedTuple):
    """The queries of a prompt's samples form one row, so that its keys are read once."""

    lookup: Lookup
    queries: Tensor  # `[prompts * queries of each]`: places in the flattened `[batch, queries]`
    results: Tensor  # the inverse


def reach_of(pattern: Pattern) -> Reach:
    """How many earlier tokens a query sees at most."""
    if pattern.chunk is not None:
        return pattern.chunk - 1
    return pattern.window[0] if pattern.window else None


def look_up(store: KeyStore, pattern: Pattern, positions: Tensor, device: torch.device) -> Lookup | None:
    """`positions` is `[rows, queries, steps]`, and rises along the queries. None if no query sees any key."""
    reach = reach_of(pattern)
    earliest = torch.zeros_like(positions) if reach is None else positions - reach
    if pattern.chunk is not None:
        earliest = positions - positions % pattern.chunk
    lo, hi = store.slots_below(earliest), store.slots_below(positions + 1)
    if not (seeing := lo < hi).any():
        return None
    begin, end = int(lo[seeing].min()), int(hi.max())
    # Filler after the last token sees nothing, and must keep the order.
    end_so_far = hi.cummax(1).values
    bounds = torch.stack([torch.where(positions == NO_TOKEN, end_so_far, lo), end_so_far]).movedim(3, 0)
    return Lookup(slice(begin, end), (bounds - begin).clamp(min=0).int().contiguous().to(device))


def look_up_shared(
    shared: SharedPrompts, reach: Reach, pattern: Pattern, positions: Tensor, device: torch.device
) -> SharedLookup | None:
    """As `look_up`, in the prompts' store for that reach. `positions` is `[batch, queries, steps]`."""
    batch, count, _ = positions.shape
    positions = positions.flatten(0, 1)
    queries = (shared.rows_of_prompts()[:, :, None] * count + torch.arange(count, device="cpu")).flatten(1)
    queries = queries.gather(1, positions[queries, 0].argsort(1))  # the kernels want bounds that never fall
    lookup = look_up(shared.stores[reach], pattern, positions[queries], device) if reach in shared.stores else None
    results = queries.new_empty(batch * count)
    results[queries.flatten()] = torch.arange(queries.numel(), device="cpu")
    return lookup and SharedLookup(lookup, queries.flatten().to(device), results.to(device))
