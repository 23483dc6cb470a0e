"""Ranks that die, stall or fall out of step, and transports whose sends block."""

import contextlib
import os
import re
import signal
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import ringattn_nn as ra
from ringattn_nn.comm import Transport, watchdog
from ringattn_nn.comm.gloo import GlooCollectivesWire
from ringattn_nn.comm.pending import PendingWork, Purpose, Route
from tests.comm.jobs import results_of, run_job, torchrun_variables
from tests.comm.stand_ins import ROUTES, group_of
from tests.support.sweeps import only

TIMEOUT = 2.0  # the groups' own is far longer than a job may take, so only this one can end it
SECONDS_TO_EXIT = 6.0  # on a busy machine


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
        with group_of(library, timeout=30) as group:
            options = {} if isinstance(group, Transport) else {"ring_exchange": ring_exchange, "timeout": 30}
            results.append(attend(ra.SPConfig(ring_group=group, **options)))
            results.append(attend(ra.SPConfig(ulysses_group=group, **options | {"ring_exchange": "auto"})))
    dist.barrier()
    return results


@pytest.mark.parametrize("size", only([3], [2, 3]))
def test_attention_is_exact_over_sends_that_block(size):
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
            print(f"lost at {time.monotonic()}", file=sys.stderr, flush=True)
            os.kill(os.getpid(), how)
        ra.HybridSPAttention(config)(q, q, q).sum().backward()


@pytest.mark.parametrize(
    ("library", "strategy", "ring_exchange", "how"),
    [
        ("gloo", "ring_group", "auto", signal.SIGKILL),
        ("gloo", "ring_group", "auto", signal.SIGSTOP),
        pytest.param("gloo", "ring_group", "all_to_all", signal.SIGSTOP, marks=pytest.mark.sweep),
        pytest.param("gloo", "ulysses_group", "auto", signal.SIGSTOP, marks=pytest.mark.sweep),
        ("xccl", "ring_group", "send_recv", signal.SIGSTOP),
        ("torchcomms", "ulysses_group", "auto", signal.SIGKILL),
    ],
)
def test_a_lost_rank_fails_the_others_and_is_named(library, strategy, ring_exchange, how):
    outcomes = run_job(torchrun_variables(3), lose_rank_one, library, strategy, ring_exchange, how, stalled=[1])
    lost_at = float(re.search(r"lost at (\S+)", outcomes[1].stderr)[1])
    assert time.monotonic() - lost_at < TIMEOUT + SECONDS_TO_EXIT
    operation = r"step \d: the ring shift" if strategy == "ring_group" else r"stage \d: the all-to-all"
    suspects = []
    for rank in (0, 2):
        assert outcomes[rank].status == 1
        pattern = rf"CommunicationError: \w+ forward, {operation} over \w+ failed on rank {rank}, waiting for (.*?):"
        found = re.search(pattern, outcomes[rank].stderr)
        assert found, outcomes[rank].stderr
        suspects.append(found[1])
    # Only gloo's sends and receives have a handle for each peer.
    knows_the_peer = library == "gloo" and ring_exchange == "auto"
    assert "rank 1" in suspects if knows_the_peer else all("1" in ranks for ranks in suspects)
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


@contextlib.contextmanager
def rank_one_lives_on():
    """Until rank 0 is done, so that no closed socket ends rank 0's wait."""
    yield
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() == 0:
        store.set("done", "")
    with contextlib.suppress(dist.DistError):  # the store ends with rank 0
        store.wait(["done"])


def bad_argument_in_the_second_layer():
    ra.init_distributed(device="cpu")
    config = ra.SPConfig(dist.group.WORLD)
    plan, q = config.plan(8, layout="zigzag"), torch.zeros(1, 4, 3, 8, dtype=torch.float64)
    ra.RingAttention(config)(q, q, q, plan)
    with pytest.raises(ra.RankMismatchError) as caught:
        ra.RingAttention(config)(q, q, q, plan, sinks=torch.ones(2) if config.rank == 1 else None)
    return str(caught.value)


def test_a_bad_argument_in_a_later_layer_reaches_all_ranks():
    first, second = results_of(torchrun_variables(2), bad_argument_in_the_second_layer)
    assert first == second and "on rank 1, ValueError: sinks has shape [2]" in first


def rank_one_is_late():
    ra.init_distributed(device="cpu")
    watchdog.NOTICE_SECONDS = 0.3
    config, q = ra.SPConfig(dist.group.WORLD), torch.ones(1, 4, 3, 8, dtype=torch.float64)
    dist.barrier()
    time.sleep(3 * config.rank)
    assert torch.allclose(ra.RingAttention(config)(q, q, q), q)


def test_a_rank_that_has_waited_long_says_for_whom_and_goes_on():
    first, second = run_job(torchrun_variables(2), rank_one_is_late)
    assert first.status == second.status == 0
    assert "after 0.3 s, rank 0 is still waiting for rank 1 in comparing the arguments (of attention)" in first.stderr


def test_running_out_of_memory_in_an_exchange_is_not_blamed_on_a_peer():
    def post():
        raise torch.OutOfMemoryError

    route = Route(wire=SimpleNamespace(waits_on_host=True), rank=0, rank_names=[0, 1], timeout=None, health=None)
    with pytest.raises(torch.OutOfMemoryError):
        PendingWork(route, Purpose("all-reduce", "sum", [1]), [torch.zeros(1)], post)


def collective_that_nobody_joins():
    ra.init_distributed(device="cpu")
    with rank_one_lives_on():
        if dist.get_rank() == 0:
            wire = GlooCollectivesWire(dist.group.WORLD, timeout=0.1)
            (request,) = wire.all_to_all(torch.zeros(2), [1, 1], torch.zeros(2), [1, 1], "keys")
            with pytest.raises(RuntimeError, match="Timed out"):
                request.work.wait()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this gloo has only the group's timeout")
def test_a_gloo_collective_ends_by_itself_and_so_lets_the_process_exit():
    results_of(torchrun_variables(2), collective_that_nobody_joins)
