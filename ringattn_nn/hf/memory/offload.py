"""What a forward pass saves goes to pinned host memory, and comes back ahead of its use, on a stream of its own."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ringattn_nn.attention.tape import Hold, check_unchanged, hold_in_place
from ringattn_nn.hf.memory.host import PAGE_BYTES, check_host_memory
from ringattn_nn.hf.upstream import view_base
from ringattn_nn.upstream import version_of

SMALLEST_BYTES = 1 << 20
# The device holds this much that is on its way out, or back early: a layer's input and attention's output and lse.
WINDOW_TENSORS = 2.25
WINDOW_BYTES = 4 << 30  # at lengths that reach this, attention takes so long that a wait for a copy does not show

holding: ContextVar[Hold] = ContextVar("holding", default=hold_in_place)


def has_own_memory(device: torch.device) -> bool:
    """Whether offloading from it frees anything."""
    return device.type not in ("cpu", "meta")


class Pool:
    """Pinned pages of one size, which serve any length. Pinning takes about a second per GiB, so they are kept.

    All copies of a device go through one stream, so a page can be given out again while its last copy is still queued.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.runtime = device, torch.get_device_module(device)
        self.stream = self.runtime.Stream() if device.type == "cpu" else self.runtime.Stream(device)
        self.free: list[Tensor] = []
        self.bytes = 0

    def reserve(self, size: int) -> int:
        """Returns the number of pages that hold that many bytes, after which at least so many are free."""
        count = -(-size // PAGE_BYTES)
        if (missing := count - len(self.free)) > 0:
            check_host_memory(self.bytes + missing * PAGE_BYTES, self.bytes)
            pinned = self.device.type != "cpu"
            self.free += [
                torch.empty(PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned) for _ in range(missing)
            ]
            self.bytes += missing * PAGE_BYTES
        return count

    def take(self, size: int) -> list[Tensor]:
        return [self.free.pop() for _ in range(self.reserve(size))]

    def copy(self, tensor: Tensor, pages: list[Tensor], to_host: bool) -> Callable[[], None]:
        """Starts after the work queued so far. Returns the function that makes later work wait for it."""
        compute = self.runtime.current_stream(self.device)
        self.stream.wait_stream(compute)
        pieces = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).split(PAGE_BYTES)
        with self.runtime.stream(self.stream):
            for piece, page in zip(pieces, pages, strict=True):
                target, source = (page[: len(piece)], piece) if to_host else (piece, page[: len(piece)])
                target.copy_(source, non_blocking=True)
        done = self.stream.record_event()
        return lambda: compute.wait_event(done)


class Stored:
    """One tensor in host memory. Its pages go back to the pool when autograd lets go of it."""

    pages: tuple[Tensor, ...] | list[Tensor] = ()
    early: tuple[Tensor, Callable[[], None]] | None = None
    was_used = False

    def __init__(self, pool: Pool, tensor: Tensor) -> None:
        self.pool, self.bytes, self.version = pool, tensor.nbytes, version_of(tensor)
        self.shape, self.strides, self.dtype = tensor.shape, tensor.stride(), tensor.dtype
        self.pages = pool.take(self.bytes)

    def fetch(self) -> tuple[Tensor, Callable[[], None]]:
        if self.early is None:
            tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.pool.device)
            self.early = tensor, self.pool.copy(tensor, list(self.pages), to_host=False)
        return self.early

    def __del__(self) -> None:
        if self.early is not None:
            self.early[1]()  # the allocator is about to hand out memory that the copy writes
        self.pool.free.extend(self.pages)


class Offloading:
    """Of one forward pass.

    Tensors are freed only after the compute stream has been told to wait for their copy. `record_stream` would instead
    keep their memory for as long as the host runs ahead of the device, which can be all layers.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool, self.window = pool, 0.0
        self.leaving: deque[tuple[Tensor, int, Callable[[], None]]] = deque()
        self.away: list[weakref.ref[Stored]] = []  # in the order of saving
        self.early: weakref.WeakSet[Stored] = weakref.WeakSet()
        self.seen = WeakIdKeyDictionary()

    @contextmanager
    def running(self) -> Iterator[None]:
        token = holding.set(self.hold)
        try:
            with torch.autograd.graph.saved_tensors_hooks(self.hold, lambda get: get()):
                yield
        finally:
            holding.reset(token)
            self.release(0)

    @torch.compiler.disable
    def hold(self, tensor: Tensor) -> Callable[[], Tensor]:
        if not self.is_worth_moving(tensor):
            return hold_in_place(tensor)
        known = self.seen.get(tensor)
        stored = known and known()
        if stored is None or stored.version != version_of(tensor):
            stored, source = Stored(self.pool, tensor), tensor.detach()
            self.window = min(WINDOW_BYTES, max(self.window, WINDOW_TENSORS * stored.bytes))
            self.release(self.window)
            self.leaving.append((source, stored.version, self.pool.copy(source, list(stored.pages), to_host=True)))
            self.seen[tensor] = weakref.ref(stored)
            self.away.append(weakref.ref(stored))
        return lambda: self.get(stored)

    def is_worth_moving(self, tensor: Tensor) -> bool:
        """Not a weight, which stays anyway, nor a slice of something larger."""
        if type(tensor) is not Tensor or isinstance(view_base(tensor), nn.Parameter) or tensor.layout != torch.strided:
            return False
        if tensor.device != self.pool.device or tensor.nbytes < SMALLEST_BYTES:
            return False
        return torch.empty_like(tensor, device="meta").stride() == tensor.stride()

    def release(self, down_to: float) -> None:
        while sum(tensor.nbytes for tensor, _, _ in self.leaving) > down_to:
            tensor, version, wait = self.leaving.popleft()
            wait()
            check_unchanged(tensor, version)

    @torch.compiler.disable
    def get(self, stored: Stored) -> Tensor:
        tensor, wait = stored.fetch()
        stored.early, stored.was_used = None, True
        self.early.discard(stored)
        wait()
        self.prefetch()
        return tensor

    def prefetch(self) -> None:
        """The backward pass wants them in about the reverse order."""
        while self.away:
            if (stored := self.away[-1]()) is not None and not stored.was_used:
                if self.early and sum(early.bytes for early in self.early) + stored.bytes > self.window:
                    return
                stored.fetch()
                self.early.add(stored)
            self.away.pop()


class Pools(dict[torch.device, Pool]):
    """By device. A copy of the model starts with none."""

    def __missing__(self, device: torch.device) -> Pool:
        return self.setdefault(device, Pool(device))

    def __reduce__(self) -> tuple[Any, ...]:
        return Pools, ()
