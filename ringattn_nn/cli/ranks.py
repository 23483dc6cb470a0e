"""`--nproc`: running a command as several local ranks, none of which outlives it.

torch elastic starts and ends the ranks. This adds what its launcher lacks: ranks die with a parent that is killed, a
checkpoint after SIGTERM takes as long as it takes, ranks may share a GPU, and only the cause of a failure is shown.
"""

from __future__ import annotations

import argparse
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from ringattn_nn.cli.failures import FAILED, REPORT_FILE, SIGNAL_BASE
from ringattn_nn.cli.options import positive_int
from ringattn_nn.comm.launchers import LOOPBACK, detect_launch

PARENT_PID = "RINGATTN_PARENT_PID"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
MOST_LOCAL_RANKS = 256
POLL_SECONDS = 0.05
GRACE_SECONDS = 5


def add_nproc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc",
        type=positive_int,
        metavar="N",
        help="start N ranks on this machine (default: join the launcher, or run as one process)",
    )


def ranks_to_start(nproc: int | None) -> int:
    """0 if this process is itself a rank."""
    if nproc is None:
        return 0
    launch = detect_launch(os.environ)
    if launch is not None and launch.size > 1:
        if nproc != launch.size:
            raise ValueError(f"--nproc {nproc}, but {launch.launcher} has started {launch.size} ranks: drop --nproc")
        return 0
    if nproc > MOST_LOCAL_RANKS:
        raise ValueError(f"--nproc starts at most {MOST_LOCAL_RANKS} ranks, got {nproc}")
    return nproc if nproc > 1 else 0


def is_local_rank() -> bool:
    return REPORT_FILE in os.environ


def follow_parent() -> None:
    """In a rank of `--nproc`: die with the parent, and take this rank's own children along."""

    def wait_for_parent(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os.killpg(0, signal.SIGKILL)

    if parent := os.environ.pop(PARENT_PID, None):
        threading.Thread(target=wait_for_parent, args=(int(parent),), daemon=True).start()


def leave_world() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def run_local_ranks(count: int, words: list[str], on_cpu: bool) -> int:
    """Run `ringattn-nn <words>` as `count` ranks, and return the exit status. The first to fail ends the others."""
    # Like torchrun, the parent holds the store, so no other job can take its port first.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    use_libuv = torch.__version__ >= "2.8"  # in an older torch, that server may refuse a socket that is already open
    store = dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=use_libuv
    )
    devices = [{}] * count if on_cpu else shared_gpu_variables(count)
    # `-m` would prefer a source tree in the working folder to the installed package that the parent runs.
    program = f"import sys; sys.path[:] = {sys.path!r}; from {__package__} import main; sys.exit(main())"
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    caught: list[int] = []
    with tempfile.TemporaryDirectory(prefix="ringattn-nn-") as folder:
        reports = [Path(folder, f"failure-{rank}") for rank in range(count)]
        variables = {rank: _variables(rank, count, store.port, reports[rank]) | devices[rank] for rank in range(count)}
        arguments = dict.fromkeys(range(count), ("-c", program, *words))
        context: Any = start_processes("ringattn-nn", sys.executable, arguments, variables, DefaultLogsSpecs(folder))
        try:
            # In the place of elastic's handlers, which ignore nohup and let a second Ctrl-C break into the clean-up.
            for number, handler in handlers.items():
                signal.signal(number, handler if handler == signal.SIG_IGN else lambda got, _: caught.append(got))
            return _supervise([rank.proc for rank in context.subprocess_handlers.values()], reports, caught)
        finally:
            context.close(signal.SIGINT if signal.SIGINT in caught else signal.SIGTERM, GRACE_SECONDS)
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _variables(rank: int, count: int, port: int, report: Path) -> dict[str, str]:
    defaults = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    defaults["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // count))
    place = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    place |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
    parent = {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        PARENT_PID: str(os.getpid()),
        REPORT_FILE: str(report),
    }
    return defaults | dict(os.environ) | place | parent


def shared_gpu_variables(count: int) -> list[dict[str, str]]:
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    gpus = torch.cuda.device_count()
    if not 0 < gpus < count:
        return [{}] * count
    print(f"ringattn-nn: {count} ranks share {gpus} GPU(s) through loopback, which is exact but slow", file=sys.stderr)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(gpus)]
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return [
        loopback | {"CUDA_VISIBLE_DEVICES": names[number % gpus], "NCCL_HOSTID": f"rank-{number}"}
        for number in range(count)
    ]


def _supervise(ranks: list[subprocess.Popen[bytes]], reports: list[Path], caught: list[int]) -> int:
    is_saving = False  # after SIGTERM, with no limit: its sender has SIGKILL for that
    while set(caught) <= {signal.SIGTERM}:
        statuses = [rank.poll() for rank in ranks]
        if caught and not is_saving:
            is_saving = True
            for rank in ranks:
                rank.terminate()
        if is_saving and {-signal.SIGTERM, SIGNAL_BASE + signal.SIGTERM} & set(statuses):
            break
        if any(statuses) or any(map(Path.exists, reports)):  # a rank that has reported may hang on its way out
            return _report_cause(ranks, reports)
        if None not in statuses:
            return 0
        time.sleep(POLL_SECONDS)
    print("ringattn-nn: interrupted", file=sys.stderr)
    return SIGNAL_BASE + caught[0]


def _report_cause(ranks: list[subprocess.Popen[bytes]], reports: list[Path]) -> int:
    """A rank that died without a word made the others fail; otherwise the first to report did."""
    time.sleep(POLL_SECONDS)  # a dying rank's sockets close just before its status can be read
    ended = ((process.returncode, rank) for rank, process in enumerate(ranks) if process.poll())
    status, rank = min(((status, rank) for status, rank in ended if not reports[rank].exists()), default=(0, 0))
    if status > 0:
        return status  # the command has printed its own verdict
    if status < 0:
        cause = f"{signal.strsignal(-status)}{' (out of memory?)' * (status == -signal.SIGKILL)}"
        print(f"ringattn-nn: error: rank {rank} died of signal {-status}, {cause}", file=sys.stderr)
    else:
        sys.stderr.write(min(filter(Path.exists, reports), key=lambda report: report.stat().st_mtime_ns).read_text())
    return FAILED
