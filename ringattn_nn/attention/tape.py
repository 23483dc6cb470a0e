"""Keeps attention's results under activation checkpointing: a recomputation runs no kernel and sends nothing."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar, Token
from typing import Any, NamedTuple

from torch import Tensor

from ringattn_nn import upstream
from ringattn_nn.attention.spec import Spec
from ringattn_nn.backends.contract import ScoreParams

Hold = Callable[[Tensor], Callable[[], Tensor]]  # puts a tensor away, and returns the function that brings it back

running: ContextVar[Tape | None] = ContextVar("tape", default=None)


class Recording(NamedTuple):
    """One call."""

    seed: Tensor | None
    indices: Tensor | None
    tensors: list[Any]  # the output, `lse`, and what else the backward pass needs but the call's own q, k and v

    def results(self, spec: Spec, q: Tensor, k: Tensor, v: Tensor) -> list[Any]:
        """As the forward pass returned them."""
        out, lse, *rest = self.tensors
        return self.tensors if spec.stages else [out, lse, q, k, v, out, lse, *rest]


def hold_in_place(tensor: Tensor) -> Callable[[], Tensor]:
    held, version = tensor.detach(), upstream.version_of(tensor)

    def get() -> Tensor:
        check_unchanged(held, version)
        return held

    return get


def check_unchanged(tensor: Tensor, version: int) -> None:
    if upstream.version_of(tensor) != version:
        raise RuntimeError(f"a tensor of shape {list(tensor.shape)} that the backward pass needs was changed in place")


class Tape:
    """The context of one checkpointed region. Its first run records the attention calls, and the next replays them.

    A replay uses them up, so a second backward pass through a retained graph computes attention again.
    """

    def __init__(self, hold: Hold = hold_in_place) -> None:
        self.hold: Hold | None = hold  # None once the recording has ended
        self.calls: deque[list[Callable[[], Tensor] | None]] = deque()
        self._tokens: list[Token[Tape | None]] = []

    def __enter__(self) -> None:
        self._tokens.append(running.set(self))

    def __exit__(self, *_: object) -> None:
        running.reset(self._tokens.pop())
        if self.hold is None:
            self.calls.clear()  # a recomputation may stop early
        self.hold = None


def is_replaying() -> bool:
    """Whether the next call will get its first results, whatever its arguments hold."""
    tape = running.get()
    return tape is not None and tape.hold is None and bool(tape.calls)


def replay() -> Recording | None:
    """The next call, if a tape is replaying."""
    if (tape := running.get()) is None or not is_replaying():
        return None
    seed, indices, *tensors = (None if get is None else get() for get in tape.calls.popleft())
    return Recording(seed, indices, tensors)


def record(spec: Spec, scores: ScoreParams, results: Sequence[Any], copy: bool = False) -> None:
    """Keep a forward pass's results, if a tape is recording. `copy` is for compiled code, which reuses our buffers."""
    tape = running.get()
    if tape is None or (hold := tape.hold) is None:
        return
    out, lse, *saved = results
    # Under Ulysses, q, k and v are those that the all-to-all brought.
    tensors = scores.seed, scores.indices, out, lse, *(saved if spec.stages else saved[5:])
    tape.calls.append([None if x is None else hold(x.clone() if copy else x) for x in tensors])
