"""Every private name of torch that the core uses. `hf/upstream.py` has those of the adapters."""

from __future__ import annotations

import functools
import importlib.metadata
import pkgutil
from typing import Any


def find(name: str) -> Any:
    """The object at `"module:attribute.attribute"`. If it is gone, the error names the library's version."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        library = name.partition(":")[0].partition(".")[0]
        version = importlib.metadata.version(library)
        raise ImportError(f"ringattn_nn needs {name}, which {library} {version} does not have") from error


_found = functools.cache(find)  # for names that only some builds of torch have
DispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode")
count_dispatch_modes = find("torch._C:_len_torch_dispatch_stack")
dispatch_mode = find("torch._C:_get_dispatch_mode")
TRACING_MODES = find("torch._C:_TorchDispatchModeKey.PROXY"), find("torch._C:_TorchDispatchModeKey.FAKE")
without_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes")
are_transforms_active = find("torch._C:_are_functorch_transforms_active")
without_transforms = find("torch._C:_DisableFuncTorch")
# `torch.compiler.disable` would import the compiler with this package, which takes seconds.
disable_dynamo = find("torch:_disable_dynamo")
backward_pass_id = find("torch._C:_current_graph_task_id")  # -1 outside one
version_of = find("torch:Tensor._version").__get__
assert_on_device = find("torch:_assert_async")
profiler = find("torch.autograd:profiler")
find("torch.autograd.profiler:_is_profiler_enabled")
call_after_backward = find("torch.autograd:Variable._execution_engine.queue_callback")


def is_in_backward() -> bool:
    return backward_pass_id() != -1


def current_cuda_stream(index: int) -> int:
    """The driver's handle. Making a `torch.cuda.Stream` to ask for it takes as long as a launch."""
    return _found("torch._C:_cuda_getCurrentRawStream")(index)


def buffers_of(module: Any) -> dict[str, Any]:
    """Its own buffers by name, those that are None too."""
    return module._buffers


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def backend_of(group: Any, device_type: str) -> Any:
    """The library's own object behind a process group, or None if it has none for such devices."""
    devices = [device for device in group._device_types if device.type == device_type]
    return group._get_backend(devices[0]) if devices else None


def timeout_of(group: Any) -> Any:
    """A process group's own timeout as a `timedelta`, or None if its library does not tell."""
    backend = group._get_backend(group._device_types[0]) if group._device_types else None
    return getattr(getattr(backend, "options", None), "_timeout", None)


def set_timeout(options: Any, timeout: Any) -> None:
    options._timeout = timeout


def post_together(backend: Any, post: Any) -> Any:
    """One handle for the sends and receives that `post()` makes on a library's own object, as one batch."""
    backend._start_coalescing()
    post()
    return backend._end_coalescing()


def all_gather_on(backend: Any, receive: Any, send: Any) -> Any:
    return backend._allgather_base(receive, send)


def store_of(group: Any) -> Any:
    """A process group's own part of the job's store, or None if the group has been destroyed."""
    return find("torch.distributed.distributed_c10d:_world").pg_map.get(group, (None, None))[1]


def uses_torchcomms() -> bool:
    """Whether new process groups wrap torchcomms. An older torch has no such switch."""
    return getattr(find("torch.distributed:distributed_c10d"), "_use_torchcomms_enabled", bool)()
