"""Stand-ins for xccl, ccl and torchcomms. They keep the real libraries' rules and faults, and move real data over gloo.

Like a device's stream, each runs its operations late, in order, one at a time, and a send blocks until it is matched.
The caller's tags are ignored, and what was received shows only after `wait()`.
"""

import contextlib
import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from ringattn_nn.comm import one_ccl, transport_for
from ringattn_nn.comm.group_transport import GroupTransport
from ringattn_nn.comm.health import GroupHealth
from ringattn_nn.comm.pending import Route
from ringattn_nn.comm.process_group import CclWire
from ringattn_nn.upstream import store_of

LATENESS_SECONDS = 0.001
UNTIL_DEADLOCK = timedelta(seconds=20)
NCCL_UNSET = -(2**31)


class Work:
    def __init__(self, future, deliveries):
        self._future, self._deliveries = future, deliveries

    def is_completed(self):
        return self._future.done()

    def wait(self, timeout=None):
        self._future.result()
        with torch.no_grad():
            for target, landed in self._deliveries:
                target.copy_(landed)


class Stream:
    def __init__(self, patience=UNTIL_DEADLOCK):
        self._gloo = dist.new_group(backend="gloo", timeout=patience)
        self._thread = ThreadPoolExecutor(1)
        self.rank, self.size = self._gloo.rank(), self._gloo.size()
        self.calls, self.store = [], store_of(self._gloo)

    def _post(self, name, inputs, outputs, run):
        assert all(tensor.is_contiguous() for tensor in (*inputs, *outputs))
        self.calls.append(name)
        landing = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in outputs]

        def run_late():
            time.sleep(LATENESS_SECONDS)
            with torch.inference_mode():
                for work in run(*landing):
                    work.wait()

        return Work(self._thread.submit(run_late), list(zip(outputs, landing, strict=True)))

    def batch(self, sends, receives, tag=0):
        """Lists of (tensor, rank in the group)."""
        assert self.calls, "a group's first call must be a collective"
        assert sends or receives, "an empty batch"

        def run(*landing):
            works = [self._gloo.send([tensor], peer, tag) for tensor, peer in sends]
            return works + [self._gloo.recv([got], peer, tag) for got, (_, peer) in zip(landing, receives, strict=True)]

        return self._post("batch", [tensor for tensor, _ in sends], [tensor for tensor, _ in receives], run)

    def all_to_all(self, receive, send, receive_counts, send_counts):
        def run(got):
            return [dist.all_to_all_single(got, send, receive_counts, send_counts, self._gloo, async_op=True)]

        return self._post("all_to_all" if send_counts else "even all_to_all", [send], [receive], run)

    def all_to_all_of_two_way_pairs(self, receive, send, receive_counts, send_counts):
        """What is skipped arrives as zeros."""
        pairs = [peer for peer in range(self.size) if receive_counts[peer] and send_counts[peer] and peer != self.rank]

        def run(got):
            sent, landing = send.split(send_counts), got.zero_().split(receive_counts)
            landing[self.rank].copy_(sent[self.rank])
            works = [self._gloo.send([sent[peer]], peer, 0) for peer in pairs]
            return works + [self._gloo.recv([landing[peer]], peer, 0) for peer in pairs]

        return self._post("all_to_all", [send], [receive], run)

    def all_gather(self, receive, send):
        def run(got):
            return [dist.all_gather(list(got.chunk(self.size)), send, self._gloo, async_op=True)]

        return self._post("all_gather", [send], [receive], run)

    def all_reduce(self, tensor):
        def run(total):
            return [dist.all_reduce(total.copy_(tensor), group=self._gloo, async_op=True)]

        return self._post("all_reduce", [tensor], [tensor], run)


class OneCclGroup(dist.ProcessGroup):
    """Sends and receives are separate operations, as in "ccl". See `_xccl_batch` for "xccl"."""

    def __init__(self, backend, stream):
        super().__init__(stream.rank, stream.size)
        self.stream = stream
        self.algorithm = None
        world = dist.distributed_c10d._world
        world.pg_map[self] = backend, stream.store
        world.pg_backend_config[self] = f"cpu:{backend}"
        world.pg_group_ranks[self] = {rank: rank for rank in range(stream.size)}

    def send(self, tensors, peer, tag):
        return self.stream.batch([(tensors[0], peer)], [])

    def recv(self, tensors, peer, tag):
        return self.stream.batch([], [(tensors[0], peer)])

    def all_to_all_single(self, receive, send, receive_counts, send_counts, options):
        if self.algorithm == "naive" and send_counts:  # skips a pair of ranks if either of its counts is 0
            return self.stream.all_to_all_of_two_way_pairs(receive, send, receive_counts, send_counts)
        if self.algorithm == "topo" and 0 in send_counts and self.rank() == 0:  # with each rank as a node
            send = torch.zeros_like(send)
        return self.stream.all_to_all(receive, send, receive_counts, send_counts)

    def all_gather_single(self, receive, send, options):
        return self.stream.all_gather(receive, send)

    def allreduce(self, tensors, options):
        self.algorithm = self.algorithm or os.environ.get("CCL_ALLTOALLV", "topo")  # read once, at the start
        return self.stream.all_reduce(tensors[0])

    alltoall_base, _allgather_base = all_to_all_single, all_gather_single  # their names before torch 2.13


def _xccl_batch(operations):
    is_receive = [operation.op is dist.irecv for operation in operations]
    assert is_receive == sorted(is_receive), "every send must be listed before any receive"
    sends, receives = ([(o.tensor, o.peer) for o in operations if o.op is kind] for kind in (dist.isend, dist.irecv))
    return [operations[0].group.stream.batch(sends, receives)]


class TorchComm:
    """`async_op` has no default anywhere."""

    def __init__(self, stream, backend):
        self.stream, self._backend = stream, backend
        # Its gloo backend tags each batch from one counter, so a rank that skips a batch meets no later one.
        self._tags = itertools.count() if backend == "gloo" else itertools.repeat(0)

    def get_rank(self):
        return self.stream.rank

    def get_size(self):
        return self.stream.size

    def get_device(self):
        return torch.device("cpu")

    def get_backend(self):
        return self._backend

    def batch_op_create(self):
        sends, receives = [], []
        return SimpleNamespace(
            send=lambda tensor, peer: sends.append((tensor, peer)),
            recv=lambda tensor, peer: receives.append((tensor, peer)),
            issue=lambda async_op: self.stream.batch(sends, receives, next(self._tags)),
        )

    def all_to_all_v_single(self, output, input, output_split_sizes, input_split_sizes, async_op):
        return self.stream.all_to_all(output, input, output_split_sizes, input_split_sizes)

    def all_gather_single(self, output, input, async_op):
        return self.stream.all_gather(output, input)

    def all_reduce(self, tensor, op, async_op):
        assert op == "sum"
        return self.stream.all_reduce(tensor)


class WrappedTorchComm(OneCclGroup):
    """A process group under TORCH_DISTRIBUTED_USE_TORCHCOMMS=1. It calls itself gloo, but ignores tags and timeouts."""

    _device_types = (torch.device("cpu"),)

    def __init__(self, stream):
        super().__init__("gloo", stream)
        self._communicator, stream.calls = TorchComm(stream, "gloo"), ["connected at once"]

    def _get_backend(self, device):
        return SimpleNamespace(get_comm=lambda: self._communicator)


@dataclass(slots=True)
class NcclConfig:
    cga_cluster_size: int = NCCL_UNSET
    min_ctas: int = NCCL_UNSET
    max_ctas: int = NCCL_UNSET


@dataclass(slots=True)
class NcclOptions:
    is_high_priority_stream: bool = False
    config: NcclConfig = field(default_factory=NcclConfig)
    global_ranks_in_group: list = field(default_factory=list)
    _timeout: timedelta = timedelta(minutes=10)


@contextlib.contextmanager
def nccl_beside_gloo():
    """The world claims NCCL for CUDA tensors. Yields the options of each new group: torch's own class, if it has it."""
    made, new_group = [], dist.distributed_c10d.new_group

    def noting_options(ranks, *, pg_options, timeout, **others):
        if dist.get_rank() in ranks:
            assert pg_options is None or pg_options._timeout == timeout, "torch would warn"
            made.append(pg_options)
        return new_group(ranks, timeout=timeout, **others)

    nccl = getattr(dist, "ProcessGroupNCCL", SimpleNamespace(Options=NcclOptions))
    with (
        mock.patch.dict(dist.distributed_c10d._world.pg_backend_config, {dist.group.WORLD: "cpu:gloo,cuda:nccl"}),
        mock.patch.object(dist, "ProcessGroupNCCL", nccl, create=True),
        mock.patch.object(dist.distributed_c10d, "new_group", noting_options),
    ):
        yield made


def nccl_settings(options):
    return options.is_high_priority_stream, options.config.cga_cluster_size, options.config.max_ctas


@contextlib.contextmanager
def group_of(library, timeout=None):
    """All ranks as a group of one of the libraries in `ROUTES`."""
    if library == "gloo":
        yield dist.new_group(backend="gloo")
    elif library.startswith("torchcomms"):
        sys.modules["torchcomms"] = SimpleNamespace(TorchComm=TorchComm, ReduceOp=SimpleNamespace(SUM="sum"))
        try:
            if library == "torchcomms in a process group":
                yield WrappedTorchComm(Stream())
            else:
                yield TorchComm(Stream(), "gloo" if library == "torchcomms on gloo" else "nccl")
        finally:
            del sys.modules["torchcomms"]
    elif library == "ccl on a GPU":
        # Only there does ccl send and receive. These CPU tensors must not be refused.
        group = OneCclGroup("ccl", Stream())
        route = Route(CclWire(group, library), group.rank(), range(group.size()), timeout, GroupHealth())
        route.wire.why_no_sends = None
        one_ccl.choose_safe_all_to_all()
        yield GroupTransport({"cpu": route}, torch.device("cpu"), "send_recv", is_ring=True)
    else:
        with mock.patch.object(dist, "batch_isend_irecv", _xccl_batch):
            yield OneCclGroup(library, Stream())


@contextlib.contextmanager
def transport_of(library, ring_exchange="auto", timeout=None):
    with group_of(library, timeout) as group:
        yield transport_for(group, timeout=timeout, ring_exchange=ring_exchange)


# Every way in which a ring shift can travel.
ROUTES = [
    ("gloo", "send_recv"),
    ("gloo", "all_to_all"),
    ("xccl", "send_recv"),
    ("xccl", "all_to_all"),
    ("ccl", "auto"),
    ("ccl on a GPU", "send_recv"),
    ("torchcomms", "send_recv"),
    ("torchcomms", "all_to_all"),
    ("torchcomms on gloo", "auto"),
    ("torchcomms in a process group", "auto"),
]
