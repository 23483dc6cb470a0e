"""Loops that catch errors and go on: each later step is right, or raises at once."""

import os
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

import ringattn_nn as ra

LONG = 200  # seconds: a timeout that no test waits for, and that gives these tests groups of their own


def step(config, batch, backward=True):
    """Asserts that the step is exact."""
    x = torch.randn(1, 16, 4, 8, generator=torch.Generator().manual_seed(batch), requires_grad=True)
    plan = config.plan(16, layout="zigzag")
    shard = plan.shard(x).detach().requires_grad_()
    out = ra.HybridSPAttention(config, causal=True)(shard, shard, shard, plan)
    stock = scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=True).transpose(1, 2)
    torch.testing.assert_close(out, plan.shard(stock))
    if backward:
        out.sum().backward()
        stock.sum().backward()
        torch.testing.assert_close(shard.grad, plan.shard(x.grad))


def rank_one_skips_a_backward_pass(degrees):
    config, raised = ra.SPConfig.from_degrees(*degrees, timeout=LONG), []
    for batch in range(5):
        try:
            step(config, batch, backward=(batch, config.rank) != (1, 1))
        except ra.RankMismatchError as error:
            assert "Every rank must run every backward pass. The ranks are out of step" in str(error)
            raised.append(batch)
    with pytest.raises(ra.RankMismatchError, match="out of step"):
        step(ra.SPConfig(config.ring_group, config.ulysses_group, check=False), 5)
    step(ra.SPConfig.from_degrees(*degrees, timeout=LONG), 6)
    return raised


@pytest.mark.parametrize("degrees", [(4, 1), (2, 2)])
def test_ranks_that_are_out_of_step_keep_raising_until_they_make_new_groups(ranks, degrees):
    others = [1, 2, 3, 4]
    assert ranks.run(rank_one_skips_a_backward_pass, degrees) == [others, [2, 3, 4], others, others]


def threads_and_descriptors():
    while any(thread.name.startswith("ringattn") for thread in threading.enumerate()):
        time.sleep(0.01)
    time.sleep(0.05)  # for the system's thread to follow Python's
    return [len(list(Path(f"/proc/{os.getpid()}", folder).iterdir())) for folder in ("task", "fd")]


def many_configs():
    step(ra.SPConfig.from_degrees(2), 0)
    before = threads_and_descriptors()
    configs = [ra.SPConfig.from_degrees(2, deterministic=bool(number % 2)) for number in range(40)]
    step(configs[-1], 1)
    grown = [now > then for now, then in zip(threads_and_descriptors(), before, strict=True)]
    own = ra.SPConfig.from_degrees(2, timeout=LONG + 1)
    dist.barrier()
    dist.destroy_process_group(own.ring_group)
    step(ra.SPConfig.from_degrees(2, timeout=LONG + 1), 2)
    return grown


def test_from_degrees_can_be_called_again_and_again(pair):
    assert pair.run(many_configs) == [[False, False]] * 2
