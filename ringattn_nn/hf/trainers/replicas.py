"""Makes accelerate load and gather by data-parallel replica, where a replica is one sequence-parallel group."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ringattn_nn.config import SPConfig


class Replicas:
    """Takes over an accelerator's `prepare_data_loader` and `gather`, on which its other methods and Trainer build.

    All ranks of a group then load the same batches, and a gathered sample or token count appears once.
    """

    def __init__(self, accelerator: Accelerator, config: SPConfig) -> None:
        self.accelerator = accelerator
        self.gather_all_ranks = accelerator.gather
        own_rank = torch.tensor([accelerator.process_index], device=accelerator.device)
        leader = config.all_gather(own_rank).min().reshape(1)
        self.leaders: list[int] = self.gather_all_ranks(leader).unique().tolist()
        self.count = len(self.leaders)
        self.index = self.leaders.index(int(leader))
        accelerator.gather = self.gather
        accelerator.prepare_data_loader = self.prepare_data_loader

    def gather(self, tensors: Any) -> Any:
        def from_leaders(gathered: Tensor) -> Tensor:
            return gathered.unflatten(0, (self.accelerator.num_processes, -1))[self.leaders].flatten(0, 1)

        if self.count == 1:
            return recursively_apply(torch.atleast_1d, tensors, error_on_other_type=True)
        return recursively_apply(from_leaders, self.gather_all_ranks(tensors))

    def prepare_data_loader(self, loader: DataLoader, device_placement: bool | None = None) -> DataLoader:
        loader = copy.copy(loader)
        seed_worker = loader.worker_init_fn
        if isinstance(seed_worker, partial) and "rank" in seed_worker.keywords:
            loader.worker_init_fn = partial(seed_worker, rank=self.index)
        if isinstance(loader.dataset, IterableDataset) and self.count > 1:
            vars(loader)["dataset"] = Stream.of(loader.dataset)  # DataLoader forbids the plain assignment
        settings = self.accelerator.dataloader_config
        return prepare_data_loader(
            loader,
            self.accelerator.device,
            num_processes=self.count,
            process_index=self.index,
            put_on_device=self.accelerator.device_placement if device_placement is None else device_placement,
            rng_types=list(self.accelerator.rng_types),
            dispatch_batches=False,
            split_batches=settings.split_batches,
            even_batches=settings.even_batches,
            use_seedable_sampler=settings.use_seedable_sampler,
            data_seed=settings.data_seed,
            non_blocking=settings.non_blocking,
        )

    def rows_not_repeated(self, rows: int) -> int:
        """How many rows of the current batch are new: accelerate fills the last batches with the first samples."""
        loading = self.accelerator.gradient_state
        if self.count == 1 or not loading.end_of_dataloader or loading.remainder <= 0:
            return rows
        if rows * self.count != loading.active_dataloader.total_batch_size:  # flattened: rows are not samples
            return rows
        return min(rows, max(0, loading.remainder - self.index * rows))


class Stream(IterableDataset):
    """Hides a stream's files from accelerate, which would deal those out and leave replicas unequal step counts."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @staticmethod
    def of(dataset: Any) -> IterableDataset:
        return Stream(dataset) if hasattr(dataset, "n_shards") else dataset

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)
