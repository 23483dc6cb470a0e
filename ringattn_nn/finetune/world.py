"""The ranks of a job."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ringattn_nn.comm import init_distributed
from ringattn_nn.config import SPConfig
from ringattn_nn.finetune.options import ModelOptions

Result = TypeVar("Result")
HEARTBEAT_SECONDS = 0.5


@dataclass(frozen=True)
class World:
    device: torch.device
    config: SPConfig
    dtype: torch.dtype  # of the arithmetic

    @classmethod
    def join(cls, options: ModelOptions) -> World:
        device = init_distributed(device=options.device, timeout=options.timeout)
        size, ulysses = dist.get_world_size(), options.ulysses
        ring = options.ring or max(1, size // ulysses)
        if size % (ring * ulysses):
            raise ValueError(
                f"--ring {ring} times --ulysses {ulysses} must divide the number of ranks, which is {size}; "
                f"start them with --nproc {ring * ulysses} or a launcher"
            )
        config = SPConfig.from_degrees(ring=ring, ulysses=ulysses, backend=options.backend, timeout=options.timeout)
        in_bf16 = device.type != "cpu" if options.dtype is None else options.dtype == "bf16"
        return cls(device, config, torch.bfloat16 if in_bf16 else torch.float32)

    @property
    def replicas(self) -> int:
        return dist.get_world_size() // self.config.size

    def turns(self, count: int) -> Iterator[tuple[int, bool]]:
        """This group's share of `count` items, and whether each counts. FSDP needs as many turns of every group."""
        for index in range(dist.get_rank() // self.config.size, count + -count % self.replicas, self.replicas):
            yield index % count, index < count

    def sum(self, values: Tensor) -> Tensor:
        """Over all ranks."""
        values = values.to(self.device)
        dist.all_reduce(values)
        return values.cpu()

    def __str__(self) -> str:
        degrees = f"ring {self.config.ring_size} x Ulysses {self.config.ulysses_size}"
        return f"ranks: {degrees} x {self.replicas} replica(s) on {self.device.type}"


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def from_first_rank(work: Callable[[], Result]) -> Result:
    """Every rank gets what the first one's call returns, or its refusal.

    Reading a corpus may take longer than a collective may wait, so that rank tells the others that it is still at it.
    """
    future: Future[Result] = Future()

    def do() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    if is_first_rank():
        threading.Thread(target=do, daemon=True).start()  # an executor's thread would hold up Ctrl-C
    news: list[Any] = [None]
    while news[0] is None:
        if is_first_rank() and wait([future], HEARTBEAT_SECONDS).done:
            error = future.exception()
            news = [(None, str(error)) if isinstance(error, ValueError | OSError) else (future.result(), None)]
        dist.broadcast_object_list(news, src=0)
    result, refusal = news[0]
    if refusal is not None and not is_first_rank():
        raise ValueError(refusal)
    return future.result() if is_first_rank() else result


def say(lines: str | Iterable[str]) -> None:
    if is_first_rank():
        for line in [lines] if isinstance(lines, str) else lines:
            print(line, flush=True)
