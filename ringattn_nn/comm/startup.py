"""Joining the job that a launcher started."""

from __future__ import annotations

import atexit
import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringattn_nn import upstream
from ringattn_nn.comm import intel_extensions, one_ccl
from ringattn_nn.comm.errors import LaunchError
from ringattn_nn.comm.groups import backends_of, check_timeout
from ringattn_nn.comm.launchers import Launch, detect_launch, meeting_point

DEVICE_TYPES = ("cuda", "xpu", "cpu")
# The communication libraries that a build of torch may have, and the tensors that each carries.
DEVICE_TYPE_OF_LIBRARY = {"gloo": "cpu", "nccl": "cuda", "xccl": "xpu"}
ALONE = Launch("none", rank=0, size=1, local_rank=0, local_size=1)
# How long ranks wait for each other at the start when no timeout is given. Large jobs import slowly.
MEETING_SECONDS = 600.0
# gloo's threads free a collective's tensors just after it ends, and abort the process if Python is shutting down by
# then. They outlive `destroy_process_group` while anything refers to a group, and nothing can wait for them.
SECONDS_BEFORE_EXIT = 0.1


def init_distributed(
    backend: str | None = None, *, device: str | torch.device | None = None, timeout: float | None = None
) -> torch.device:
    """Join torchrun, an MPI, PALS or Slurm, or make a world of one; return this rank's device, now the current one.

    Args:
        backend: by default the device's: nccl, xccl (ccl on an older torch) or gloo.
        device: a type or one device; by default an accelerator if there is one.
        timeout: seconds that a rank waits for another, at the start and in the world's collectives.

    A world that exists already is kept. Under a launcher, torchrun's variables are set afterwards, for the libraries
    that read only those.
    """
    check_timeout(timeout)
    launch = detect_launch(os.environ) or ALONE
    if dist.is_initialized():
        return _keep_world(backend, device, launch)
    chosen = _claim_device(device or _default_device_type(backend), launch)
    backend = backend or _default_backend(chosen, launch)
    if _names(backend) & set(one_ccl.BACKENDS):
        one_ccl.choose_safe_all_to_all()
    if "ccl" in _names(backend):
        intel_extensions.load_ccl(chosen)
    _check_backend(backend)
    _share_cores(launch)
    store = dist.HashStore() if launch.size == 1 else _meet(launch, timeout or MEETING_SECONDS)
    limit = None if timeout is None else timedelta(seconds=timeout)
    # Under torchcomms, subgroups are split off the world, which on an accelerator needs its device for that.
    device_id = chosen if chosen.type != "cpu" and upstream.uses_torchcomms() else None
    try:
        dist.init_process_group(
            backend, store=store, rank=launch.rank, world_size=launch.size, timeout=limit, device_id=device_id
        )
    except RuntimeError as error:
        # gloo offers the address of the host's name, which many systems map to loopback.
        hint = " Set GLOO_SOCKET_IFNAME to the network interface that joins the hosts." * ("gloo" in _names(backend))
        raise LaunchError(
            f"rank {launch.rank} of {launch.size} could not connect over {backend}.{hint} torch said: {error}"
        ) from error
    atexit.register(time.sleep, SECONDS_BEFORE_EXIT)
    return chosen


def _keep_world(backend: str | None, device: str | torch.device | None, launch: Launch) -> torch.device:
    world: Any = dist.group.WORLD
    backends = backends_of(world)
    if backend is not None and not _names(backend) <= set(backends.values()):
        raise ValueError(f"backend={backend!r}, but torch.distributed is already initialised with {backends}")
    if device is None:
        device = next((kind for kind in DEVICE_TYPES if kind in backends and is_present(kind)), "cpu")
    device = torch.device(device)
    if device.type != "cpu" and device.index is None and is_present(device.type):
        current = torch.get_device_module(device).current_device()
        # Device 0 is also what a program that has chosen nothing is on.
        device = torch.device(device.type, current) if current else device
    return _claim_device(device, launch)


def _names(backend: str) -> set[str]:
    return {entry.split(":")[-1].lower() for entry in backend.split(",")}


def is_present(device_type: str) -> bool:
    """Whether this process sees such a device."""
    if device_type == "xpu" and intel_extensions.torch_needs_ipex():
        intel_extensions.IPEX.load()
    return torch.get_device_module(device_type).is_available()


def _default_device_type(backend: str | None) -> str:
    only_device = DEVICE_TYPE_OF_LIBRARY.get(backend or "")
    return only_device or next(kind for kind in DEVICE_TYPES if is_present(kind))


def _claim_device(wanted: str | torch.device, launch: Launch) -> torch.device:
    if str(wanted).split(":")[0] not in DEVICE_TYPES:
        raise ValueError(f"device must be one of {', '.join(DEVICE_TYPES)}, with or without an index, got {wanted!r}")
    device = torch.device(wanted)
    if device.type == "cpu":
        return torch.device("cpu")
    if not is_present(device.type):
        raise LaunchError(f"torch {torch.__version__} sees no {device.type} device here")
    module = torch.get_device_module(device)
    count = module.device_count()
    index = device.index
    if index is None:
        # A launcher that masks devices per rank leaves only device 0.
        index = 0 if count == 1 else launch.local_rank
    if index is None:
        raise LaunchError(f"cannot tell which of {count} {device.type} devices is this rank's: set LOCAL_RANK")
    if index >= count:
        raise LaunchError(
            f"rank {launch.rank} would use {device.type}:{index}, but its host has {count} such devices: start at "
            "most one rank per device"
        )
    module.set_device(index)
    return torch.device(device.type, index)


def _default_backend(device: torch.device, launch: Launch) -> str:
    if device.type != "xpu":
        return "nccl" if device.type == "cuda" else "gloo"
    if is_built("xccl"):
        return "xccl"
    return "ccl" if launch.size > 1 else "gloo"  # a world of one sends nothing, so it needs no bindings


def is_built(backend: str) -> bool:
    """Whether this torch has that communication library."""
    is_available = getattr(dist, f"is_{backend}_available", None)
    return is_available() if is_available else backend != "xccl" and backend in dist.Backend.backend_list


def _check_backend(backend: str) -> None:
    for name in _names(backend):
        if not is_built(name):
            built = ", ".join(filter(is_built, DEVICE_TYPE_OF_LIBRARY))
            raise LaunchError(f"backend={name!r} is not in this torch {torch.__version__}, which has {built}")


def _share_cores(launch: Launch) -> None:
    """An MPI leaves every rank a thread per core. torchrun, and a user who cares, set OMP_NUM_THREADS."""
    if launch.local_size and "OMP_NUM_THREADS" not in os.environ:
        share = max(1, (os.cpu_count() or 1) // launch.local_size)
        if share < torch.get_num_threads():
            torch.set_num_threads(share)


def _meet(launch: Launch, seconds: float) -> dist.Store:
    host, port, own_host = meeting_point(launch, os.environ)
    # Under `srun -m arbitrary` or `mpiexec -hosts b,a`, rank 0 is not on the first host, where another rank stands in.
    role = launch.rank  # to torch, 0 runs the store
    if own_host is not None and launch.local_rank is not None:
        role = 0 if (own_host, launch.local_rank) == (host, 0) else max(1, launch.rank)
    is_guess = "MASTER_ADDR" not in os.environ
    variables = {
        "RANK": launch.rank,
        "WORLD_SIZE": launch.size,
        "LOCAL_RANK": launch.local_rank,
        "LOCAL_WORLD_SIZE": launch.local_size,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(value) for name, value in variables.items() if value is not None})
    try:
        store, _, _ = next(dist.rendezvous("env://", role, launch.size, timeout=timedelta(seconds=seconds)))
        store = dist.PrefixStore("ringattn_nn", store)
        if is_guess:  # other libraries expect MASTER_ADDR to be rank 0's
            if launch.rank == 0:
                store.set("host of rank 0", own_host or host)
            os.environ["MASTER_ADDR"] = store.get("host of rank 0").decode()
    except RuntimeError as error:
        raise LaunchError(
            f"rank {launch.rank} of {launch.size} could not meet the others at {host}:{port} ({launch.launcher}; "
            f"limit {seconds:g} s). Set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there, the same "
            f"on every rank. torch said: {str(error).splitlines()[0]}"
        ) from error
    return store
