"""Which launcher started this process, and where its ranks meet. Reads the environment, and imports no torch."""

from __future__ import annotations

import os
import re
import socket
import zlib
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from ringattn_nn.comm.errors import LaunchError

LOOPBACK = "127.0.0.1"
# Below the ports that Linux hands to outgoing connections.
JOB_PORTS = range(20000, 29500)
LARGEST_PORT = 65535
# What tells two jobs on one host apart, and is the same on all ranks of each.
JOB_VARIABLES = ("PBS_JOBID", "PALS_APID", "SLURM_JOB_ID", "PMIX_NAMESPACE")


class Launcher(NamedTuple):
    """The variables that a launcher sets. Of several names, the first that is set counts."""

    name: str
    sign: str  # shows that this launcher started the process
    rank: str
    size: tuple[str, ...]
    local_rank: tuple[str, ...]
    local_size: tuple[str, ...]


# Launchers nest (torchrun under mpiexec, mpirun in a Slurm job), so the innermost comes first.
LAUNCHERS = (
    Launcher("torchrun", "RANK", "RANK", ("WORLD_SIZE",), ("LOCAL_RANK",), ("LOCAL_WORLD_SIZE",)),
    Launcher(
        "Open MPI",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_RANK",
        ("OMPI_COMM_WORLD_SIZE",),
        ("OMPI_COMM_WORLD_LOCAL_RANK",),
        ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    ),
    Launcher(
        "PALS", "PALS_RANKID", "PALS_RANKID", ("WORLD_SIZE", "PMI_SIZE"), ("PALS_LOCAL_RANKID",), ("PALS_LOCAL_SIZE",)
    ),
    Launcher(
        "Intel MPI or MPICH", "MPI_LOCALRANKID", "PMI_RANK", ("PMI_SIZE",), ("MPI_LOCALRANKID",), ("MPI_LOCALNRANKS",)
    ),
    # The shell of a batch script has a SLURM_PROCID too, but no step.
    Launcher("Slurm", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", ("SLURM_STEP_NUM_TASKS",), ("SLURM_LOCALID",), ()),
    Launcher("PMI", "PMI_RANK", "PMI_RANK", ("PMI_SIZE",), ("PMI_LOCAL_RANK",), ("PMI_LOCAL_SIZE",)),
)


class Launch(NamedTuple):
    """This process's place in its job. The local rank and size are None where the launcher does not tell."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None


class MeetingPoint(NamedTuple):
    """Where the job's store listens."""

    host: str
    port: int
    # This rank's host in the scheduler's list, where `host` is only the list's first, and rank 0 may run on another.
    own_host: str | None = None


def find_launcher(environment: Mapping[str, str]) -> Launcher | None:
    """The innermost launcher that the variables show, if any."""
    present = [launcher for launcher in LAUNCHERS if environment.get(launcher.sign)]
    # Slurm's cray_shasta plug-in sets PALS's variables too, with the step as the application's id.
    step = "{}.{}".format(*map(environment.get, ("SLURM_JOB_ID", "SLURM_STEP_ID")))
    imitated = ["PALS"] if environment.get("PALS_APID") == step else []
    present.sort(key=lambda launcher: launcher.name in imitated)
    # `srun --pty bash` makes a step whose other tasks have ended. A further `srun` from there inherits the port.
    if environment.get("SLURM_PTY_PORT") and _was_typed_in_a_shell():
        present = [launcher for launcher in present if launcher.name not in ("Slurm", "PMI", *imitated)]
    return next(iter(present), None)


def _was_typed_in_a_shell() -> bool:
    """Such a command has a terminal, and a process group of its own. A task that `srun` starts lacks one of the two."""
    try:
        Path(os.ctermid()).open("rb").close()
    except OSError:
        return False
    return os.getpgrp() != os.getsid(0)


def detect_launch(environment: Mapping[str, str]) -> Launch | None:
    """None for a process that no launcher started."""
    launcher = find_launcher(environment)
    if launcher is None:
        return None
    rank, size = _number(environment, launcher.rank), _number(environment, *launcher.size)
    if size is None and launcher.name == "PALS" and (world := _mpi_world()):
        size = world.Get_size()
    if rank is None:
        raise LaunchError(f"{launcher.sign} is set, but {launcher.rank} is not: set it to this process's rank")
    if size is None:
        raise LaunchError(f"{launcher.sign} is set, but {launcher.size[0]} is not: set it to the number of ranks")
    if rank >= size:
        raise LaunchError(f"{launcher.rank} is {rank}, which must be below the number of ranks, {size}")
    local_size = _number(environment, *launcher.local_size)
    if launcher.name == "Slurm":
        local_size = size if environment.get("SLURM_STEP_NUM_NODES") == "1" else _slurm_local_size(environment)
    return Launch(launcher.name, rank, size, _number(environment, *launcher.local_rank), local_size)


def _slurm_local_size(environment: Mapping[str, str]) -> int | None:
    """`8(x3),2` stands for three nodes with 8 tasks and one with 2."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    sizes = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = _number(environment, "SLURM_NODEID")
    return sizes[node] if node is not None and node < len(sizes) else None


def meeting_point(launch: Launch, environment: Mapping[str, str]) -> MeetingPoint:
    """From the user's variables, or else the launcher's. With mpi4py, all ranks must call it."""
    port = _number(environment, "MASTER_PORT")
    if port is None:
        port = _job_port(launch, environment)
    if not 0 < port <= LARGEST_PORT:
        raise LaunchError(f"MASTER_PORT must be from 1 to {LARGEST_PORT}, got {port}")
    if host := environment.get("MASTER_ADDR"):
        return MeetingPoint(host, port)
    hosts = _hosts_of_rank_0(launch, environment)
    own_name = (launch.launcher == "Slurm" and environment.get("SLURMD_NODENAME")) or socket.gethostname()
    own = [host for host in hosts if host.partition(".")[0] == own_name.partition(".")[0]]
    return MeetingPoint(hosts[0], port, own[0] if len(own) == 1 < len(hosts) else None)


def _job_port(launch: Launch, environment: Mapping[str, str]) -> int:
    names = list(JOB_VARIABLES)
    # Under an MPI, Slurm's step is that of the MPI's daemons, which the first node may lack.
    if launch.launcher == "Slurm":
        names.append("SLURM_STEP_ID")
    if launch.size == launch.local_size:
        names.append("I_MPI_HYDRA_UUID")  # not promised to be the same on all hosts
    job = " ".join(environment.get(name, "") for name in names)
    return JOB_PORTS[zlib.crc32(job.encode()) % len(JOB_PORTS)]


def _hosts_of_rank_0(launch: Launch, environment: Mapping[str, str]) -> list[str]:
    """The hosts on which it may run, the likeliest first."""
    if launch.size in (1, launch.local_size):
        return [LOOPBACK]
    if launch.launcher == "Slurm":
        if hosts := environment.get("SLURM_STEP_NODELIST"):
            return slurm_hosts(hosts)
    elif launch.launcher != "torchrun":
        if (world := _mpi_world()) and world.Get_size() == launch.size:
            return [world.bcast(socket.gethostname(), root=0)]
        node_file = Path(environment.get("PBS_NODEFILE", ""))
        if node_file.is_file() and (nodes := node_file.read_text().split()):
            return list(dict.fromkeys(nodes))
        if hosts := environment.get("SLURM_JOB_NODELIST"):
            return slurm_hosts(hosts)
    raise LaunchError(
        f"cannot tell where rank 0 of these {launch.size} ranks runs (launcher: {launch.launcher}): set MASTER_ADDR "
        "to its host name on every rank"
    )


def slurm_hosts(pattern: str) -> list[str]:
    """`gpu[07-08,12],cpu3` gives gpu07, gpu08, gpu12 and cpu3."""

    def numbers(spans: str) -> list[str]:
        ends = [(span.split("-")[0], span.split("-")[-1]) for span in spans.split(",")]
        return [str(number).zfill(len(first)) for first, last in ends for number in range(int(first), int(last) + 1)]

    hosts: list[str] = []
    for entry in re.findall(r"(?:\[.*?\]|[^,])+", pattern):
        parts = enumerate(re.split(r"\[(.*?)\]", entry))
        hosts += map("".join, product(*(numbers(part) if place % 2 else [part] for place, part in parts)))
    return hosts


def _number(environment: Mapping[str, str], *names: str) -> int | None:
    for name in names:
        if text := environment.get(name, "").strip():
            if not text.isdecimal():
                raise LaunchError(f"{name} must be a whole number from 0, got {text!r}")
            return int(text)
    return None


def _mpi_world() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # mpi4py 4 raises the second when it finds no MPI library
        return None
    return MPI.COMM_WORLD
