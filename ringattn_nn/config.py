"""`SPConfig`: the groups that share a sequence, and how they run."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from datetime import timedelta
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ringattn_nn.agreement import RankMismatchError
from ringattn_nn.arguments import check_flag
from ringattn_nn.backends import Backend, check_backend
from ringattn_nn.backends.abi import MAX_TOKENS
from ringattn_nn.comm import Transport, make_groups, transport_for
from ringattn_nn.handles import handle_to
from ringattn_nn.plan.cost import cheapest_layout
from ringattn_nn.plan.layouts import check_layout
from ringattn_nn.plan.masks import Window, key_bounds, read_tokens, read_window
from ringattn_nn.sequence_plan import SequencePlan

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True, eq=False, repr=False)
class SPConfig:
    """The ranks that share one sequence: a ring of Ulysses groups. `None` is a group of one.

    Args:
        ring_group, ulysses_group: process groups, torchcomms communicators or `Transport`s.
        backend: "auto", "hopper", "xmx", "sycl-cpu", "openmp", "torch", or a `Backend`.
        deterministic: give the same gradient bits on every run.
        check: compare the ranks' arguments before any tensor moves.
        timeout: how long to wait for another rank, in seconds or as a timedelta. None leaves the group's own.
        ring_exchange: "send_recv", "all_to_all" (collectives only), or "auto" for what suits the group.
        ulysses_stages: the most groups of heads whose exchanges overlap with compute. None decides by size.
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
    ring_transport: Transport = field(init=False)
    ulysses_transport: Transport = field(init=False)
    handle: Tensor = field(init=False)

    def __post_init__(self) -> None:
        check_backend(self.backend)
        check_flag("deterministic", self.deterministic)
        check_flag("check", self.check)
        if self.ulysses_stages is not None:
            _count("ulysses_stages", self.ulysses_stages)
        if self.timeout is not None and any(isinstance(g, Transport) for g in (self.ring_group, self.ulysses_group)):
            raise ValueError("timeout cannot apply to a Transport, which does its own waiting; leave it None")
        if self.ring_exchange != "auto" and isinstance(self.ring_group, Transport):
            raise ValueError('ring_exchange cannot apply to a Transport, which shifts in its own way; leave it "auto"')
        connect = functools.partial(transport_for, timeout=_seconds(self.timeout), ring_exchange=self.ring_exchange)
        object.__setattr__(self, "ring_transport", connect(self.ring_group))
        object.__setattr__(self, "ulysses_transport", connect(self.ulysses_group))
        if self.ring_group is self.ulysses_group and self.size > 1:
            raise ValueError("ring_group and ulysses_group are the same group; they may share only this rank")
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        with torch.inference_mode(False):
            object.__setattr__(self, "handle", handle_to(twin))

    @classmethod
    def from_degrees(cls, ring: int = 1, ulysses: int = 1, **options: Any) -> SPConfig:
        """Cut the world into groups of `ring * ulysses` neighbouring ranks. Every rank must call it."""
        timeout = _seconds(cls(**options).timeout)  # refuses bad options before groups are made
        return cls(*make_groups(ring, ulysses, timeout), **options)

    @classmethod
    def from_mesh(
        cls, mesh: DeviceMesh, ring: str | None = None, ulysses: str | None = None, **options: Any
    ) -> SPConfig:
        """Take the groups from the named dimensions of a device mesh."""
        if not hasattr(mesh, "mesh_dim_names"):
            raise TypeError(f"mesh is a {type(mesh).__name__}; it must be a DeviceMesh")
        names = mesh.mesh_dim_names or ()
        for argument, name in (("ring", ring), ("ulysses", ulysses)):
            if name is not None and name not in names:
                raise ValueError(f"{argument} is {name!r}; it must be one of the mesh's dimension names, {names}")
        return cls(*(None if name is None else mesh.get_group(name) for name in (ring, ulysses)), **options)

    @property
    def ring_size(self) -> int:
        return self.ring_transport.size

    @property
    def ring_rank(self) -> int:
        return self.ring_transport.rank

    @property
    def ulysses_size(self) -> int:
        return self.ulysses_transport.size

    @property
    def ulysses_rank(self) -> int:
        return self.ulysses_transport.rank

    @property
    def size(self) -> int:
        return self.ring_size * self.ulysses_size

    @property
    def rank(self) -> int:
        return self.ring_rank * self.ulysses_size + self.ulysses_rank

    def plan(
        self,
        seq_len: int,
        *,
        layout: str = "auto",
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        causal: bool = True,
        window: Window | None = None,
    ) -> SequencePlan:
        """Lay one batch out over the group. Never communicates.

        The mask and the ids are `[batch, seq_len]`; `cu_seqlens` runs over the flattened batch. `causal` and `window`
        only guide `layout="auto"`: any plan is right for any module.
        """
        seq_len = _count("seq_len", seq_len)
        if seq_len > MAX_TOKENS:
            raise ValueError(f"seq_len is {seq_len}; the limit is {MAX_TOKENS}")
        check_layout(layout)
        check_flag("causal", causal)
        reach, host = read_window(causal, window), torch.device("cpu")
        tokens = read_tokens(seq_len, attention_mask, document_ids, cu_seqlens, host)
        if layout == "auto" and self.ring_size == 1:
            layout = "contiguous"
        elif layout == "auto":
            slots = -(-seq_len // self.size) * self.size
            layout = cheapest_layout(key_bounds(reach, tokens, None, slots, host), self.ring_size)
        return SequencePlan(self, tokens, layout)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over the group, in place and outside autograd. Returns the tensor."""
        values = tensor.detach()
        dense = values.contiguous()
        for transport in (self.ulysses_transport, self.ring_transport):
            transport.all_reduce(dense, "config.all_reduce")
        if dense is not values:
            values.copy_(dense)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, as `[size, *tensor.shape]`, outside autograd."""
        gathered = tensor.detach().contiguous()
        for transport in (self.ulysses_transport, self.ring_transport):
            gathered = transport.all_gather(gathered, "config.all_gather")
        return gathered.flatten(0, 1)

    def all_gather_bytes(self, message: bytes, label: str) -> list[bytes]:
        """Every rank's message. All must have one length."""
        joined, is_grid = message, True
        for transport, other_rank in (
            (self.ulysses_transport, self.ring_rank),
            (self.ring_transport, self.ulysses_rank),
        ):
            place = other_rank.to_bytes(4, "little")
            received = transport.all_gather_bytes(place + joined, label)
            is_grid &= all(each.startswith(place) for each in received)
            joined = b"".join(each[len(place) :] for each in received)
        if not is_grid:
            raise RankMismatchError(
                "ring_group and ulysses_group do not form a grid: the members of a ring group must have the same rank "
                "in their Ulysses groups, and the other way round"
            )
        return [joined[start : start + len(message)] for start in range(0, len(joined), len(message))]

    def _options(self) -> dict[str, object]:
        """The keyword options that differ from their defaults."""
        chosen = ((each, getattr(self, each.name)) for each in fields(self) if each.init and each.kw_only)
        return {each.name: value for each, value in chosen if value != each.default}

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


def _count(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}; it must be an integer from 1")
    if value < 1:
        raise ValueError(f"{name} is {value}; it must be at least 1")
    return operator.index(value)


def _seconds(timeout: float | timedelta | None) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
