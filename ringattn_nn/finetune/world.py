"""The ranks of a job."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ringattn_nn.comm import init_distributed
from ringattn_nn.config import SPConfig
from ringattn_nn.finetune.options import ModelOptions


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


@contextmanager
def on_first_rank(context: AbstractContextManager[None]) -> Iterator[None]:
    """The others wait until it has entered, and raise its refusal too."""
    with ExitStack() as stack:
        refusal: list[Exception | None] = [None]
        try:
            if is_first_rank():
                stack.enter_context(context)
        except (ValueError, OSError) as error:
            refusal[0] = error
        dist.broadcast_object_list(refusal, src=0)
        if refusal[0] is not None:
            raise refusal[0]
        yield


def say(lines: str | Iterable[str]) -> None:
    if is_first_rank():
        for line in [lines] if isinstance(lines, str) else lines:
            print(line, flush=True)
