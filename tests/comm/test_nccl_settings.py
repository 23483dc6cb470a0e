"""What the package asks of NCCL, as far as that shows without a GPU. test_nccl.py has the real library."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ringattn_nn import SPConfig, upstream
from ringattn_nn.bench.link import LATENCY_SECONDS, Link
from ringattn_nn.comm import nccl
from ringattn_nn.comm.group_transport import GroupTransport
from ringattn_nn.comm.health import GroupHealth
from ringattn_nn.comm.pending import Route
from tests.comm.jobs import results_of, torchrun_variables
from tests.comm.stand_ins import NCCL_UNSET, NcclConfig, NcclOptions, nccl_beside_gloo, nccl_settings
from tests.comm.test_transports import (
    gathers_and_sums,
    joined,
    shifts_in_flight_together,
    uneven_all_to_alls_around_a_shift,
)

MIB = 1 << 20


def settings_of_new_groups():
    os.environ["NCCL_HOSTID"] = f"host {dist.get_rank() // 2}"
    with nccl_beside_gloo() as made:
        SPConfig.from_degrees(2, 2, timeout=7)  # Ulysses within the hosts, and the ring between them
        SPConfig.from_degrees(2)
        with mock.patch.object(torch.version, "hip", "7.0"):
            SPConfig.from_degrees(4)
    return [options and nccl_settings(options) for options in made]


def test_only_a_ring_that_leaves_the_node_has_its_channels_capped():
    capped, free = (True, 1, 4), (True, 1, NCCL_UNSET)
    assert results_of(torchrun_variables(4), joined, settings_of_new_groups) == [[capped, free, free, None]] * 4


def test_a_longer_ring_gets_the_channels_that_leave_each_peer_four():
    with mock.patch.object(dist, "ProcessGroupNCCL", SimpleNamespace(Options=NcclOptions), create=True):
        configs = [nccl.options_for(ranks, True, False, None).config for ranks in (2, 8, 12, 16, 32, 1024)]
    assert [config.min_ctas for config in configs] == [config.max_ctas for config in configs] == [4, 4, 8, 8, 16, 32]


def wire_over(cluster_size):
    backend = SimpleNamespace(options=NcclOptions(config=NcclConfig(cga_cluster_size=cluster_size)))
    with mock.patch.object(upstream, "backend_of", return_value=backend):
        return type(nccl.wire_for(dist.group.WORLD, is_ring=True))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="an older torch keeps the user's communicator")
def test_a_users_group_gets_a_communicator_with_our_settings_unless_it_has_them(pair):
    assert pair.run(wire_over, NCCL_UNSET) == [nccl.OwnCommunicatorWire] * 2
    assert pair.run(wire_over, 1) == [nccl.NcclWire] * 2


class GlooAsNccl:
    """gloo's own object, with NCCL's batches."""

    Options = NcclOptions

    def __init__(self, store, rank, size, options):
        self.options, self._gloo = options, dist.ProcessGroupGloo(store, rank, size)

    def __getattr__(self, name):
        return getattr(self._gloo, name)

    def _start_coalescing(self):
        self._works = works = []
        self.send = lambda *message: works.append(self._gloo.send(*message))
        self.recv = lambda *message: works.append(self._gloo.recv(*message))

    def _end_coalescing(self):
        works = self._works
        return SimpleNamespace(wait=lambda: [work.wait() for work in works], is_completed=lambda: False)


def exchanges_of_a_few_ranks():
    group = dist.new_group([0, 2, 3])
    if dist.get_rank() == 1:  # which takes no part in making the communicator
        return None
    wire = nccl.OwnCommunicatorWire(group, is_ring=True)
    route = Route(wire, group.rank(), wire.world_ranks, None, GroupHealth())
    transport = GroupTransport({"cpu": route}, torch.device("cpu"), "auto", is_ring=True)
    with mock.patch.object(dist, "ProcessGroupNCCL", GlooAsNccl, create=True):
        for exchange in (shifts_in_flight_together, uneven_all_to_alls_around_a_shift, gathers_and_sums):
            exchange(transport)
    return transport.is_within_node(), nccl_settings(wire._started().options)


def test_our_own_communicator_needs_only_the_groups_members(ranks):
    member = True, (True, 1, NCCL_UNSET)
    assert ranks.run(exchanges_of_a_few_ranks) == [member, None, member, member]


def test_within_a_node_a_message_gets_its_share_of_the_channels_until_it_is_long():
    assert nccl.channels([0, 1, 16 * MIB, 64 * MIB, 65 * MIB, 4096 * MIB], 8, True) == [0, 1, 4, 4, 8, 32]
    assert nccl.channels([16 * MIB], 2, True) == [16]
    assert nccl.channels([16 * MIB, 4096 * MIB], 8, False) == [4, 4]


@pytest.mark.parametrize(
    ("bandwidth", "within_node", "peers", "rate", "channels"),
    [(300e9, True, 1, 4 * 10.3e9, 4), (300e9, True, 7, 28 * 10.3e9, 28), (50e9, False, 7, 50e9, 4)],
)
def test_the_benchmarks_link_is_no_faster_than_its_channels(bandwidth, within_node, peers, rate, channels):
    sizes = [16 * MIB] * peers + [0] * (7 - peers)
    seconds, busy = Link(bandwidth, torch.device("cpu"), within_node).cost(sizes, sizes)
    assert (sum(sizes) / (seconds - LATENCY_SECONDS), busy) == (pytest.approx(rate), channels)
