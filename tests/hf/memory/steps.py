"""A training step of a tiny model, with counts of what attention did in it."""

import copy
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from ringattn_nn import hf
from ringattn_nn.attention import execute
from ringattn_nn.exchange import planned, relayed, ulysses
from ringattn_nn.hf.memory import offload
from tests.hf.models import gradient_of, make_model, padded_batch


def checkpointed(family="llama", reentrant=False, **changes):
    model = make_model(family, **changes).train()
    switch_on = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    switch_on({"use_reentrant": reentrant})
    return model


@contextmanager
def counting():
    """Kernels by pass, and posted messages by phase."""
    counts = Counter()

    def counter(traced):
        def counted(function, activity, phase, step):
            counts[activity, phase] += 1
            return traced(function, activity, phase, step)

        return counted

    with ExitStack() as stack:
        for module in (execute, planned, relayed, ulysses):
            stack.enter_context(mock.patch.object(module, "traced", counter(module.traced)))
        yield counts


@contextmanager
def offloading_on_the_cpu():
    """The CPU stands in for a device: the same pages, copies and order, with no stream behind them."""
    with mock.patch.multiple(offload, has_own_memory=lambda device: True, SMALLEST_BYTES=64, PAGE_BYTES=256):
        yield


def step(model, config, batch=None, prepare=None, **options):
    """Returns the loss and gradient, and the counts of the backward pass."""
    model = hf.enable(copy.deepcopy(model), config, chunked_loss=True, **options)
    if prepare is not None:
        prepare(model)
    torch.manual_seed(1)
    loss = model(**hf.shard_batch(batch or padded_batch(), config, layout="zigzag")).loss
    with counting() as counts:
        loss.backward()
    gradient = gradient_of(model)
    return (loss.detach(), gradient), counts


def forward_work(counts):
    return sum(count for (_, phase), count in counts.items() if phase.endswith(("forward", "output")))
