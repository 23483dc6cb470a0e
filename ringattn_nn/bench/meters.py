"""Time and memory of a step, on any device."""

from __future__ import annotations

import statistics
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ringattn_nn.config import SPConfig

Rounds = tuple[int, float]  # how many turns each side gets, and the seconds of one
CPU_ROUNDS = 5, 0.06
# At its power limit a GPU's clock dips about once a second. Shorter rounds would hand the dips to one side.
GPU_ROUNDS = 3, 1.0
SAMPLE_CALLS = 10
CALLS_PER_GRAPH = 10
Run = Callable[[], object]


def seconds_of(run: Run, device: torch.device, repeats: int = 1) -> float:
    """Wall-clock time per call, launches included."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    synchronize()
    return (time.perf_counter() - start) / repeats


def alternate(
    runs: Mapping[str, Run], device: torch.device, group: SPConfig, rounds: Rounds | None = None
) -> dict[str, float]:
    """Each run's median time on the group's slowest rank. They take turns, so that drift hits all alike."""

    def slowest(seconds: float) -> float:  # also lines the ranks up for the next turn
        return float(group.all_gather(torch.tensor(seconds, device=device)).max())

    count, seconds = rounds or (CPU_ROUNDS if device.type == "cpu" else GPU_ROUNDS)
    repeats = {name: _calls_in(seconds, run, device, slowest) for name, run in runs.items()}
    turns = [
        {name: slowest(seconds_of(run, device, repeats[name])) for name, run in runs.items()} for _ in range(count)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in runs}


def _calls_in(seconds: float, run: Run, device: torch.device, slowest: Callable[[float], float]) -> int:
    one = slowest(seconds_of(run, device))
    if one < seconds / SAMPLE_CALLS**2:  # a lone short call is mostly the wait for its end
        one = slowest(seconds_of(run, device, SAMPLE_CALLS))
    return max(1, round(seconds / one))


def in_graph(run: Run) -> Run:
    """A CUDA graph of `CALLS_PER_GRAPH` calls, so that not even the graph's launch is what gets timed."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            run()
    return graph.replay


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus written per second by a large copy."""
    source, target = torch.ones((2, 1 << 26), device=device)
    return 2 * source.nbytes / alternate({"copy": lambda: target.copy_(source)}, device, SPConfig())["copy"]


def peak_bytes(run: Run, device: torch.device) -> int:
    """The most tensor memory that `run` holds at once, beyond what existed before. Its results count."""
    if device.type == "cpu":
        with _LiveTensors() as live:
            run()
        return live.peak
    runtime = torch.get_device_module(device)
    runtime.reset_peak_memory_stats(device)
    before = runtime.memory_allocated(device)
    run()
    return int(runtime.max_memory_allocated(device) - before)


class _LiveTensors(TorchDispatchMode):
    """torch keeps no statistics of host memory, so this follows the storage of every operator's results."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._held = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = function(*args, **kwargs or {})
        if not any(returned.alias_info for returned in function._schema.returns):
            for result in results if isinstance(results, (tuple, list)) else [results]:
                if isinstance(result, torch.Tensor):
                    storage = result.untyped_storage()
                    self._change(storage.nbytes())
                    weakref.finalize(storage, self._change, -storage.nbytes())
        return results

    def _change(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)
