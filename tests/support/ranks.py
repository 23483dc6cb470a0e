"""Real ranks that start once and run many test functions."""

import atexit
import contextlib
import functools
import gc
import multiprocessing
import os
import socket
import time
import traceback
from multiprocessing.connection import wait
from pickle import dumps, loads

import pytest
import torch
import torch.distributed as dist

import ringattn_nn as ra
from ringattn_nn.comm.launchers import LOOPBACK
from ringattn_nn.plan import cost

SECONDS_PER_CALL = 240
SECONDS_AFTER_A_FAILURE = 2
CONTEXT = multiprocessing.get_context("forkserver")
# Imported once instead of once per rank. transformers may start CUDA, which a forked process cannot use.
_HUGGINGFACE = ["transformers.models.llama.modeling_llama", "transformers.trainer", "trl.trainer.sft_trainer"]
_HUGGINGFACE += ["diffusers.models.transformers", "ringattn_nn.hf.trainers.trainer", "ringattn_nn.finetune.job"]
_CORE = ["torch._dynamo", "torch.distributed.checkpoint", "pytest", "hypothesis.strategies", "ringattn_nn"]
CONTEXT.set_forkserver_preload(_CORE if torch.version.cuda else _CORE + _HUGGINGFACE)


def collect_garbage_rarely():
    gc.freeze()  # or else each collection, which Trainer asks for, walks and copies all that has been imported
    if not torch.version.cuda:  # there, the models of earlier tests would fill the GPU
        gc.set_threshold(50_000)


@functools.cache
def config_of(ring=1, ulysses=1, **options):
    """A config in a rank of the pool. Groups are made once per pair of degrees."""
    if options:
        plain = config_of(ring, ulysses)
        return ra.SPConfig(plain.ring_group, plain.ulysses_group, **options)
    return ra.SPConfig.from_degrees(ring, ulysses, timeout=SECONDS_PER_CALL)


def group_of(ring, ulysses, **options):
    """A config over the first ranks of the world, which its size need not divide. None on the other ranks."""
    size = ring * ulysses
    if dist.get_world_size() % size == 0:
        config = config_of(ring, ulysses, **options)
    else:
        group = _first_ranks(size)
        config = dist.get_rank() < size and ra.SPConfig(*((group, None) if ring > 1 else (None, group)), **options)
    return config if dist.get_rank() < size else None


@functools.cache
def _first_ranks(count):
    return dist.new_group(list(range(count)))


@contextlib.contextmanager
def relaying(always=True):
    """Dense masks take the relayed ring even on short shards, which would merge their steps."""
    with pytest.MonkeyPatch.context() as patch:
        if always:
            patch.setattr(cost, "MERGING_RINGS", ())
        yield


def on_the_first_gpu(function, *args, **arguments):
    os.environ["LOCAL_RANK"] = "0"  # each rank poses as a host of its own
    return function(*args, **arguments)


def reserve_port():
    """A port for rank 0 to listen on. It stays bound, or the system could give it away while the ranks start."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK, 0))
    atexit.register(holder.close)
    return holder.getsockname()[1]


def _serve(pipe, variables, device):
    collect_garbage_rarely()
    os.environ.update(variables)
    torch.set_num_threads(1)
    ra.init_distributed(device=device, timeout=SECONDS_PER_CALL)
    while message := pipe.recv_bytes():
        try:
            function, args, kwargs = loads(message)
            pipe.send_bytes(dumps((function(*args, **kwargs), None)))
        except BaseException:
            pipe.send_bytes(dumps((None, traceback.format_exc())))


class RankPool:
    def __init__(self, size, device="cpu"):
        self.size, self.device = size, device
        self._processes, self._pipes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def run(self, function, *args, **kwargs):
        """Call a module-level function on every rank and return the results. A hang is a failure."""
        if not self._processes:
            self._start()
        try:
            return self._collect(dumps((function, args, kwargs)))
        except BaseException:
            self._stop()  # the ranks may be out of step
            raise

    def _collect(self, message):
        for pipe in self._pipes:
            pipe.send_bytes(message)
        results, failures = {}, []
        busy, deadline = list(self._pipes), time.monotonic() + SECONDS_PER_CALL
        while busy and (ready := wait(busy, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                busy.remove(pipe)
                rank = self._pipes.index(pipe)
                try:
                    results[rank], failure = loads(pipe.recv_bytes())
                except (EOFError, ConnectionResetError):
                    failure = "the process died"
                if failure:
                    failures.append(f"rank {rank}: {failure}")
                    deadline = min(deadline, time.monotonic() + SECONDS_AFTER_A_FAILURE)
        if failures or busy:
            raise AssertionError("\n".join(failures + [f"rank {self._pipes.index(pipe)} hung" for pipe in busy]))
        return [results[rank] for rank in range(self.size)]

    def _start(self):
        shared = {"WORLD_SIZE": str(self.size), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(reserve_port())}
        for rank in range(self.size):
            variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(self.size)}
            if self.device == "cuda":  # NCCL lets ranks share a GPU only if it takes them for different hosts
                loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "CUDA_VISIBLE_DEVICES": "0"}
                variables |= loopback | {"NCCL_HOSTID": f"rank-{rank}"}
            ours, theirs = CONTEXT.Pipe()
            self._pipes.append(ours)
            self._processes.append(CONTEXT.Process(target=_serve, args=(theirs, variables, self.device)))
            self._processes[-1].start()
            theirs.close()

    def _stop(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []
