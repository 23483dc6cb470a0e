"""A modelled link: messages queue, and each takes a latency plus its bytes over a rate."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable
from ctypes import byref, c_uint64, c_void_p
from itertools import cycle

import torch

LATENCY_SECONDS = 10e-6
_MESSAGES_UNDER_WAY = 16
_UNTIMED_EVENT = 2  # CU_EVENT_DISABLE_TIMING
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
    def __init__(self, bandwidth: float, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"a link can be modelled on cpu and cuda, not on {device.type}")
        self.bandwidth, self.bytes_carried, self._owed = bandwidth, 0, 0.0
        self._queue = _HostQueue() if device.type == "cpu" else _device_queue(device)

    def carry(self, size: int) -> Callable[[], None]:
        """Start a message when the work queued so far has run. The result waits for it, as a transport would."""
        self.carry_unnoticed(size)
        seconds, self._owed = self._owed, 0.0
        return self._queue.post(seconds)

    def carry_unnoticed(self, size: int) -> None:
        """A message that no kernel waits for costs no launch: it only holds up the next."""
        self.bytes_carried += size
        self._owed += LATENCY_SECONDS + size / self.bandwidth


class _HostQueue:
    def __init__(self) -> None:
        self._free_at = 0.0

    def post(self, seconds: float) -> Callable[[], None]:
        due = self._free_at = max(self._free_at, time.perf_counter()) + seconds
        return lambda: time.sleep(max(0.0, due - time.perf_counter()))


class _DeviceQueue:
    """A stream on which one thread spins for as long as a message takes.

    It calls the driver directly and reuses its events, so that the link's own launches do not set the time.
    """

    def __init__(self, device: torch.device) -> None:
        self._index, self._driver = torch.empty(0, device=device).device.index, ctypes.CDLL("libcuda.so.1")
        self._owned = torch.cuda.Stream(device, priority=-1)
        self._stream, module = c_void_p(self._owned.cuda_stream), c_void_p()
        self._call("cuModuleLoadData", byref(module), _KERNEL)
        self._spin, self._nanoseconds = c_void_p(), c_uint64()
        self._call("cuModuleGetFunction", byref(self._spin), module, b"spin")
        self._arguments = (c_void_p * 1)(ctypes.addressof(self._nanoseconds))
        events = [c_void_p() for _ in range(_MESSAGES_UNDER_WAY)]
        for event in events:
            self._call("cuEventCreate", byref(event), _UNTIMED_EVENT)
        self._events = cycle(events)

    def post(self, seconds: float) -> Callable[[], None]:
        caller = c_void_p(torch._C._cuda_getCurrentRawStream(self._index))
        call, stream, event = self._call, self._stream, next(self._events)
        call("cuEventRecord", event, caller)
        call("cuStreamWaitEvent", stream, event, 0)
        self._nanoseconds.value = round(seconds * 1e9)
        call("cuLaunchKernel", self._spin, 1, 1, 1, 1, 1, 1, 0, stream, self._arguments, None)
        call("cuEventRecord", event, stream)
        return functools.partial(call, "cuStreamWaitEvent", caller, event, 0)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")


_device_queue = functools.cache(_DeviceQueue)
