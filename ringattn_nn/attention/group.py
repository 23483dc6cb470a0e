"""What an `SPConfig` holds: its ranks, its options, and what it has learnt from earlier calls."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch

from ringattn_nn.attention.plan_state import PlanState
from ringattn_nn.backends import Backend, agree_on_backend, check_backend, choose_backend
from ringattn_nn.comm.agreement import Agreement
from ringattn_nn.comm.grid import Grid
from ringattn_nn.comm.solo import SoloTransport
from ringattn_nn.modes import unobserved
from ringattn_nn.plan.cost import Rates


@dataclass(eq=False)
class Group:
    grid: Grid
    backend: str | Backend
    deterministic: bool
    agreement: Agreement | None = None  # None for a group of one, and with `check=False`
    ring_exchange: str = "auto"
    ulysses_stages: int | None = None
    rates: Rates = field(default_factory=Rates)
    # What it learns as it is used.
    specs: dict[object, Any] = field(default_factory=dict)  # of calls without a plan
    last_to_shard: WeakValueDictionary[int, PlanState] = field(default_factory=WeakValueDictionary)  # by local length

    @unobserved
    def backend_for(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> Backend:
        """Under "auto", the first that works on every rank. All ranks must ask, after they have agreed on a call."""
        gather = functools.partial(self.grid.all_gather_bytes, label="choosing a backend")

        def agree() -> Backend | None:
            all_choose = all(is_auto[0] for is_auto in gather(bytes([self.backend == "auto"])))
            return agree_on_backend(device, dtype, head_dim, gather) if all_choose else None

        agreed = self.agreement and self.agreement.once(("backend", device.type, dtype, head_dim), agree)
        return agreed if agreed and self.backend == "auto" else choose_backend(self.backend, device, dtype, head_dim)


def one_device(backend: str | Backend, deterministic: bool) -> Group:
    """A backend that is given as an object may change, so its specs are not kept."""
    return (_new_group_of_one if not isinstance(backend, str) else _group_of_one)(backend, deterministic)


def _new_group_of_one(backend: str | Backend, deterministic: bool) -> Group:
    check_backend(backend)
    return Group(Grid(SoloTransport(), SoloTransport()), backend, deterministic)


_group_of_one = functools.cache(_new_group_of_one)
