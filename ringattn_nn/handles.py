"""Passing a config or a plan through a compiled graph, whose operators take only tensors and numbers.

A handle is a tensor, so a new plan is new data and not a new graph. Its memory owns the object, which therefore lives
as long as any graph that may still run backward.
"""

from __future__ import annotations

import sys
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor


class _Owner(bytearray):
    target: object


_owners: WeakValueDictionary[int, _Owner] = WeakValueDictionary()


def handle_to(target: object) -> Tensor:
    """`target` must not refer to its handle: the garbage collector cannot see a cycle through a tensor's memory."""
    owner = _Owner(8)
    owner[:], owner.target = id(owner).to_bytes(8, sys.byteorder), target
    _owners[id(owner)] = owner
    return torch.frombuffer(owner, dtype=torch.int64)


def target_of(handle: Tensor | None) -> Any:
    return None if handle is None else _owners[int(handle)].target
