"""Keeps attention's results under activation checkpointing: a recomputation runs no kernel and sends nothing."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar, Token
from typing import Any

from torch import Tensor

from ringattn_nn.attention import execute
from ringattn_nn.attention.repeats import run_pass
from ringattn_nn.attention.spec import Spec
from ringattn_nn.backends.contract import ScoreParams

Kept = list[Tensor | None]  # the seed, the output, `lse`, and what else the backward pass needs but q, k and v
Hold = Callable[[Tensor], Callable[[], Tensor]]  # puts a tensor away, and returns the function that brings it back

running: ContextVar[Tape | None] = ContextVar("tape", default=None)


def hold_in_place(tensor: Tensor) -> Callable[[], Tensor]:
    held, version = tensor.detach(), tensor._version

    def get() -> Tensor:
        check_unchanged(held, version)
        return held

    return get


def check_unchanged(tensor: Tensor, version: int) -> None:
    if tensor._version != version:
        raise RuntimeError(f"a tensor of shape {list(tensor.shape)} that the backward pass needs was changed in place")


class Tape:
    """The context of one checkpointed region. Its first run records the attention calls, and the next replays them.

    A replay uses them up, so a second backward pass through a retained graph computes attention again.
    """

    def __init__(self, hold: Hold = hold_in_place) -> None:
        self._hold: Hold | None = hold  # None once the recording has ended
        self._calls: deque[list[Callable[[], Tensor] | None]] = deque()
        self._tokens: list[Token[Tape | None]] = []

    def __enter__(self) -> None:
        self._tokens.append(running.set(self))

    def __exit__(self, *_: object) -> None:
        running.reset(self._tokens.pop())
        if self._hold is None:
            self._calls.clear()  # a recomputation may stop early
        self._hold = None

    def take(self) -> Kept | None:
        """The next call's results, in a replay."""
        if self._hold is not None or not self._calls:
            return None
        return [None if get is None else get() for get in self._calls.popleft()]

    def forward(
        self, kept: Kept | None, spec: Spec, scores: ScoreParams, qkv: Sequence[Tensor], copy: bool = False
    ) -> Sequence[Any]:
        """`execute.forward`, given what `take` returned. `copy` is for compiled code, which reuses our buffers."""
        if kept is not None:
            _, out, lse, *rest = kept
            return [out, lse, *rest] if spec.stages else [out, lse, *qkv, out, lse, *rest]
        out, lse, *saved = results = run_pass(execute.forward, spec, scores, qkv)
        if (hold := self._hold) is not None:
            # With split heads, q, k and v are those that the all-to-all brought.
            tensors = scores.seed, out, lse, *(saved if spec.stages else saved[5:])
            self._calls.append([None if each is None else hold(each.clone() if copy else each) for each in tensors])
        return results
