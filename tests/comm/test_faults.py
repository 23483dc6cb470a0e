"""Ranks that die, stall or fall out of step, and transports whose sends block."""

import os
import re
import signal

import pytest
import torch
import torch.distributed as dist

import ringattn_nn as ra
from tests.comm.jobs import results_of, run_job, torchrun_variables
from tests.comm.stand_ins import ROUTES, group_of

TIMEOUT = 2.0  # the groups' own is far longer than a job may take, so only this one can end it


def attend(config):
    generator = torch.Generator().manual_seed(0)
    q, k, v, dout = torch.randn(4, 1, 25, 4, 8, generator=generator, dtype=torch.float64)
    whole = [tensor.requires_grad_() for tensor in (q, k, v)]
    plan = config.plan(25, layout="zigzag")
    out = plan.gather(ra.HybridSPAttention(config, causal=True)(*map(plan.shard, whole), plan))
    gradients = [gradient.contiguous() for gradient in torch.autograd.grad((out * dout).sum(), whole)]
    for gradient in gradients:
        config.all_reduce(gradient)
    return [out.detach(), *gradients]


def on_every_route():
    ra.init_distributed(device="cpu", timeout=30)
    results = []
    for library, ring_exchange in ROUTES:
        with group_of(library) as group:
            results.append(attend(ra.SPConfig(ring_group=group, ring_exchange=ring_exchange, timeout=30)))
            results.append(attend(ra.SPConfig(ulysses_group=group, timeout=30)))
    dist.barrier()
    return results


@pytest.mark.parametrize("size", [2, 3])
def test_d11_attention_is_exact_over_sends_that_block(size):
    expected = attend(ra.SPConfig())
    for results in results_of(torchrun_variables(size), on_every_route):
        torch.testing.assert_close(results, [expected] * 2 * len(ROUTES))


def lose_rank_one(library, strategy, ring_exchange, how):
    ra.init_distributed(device="cpu")
    with group_of(library) as group:
        config = ra.SPConfig(**{strategy: group}, timeout=TIMEOUT, ring_exchange=ring_exchange, check=False)
        q = torch.randn(1, 4, 3, 8, dtype=torch.float64, requires_grad=True)
        patient = ra.SPConfig(**{strategy: group}, ring_exchange=ring_exchange, check=False)
        out = ra.HybridSPAttention(patient)(q, q, q)  # whatever is slow the first time happens here
        out.sum().backward()
        # A barrier would not do: rank 1 could die while another rank is still inside it.
        store = dist.distributed_c10d._get_default_store()
        store.set(f"ready {dist.get_rank()}", "")
        if dist.get_rank() == 1:
            store.wait([f"ready {rank}" for rank in range(dist.get_world_size())])
            os.kill(os.getpid(), how)
        ra.HybridSPAttention(config)(q, q, q).sum().backward()


@pytest.mark.parametrize(
    ("library", "strategy", "ring_exchange", "how"),
    [
        ("gloo", "ring_group", "auto", signal.SIGKILL),
        ("gloo", "ring_group", "auto", signal.SIGSTOP),
        ("gloo", "ring_group", "all_to_all", signal.SIGSTOP),
        ("gloo", "ulysses_group", "auto", signal.SIGSTOP),
        ("xccl", "ring_group", "send_recv", signal.SIGSTOP),
        ("torchcomms", "ulysses_group", "auto", signal.SIGKILL),
    ],
)
def test_a_lost_rank_fails_the_others_and_is_named(library, strategy, ring_exchange, how):
    outcomes = run_job(torchrun_variables(3), lose_rank_one, library, strategy, ring_exchange, how, stalled=[1])
    operation = "ring shift" if strategy == "ring_group" else "all-to-all"
    suspects = ""
    for rank in (0, 2):
        assert outcomes[rank].status == 1
        pattern = (
            rf"CommunicationError: .*forward.*: the {operation} over \w+ failed on rank {rank}, waiting for (.*?):"
        )
        found = re.search(pattern, outcomes[rank].stderr)
        assert found, outcomes[rank].stderr
        suspects += found[1]
    assert "1" in suspects
    if how == signal.SIGSTOP:
        assert any("no answer within 2 s" in outcome.stderr for outcome in outcomes)


def skip_backward_on_rank_one():
    ra.init_distributed(device="cpu")
    attend(ra.SPConfig(dist.group.WORLD))
    attention = ra.RingAttention(ra.SPConfig(dist.group.WORLD, timeout=TIMEOUT, check=False))
    q = torch.randn(1, 4, 3, 8, dtype=torch.float64, requires_grad=True)
    out = attention(q, q, q)
    with pytest.raises(ra.CommunicationError) as caught:
        out.sum().backward() if dist.get_rank() == 0 else attention(q, q, q)
    return str(caught.value)


def test_ranks_out_of_step_fail_instead_of_reading_each_others_blocks():
    first, second = results_of(torchrun_variables(2), skip_backward_on_rank_one)
    assert re.search(r"(backward|gradients), step \d.*waiting for rank 1", first)
    assert re.search("forward.*waiting for rank 0", second)
