"""`SPConfig`: the groups that share a sequence, and how they run."""

from __future__ import annotations

import functools
import operator
import uuid
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from datetime import timedelta
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ringattn_nn.attention.arguments import check_flag
from ringattn_nn.attention.collectives import collective
from ringattn_nn.attention.group import Group
from ringattn_nn.attention.handles import handle_to
from ringattn_nn.attention.plan_state import PlanState
from ringattn_nn.backends import Backend, check_backend
from ringattn_nn.comm import Transport, make_groups, transport_for
from ringattn_nn.comm.agreement import Agreement
from ringattn_nn.comm.grid import Grid
from ringattn_nn.comm.remote import RemoteTransport
from ringattn_nn.modes import unobserved
from ringattn_nn.plan.cost import LINK_BANDWIDTH, Rates
from ringattn_nn.plan.layouts import check_layout
from ringattn_nn.plan.limits import MAX_TOKENS
from ringattn_nn.plan.masks import Mask, MaskArguments, Window, read_plan_tokens, read_window
from ringattn_nn.plan.placement import place
from ringattn_nn.sequence_plan import SequencePlan

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

SLOWEST_LINK = 1e4  # bytes a second. A smaller number was meant in gigabytes


@dataclass(frozen=True, eq=False, repr=False)
class SPConfig:
    """The ranks that share one sequence: a ring of Ulysses groups. `None` is a group of one.

    Args:
        ring_group, ulysses_group: process groups, torchcomms communicators or `Transport`s.
        backend: "auto", "hopper", "xmx", "triton", "sycl-cpu", "openmp", "torch", or a `Backend`.
        deterministic: give the same gradient bits on every run.
        check: compare the ranks' arguments at every call.
        timeout: how long to wait for another rank, in seconds or as a timedelta. None leaves the group's own.
        ring_exchange: "send_recv", "all_to_all" (collectives only), or "auto" for what suits the group.
        ulysses_stages: the most groups of heads whose exchanges overlap with compute. None decides by size.
        link_bandwidth: bytes a second between ring ranks. A hint for placing tokens and sizing steps.
    """

    ring_group: Any = None
    ulysses_group: Any = None
    _: KW_ONLY
    backend: str | Backend = "auto"
    deterministic: bool = False
    check: bool = True
    timeout: float | timedelta | None = None
    ring_exchange: str = "auto"
    ulysses_stages: int | None = None
    link_bandwidth: float = LINK_BANDWIDTH
    ring_transport: Transport = field(init=False)
    ulysses_transport: Transport = field(init=False)
    group: Group = field(init=False)
    handle: Tensor = field(init=False)
    _name: str = field(init=False)

    def __post_init__(self) -> None:
        check_backend(self.backend)
        check_flag("deterministic", self.deterministic)
        check_flag("check", self.check)
        if self.ulysses_stages is not None:
            _count("ulysses_stages", self.ulysses_stages)
        custom = any(isinstance(group, Transport) for group in (self.ring_group, self.ulysses_group))
        if self.timeout is not None and custom:
            raise ValueError("timeout cannot apply to a Transport, which does its own waiting; leave it None")
        if self.ring_exchange != "auto" and isinstance(self.ring_group, Transport):
            raise ValueError('ring_exchange cannot apply to a Transport, which shifts in its own way; leave it "auto"')
        rates = Rates(read_bandwidth(self.link_bandwidth))
        ring = transport_for(self.ring_group, timeout=_seconds(self.timeout), ring_exchange=self.ring_exchange)
        grid = Grid(ring, transport_for(self.ulysses_group, timeout=_seconds(self.timeout), is_ring=False))
        if self.ring_group is self.ulysses_group and grid.size > 1:
            raise ValueError("ring_group and ulysses_group are the same group; they may share only this rank")
        agreement = (
            Agreement(grid, None if custom else (self.ring_group, self.ulysses_group))
            if self.check and grid.size > 1
            else None
        )
        group = Group(grid, self.backend, self.deterministic, agreement, self.ring_exchange, self.ulysses_stages, rates)
        with torch.inference_mode(False):
            made = {
                "ring_transport": ring,
                "ulysses_transport": grid.ulysses,
                "group": group,
                "handle": handle_to(group),
            }
        vars(self).update(made, _name=uuid.uuid4().hex)
        _live_configs[self._name] = self

    @classmethod
    def from_degrees(cls, ring: int = 1, ulysses: int = 1, **options: Any) -> SPConfig:
        """Cut the world into groups of `ring * ulysses` neighbouring ranks. Every rank must call it.

        Args:
            ring: the ranks of a ring.
            ulysses: the ranks that split the heads. They are neighbours, and so within a node.
            options: the keyword arguments of `SPConfig`.

        Returns:
            The config of this rank's group. The other groups are data-parallel replicas.
        """
        timeout = _seconds(cls(**options).timeout)  # refuses bad options before groups are made
        return cls(*make_groups(ring, ulysses, timeout), **options)

    @classmethod
    def from_mesh(
        cls, mesh: DeviceMesh, ring: str | None = None, ulysses: str | None = None, **options: Any
    ) -> SPConfig:
        """Take the groups from a device mesh.

        Args:
            mesh: a `DeviceMesh` with named dimensions.
            ring, ulysses: the names of the dimensions to use. None is a group of one.
            options: the keyword arguments of `SPConfig`.

        Returns:
            The config of this rank's group.
        """
        if not hasattr(mesh, "mesh_dim_names"):
            raise TypeError(f"mesh is a {type(mesh).__name__}; it must be a DeviceMesh")
        names = mesh.mesh_dim_names or ()
        for argument, name in (("ring", ring), ("ulysses", ulysses)):
            if name is not None and name not in names:
                raise ValueError(f"{argument} is {name!r}; it must be one of the mesh's dimension names, {names}")
        return cls(*(None if name is None else mesh.get_group(name) for name in (ring, ulysses)), **options)

    @property
    def ring_size(self) -> int:
        """The number of ranks along the ring."""
        return self.ring_transport.size

    @property
    def ring_rank(self) -> int:
        """This rank's place along the ring."""
        return self.ring_transport.rank

    @property
    def ulysses_size(self) -> int:
        """The number of ranks that split the heads."""
        return self.ulysses_transport.size

    @property
    def ulysses_rank(self) -> int:
        """This rank's place among those."""
        return self.ulysses_transport.rank

    @property
    def size(self) -> int:
        """The ranks of the group: `ring_size * ulysses_size`."""
        return self.ring_size * self.ulysses_size

    @property
    def rank(self) -> int:
        """This rank's place in the group: `ring_rank * ulysses_size + ulysses_rank`."""
        return self.ring_rank * self.ulysses_size + self.ulysses_rank

    @property
    def agreement(self) -> Agreement | None:
        return self.group.agreement

    @unobserved
    def plan(
        self,
        seq_len: int,
        *,
        layout: str = "auto",
        mask: Mask | None = None,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        block_ids: Tensor | None = None,
        causal: bool | None = None,
        window: Window | None = None,
    ) -> SequencePlan:
        """Lay one batch out over the group. Every rank passes the same arguments. Never communicates.

        Args:
            seq_len: the tokens of a whole row.
            layout: "auto", "contiguous", "zigzag", "balanced", "striped", "by-work", or another plan's `layout`.
            mask: which keys each query sees, for all heads: a boolean `[batch or 1, seq_len, keys]`, a `KeyRanges`,
                or FlexAttention's `mask_mod` or `BlockMask`.
            attention_mask: `[batch, seq_len]`, True or 1 at real tokens.
            document_ids: `[batch, seq_len]`. A change of id starts a document, and documents do not see each other.
            cu_seqlens: instead of the ids, the documents' offsets from 0 to `batch * seq_len`.
            block_ids: `[batch, seq_len]`. Adjacent tokens with one id see each other both ways; -1 is in no block.
            causal, window: what the modules will use. They only guide the placement, so any plan is right for any
                module. `causal` defaults to True, or to False if there is a `mask`.

        Returns:
            The plan, for all layers.
        """
        seq_len = _count("seq_len", seq_len)
        if seq_len > MAX_TOKENS:
            raise ValueError(f"seq_len is {seq_len}; the limit is {MAX_TOKENS}")
        check_layout(layout)
        causal = mask is None if causal is None else causal
        check_flag("causal", causal)
        hint = read_window(causal, window)
        tokens = read_plan_tokens(seq_len, MaskArguments(attention_mask, document_ids, cu_seqlens, block_ids, mask))
        slots = -(-seq_len // self.size) * self.ulysses_size
        placement = place(layout, tokens, hint, self.ring_size, slots, self.group.rates)
        return SequencePlan(self, PlanState(tokens, self.ring_size, self.ulysses_size, self.rank, placement))

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum `tensor`, of any shape, over the group: in place and outside autograd. Returns it."""

        def describe() -> dict[str, object]:
            return {"elements": tensor.numel(), "dtype": tensor.dtype}

        def run() -> Tensor:
            values = tensor.detach()
            dense = values.contiguous()
            self.group.grid.all_reduce(dense, "config.all_reduce")
            if dense is not values:
                values.copy_(dense)
            return tensor

        return collective(self.group, "config.all_reduce", tensor, describe, run)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, as `[size, *tensor.shape]`, outside autograd."""
        return collective(
            self.group,
            "config.all_gather",
            tensor,
            lambda: {"shape": list(tensor.shape), "dtype": tensor.dtype},
            lambda: self.group.grid.all_gather(tensor.detach().contiguous(), "config.all_gather"),
        )

    def all_gather_bytes(self, message: bytes, label: str) -> list[bytes]:
        """Every rank's message. All must have one length."""
        return self.group.grid.all_gather_bytes(message, label)

    def reference(self) -> tuple[Callable[..., SPConfig], tuple[Any, ...]]:
        """How to find this config again, for a plan that is pickled: process groups cannot be."""
        places = [(axis.rank, axis.size) for axis in (self.ring_transport, self.ulysses_transport)]
        return _find_config, (self._name, *places)

    def _options(self) -> dict[str, object]:
        """The keyword options that differ from their defaults."""
        chosen = ((option, getattr(self, option.name)) for option in fields(self) if option.init and option.kw_only)
        return {option.name: value for option, value in chosen if value != option.default}

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options().items())
        return f"SPConfig(ring={self.ring_size}, ulysses={self.ulysses_size}, rank={self.rank}{options})"

    def __copy__(self) -> SPConfig:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> SPConfig:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.size > 1:
            raise TypeError(f"{self!r} holds process groups and cannot be pickled; save the model's state_dict")
        return functools.partial(type(self), **self._options()), ()  # type: ignore[arg-type]


# By name, so that a plan that comes back from a pickle, as from a loader's worker, finds its groups.
_live_configs: WeakValueDictionary[str, SPConfig] = WeakValueDictionary()


def _find_config(name: str, *places: tuple[int, int]) -> SPConfig:
    return _live_configs.get(name) or SPConfig(*(RemoteTransport(*place) if place[1] > 1 else None for place in places))


def read_bandwidth(value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"link_bandwidth is {value!r}; it must be a number of bytes a second, such as 50e9")
    if not value >= SLOWEST_LINK:
        raise ValueError(f"link_bandwidth is {value}; it is in bytes a second, such as 50e9, and from {SLOWEST_LINK:g}")
    return float(value)


def _count(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}; it must be an integer from 1")
    if value < 1:
        raise ValueError(f"{name} is {value}; it must be at least 1")
    return operator.index(value)


def _seconds(timeout: float | timedelta | None) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
