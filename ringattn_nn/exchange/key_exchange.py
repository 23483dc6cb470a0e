"""What the two ways of moving keys have in common. The loops in `execute.py` know no more than this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor

from ringattn_nn.backends import Backend
from ringattn_nn.comm import Transport
from ringattn_nn.exchange.steps import DeviceStep

# A step's keys and values, and the flat buffer that holds both, which is None for the rank's own tensors.
KvBlock = tuple[Tensor, Tensor, Tensor | None]


class KeyGradients(ABC):
    """Takes each step's dk and dv to their owners, from the last step to the first."""

    @abstractmethod
    def target(self, step: int) -> tuple[Tensor, Tensor, bool]:
        """Where the step's kernel puts dk and dv, and whether it adds to them. Not asked at a step without work."""

    @abstractmethod
    def send(self, step: int) -> None:
        """Called after every step."""

    @abstractmethod
    def result(self) -> tuple[Tensor, Tensor]:
        """dk and dv of the rank's own keys."""


class KeyExchange(ABC):
    """While the caller computes with one step's keys, those of the next travel."""

    def __init__(self, transport: Transport, steps: tuple[DeviceStep, ...], backend: Backend) -> None:
        self.transport, self.steps, self.backend = transport, steps, backend

    @abstractmethod
    def forward(self, k: Tensor, v: Tensor) -> Iterable[KvBlock]: ...

    @abstractmethod
    def backward(self, k: Tensor, v: Tensor, last_buffer: Tensor | None) -> Iterable[KvBlock]:
        """The same blocks in reverse, from the last one's buffer, so that no message is exposed at either end.

        Without that buffer, the last block is fetched again.
        """

    @abstractmethod
    def gradients(self, k: Tensor, v: Tensor, dtype: torch.dtype) -> KeyGradients: ...
