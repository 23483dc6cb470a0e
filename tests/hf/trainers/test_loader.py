import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import ringattn_nn as ra
from ringattn_nn import hf
from tests.support.ranks import config_of

accelerate = pytest.importorskip("accelerate")


class Shuffled(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(12), 12))


def with_draws(samples):
    return [*samples, (random.random(), float(np.random.rand()), float(torch.rand(())))]


def make_loader(kind):
    samples = list(range(12))
    options = {
        "shuffled": {"shuffle": True},
        "own generator": {"shuffle": True, "generator": torch.Generator().manual_seed(torch.initial_seed())},
        "workers": {"shuffle": True, "num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": True},
        "stream": {},
    }
    if kind == "DistributedSampler":
        return DataLoader(samples, 2, sampler=DistributedSampler(samples), collate_fn=with_draws)
    return DataLoader(Shuffled() if kind == "stream" else samples, 2, collate_fn=with_draws, **options[kind])


def two_epochs(kind):
    rank = dist.get_rank()
    random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)  # the worst case
    given = make_loader(kind)
    loader, epochs = hf.data_loader(given, config_of(2)), []
    for epoch in range(2):
        if kind == "DistributedSampler":
            given.sampler.set_epoch(epoch)
        epochs.append(list(loader))
    assert kind == "stream" or len(loader) == 3
    return epochs


@pytest.mark.parametrize("kind", ["shuffled", "own generator", "workers", "stream", "DistributedSampler"])
def test_a_group_gets_the_same_batches_and_the_groups_all_samples(ranks, kind):
    results = ranks.run(two_epochs, kind)
    assert results[0] == results[1] and results[2] == results[3]
    orders = []
    for first, second in zip(results[0], results[2], strict=True):
        batches = [batch for both in zip(first, second, strict=True) for batch in both]
        orders.append([sample for batch in batches for sample in batch[:-1]])
        assert sorted(orders[-1]) == list(range(12))
        assert len({batch[-1] for batch in batches}) == 6
    assert orders[0] != orders[1]
    if kind in ("shuffled", "own generator"):
        torch.manual_seed(0)
        assert orders[0] == [sample for batch in make_loader(kind) for sample in batch[:-1]]


def last_round(drop_last, batch_size=2):
    loader = hf.data_loader(DataLoader(range(6), batch_size, drop_last=drop_last, collate_fn=str), config_of(2))
    state = accelerate.state.GradientState()
    batches, is_last = map(list, zip(*((batch, state.end_of_dataloader) for batch in loader), strict=True))
    assert is_last == [False] * (len(loader) - 1) + [True]  # there, accelerator.accumulate takes a step
    return batches


def test_groups_take_equally_many_steps(ranks):
    assert ranks.run(last_round, False)[::2] == [["[0, 1]", "[4, 5]"], ["[2, 3]", "[0, 1]"]]
    assert ranks.run(last_round, True)[::2] == [["[0, 1]"], ["[2, 3]"]]
    assert ranks.run(last_round, False, None)[::2] == [["0", "2", "4"], ["1", "3", "5"]]


def gathered_for_metrics(rows):
    accelerate.state.AcceleratorState._reset_state(True)  # as in a new process
    accelerator = accelerate.Accelerator(cpu=True)
    tensors, objects = [], []
    for batch in hf.data_loader(DataLoader(range(rows), 2), config_of(2)):
        tensors += accelerator.gather_for_metrics({"ids": batch})["ids"].tolist()
        objects += accelerator.gather_for_metrics(batch.tolist())
    return sorted(tensors), sorted(objects)


@pytest.mark.parametrize("rows", [5, 6, 7])
def test_metrics_get_each_sample_from_each_rank_of_one_group(ranks, rows):
    assert ranks.run(gathered_for_metrics, rows) == [(sorted([*range(rows)] * 2),) * 2] * 4


@pytest.mark.parametrize("samples", [range(4), Shuffled()], ids=["indexed", "stream"])
def test_accelerate_cannot_rebuild_it_to_skip_batches(samples, monkeypatch):
    monkeypatch.setattr(accelerate.data_loader, "PartialState", mock.Mock())  # its state would outlive the test
    with pytest.raises(TypeError, match=r"skip_first_batches.*islice"):
        accelerate.skip_first_batches(hf.data_loader(DataLoader(samples), ra.SPConfig()), 1)


def test_bad_loaders_are_refused():
    config, plain = ra.SPConfig(), DataLoader(range(4))
    with pytest.raises(TypeError, match="DataLoader"):
        hf.data_loader([1, 2], config)
    with pytest.raises(TypeError, match="SPConfig"):
        hf.data_loader(plain, 2)
    for sharded in (hf.data_loader(plain, config), accelerate.data_loader.DataLoaderShard(range(4))):
        with pytest.raises(ValueError, match="sharded already"):
            hf.data_loader(sharded, config)
    with pytest.raises(ValueError, match="in_order"):
        hf.data_loader(DataLoader(range(4), in_order=False), config)
