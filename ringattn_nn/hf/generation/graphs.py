"""Replaying a decoding step from a CUDA graph. Launched one by one, its kernels take the host longer than the GPU."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ringattn_nn import upstream
from ringattn_nn.config import SPConfig
from ringattn_nn.hf.enable.foreign import foreign_code
from ringattn_nn.hf.enable.support import ADAPTER
from ringattn_nn.hf.upstream import groups_that_shard

logger = logging.getLogger(__name__)
Step = Callable[[dict[str, Tensor]], Any]


def why_no_graph(model: nn.Module, config: SPConfig) -> str | None:
    """What rules a graph out before it is tried. A graph replays kernels alone, so all else in a step would be lost."""
    weights = list(model.parameters())
    if len({weight.device for weight in weights}) > 1 or not has_graphs(weights[0].device):
        return "the model is not on one CUDA device"
    if any(map(groups_that_shard, weights)) or any(map(is_fsdp, model.modules())):
        return "its weights are sharded"
    if vars(model)[ADAPTER].has_indexers:
        return "its indexers score one more key at each step"
    if foreign_code(model) or upstream.count_dispatch_modes():
        return "hooks or code of the user's run with the model"
    for group, size in ((config.ring_group, config.ring_size), (config.ulysses_group, config.ulysses_size)):
        if size > 1 and not (isinstance(group, dist.ProcessGroup) and "cuda:nccl" in dist.get_backend_config(group)):
            return "the ranks do not communicate through NCCL"
    return None


def has_graphs(device: torch.device) -> bool:
    """Whether `capture` works on this device."""
    return device.type == "cuda"


def is_fsdp(module: nn.Module) -> bool:
    """Whether FSDP gathers its weights for each call."""
    return type(module).__name__.startswith(("FSDP", "FullyShardedDataParallel"))


class StepGraph:
    """Runs a step as it is once, captures it the second time, and replays it from then on.

    All ranks replay, or none. `reason` is this rank's `why_no_graph`.
    """

    def __init__(self, config: SPConfig, reason: str | None) -> None:
        self.config, self.is_on = config, True
        self.key: object = None
        self.graph: Any = None
        self.inputs: dict[str, Tensor] = {}
        self.output: Any = None
        self.is_ahead, self.may_run_ahead = False, config.size == 1  # several ranks wait for each other at each token
        self.agree(reason)

    def run(self, step: Step, tensors: dict[str, Tensor], key: object) -> Any:
        """`step(tensors)`, whose result is valid until the next call. `key` holds all else that it depends on."""
        if key != self.key:
            self.close()
            self.key = key
        elif self.is_on and self.graph is None:
            self.record(step, {name: tensor.clone() for name, tensor in tensors.items()})
        if self.graph is None:
            return step(tensors)
        if self.is_ahead:
            self.may_run_ahead = all(torch.equal(self.inputs[name], tensor) for name, tensor in tensors.items())
            self.catch_up()
            if self.may_run_ahead:
                return self.output
        for name, tensor in tensors.items():
            self.inputs[name].copy_(tensor)
        self.graph.replay()
        return self.output

    def run_ahead(self, tensors: dict[str, Tensor]) -> None:
        """Start the next step, with these of its tensors changed. `run` does it again if the guess was wrong.

        It runs on a stream of its own, so that the host can meanwhile read the last token from the usual one.
        """
        for name, tensor in tensors.items():
            self.inputs[name].copy_(tensor)
        device = self.inputs["input_ids"].device
        streams, own = torch.get_device_module(device), capture_stream(device)
        own.wait_stream(streams.current_stream(device))
        with streams.stream(own):
            self.graph.replay()
        self.is_ahead = True

    def catch_up(self) -> None:
        """Have the usual stream wait for a step that runs ahead."""
        if self.is_ahead:
            device, self.is_ahead = self.inputs["input_ids"].device, False
            torch.get_device_module(device).current_stream(device).wait_stream(capture_stream(device))

    def record(self, step: Step, inputs: dict[str, Tensor]) -> None:
        """Nothing runs during a capture, so one that fails has changed nothing."""
        reason = None
        try:
            self.graph, self.output = capture(functools.partial(step, inputs), inputs["input_ids"].device)
            self.inputs = inputs
        except RuntimeError as error:
            reason = f"the step cannot be captured ({error})"
        self.agree(reason)

    def agree(self, reason: str | None) -> None:
        """Switch graphs off if any rank has a reason to."""
        if b"\1" in self.config.all_gather_bytes(bytes([reason is not None]), "capturing a decoding step"):
            logger.info("decoding without a CUDA graph: %s", reason or "another rank has none")
            self.close()
            self.is_on = False

    def close(self) -> None:
        """Free the graph now: NCCL cannot destroy a group while a graph holds its kernels."""
        self.catch_up()
        if self.graph is not None:
            self.graph.reset()
        self.key, self.graph, self.inputs, self.output = None, None, {}, None


def capture(step: Callable[[], Any], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Any]:
    """A graph of `step`, and the result that each replay fills in."""
    graph = torch.cuda.CUDAGraph()
    try:
        with capturing(graph, device), waiting_forbidden():
            return graph, step()
    except RuntimeError:
        graph.reset()
        # A capture that the driver has broken off leaves torch's generator unusable until another one ends.
        with capturing(torch.cuda.CUDAGraph(), device):
            torch.zeros(1, device=device)
        raise


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """`torch.cuda.graph`, which by itself stays on its own stream after an error."""
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream(device)),
        torch.cuda.graph(graph, stream=capture_stream(device), capture_error_mode="thread_local"),
    ):
        yield


@functools.cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace for each stream."""
    return torch.get_device_module(device).Stream(device)


@contextmanager
def waiting_forbidden() -> Iterator[None]:
    """Reading a value on the host raises before the driver hears of it, which leaves the capture intact."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
