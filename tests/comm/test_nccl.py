"""Real NCCL, with several ranks on one GPU."""

import os
import re
import signal
import subprocess
import sys
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import ringattn_nn as ra
from ringattn_nn.attention import execute
from ringattn_nn.cli import check_cases
from ringattn_nn.cli.ranks import shared_gpu_variables
from ringattn_nn.comm import grid, nccl, transport_for
from ringattn_nn.comm.watchdog import POLL_SECONDS, WATCHDOG, Watch
from tests.comm.jobs import results_of, run_job, torchrun_variables
from tests.comm.stand_ins import NCCL_UNSET, nccl_settings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def gpu_ranks(size):
    return [place | gpu for place, gpu in zip(torchrun_variables(size), shared_gpu_variables(size), strict=True)]


def exchanges(backend, ours):
    device = ra.init_distributed(backend, device="cuda")
    group, errors = ra.SPConfig.from_degrees(3).ring_group if ours else dist.group.WORLD, []
    for ring_exchange in ("send_recv", "all_to_all"):
        world = transport_for(group, timeout=40, ring_exchange=ring_exchange)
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


@pytest.mark.parametrize(("backend", "ours"), [("nccl", True), ("cpu:gloo,cuda:nccl", False)])
def test_exchanges_are_exact_and_never_block_the_host(backend, ours):
    assert results_of(gpu_ranks(3), exchanges, backend, ours) == [[0.0] * 8] * 3


def attend_on_our_groups(backend):
    device = ra.init_distributed(backend, device="cuda", timeout=50)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*timeout")
        config = ra.SPConfig.from_degrees(2, 2)
    error = check_cases.attention(ra.HybridSPAttention(config, causal=True), torch.bfloat16, device)
    groups = config.ring_group, config.ulysses_group, dist.group.WORLD
    return error, [nccl_settings(group._get_backend(device).options) for group in groups]


def logs_of(size, folder, function, *args, **variables):
    """Each rank's result and NCCL's log."""
    logging = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "ENV,INIT", **variables}
    ranks = [place | logging | {"NCCL_DEBUG_FILE": str(folder / place["RANK"])} for place in gpu_ranks(size)]
    results = results_of(ranks, function, *args)
    return [(result, (folder / str(rank)).read_text()) for rank, result in enumerate(results)]


def test_nccl_takes_the_settings_of_our_groups_and_the_world_keeps_its_own(tmp_path):
    for (error, settings), log in logs_of(4, tmp_path, attend_on_our_groups, "cpu:gloo,cuda:nccl"):
        assert error <= 1
        assert settings == [(True, 1, 4), (True, 1, NCCL_UNSET), (False, NCCL_UNSET, NCCL_UNSET)]
        assert set(re.findall(r"Max CTAs set to (\d+)", log)) == {"4"}, log
        assert set(re.findall(r"CGA cluster size set to (\d+)", log)) == {"1"}, log


def shift_on_our_ring():
    device = ra.init_distributed("cpu:gloo,cuda:nccl", device="cuda", timeout=50)
    error = check_cases.ring_shifts(ra.SPConfig.from_degrees(dist.get_world_size()).ring_transport, device)
    dist.destroy_process_group()
    return error


@pytest.mark.parametrize("size", [2, 16])
def test_with_an_adapter_of_50_gb_a_peer_gets_the_channels_that_the_link_models(tmp_path, size):
    topology = tmp_path / "topology.xml"
    logs_of(2, tmp_path, shift_on_our_ring, NCCL_TOPO_DUMP_FILE=str(topology))
    topology.write_text(re.sub(r'(<net [^>]*speed=)"\d+"', r'\1"400000"', topology.read_text()))
    for error, log in logs_of(size, tmp_path, shift_on_our_ring, NCCL_TOPO_FILE=str(topology)):
        is_modelled = int(re.search(r"NCCL version 2\.(\d+)", log)[1]) >= 29
        expected = nccl.channels([16 << 20], size, within_node=False)[0] if is_modelled else 2
        assert error == 0 and re.findall(r"(\d+) p2p channels per peer", log) == [str(expected)], log


def attend_on_a_users_mesh():
    torch.cuda.set_device(device := torch.device("cuda:0"))
    dist.init_process_group("nccl", device_id=device)
    mesh = init_device_mesh("cuda", (1, 2), mesh_dim_names=("data", "sequence"))
    errors = []
    for role, module in (("ring", ra.RingAttention), ("ulysses", ra.UlyssesAttention)):
        config = ra.SPConfig.from_mesh(mesh, **{role: "sequence"}, ulysses_stages=2)
        errors.append(check_cases.attention(module(config, causal=True), torch.bfloat16, device))
    dist.all_reduce(total := torch.ones(1, device=device), group=mesh.get_group("sequence"))
    theirs = nccl_settings(mesh.get_group("sequence")._get_backend(device).options)
    total = total.item()
    dist.destroy_process_group()  # or this rank could end with its last message unsent
    return max(errors), total, theirs


def test_a_users_mesh_gets_our_settings_and_keeps_its_own(tmp_path):
    for (error, total, theirs), log in logs_of(2, tmp_path, attend_on_a_users_mesh):
        assert error <= 1 and total == 2 and theirs == (False, NCCL_UNSET, NCCL_UNSET)
        assert re.findall(r"CGA cluster size set to (\d+)", log) == ["1"], log


ENDING = """
import torch, torch.distributed as dist, ringattn_nn as ra
device = ra.init_distributed()
assert ra.SPConfig(dist.group.WORLD).all_reduce(torch.ones(1, device=device)).item() == 2
"""


@pytest.mark.parametrize("end", ["", "dist.destroy_process_group()"], ids=["abruptly", "in good order"])
def test_a_program_with_a_communicator_of_ours_ends(end):
    command = [sys.executable, "-c", ENDING + end]
    ranks = [subprocess.Popen(command, env=os.environ | place, stderr=subprocess.PIPE) for place in gpu_ranks(2)]
    try:
        for rank in ranks:
            messages = rank.communicate(timeout=60)[1].decode()
            assert rank.returncode == 0 and not (end and "WARNING" in messages), messages
    finally:
        for rank in ranks:
            rank.kill()


def attend_as_within_a_node():
    device = ra.init_distributed()
    with mock.patch.object(nccl, "are_within_node", return_value=True):
        config = ra.SPConfig.from_degrees(4)
        whole = torch.randn(1, 4 * 4096, 1, 64, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
        plan, whole = config.plan(4 * 4096), whole.requires_grad_()
        shard = plan.shard(whole).detach().requires_grad_()
        out = ra.RingAttention(config, causal=True)(shard, shard, shard, plan)
        out.sum().backward()
    heads_first = [whole.float().transpose(1, 2)] * 3
    stock = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
    stock.sum().backward()
    return [
        float((x - plan.shard(y)).float().norm() / x.float().norm())
        for x, y in ((out, stock), (shard.grad, whole.grad))
    ]


def test_the_settings_for_one_node_are_exact():
    assert max(map(max, results_of(gpu_ranks(4), attend_as_within_a_node))) < 2e-2


def peaks_with_the_host_ahead():
    device, peaks = ra.init_distributed(), []
    x = torch.ones(1, 2048, 2, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
    for ring_exchange in ("send_recv", "all_to_all"):
        config = ra.SPConfig.from_degrees(2, ring_exchange=ring_exchange)
        attend, plan = ra.RingAttention(config, causal=True), config.plan(4096)
        for layers in (1, 16):
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            torch.cuda._sleep(10**9)
            sum(attend(x, x, x, plan).sum() for _ in range(layers)).backward()
        peaks.append(torch.cuda.memory_stats()["active_bytes.all.peak"])
    return peaks


def test_the_relayed_rings_sends_hold_no_more_memory_than_collectives():
    for with_sends, with_collectives in results_of(gpu_ranks(2), peaks_with_the_host_ahead):
        print(f"peaks: {with_sends} and {with_collectives} bytes")
        assert with_sends <= 1.02 * with_collectives


def run_out_of_memory(on_ranks):
    device = ra.init_distributed()
    grid.SECONDS_TO_FAIL_ALIKE = 30 if len(on_ranks) > 1 else 0.1
    config = ra.SPConfig.from_degrees(2)
    x = torch.ones(1, 256, 2, 64, device=device, dtype=torch.bfloat16)
    attend, plan = ra.RingAttention(config, causal=True), config.plan(512)
    attend(x, x, x, plan).sum().item()  # so that `mean` first loads its kernel while a peer fails
    if config.rank in on_ranks:
        failing = mock.patch.object(execute, "_attend", side_effect=torch.OutOfMemoryError("2 GiB"))
        with failing, pytest.raises(torch.OutOfMemoryError):
            attend(x, x, x, plan)
    for _ in range(3):
        mean = attend(x, x, x, plan).mean().item()
    return mean


def test_a_rank_that_runs_out_of_memory_leaves_none_waiting():
    other, failed = run_job(gpu_ranks(2), run_out_of_memory, [1])
    assert other.status == failed.status == 1, other.stderr + failed.stderr
    assert "CommunicationError: rank 1 of the group failed inside attention" in failed.stderr
    assert "rank 1 of the group failed inside attention (OutOfMemoryError: 2 GiB)" in other.stderr


def test_ranks_that_all_run_out_of_memory_can_go_on():
    assert results_of(gpu_ranks(2), run_out_of_memory, [0, 1]) == [1, 1]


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
