"""Passing a config or a plan through a compiled graph, whose operators take only tensors and numbers.

A handle is a tensor, so a new plan is new data and not a new graph. Its memory owns the object, which therefore lives
as long as any graph that may still run backward.
"""

from __future__ import annotations

import itertools
import sys
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor


class _Owner(bytearray):
    target: object


_owners: WeakValueDictionary[int, _Owner] = WeakValueDictionary()
_numbers = itertools.count(1)  # never reused, since a copy of a handle may outlive its object


def handle_to(target: object) -> Tensor:
    """`target` must not refer to its handle: the garbage collector cannot see a cycle through a tensor's memory."""
    number = next(_numbers)
    owner = _owners[number] = _Owner(number.to_bytes(8, sys.byteorder))
    owner.target = target
    return torch.frombuffer(owner, dtype=torch.int64)


def target_of(handle: Tensor | None) -> Any:
    if handle is None:
        return None
    if (owner := _owners.get(int(handle))) is None:
        raise RuntimeError(
            "the plan of a compiled attention call was freed before its backward pass. Under saved-tensor hooks that "
            "copy, such as save_on_cpu, keep a reference to the plan until then"
        )
    return owner.target
