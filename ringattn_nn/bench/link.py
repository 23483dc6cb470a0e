"""A modelled link: messages queue, and each takes a latency plus its bytes over a rate."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from itertools import cycle

import torch
from torch import Tensor

LATENCY_SECONDS = 10e-6
_MESSAGES_UNDER_WAY = 16
_UNTIMED_EVENT = 2  # CU_EVENT_DISABLE_TIMING
# Waits by the wall clock. `torch.cuda._sleep` counts cycles, whose rate falls by a quarter under load.
_SPIN = b""".version 7.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
  .reg .u64 end, now;
  .reg .pred early;
  ld.param.u64 end, [nanoseconds];
  mov.u64 now, %globaltimer;
  add.u64 end, end, now;
again:
  nanosleep.u32 200;
  mov.u64 now, %globaltimer;
  setp.lt.u64 early, now, end;
  @early bra again;
  ret;
}"""


class Link:
    def __init__(self, bandwidth: float, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"a link can be modelled on cpu and cuda, not on {device.type}")
        self.bandwidth, self.bytes_carried = bandwidth, 0
        self._queue = _HostQueue() if device.type == "cpu" else _device_queue(device)

    def carry(self, size: int, content: Tensor | None = None, into: Tensor | None = None) -> Callable[[], None]:
        """Start a message when the work queued so far has run. The result waits for it, as a transport would.

        The start of `content` is written to `into`.
        """
        self.bytes_carried += size
        return self._queue.post(LATENCY_SECONDS + size / self.bandwidth, content, into)


class _HostQueue:
    def __init__(self) -> None:
        self._free_at = 0.0

    def post(self, seconds: float, content: Tensor | None, into: Tensor | None) -> Callable[[], None]:
        due = self._free_at = max(self._free_at, time.perf_counter()) + seconds
        if content is not None and into is not None:
            into.copy_(content[: into.numel()])
        return lambda: time.sleep(max(0.0, due - time.perf_counter()))


class _DeviceQueue:
    """A kernel of one thread spins for each message's time, while another stream writes its content.

    It calls the driver directly and reuses its events, so that the link's own launches do not set the time.
    """

    def __init__(self, device: torch.device) -> None:
        self._index, self._driver = torch.empty(0, device=device).device.index, ctypes.CDLL("libcuda.so.1")
        self._owned = [torch.cuda.Stream(device, priority=-1) for _ in range(2)]
        self._clock, self._writer = (c_void_p(each.cuda_stream) for each in self._owned)
        module, self._spin = c_void_p(), c_void_p()
        self._call("cuModuleLoadData", byref(module), _SPIN)
        self._call("cuModuleGetFunction", byref(self._spin), module, b"spin")
        events = [[c_void_p() for _ in range(3)] for _ in range(_MESSAGES_UNDER_WAY)]
        for event in (each for three in events for each in three):
            self._call("cuEventCreate", byref(event), _UNTIMED_EVENT)
        self._events = cycle(events)

    def post(self, seconds: float, content: Tensor | None, into: Tensor | None) -> Callable[[], None]:
        caller = c_void_p(torch._C._cuda_getCurrentRawStream(self._index))
        call, (posted, written, arrived) = self._call, next(self._events)
        call("cuEventRecord", posted, caller)
        call("cuStreamWaitEvent", self._clock, posted, 0)
        nanoseconds = c_uint64(round(seconds * 1e9))
        arguments = (c_void_p * 1)(ctypes.addressof(nanoseconds))
        call("cuLaunchKernel", self._spin, 1, 1, 1, 1, 1, 1, 0, self._clock, arguments, None)
        if content is not None and into is not None and into.numel():
            call("cuStreamWaitEvent", self._writer, posted, 0)
            addresses = c_uint64(into.data_ptr()), c_uint64(content.data_ptr())
            call("cuMemcpyDtoDAsync_v2", *addresses, c_size_t(into.nbytes), self._writer)
            call("cuEventRecord", written, self._writer)
            call("cuStreamWaitEvent", self._clock, written, 0)
        call("cuEventRecord", arrived, self._clock)
        return functools.partial(self._wait, caller, arrived, content, into)

    def _wait(self, caller: c_void_p, arrived: c_void_p, *in_use: Tensor | None) -> None:
        self._call("cuStreamWaitEvent", caller, arrived, 0)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")


_device_queue = functools.cache(_DeviceQueue)
