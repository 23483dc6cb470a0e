"""`data_loader`: the same batches for the ranks of a group, and other batches for each group."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from functools import cache, partial, wraps
from itertools import chain, cycle, islice
from typing import Any, NoReturn

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import concatenate, recursively_apply, send_to_device
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ringattn_nn.config import SPConfig
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.lookahead import expect
from ringattn_nn.hf.trainers.replicas import Replicas

END = object()


def data_loader(loader: DataLoader, config: SPConfig) -> GroupLoader:
    """Deal the batches of a one-process loader to the groups, in turn. Every rank calls it.

    Args:
        loader: a plain `DataLoader`. Rank 0's sampler gives the order.
        config: this rank's group, within which the dataset and the collator draw the same random numbers.

    Returns:
        An iterable over this group's whole batches. The first batches fill the last round, unless `drop_last` is set.
        During a batch's backward pass the host plans the next one, so that `shard_batch` keeps no device waiting.
    """
    if not isinstance(config, SPConfig):
        raise TypeError(f"config must be a ringattn_nn.SPConfig, got {type(config).__name__}")
    if isinstance(loader, GroupLoader) or hasattr(loader, "total_batch_size"):
        raise ValueError(
            "loader has been sharded already, by hf.data_loader or accelerator.prepare; pass the plain DataLoader"
        )
    if not isinstance(loader, DataLoader):
        raise TypeError(f"loader must be a torch DataLoader, got {type(loader).__name__}")
    if not getattr(loader, "in_order", True):
        raise ValueError("loader has in_order=False, but the ranks of a group need the same batch at each step")
    return GroupLoader(loader, Replicas(config))


class GroupLoader(DataLoaderStateMixin):
    """It is no DataLoader, so accelerate and Lightning do not shard it again.

    It does tell accelerate where an epoch ends, so that `accelerator.accumulate` takes a step there.
    """

    def __init__(self, loader: DataLoader, replicas: Replicas) -> None:
        self.replicas, self.given = replicas, loader
        self.dataset, self.batch_size = loader.dataset, loader.batch_size
        self.sampler, self.batch_sampler = loader.sampler, loader.batch_sampler
        self.drop_last = getattr(loader.batch_sampler, "drop_last", False)
        self.gradient_state, self.is_filler = GradientState(), False
        leave_filler_out_of_metrics()

        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self.is_sharded = isinstance(sampler, DistributedSampler)
        if isinstance(sampler, DistributedSampler):
            deal_by_replica(sampler, replicas)
        self.index_sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        is_finite = isinstance(sampler, Sized) if hasattr(self.index_sampler, "sampler") else True
        self.has_indices = (
            not isinstance(loader.dataset, IterableDataset) and isinstance(self.index_sampler, Sized) and is_finite
        )

        self.loader = copy.copy(loader)
        self.loader.worker_init_fn = seeding_by_replica(loader.worker_init_fn, replicas if self.has_indices else None)
        self.loader.generator = None  # the workers' seeds then come from `Draws`
        self.indices: list[Any] = []  # one list for all epochs, as persistent workers keep it
        if self.has_indices:  # DataLoader forbids the plain assignment
            vars(self.loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = self.indices

    def __len__(self) -> int:
        batches, count = len(self.given), 1 if self.is_sharded else self.replicas.count
        return batches // count if self.drop_last else -(-batches // count)

    def __iter__(self) -> Iterator[Any]:
        # The draw that a DataLoader makes first, so that a shuffle comes out as it does in one process.
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.given.generator))
        indices = list(self.index_sampler) if self.has_indices else []
        seed, first_ranks = self.replicas.from_rank_zero((seed, [] if self.is_sharded else indices))
        if self.has_indices:
            rounds = [(batch, False) for batch in indices] if self.is_sharded else list(self.own(first_ranks))
            self.indices[:] = [batch for batch, _ in rounds]
            loaded = Draws(seed + self.replicas.index).iterate(self.loader)
            batches: Iterator[tuple[Any, bool]] = (
                (batch, is_filler) for batch, (_, is_filler) in zip(loaded, rounds, strict=True)
            )
        else:  # every rank reads the whole stream, which must shuffle alike on all
            batches = self.own(Draws(seed).iterate(self.loader))

        def load() -> tuple[Any, bool] | None:
            if (loaded := next(batches, None)) is not None:
                expect(self.replicas.config, loaded[0])
            return loaded

        self.begin()
        try:
            following = load()
            while following is not None:
                (batch, self.is_filler), following = following, load()
                self.end_of_dataloader = following is None
                yield batch
        finally:
            self.end()

    def own(self, batches: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
        return dealt(batches, self.replicas, self.drop_last)

    @property
    def prefetch_factor(self) -> NoReturn:
        """accelerate reads it to build a new DataLoader from this one's parts, which would not be sharded."""
        raise TypeError(
            "the result of hf.data_loader cannot be rebuilt as a DataLoader, as skip_first_batches does; "
            "skip batches with itertools.islice(loader, count, None)"
        )

    def set_epoch(self, epoch: int) -> None:
        for part in (self.dataset, self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None)):
            if (set_epoch := getattr(part, "set_epoch", None)) is not None:
                set_epoch(epoch)


def dealt(batches: Iterable[Any], replicas: Replicas, drop_last: bool = False) -> Iterator[tuple[Any, bool]]:
    """This replica's batch of each round, and whether it is one of the first again: replicas step together."""
    remaining = iter(batches)
    first: list[Any] = []
    while this_round := list(islice(remaining, replicas.count)):
        first = first or this_round
        if len(this_round) == replicas.count or not drop_last:
            yield next(islice(chain(this_round, cycle(first)), replicas.index, None)), replicas.index >= len(this_round)


@cache
def leave_filler_out_of_metrics() -> None:
    """In the last round of a `GroupLoader`, `gather_for_metrics` takes a short batch, and none that is repeated."""
    stock = upstream.ACCELERATOR_GATHER_FOR_METRICS.get()

    @wraps(stock)
    def gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
        loader = accelerator.gradient_state.active_dataloader
        if not isinstance(loader, GroupLoader) or not loader.end_of_dataloader or loader.replicas.count == 1:
            return stock(accelerator, input_data, use_gather_object)
        by_rank = loader.replicas.from_all_ranks([] if loader.is_filler else [send_to_device(input_data, "cpu")])
        parts = list(chain.from_iterable(by_rank))
        try:
            tensors = [recursively_apply(torch.atleast_1d, part, error_on_other_type=True) for part in parts]
        except TypeError:
            use_gather_object = True
        gathered = list(chain.from_iterable(parts)) if use_gather_object else concatenate(tensors)
        return send_to_device(gathered, accelerator.device)

    setattr(Accelerator, upstream.ACCELERATOR_GATHER_FOR_METRICS.checked(), gather_for_metrics)


def deal_by_replica(sampler: DistributedSampler, replicas: Replicas) -> None:
    """In place, as the caller goes on to call its `set_epoch`."""
    if type(sampler) is DistributedSampler:
        options = {name: getattr(sampler, name) for name in ("shuffle", "seed", "drop_last")}
        by_replica: Any = DistributedSampler(sampler.dataset, replicas.count, replicas.index, **options)
        vars(sampler).update(vars(by_replica), epoch=sampler.epoch)
    elif not all(replicas.from_all_ranks((sampler.num_replicas, sampler.rank) == (replicas.count, replicas.index))):
        raise ValueError(
            f"{type(sampler).__name__} shards samples by rank; make it with num_replicas={replicas.count}, the number "
            f"of groups, and the group's index as rank (here {replicas.index})"
        )


def seeding_by_replica(seed_worker: Any, replicas: Replicas | None) -> Any:
    """transformers and Lightning bind a `rank` to the function that seeds loader workers."""
    if isinstance(seed_worker, partial) and "rank" in seed_worker.keywords:
        return partial(seed_worker, rank=0 if replicas is None else replicas.index)
    return seed_worker


class Draws:
    """The host's generators while a loader runs. They are apart from the loop's, which may differ by rank."""

    def __init__(self, seed: int) -> None:
        seeded = torch.Generator().manual_seed(seed), random.Random(seed), np.random.RandomState(seed % 2**32)
        self.states = seeded[0].get_state(), seeded[1].getstate(), seeded[2].get_state()

    def iterate(self, loader: DataLoader) -> Iterator[Any]:
        with self.in_force():
            batches = iter(loader)
        while True:
            with self.in_force():
                batch = next(batches, END)
            if batch is END:
                return
            yield batch

    @contextmanager
    def in_force(self) -> Iterator[None]:
        self.exchange()
        try:
            yield
        finally:
            self.exchange()

    def exchange(self) -> None:
        of_torch, of_python, of_numpy = self.states
        self.states = torch.get_rng_state(), random.getstate(), np.random.get_state()
        torch.set_rng_state(of_torch)
        random.setstate(of_python)
        np.random.set_state(of_numpy)
