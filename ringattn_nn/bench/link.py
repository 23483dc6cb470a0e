"""A modelled link: messages queue, and each takes a latency plus its bytes over the rate that NCCL's channels allow."""

from __future__ import annotations

import ctypes
import functools
import math
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_uint64, c_void_p
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist

from ringattn_nn.comm import nccl

LATENCY_SECONDS = 10e-6
_MESSAGES_UNDER_WAY = 16
_BYTES_PER_CHANNEL = 64 << 10  # NCCL gives a message to the rank itself one channel for each piece of this size
_OVER_HALF_THE_SHARED_MEMORY = 120 << 10  # so that a work-group has its multiprocessor to itself, as NCCL's have
_UNTIMED_EVENT, _MOST_SHARED_MEMORY = 2, 8  # CU_EVENT_DISABLE_TIMING, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
# By the wall clock. `torch.cuda._sleep` counts cycles, whose rate falls by a quarter under load.
_KERNEL = b""".version 7.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
  .reg .u64 span, end, now;
  .reg .pred early;
  ld.param.u64 span, [nanoseconds];
  mov.u64 now, %globaltimer;
  add.u64 end, now, span;
again:
  nanosleep.u32 200;
  mov.u64 now, %globaltimer;
  setp.lt.u64 early, now, end;
  @early bra again;
  ret;
}"""


class Link:
    """One rank's link of `bandwidth` bytes a second: NVLink if `within_node`, and else a network adapter."""

    def __init__(self, bandwidth: float, device: torch.device, within_node: bool = False) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"a link can be modelled on cpu and cuda, not on {device.type}")
        self.bandwidth, self.within_node, self._owed = bandwidth, within_node, 0.0
        self._queue = _HostQueue() if device.type == "cpu" else _device_queue(device)

    def cost(self, sends: Sequence[int], receives: Sequence[int]) -> tuple[float, int]:
        """The seconds of one exchange, and how many channels are busy for that long.

        The bytes are by distance round the group, from 1. What goes forward by a distance shares its channels with what
        comes from that far behind.
        """
        sizes = list(map(max, sends, receives))
        counts, total = nccl.channels(sizes, len(sizes) + 1, self.within_node), max(sum(sends), sum(receives))
        rate = nccl.NVLINK_CHANNEL_BANDWIDTH if self.within_node else nccl.NETWORK_CHANNEL_BANDWIDTH
        slowest = max((size / (count * rate) for size, count in zip(sizes, counts, strict=True) if size), default=0)
        seconds = max(slowest, total / min(self.bandwidth, nccl.MOST_CHANNELS * rate))
        busy = max(*counts, math.ceil(total / (rate * seconds))) if total else 1
        return LATENCY_SECONDS + seconds, min(busy, nccl.MOST_CHANNELS)

    def carry(self, sends: Sequence[int], receives: Sequence[int]) -> Callable[[], None]:
        """Start an exchange when the work queued so far has run. The result waits for it, as a transport would."""
        (seconds, channels), owed, self._owed = self.cost(sends, receives), self._owed, 0.0
        return self._queue.post(seconds + owed, channels)

    def carry_unnoticed(self, size: int) -> None:
        """A message that no kernel waits for costs no launch: it only holds up the next."""
        self._owed += LATENCY_SECONDS + size / self.bandwidth


class _HostQueue:
    def __init__(self) -> None:
        self._free_at = 0.0

    def post(self, seconds: float, channels: int) -> Callable[[], None]:
        due = self._free_at = max(self._free_at, time.perf_counter()) + seconds
        return lambda: time.sleep(max(0.0, due - time.perf_counter()))


class _DeviceQueue:
    """NCCL's real kernel sends a little to the rank itself on each channel, which must find room beside attention.

    Then one work-group for each channel holds a multiprocessor for as long as the exchange takes. Those that find none
    free wait their turn, as NCCL's do. That part calls the driver directly, so that its launches do not set the time.
    """

    def __init__(self, device: torch.device) -> None:
        self._send, self._receive = torch.zeros(2, nccl.MOST_CHANNELS * _BYTES_PER_CHANNEL, device=device).byte()
        options = nccl.options_for(1, is_ring=True, within_node=True, timeout=None)
        self._communicator: Any = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1, options)
        nccl.close_with(self, self._communicator)
        self._driver, self._stream = ctypes.CDLL("libcuda.so.1"), torch.cuda.Stream(device, priority=-1)
        module, self._spin, self._nanoseconds = c_void_p(), c_void_p(), c_uint64()
        self._call("cuModuleLoadData", byref(module), _KERNEL)
        self._call("cuModuleGetFunction", byref(self._spin), module, b"spin")
        self._call("cuFuncSetAttribute", self._spin, _MOST_SHARED_MEMORY, _OVER_HALF_THE_SHARED_MEMORY)
        self._arguments = (c_void_p * 1)(ctypes.addressof(self._nanoseconds))
        events = [c_void_p() for _ in range(_MESSAGES_UNDER_WAY)]
        for event in events:
            self._call("cuEventCreate", byref(event), _UNTIMED_EVENT)
        self._events = cycle(events)

    def post(self, seconds: float, channels: int) -> Callable[[], None]:
        size, caller = channels * _BYTES_PER_CHANNEL, torch.accelerator.current_stream()
        work = self._communicator.alltoall_base(self._receive[:size], self._send[:size], [size], [size])
        torch.accelerator.set_stream(self._stream)
        work.wait()
        torch.accelerator.set_stream(caller)
        stream, event = c_void_p(self._stream.cuda_stream), next(self._events)
        self._nanoseconds.value = round(seconds * 1e9)
        sizes = channels, 1, 1, 1, 1, 1, _OVER_HALF_THE_SHARED_MEMORY
        self._call("cuLaunchKernel", self._spin, *sizes, stream, self._arguments, None)
        self._call("cuEventRecord", event, stream)
        return lambda: self._call("cuStreamWaitEvent", c_void_p(torch.cuda.current_stream().cuda_stream), event, 0)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")


_device_queue = functools.cache(_DeviceQueue)
