"""Loops that catch errors and go on: each later step is right, or raises at once."""

import contextlib
import os
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import ringattn_nn as ra
from ringattn_nn.backends.tiled import TorchBackend
from ringattn_nn.comm import grid
from tests.comm.jobs import run_job, torchrun_variables
from tests.comm.stand_ins import group_of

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


def a_recomputation_meets_the_next_step():
    config, x = ra.SPConfig.from_degrees(2, timeout=LONG), torch.ones(1, 4, 1, 8, requires_grad=True)
    for batch, cut in enumerate((2, 3, 5, 5)):
        plan = config.plan(8, cu_seqlens=[0, cut, 8])
        with contextlib.suppress(ra.RankMismatchError):
            out = checkpoint(ra.RingAttention(config), x, x, x, plan, use_reentrant=False)
            if (batch, config.rank) != (0, 1):
                out.sum().backward()
        if (batch, config.rank) == (2, 0):
            break
    return x.grad


def test_so_do_they_under_checkpointing_when_two_batches_are_packed_alike(pair):
    assert pair.run(a_recomputation_meets_the_next_step) == [None, None]


def out_of_memory_in(method, device_fails=True):
    real = getattr(TorchBackend, method)
    failure = torch.OutOfMemoryError("tried to allocate 2 GiB") if device_fails else real
    return mock.patch.object(TorchBackend, method, autospec=True, side_effect=failure)


def rank_one_runs_out_of_memory(degrees, method, check):
    config, errors = ra.SPConfig.from_degrees(*degrees, timeout=LONG, backend="torch", check=check), []
    step(config, 0)
    start = time.monotonic()
    for batch in (1, 2, 3):
        with (
            out_of_memory_in(method, (batch, config.rank) == (1, 1)),
            mock.patch.object(grid, "SECONDS_TO_FAIL_ALIKE", 0.1),
            pytest.raises(RuntimeError) as caught,
        ):
            step(config, batch)
        errors.append(caught.type)
    assert time.monotonic() - start < LONG / 4
    step(ra.SPConfig.from_degrees(*degrees, timeout=LONG), 4)
    return errors, str(caught.value)


@pytest.mark.parametrize(
    ("degrees", "method", "check"),
    [((4, 1), "forward", True), ((2, 2), "backward", True), ((1, 4), "forward", False)],
)
def test_after_one_rank_fails_inside_attention_no_rank_is_left_waiting(ranks, degrees, method, check):
    results = ranks.run(rank_one_runs_out_of_memory, degrees, method, check)
    errors, message = results.pop(1)
    assert errors == [torch.OutOfMemoryError, ra.CommunicationError, ra.CommunicationError]
    assert "rank 1 of the group failed inside attention" in message and "tried to allocate 2 GiB" in message
    assert [errors for errors, _ in results] == [[ra.CommunicationError] * 3] * 3


def all_ranks_run_out_of_memory(degrees):
    config = ra.SPConfig.from_degrees(*degrees, timeout=LONG, backend="torch")
    for batch, method in enumerate(("forward", "forward", "backward")):
        with (
            out_of_memory_in(method),
            mock.patch.object(grid, "SECONDS_TO_FAIL_ALIKE", LONG),  # however busy the machine
            pytest.raises(torch.OutOfMemoryError),
        ):
            step(config, batch)
    step(config, 3)


@pytest.mark.parametrize("degrees", [(4, 1), (2, 2)])
def test_ranks_that_all_fail_at_one_place_can_try_a_smaller_batch(ranks, degrees):
    ranks.run(all_ranks_run_out_of_memory, degrees)


def fails_where_no_exception_reaches_the_other_rank():
    ra.init_distributed(device="cpu")
    grid.SECONDS_TO_FAIL_ALIKE = 0.1
    with group_of("xccl") as group:
        config = ra.SPConfig(ulysses_group=group, backend="torch")
        with out_of_memory_in("forward", config.rank == 1), pytest.raises(torch.OutOfMemoryError):
            step(config, 0)
        time.sleep(LONG)  # so that no closed socket ends the other rank's wait


def test_a_rank_that_is_stuck_behind_its_device_hears_of_the_failure():
    first, _ = run_job(torchrun_variables(2), fails_where_no_exception_reaches_the_other_rank, stalled=[1])
    assert first.status == 1
    assert "rank 1 of the group failed inside attention (OutOfMemoryError: tried to allocate" in first.stderr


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
