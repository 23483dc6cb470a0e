"""Short-lived jobs whose ranks may die. They fork from a server that has imported torch, so they start at once."""

import os
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

from ringattn_nn.comm.launchers import LOOPBACK
from tests.support.ranks import CONTEXT, collect_garbage_rarely, reserve_port

JOB_SECONDS = 60


class Outcome(NamedTuple):
    status: int | None  # None for a rank that was still running
    result: object
    stderr: str


def torchrun_variables(size):
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(reserve_port())}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def _rank_main(variables, folder, function, args):
    os.dup2(os.open(folder / "stderr", os.O_WRONLY), 2)
    collect_garbage_rarely()
    os.environ.update(variables)
    torch.set_num_threads(1)
    try:
        torch.save(function(*args), folder / "result")
    except BaseException:
        traceback.print_exc()
        raise SystemExit(1) from None


def run_job(variables, function, *args, stalled=()):
    """Call `function(*args)` in one process per set of variables, and wait for all but the `stalled` ones."""
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, str(rank)) for rank in range(len(variables))]
        processes = []
        try:
            for own, folder in zip(variables, folders, strict=True):
                folder.mkdir()
                (folder / "stderr").touch()
                processes.append(CONTEXT.Process(target=_rank_main, args=(own, folder, function, args)))
                processes[-1].start()
            deadline = time.monotonic() + JOB_SECONDS
            for rank, process in enumerate(processes):
                if rank not in stalled:
                    process.join(max(0, deadline - time.monotonic()))
            return [_outcome(process, folder) for process, folder in zip(processes, folders, strict=True)]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _outcome(process, folder):
    result = torch.load(folder / "result", weights_only=False) if process.exitcode == 0 else None
    return Outcome(process.exitcode, result, (folder / "stderr").read_text())


def results_of(variables, function, *args):
    outcomes = run_job(variables, function, *args)
    failures = [f"rank {rank}: status {o.status}\n{o.stderr}" for rank, o in enumerate(outcomes) if o.status != 0]
    assert not failures, "\n".join(failures)
    return [outcome.result for outcome in outcomes]
