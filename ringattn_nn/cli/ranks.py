"""`--nproc`: running a command as several local ranks, none of which outlives it.

torch's launcher (as of 2.13) cannot do this job. Its ranks go on if it is killed. After SIGTERM it kills them at a
deadline, even in the middle of a checkpoint. It waits for a rank to exit, so it misses one that has failed and then
hangs on its way out. And it gives all ranks one environment, where those that share a GPU each need their own.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from ringattn_nn.cli.failures import FAILED, REPORT_FILE, SIGNAL_BASE
from ringattn_nn.cli.options import positive_int
from ringattn_nn.comm.launchers import LOOPBACK, detect_launch

# The descriptor of a pipe whose other end only the parent holds, so that it closes however the parent dies.
LIFELINE = "RINGATTN_PARENT_PIPE"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
MOST_LOCAL_RANKS = 256
POLL_SECONDS = 0.05
GRACE_SECONDS = 5.0


class Rank(NamedTuple):
    number: int
    process: subprocess.Popen[bytes]
    report_file: Path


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

    def wait_for_parent(descriptor: int) -> None:
        os.read(descriptor, 1)
        os.killpg(0, signal.SIGKILL)

    if descriptor := os.environ.pop(LIFELINE, None):
        threading.Thread(target=wait_for_parent, args=(int(descriptor),), daemon=True).start()


def leave_world() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def run_local_ranks(count: int, words: list[str], on_cpu: bool) -> int:
    """Run `ringattn-nn <words>` as `count` ranks. The first to fail ends the others, and only it is reported."""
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
    ranks: list[Rank] = []
    with tempfile.TemporaryDirectory(prefix="ringattn-nn-") as folder, _lifeline() as pipe, _caught_signals() as caught:
        try:
            for number in range(count):
                report_file = Path(folder, str(number))
                variables = _rank_variables(number, count, store.port) | devices[number]
                process = subprocess.Popen(
                    [sys.executable, "-c", program, *words],
                    env=variables | {LIFELINE: str(pipe), REPORT_FILE: str(report_file)},
                    stdin=subprocess.DEVNULL,
                    pass_fds=[pipe],
                    start_new_session=True,
                )
                ranks.append(Rank(number, process, report_file))
            return _supervise(ranks, caught)
        finally:
            _end(ranks, signal.SIGINT if signal.SIGINT in caught else signal.SIGTERM)


def _rank_variables(number: int, count: int, port: int) -> dict[str, str]:
    defaults = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    defaults["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // count))
    place = dict.fromkeys(("RANK", "LOCAL_RANK"), str(number))
    place |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
    store = {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }
    return defaults | dict(os.environ) | place | store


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


def _supervise(ranks: list[Rank], caught: list[int]) -> int:
    while not caught:
        statuses = [rank.process.poll() for rank in ranks]
        # A rank that has reported may still be stuck on its way out.
        if any(statuses) or any(_last_words(rank) for rank in ranks):
            return _report_cause(ranks)
        if None not in statuses:
            return 0
        time.sleep(POLL_SECONDS)
    if caught[0] == signal.SIGTERM:
        # The ranks may save a checkpoint, which takes as long as it takes. The sender has SIGKILL for its own limit.
        _signal(ranks, signal.SIGTERM)
        while set(caught) == {signal.SIGTERM} and all(rank.process.poll() is None for rank in ranks):
            if any(map(_last_words, ranks)):
                break
            time.sleep(POLL_SECONDS)
        if all(rank.process.poll() != -signal.SIGTERM for rank in ranks) and any(map(_last_words, ranks)):
            return _report_cause(ranks)
    print("ringattn-nn: interrupted", file=sys.stderr)
    return SIGNAL_BASE + caught[0]


def _last_words(rank: Rank) -> str:
    return rank.report_file.read_text() if rank.report_file.exists() else ""


def _report_cause(ranks: list[Rank]) -> int:
    """A rank that died without a word made the others fail; otherwise the first to report did."""
    time.sleep(POLL_SECONDS)  # a dying rank's sockets close just before its status can be read
    silent = [rank for rank in ranks if rank.process.poll() and not _last_words(rank)]
    if silent:
        number, process, _ = min(silent, key=lambda rank: rank.process.returncode)
        if process.returncode > 0:
            return process.returncode  # the command has printed its own verdict
        hint = " (out of memory?)" if -process.returncode == signal.SIGKILL else ""
        cause = signal.strsignal(-process.returncode)
        print(f"ringattn-nn: error: rank {number} died of signal {-process.returncode}, {cause}{hint}", file=sys.stderr)
    else:
        first = min(filter(_last_words, ranks), key=lambda rank: rank.report_file.stat().st_mtime_ns)
        sys.stderr.write(_last_words(first))
    return FAILED


def _signal(ranks: list[Rank], number: int) -> None:
    # Each rank leads a process group, which holds its data loader's workers too.
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank.process.pid, number)
            os.killpg(rank.process.pid, signal.SIGCONT)


def _end(ranks: list[Rank], first_signal: int) -> None:
    for stop_signal, seconds in ((first_signal, GRACE_SECONDS), (signal.SIGKILL, None)):
        _signal(ranks, stop_signal)
        start = time.monotonic()
        for rank in ranks:
            with contextlib.suppress(subprocess.TimeoutExpired):
                rank.process.wait(seconds and max(0, start + seconds - time.monotonic()))


@contextlib.contextmanager
def _lifeline() -> Iterator[int]:
    read_end, write_end = os.pipe()
    try:
        yield read_end
    finally:
        os.close(read_end)
        os.close(write_end)


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Note the signals that stop a job, so that a second Ctrl-C cannot break into the clean-up. Respects nohup."""
    caught: list[int] = []
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    for number, handler in handlers.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, lambda received, _frame: caught.append(received))
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
