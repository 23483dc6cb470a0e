"""The command as a user runs it: alone, with `--nproc`, and under real launchers."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON = [sys.executable]
COMMAND = [*PYTHON, "-m", "ringattn_nn"]
CHECK = ["check", "--device", "cpu"]
LIMIT_SECONDS = 200
SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


@contextlib.contextmanager
def started(*words):
    environment = os.environ | {"PATH": SEARCH_PATH}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, cwd=ROOT, env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def run(*words):
    with started(*words) as process:
        return (*process.communicate(timeout=LIMIT_SECONDS), process.returncode)


def mpirun():
    return [shutil.which("mpirun", path=SEARCH_PATH) or pytest.skip("no mpirun: install the dev extra"), "-n", "2"]


def torchrun():
    return [
        *PYTHON,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]


def test_check_passes_under_mpirun():
    out, err, status = run(*mpirun(), *COMMAND, *CHECK)
    assert status == 0, out + err
    assert "2 ranks" in out
    assert out.count("checks passed") == 1


@pytest.mark.parametrize("launcher", [torchrun, lambda: [*mpirun(), *PYTHON]], ids=["torchrun", "mpirun"])
def test_the_examples_run(launcher, tmp_path):
    examples = sorted(map(str, (ROOT / "docs/examples").glob("*.py")))
    # One launch for all of them, since starting the ranks is most of the cost.
    script = tmp_path / "examples.py"
    script.write_text(f"import runpy, sys\nsys.path.insert(0, '')\nfor path in {examples}:\n    runpy.run_path(path)\n")
    out, err, status = run(*launcher(), str(script))
    assert status == 0, out + err
    assert out.count("the same result as on one device") == len(examples) > 0


def test_an_error_on_every_rank_is_printed_once():
    out, err, status = run(*COMMAND, *CHECK, "--nproc", "2", "--comm", "ccl")
    assert (out, status) == ("", 1)
    assert err.count("ringattn-nn: error: oneccl_bind_pt") == 1
    assert "Traceback" not in err


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("victim", "how", "status", "message"),
    [
        ("rank", signal.SIGKILL, 1, "rank 1 died of signal 9"),
        ("parent", signal.SIGINT, 130, "interrupted"),
        ("parent", signal.SIGKILL, -signal.SIGKILL, ""),
    ],
    ids=["a rank is killed", "Ctrl-C", "the parent is killed"],
)
def test_no_rank_outlives_the_job(victim, how, status, message):
    with started(*COMMAND, *CHECK, "--nproc", "2") as parent:
        assert parent.stdout.readline().startswith("ringattn_nn")  # the ranks have met
        ranks = sorted(map(int, Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()))
        assert len(ranks) == 2
        os.kill(parent.pid if victim == "parent" else ranks[1], how)
        out, err = parent.communicate(timeout=LIMIT_SECONDS)
    assert parent.returncode == status
    assert message in err
    assert "Traceback" not in err
    assert "checks passed" not in out
    deadline = time.monotonic() + 10
    while any(map(is_running, ranks)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
