"""Real NCCL, with several ranks on one GPU."""

import os
import re
import signal
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import ringattn_nn as ra
from ringattn_nn.cli import check_cases
from ringattn_nn.cli.ranks import shared_gpu_variables
from ringattn_nn.comm import transport_for
from ringattn_nn.comm.groups import RING_CTAS
from ringattn_nn.comm.watchdog import POLL_SECONDS, WATCHDOG, Watch
from tests.comm.jobs import results_of, run_job, torchrun_variables
from tests.comm.stand_ins import NCCL_UNSET, nccl_settings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def gpu_ranks(size):
    return [place | gpu for place, gpu in zip(torchrun_variables(size), shared_gpu_variables(size), strict=True)]


def exchanges(backend):
    device = ra.init_distributed(backend, device="cuda")
    errors = []
    for ring_exchange in ("send_recv", "all_to_all"):
        world = transport_for(dist.group.WORLD, timeout=40, ring_exchange=ring_exchange)
        cases = (check_cases.ring_shifts, check_cases.all_to_all, check_cases.all_gather, check_cases.all_reduce)
        errors += [case(world, device) for case in cases]
        assert world.all_gather_bytes(bytes([world.rank]), "bytes") == [b"\0", b"\1", b"\2"]

        # Waiting must only order streams: the host returns while the device still spins.
        send, receive = torch.full((8,), world.rank, device=device), torch.full((8,), -1, device=device)
        torch.cuda._sleep(10**9)
        world.shift(send, receive, 1, "keys").wait()
        assert not torch.cuda.current_stream().query()
        assert receive.tolist() == [(world.rank - 1) % world.size] * 8
    dist.destroy_process_group()
    return errors


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_exchanges_are_exact_and_never_block_the_host(backend):
    assert results_of(gpu_ranks(3), exchanges, backend) == [[0.0] * 8] * 3


def attend_on_our_groups(backend):
    device = ra.init_distributed(backend, device="cuda", timeout=50)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*timeout")
        config = ra.SPConfig.from_degrees(2, 2)
    error = check_cases.attention(ra.HybridSPAttention(config, causal=True), torch.bfloat16, device)
    groups = config.ring_group, config.ulysses_group, dist.group.WORLD
    return error, [nccl_settings(group._get_backend(device).options) for group in groups]


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_nccl_takes_the_settings_of_our_groups_and_the_world_keeps_its_own(backend, tmp_path):
    logging = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "ENV"}
    ranks = [each | logging | {"NCCL_DEBUG_FILE": str(tmp_path / each["RANK"])} for each in gpu_ranks(4)]
    for rank, (error, settings) in enumerate(results_of(ranks, attend_on_our_groups, backend)):
        log = (tmp_path / str(rank)).read_text()
        assert error <= 1
        assert settings == [(True, 1, RING_CTAS), (True, 1, NCCL_UNSET), (False, NCCL_UNSET, NCCL_UNSET)]
        assert set(re.findall(r"Max CTAs set to (\d+)", log)) == {str(RING_CTAS)}, log
        assert set(re.findall(r"CGA cluster size set to (\d+)", log)) == {"1"}, log


def capture_while_an_event_is_watched():
    device, event, graph = torch.device("cuda:0"), torch.cuda.Event(), torch.cuda.CUDAGraph()
    count, queries = torch.zeros(1, device=device), []
    event.record()
    watch = WATCHDOG.add(Watch(30, str, lambda: False, lambda: queries.append(event.query()), device=device))
    with torch.cuda.graph(graph):
        count += 1
        before = len(queries)
        while len(queries) < before + 2:
            time.sleep(POLL_SECONDS)
    watch.cancel()
    graph.replay()
    return count.item()


def test_the_watchdog_does_not_break_a_capture():
    assert results_of([{}], capture_while_an_event_is_watched) == [1]


def lose_rank_one(how, arrived):
    device = ra.init_distributed()  # the group's own timeout is ten minutes
    block = torch.zeros(1024, device=device)
    transport_for(dist.group.WORLD, timeout=None).shift(block, torch.empty_like(block), 1, "step 0").wait()
    torch.cuda.synchronize()
    if dist.get_rank() == 1:
        while not arrived.exists():  # NCCL's proxy thread may still be sending after the kernel has ended
            time.sleep(0.01)
        os.kill(os.getpid(), how)
    arrived.touch()
    transport_for(dist.group.WORLD, timeout=3).shift(block, torch.empty_like(block), 1, "step 1").wait()
    torch.cuda.synchronize()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_fails_the_other_and_is_named(how, tmp_path):
    survivor, _ = run_job(gpu_ranks(2), lose_rank_one, how, tmp_path / "arrived", stalled=[1])
    assert survivor.status == 1, survivor.stderr
    assert re.search("step 1: the ring shift over nccl failed on rank 0, waiting for rank 1", survivor.stderr)


def differ_after_the_first_use(how):
    device = ra.init_distributed()
    config = ra.SPConfig(dist.group.WORLD)
    attend, plan = ra.RingAttention(config, causal=True), config.plan(512)

    def layer(heads):
        x = torch.ones(1, 256, heads, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
        return attend(x, x, x, plan, sinks=torch.ones(heads, device=device))

    for heads in (2, 4, 2):
        layer(heads).sum().backward()
    torch.cuda._sleep(10**9)
    outs = [layer(2) for _ in range(3)]
    assert not torch.cuda.current_stream().query(), "the host waited"
    sum(outs).sum().backward()
    with pytest.raises(ra.RankMismatchError) as caught:
        out = layer(4 if config.rank and how != "skips backward" else 2)
        if how == "stuck":
            out.sum().item()
        layer(2).sum().backward() if config.rank and how == "skips backward" else out.sum().backward()
    return str(caught.value)


@pytest.mark.parametrize(
    ("how", "expected"),
    [("heads", "number of heads is 2"), ("stuck", "number of heads is 2"), ("skips backward", "operation is")],
)
def test_a_later_difference_is_named_on_all_ranks_and_no_layer_makes_the_host_wait(how, expected):
    (message,) = set(results_of(gpu_ranks(2), differ_after_the_first_use, how))
    assert expected in message
