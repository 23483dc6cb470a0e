import copy
import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ringattn_nn import HybridSPAttention, SPConfig, attention
from ringattn_nn.comm import CommunicationError, init_distributed, make_groups, transport_for
from ringattn_nn.comm.process_group import _sends_first
from tests.comm.jobs import results_of, torchrun_variables
from tests.comm.stand_ins import (
    ROUTES,
    OneCclGroup,
    Stream,
    group_of,
    transport_of,
)
from tests.support.sweeps import only


def on_ranks(size, function, *args):
    return results_of(torchrun_variables(size), joined, function, *args)


def joined(function, *args):
    init_distributed(device="cpu", timeout=30)
    result = function(*args)
    dist.barrier()
    return result


def block(rank, length=6, dtype=torch.float32):
    return (torch.arange(length) + 10 * rank).to(dtype)


def shifts_in_flight_together(transport):
    rank, size = transport.rank, transport.size
    for distance in (*range(1, size), *range(-1, -size, -1)):
        keys, gradients = torch.empty(2, 3, dtype=torch.bfloat16), torch.empty(6)
        first = transport.shift(block(rank, dtype=torch.bfloat16).view(2, 3), keys, 1, "keys")
        second = transport.shift(-block(rank), gradients, distance, "gradients")
        second.wait()
        first.wait()
        assert keys.flatten().tolist() == block((rank - 1) % size).tolist()
        assert gradients.tolist() == (-block((rank - distance) % size)).tolist()
    # Rank 0 sends nothing, then nobody does.
    uneven = torch.empty((rank - 1) % size)
    transport.shift(block(rank, rank), uneven, 1, "uneven").wait()
    assert uneven.tolist() == block((rank - 1) % size, len(uneven)).tolist()
    transport.shift(torch.empty(0), torch.empty(0), 1, "empty").wait()


def uneven_all_to_alls_around_a_shift(transport):
    rank, size = transport.rank, transport.size
    # Rank `r` gets `r` elements from everyone, so rank 0 gets none.
    send = torch.cat([block(rank, peer) + 100 * peer for peer in range(size)])
    expected = torch.cat([block(peer, rank) + 100 * rank for peer in range(size)])
    received = [torch.empty(rank * size) for _ in range(3)]
    pending = [
        transport.all_to_all(send * factor, range(size), receive, [rank] * size, "heads")
        for factor, receive in enumerate(received, 1)
    ]
    transport.shift(block(rank), torch.empty(6), 1, "keys").wait()
    for factor, (exchange, receive) in enumerate(zip(pending, received, strict=True), 1):
        exchange.wait()
        exchange.wait()  # on gloo's own handle a second wait would block
        assert receive.tolist() == (expected * factor).tolist()


def gathers_and_sums(transport):
    rank, size = transport.rank, transport.size
    everyone = torch.stack([block(peer) for peer in range(size)])
    assert torch.equal(transport.all_gather(block(rank).requires_grad_(), "blocks"), everyone)
    assert transport.all_gather(torch.tensor(rank), "scalars").tolist() == list(range(size))
    assert transport.all_gather(torch.empty(0, 2), "nothing").shape == (size, 0, 2)
    assert transport.all_gather_bytes(bytes([rank, 255]), "bytes") == [bytes([peer, 255]) for peer in range(size)]
    for length, dtype in ((1, torch.int64), (5, torch.float32)):
        total = block(rank, length, dtype)
        transport.all_reduce(total, "sum")
        assert total.tolist() == everyone.sum(0)[:length].tolist()


def every_route():
    for library, ring_exchange in ROUTES:
        with transport_of(library, ring_exchange, timeout=30) as transport:
            shifts_in_flight_together(transport)
            uneven_all_to_alls_around_a_shift(transport)
            gathers_and_sums(transport)
    return transport.rank


@pytest.mark.parametrize("size", only([2, 3], [2, 3, 4]))
def test_every_library_moves_the_right_data(size):
    assert on_ranks(size, every_route) == list(range(size))


def both_send_first():
    group = OneCclGroup("ccl", Stream(patience=timedelta(seconds=1)))
    with pytest.raises(AssertionError, match="first call must be a collective"):
        group.send([block(0)], 1 - group.rank(), 0)
    dist.all_reduce(torch.zeros(1), group=group, async_op=True).wait()
    sent = group.send([block(0)], 1 - group.rank(), 0)
    group.recv([block(0)], 1 - group.rank(), 0)
    with pytest.raises(RuntimeError) as caught:
        sent.wait()
    return str(caught.value)


def test_the_ccl_stand_in_deadlocks_as_the_library_does():
    assert any("Timed out" in message for message in on_ranks(2, both_send_first))


def test_blocking_sends_alternate_along_every_cycle():
    for size in range(2, 25):
        for distance in range(1, size):
            first = [_sends_first(rank, (rank + distance) % size, size) for rank in range(size)]
            # Neighbours agree only where an odd cycle closes, and then both send, so at most one link waits.
            for rank in range(size):
                three = [first[(rank + step * distance) % size] for step in range(3)]
                assert three[0] or three[1]
                assert not all(three)


def calls_made(library, ring_exchange):
    with group_of(library) as group:
        transports = [transport_for(group, timeout=None, ring_exchange=ring_exchange) for _ in range(2)]
        assert group.stream.calls == []
        for transport in transports:
            transport.shift(block(0), torch.empty(6), 1, "keys").wait()
        return group.stream.calls


def calls_by_route():
    def with_torch(version, *route):
        with mock.patch.object(torch, "__version__", type(torch.__version__)(version)):
            return calls_made(*route)

    return [
        calls_made("torchcomms", "auto"),
        calls_made("torchcomms", "all_to_all"),
        with_torch("2.10.0", "xccl", "send_recv"),
        with_torch("2.10.0", "xccl", "auto"),
        with_torch("2.11.0", "xccl", "auto"),
    ]


def test_one_warm_up_per_group_then_the_chosen_exchange():
    batches, collectives, verified = (
        ["batch"] * 2,
        ["all_to_all"] * 2,
        ["all_reduce", *["all_to_all"] * 2, "all_reduce"],
    )
    expected = [["all_reduce", *batches], ["all_reduce", *collectives]]
    assert (
        on_ranks(2, calls_by_route) == [expected + [verified + calls for calls in (batches, collectives, batches)]] * 2
    )


def calls_of_a_windowed_forward_pass(library, version, role):
    with mock.patch.object(torch, "__version__", type(torch.__version__)(version)), group_of(library) as group:
        config = SPConfig(**{role: group}, check=False, backend="torch")
        plan, attend = config.plan(96, window=(7, 0)), HybridSPAttention(config, window=(7, 0))
        x = torch.randn(1, 96, 3, 8, generator=torch.Generator().manual_seed(0))
        out = plan.gather(attend(*[plan.shard(x)] * 3, plan))
        torch.testing.assert_close(out, attention(x, x, x, window=(7, 0), backend="torch"))
        before = len(group.stream.calls)
        attend(*[plan.shard(x)] * 3, plan)
        return set(group.stream.calls[before:])


@pytest.mark.parametrize(
    ("library", "version", "role", "expected"),
    [
        ("xccl", "2.10.0", "ring_group", "all_to_all"),
        ("xccl", "2.11.0", "ring_group", "batch"),
        ("torchcomms", "2.11.0", "ring_group", "batch"),
        ("xccl", "2.11.0", "ulysses_group", "even all_to_all"),
    ],
)
def test_the_planned_exchange_avoids_an_all_to_all_that_posts_in_rank_order(library, version, role, expected):
    assert on_ranks(3, calls_of_a_windowed_forward_pass, library, version, role) == [{expected}] * 3


def one_ccl_with_its_default_algorithm():
    os.environ["CCL_ALLTOALLV"] = "topo"
    with transport_of("xccl") as transport, pytest.raises(CommunicationError, match="Set CCL_ALLTOALLV=scatter"):
        transport.shift(block(0), torch.empty(6), 1, "keys")
    del os.environ["CCL_ALLTOALLV"]
    with transport_of("xccl") as transport:
        shifts_in_flight_together(transport)
        return transport._routes["cpu"].timeout


def test_one_ccl_gets_a_safe_all_to_all_or_is_caught_and_keeps_the_groups_timeout():
    assert on_ranks(3, one_ccl_with_its_default_algorithm) == [dist.default_pg_timeout.total_seconds()] * 3


def refusals():
    with transport_of("ccl", "send_recv") as transport, pytest.raises(ValueError, match="ccl cannot send CPU"):
        transport.shift(block(0), block(0), 1, "keys")
    transport = transport_for(dist.group.WORLD, timeout=None)
    assert copy.deepcopy(transport) is transport
    assert transport.all_gather(torch.empty(3, device="meta"), "shapes").shape == (2, 3)
    with pytest.raises(ValueError, match="keys: want a contiguous tensor"):
        transport.shift(torch.zeros(2, 3), torch.zeros(3, 2).T, 1, "keys")
    with pytest.raises(ValueError, match="would go to the sender"):
        transport.shift(block(0), block(0), -2, "keys")
    with pytest.raises(ValueError, match=r"2 counts that sum to 6, got \[3, 2\]"):
        transport.all_to_all(block(0), [3, 2], block(0), [3, 3], "heads")
    with pytest.raises(ValueError, match=r"on cuda:0, but the group carries only cpu tensors \(gloo\)"):
        transport._route(torch.device("cuda:0"), "keys")
    only_first = dist.new_group([0])
    if dist.get_rank() == 0:
        return transport_for(only_first, timeout=None).size
    with pytest.raises(ValueError, match="not a member"):
        transport_for(only_first, timeout=None)
    with pytest.raises(ValueError, match="needs 3 ranks or a multiple of that, but the world has 2"):
        make_groups(3, 1, None)
    return None


def test_what_would_be_silently_wrong_is_refused():
    assert on_ranks(2, refusals) == [1, None]


def members_and_timeouts():
    found = []
    for ring, ulysses, timeout in ((2, 2, 7.0), (2, 1, None), (1, 2, None)):
        config = SPConfig.from_degrees(ring, ulysses, timeout=timeout)
        for group in (config.ring_group, config.ulysses_group):
            if group is not None:
                transport = transport_for(group, timeout=None)
                members = transport.all_gather(torch.tensor(dist.get_rank()), "ranks").tolist()
                found.append((members, group._get_backend(torch.device("cpu")).options._timeout.seconds))
    return found


def test_ulysses_ranks_are_neighbours_and_groups_take_the_timeout():
    assert on_ranks(4, members_and_timeouts)[3] == [([1, 3], 7), ([2, 3], 7), ([2, 3], 30), ([2, 3], 30)]


def test_a_group_of_one_needs_no_distributed():
    assert make_groups(1, 1, None) == (None, None)
    transport = transport_for(None, timeout=None)
    assert transport_for(transport, timeout=None) is transport
    gathers_and_sums(transport)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: transport_for([0, 1], timeout=None), TypeError, "got list"),
        (lambda: transport_for(4, timeout=None), TypeError, "from_degrees"),
        (lambda: transport_for(None, timeout=0), ValueError, "timeout must be above 0"),
        (lambda: transport_for(None, timeout=float("nan")), ValueError, "timeout must be above 0"),
        (lambda: transport_for(None, timeout=timedelta(1)), TypeError, "number of seconds"),
        (lambda: transport_for(None, timeout=None, ring_exchange="p2p"), ValueError, "'send_recv'.*got 'p2p'"),
        (lambda: make_groups(0, 1, None), ValueError, "ring must be at least 1"),
        (lambda: make_groups(1, 2.0, None), TypeError, "ulysses must be a whole number"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def groups_before_init():
    with pytest.raises(RuntimeError) as caught:
        make_groups(2, 1, None)
    return str(caught.value)


def test_degrees_without_a_world_say_what_to_call():
    assert "init_distributed()" in results_of([{}], groups_before_init)[0]
