"""Which launcher started this process, and where its ranks meet. Reads the environment, and imports no torch."""

from __future__ import annotations

import re
import socket
import zlib
from collections.abc import Mapping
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


def find_launcher(environment: Mapping[str, str]) -> Launcher | None:
    """The innermost launcher that the variables show, if any."""
    present = [launcher for launcher in LAUNCHERS if environment.get(launcher.sign)]
    # Slurm's cray_shasta plug-in sets PALS's variables too, with the step as the application's id.
    if environment.get("PALS_APID") == "{}.{}".format(*map(environment.get, ("SLURM_JOB_ID", "SLURM_STEP_ID"))):
        present.sort(key=lambda launcher: launcher.name == "PALS")
    return next(iter(present), None)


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
    if launcher.name == "Slurm" and environment.get("SLURM_STEP_NUM_NODES") == "1":
        local_size = size
    return Launch(launcher.name, rank, size, _number(environment, *launcher.local_rank), local_size)


def meeting_point(launch: Launch, environment: Mapping[str, str]) -> tuple[str, int]:
    """The host of rank 0, and a port there."""
    port = _number(environment, "MASTER_PORT")
    if port is None:
        port = _job_port(launch, environment)
    if not 0 < port <= LARGEST_PORT:
        raise LaunchError(f"MASTER_PORT must be from 1 to {LARGEST_PORT}, got {port}")
    return environment.get("MASTER_ADDR") or _first_host(launch, environment), port


def _job_port(launch: Launch, environment: Mapping[str, str]) -> int:
    names = list(JOB_VARIABLES)
    # Under an MPI, Slurm's step is that of the MPI's daemons, which the first node may lack.
    if launch.launcher == "Slurm":
        names.append("SLURM_STEP_ID")
    if launch.size == launch.local_size:
        names.append("I_MPI_HYDRA_UUID")  # not promised to be the same on all hosts
    job = " ".join(environment.get(name, "") for name in names)
    return JOB_PORTS[zlib.crc32(job.encode()) % len(JOB_PORTS)]


def _first_host(launch: Launch, environment: Mapping[str, str]) -> str:
    if launch.size in (1, launch.local_size):
        return LOOPBACK
    if launch.launcher == "Slurm":
        if hosts := environment.get("SLURM_STEP_NODELIST"):
            return first_slurm_host(hosts)
    elif launch.launcher != "torchrun":
        # MPI itself knows where rank 0 is; the scheduler's list is right only if the job uses its first node.
        if (world := _mpi_world()) and world.Get_size() == launch.size:
            return world.bcast(socket.gethostname(), root=0)
        node_file = Path(environment.get("PBS_NODEFILE", ""))
        if node_file.is_file() and (nodes := node_file.read_text().split()):
            return nodes[0]
        if hosts := environment.get("SLURM_JOB_NODELIST"):
            return first_slurm_host(hosts)
    raise LaunchError(
        f"cannot tell where rank 0 of these {launch.size} ranks runs (launcher: {launch.launcher}): set MASTER_ADDR "
        "to its host name on every rank"
    )


def first_slurm_host(hosts: str) -> str:
    """`gpu[07-09,12],cpu3` gives `gpu07`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0]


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
