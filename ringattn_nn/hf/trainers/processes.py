"""Makes accelerate load, count and gather as if each sequence-parallel group were one process."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, utils
from accelerate.data_loader import prepare_data_loader
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ringattn_nn.config import SPConfig
from ringattn_nn.exactness import replaced
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.lookahead import expect
from ringattn_nn.hf.trainers.loader import dealt, seeding_by_replica
from ringattn_nn.hf.trainers.replicas import Replicas


class Processes:
    """Takes over an accelerator's `prepare_data_loader` and `gather`, on which its other methods and Trainer build.

    All ranks of a group then load the same batches, and a gathered sample or token count appears once.
    """

    keeps_batches = False  # while a loader for evaluation is made

    def __init__(self, accelerator: Accelerator, replicas: Replicas) -> None:
        self.accelerator, self.replicas = accelerator, replicas
        self.collectives = {name.checked(): name.get() for name in upstream.COLLECTIVES}
        setattr(accelerator, upstream.ACCELERATOR_GATHER.checked(), self.gather_results)
        setattr(accelerator, upstream.ACCELERATOR_PREPARE_LOADER.checked(), self.prepare_data_loader)

    @contextmanager
    def shown_to(self, trainer: Any) -> Iterator[None]:
        """Inside, the trainer's code counts replicas where it would count processes.

        This holds only for a step, as saving needs the true ranks. GRPO, among others, calls accelerate's collectives
        by the names that its module imported, and so those are exchanged too.
        """
        modules = {sys.modules.get(base.__module__) for base in (*type(trainer).__mro__, Accelerator)}
        with ExitStack() as stack:
            for module in filter(None, modules):
                imported = [name for name, stock in self.collectives.items() if vars(module).get(name) is stock]
                stack.enter_context(replaced(module, **{name: getattr(self, name) for name in imported}))
            shown = AcceleratorView(
                self.accelerator, num_processes=self.replicas.count, process_index=self.replicas.index
            )
            vars(shown)["backward"] = partial(trainer.group_backward, self.accelerator.backward)
            # Tensor-parallel ranks are in one replica, so no code may divide the count of processes by them again.
            vars(shown)["parallelism_config"] = None
            no_tp = {upstream.TP_SIZE.checked(): lambda: 1, upstream.TRL_TP_SIZE: 1}
            stack.enter_context(replaced(trainer, accelerator=shown, **no_tp))
            yield

    def gather_results(self, tensor: Any) -> Any:
        """The ranks of a group hold the same, and it may be as large as whole logits."""
        if self.replicas.count == 1:
            return utils.recursively_apply(torch.atleast_1d, tensor, error_on_other_type=True)
        return self.gather(tensor)

    def gather(self, tensor: Any) -> Any:
        """Always the leaders' tensors: a reward function may give each rank of a group another result."""

        def from_leaders(gathered: Tensor) -> Tensor:
            by_rank = gathered.unflatten(0, (self.replicas.world, len(gathered) // self.replicas.world))
            return by_rank[self.replicas.leaders].flatten(0, 1)

        def of_last_round(own: Tensor) -> Tensor:
            own = torch.atleast_1d(own)
            rows = utils.gather(torch.tensor([len(own)], device=own.device)).tolist()
            padded = torch.cat([own, own.new_zeros(max(rows) - len(own), *own.shape[1:])])
            by_rank = utils.gather(padded).unflatten(0, (self.replicas.world, len(padded)))
            return torch.cat([by_rank[leader, : rows[leader]] for leader in self.replicas.leaders[:count]])

        if self.replicas.world == 1:
            return self.gather_results(tensor)
        if count := self.in_last_round():
            return utils.recursively_apply(of_last_round, tensor, error_on_other_type=True)
        return utils.recursively_apply(from_leaders, utils.gather(tensor))

    def gather_object(self, items: Any) -> Any:
        if self.replicas.count == 1:
            return items
        by_replica = self.replicas.from_leaders(items)[: self.in_last_round() or None]
        return [item for of_replica in by_replica for item in of_replica]

    def reduce(self, tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
        def reduce_one(one: Tensor) -> Tensor:
            by_replica = self.gather(one.detach()[None])
            if reduction == "max":
                return by_replica.amax(0)
            total = by_replica.sum(0, dtype=one.dtype)
            return total / len(by_replica) if reduction == "mean" else total

        return utils.recursively_apply(reduce_one, tensor, error_on_other_type=True)

    def prepare_data_loader(self, loader: DataLoader, device_placement: bool | None = None) -> DataLoader:
        loader = copy.copy(loader)
        loader.worker_init_fn = seeding_by_replica(loader.worker_init_fn, self.replicas)
        if isinstance(loader.dataset, IterableDataset) and self.replicas.count > 1:
            vars(loader)["dataset"] = Stream.of(loader.dataset)  # DataLoader forbids the plain assignment
        settings, count, index = self.accelerator.dataloader_config, self.replicas.count, self.replicas.index
        is_plain = loader.batch_size is not None and not loader.drop_last and not settings.split_batches
        if self.keeps_batches and is_plain and count > 1 and not isinstance(loader.dataset, IterableDataset):
            vars(loader)["batch_sampler"], count, index = WholeBatches(loader.batch_sampler, self.replicas), 1, 0
        return prepare_data_loader(
            loader,
            self.accelerator.device,
            num_processes=count,
            process_index=index,
            put_on_device=self.accelerator.device_placement if device_placement is None else device_placement,
            rng_types=list(self.accelerator.rng_types),
            dispatch_batches=False,
            split_batches=settings.split_batches,
            even_batches=settings.even_batches,
            use_seedable_sampler=settings.use_seedable_sampler,
            data_seed=settings.data_seed,
            non_blocking=settings.non_blocking,
        )

    def in_last_round(self) -> int:
        """At the end of an evaluation, how many replicas have a batch of their own. Otherwise 0."""
        loading = self.accelerator.gradient_state
        batches = getattr(loading.active_dataloader, "batch_sampler", None)
        return batches.in_last_round if loading.end_of_dataloader and isinstance(batches, WholeBatches) else 0


def with_lookahead(prepared: DataLoader, config: SPConfig) -> DataLoader:
    """accelerate's loader holds its next batch on the host. With this, that batch is planned ahead."""
    if (plain := vars(prepared).get(upstream.PLAIN_LOADER)) is not None and type(plain) is DataLoader:
        plain.__class__ = ExpectingLoader
        vars(plain)["sp_config"] = config
    return prepared


class ExpectingLoader(DataLoader):
    sp_config: SPConfig

    def __iter__(self) -> Any:
        for batch in super().__iter__():
            expect(self.sp_config, batch)
            yield batch


class WholeBatches:
    """The batches of one process, dealt to the replicas. accelerate's sampler would fill up the last one."""

    def __init__(self, batch_sampler: Any, replicas: Replicas) -> None:
        self.batches, self.replicas = batch_sampler, replicas
        self.batch_size, self.num_processes = batch_sampler.batch_size, replicas.count  # accelerate reads these
        self.in_last_round = (len(batch_sampler) - 1) % replicas.count + 1

    def __len__(self) -> int:
        return -(-len(self.batches) // self.replicas.count)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _ in dealt(self.batches, self.replicas))


class AcceleratorView:
    """An accelerator with some properties replaced. Its own methods still read the true ones."""

    def __init__(self, accelerator: Any, **properties: Any) -> None:
        vars(self).update(properties, _accelerator=accelerator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._accelerator, name, value)


class Stream(IterableDataset):
    """Hides a stream's files from accelerate, which would shard those and leave replicas unequal step counts."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @staticmethod
    def of(dataset: Any) -> IterableDataset:
        return Stream(dataset) if hasattr(dataset, "n_shards") else dataset

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)
