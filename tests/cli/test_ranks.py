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

from ringattn_nn.cli import ranks

ROOT = Path(__file__).parents[2]
PYTHON = [sys.executable]
COMMAND = [*PYTHON, "-m", "ringattn_nn"]
CHECK = ["check", "--device", "cpu"]
LIMIT_SECONDS = 200
SECONDS_TO_END = 10
SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
# Starting the ranks is most of the cost, so only the last example ends the world.
RUN_IN_ONE_WORLD = """
import runpy, sys, unittest.mock
sys.path.insert(0, "")
with unittest.mock.patch("torch.distributed.destroy_process_group"):
    for path in sys.argv[1:-1]:
        runpy.run_path(path)
runpy.run_path(sys.argv[-1])
"""
# The threads that run gloo's collectives get the core only while the main thread waits.
END_AHEAD_OF_GLOO = """
import ctypes, os, pathlib, ringattn_nn, torch.distributed as dist
ringattn_nn.init_distributed(device="cpu")
ctypes.pythonapi.Py_IncRef(ctypes.py_object(dist.group.WORLD))
cores = sorted(os.sched_getaffinity(0))
for thread in pathlib.Path("/proc/self/task").iterdir():
    os.sched_setaffinity(int(thread.name), {cores[dist.get_rank() % len(cores)]})
    if "gloo_runloop" in (thread / "comm").read_text():
        os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
for _ in range(3):
    dist.broadcast_object_list(["done"])
dist.destroy_process_group()
"""
reads_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def hear_ctrl_c():
    """A shell's background job, as CI may be, inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextlib.contextmanager
def started(*words, folder=ROOT):
    environment = os.environ | {"PATH": SEARCH_PATH}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, cwd=folder, env=environment, text=True, preexec_fn=hear_ctrl_c, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def run(*words, folder=ROOT):
    with started(*words, folder=folder) as process:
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


@pytest.mark.sweep
def test_check_passes_under_mpirun():
    installed = shutil.which("ringattn-nn", path=Path(sys.executable).parent)
    out, err, status = run(*mpirun(), *([installed] if installed else COMMAND), *CHECK)
    assert status == 0, out + err
    assert "2 ranks" in out
    assert out.count("checks passed") == 1


@pytest.mark.parametrize(
    "launcher",
    [torchrun, pytest.param(lambda: [*mpirun(), *PYTHON], marks=pytest.mark.sweep)],
    ids=["torchrun", "mpirun"],
)
def test_the_examples_run(launcher, tmp_path):
    examples = [str(ROOT / "examples" / name) for name in ("ring.py", "ulysses.py", "hybrid.py")]
    script = tmp_path / "examples.py"
    script.write_text(RUN_IN_ONE_WORLD)
    out, err, status = run(*launcher(), str(script), *examples)
    assert status == 0, out + err
    assert out.count("the same result as on one device") == len(examples) > 0


@pytest.mark.sweep
@reads_proc
def test_a_job_that_ends_right_after_a_collective_does_not_abort(tmp_path):
    (script := tmp_path / "job.py").write_text(END_AHEAD_OF_GLOO)
    for _ in range(10):
        out, err, status = run(*torchrun(), str(script))
        assert status == 0, out + err


def test_ranks_run_the_parents_package_and_their_error_is_printed_once(tmp_path):
    (tmp_path / "ringattn_nn.py").write_text("raise SystemExit('the working folder was imported')")
    script = f"import sys; sys.path[0] = {str(ROOT)!r}; from ringattn_nn.cli import main; sys.exit(main())"
    out, err, status = run(*PYTHON, "-c", script, *CHECK, "--nproc", "2", "--comm", "ccl", folder=tmp_path)
    assert (out, status) == ("", 1)
    assert err.count("ringattn-nn: error: oneccl_bind_pt") == 1
    assert "Traceback" not in err


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def ends_soon(pid):
    deadline = time.monotonic() + SECONDS_TO_END
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(ranks.POLL_SECONDS)
    return not is_running(pid)


@contextlib.contextmanager
def killed_afterwards(*pids):
    """A test that fails leaves nothing behind either."""
    try:
        yield
    finally:
        for pid in filter(is_running, pids):
            os.kill(pid, signal.SIGKILL)


@reads_proc
@pytest.mark.parametrize(
    ("victim", "how", "status", "message"),
    [
        ("rank", signal.SIGKILL, 1, "rank 1 died of signal 9"),
        pytest.param("parent", signal.SIGINT, 130, "interrupted", marks=pytest.mark.sweep),
        pytest.param("parent", signal.SIGKILL, -signal.SIGKILL, "", marks=pytest.mark.sweep),
    ],
    ids=["a rank is killed", "Ctrl-C", "the parent is killed"],
)
def test_no_rank_outlives_the_job(victim, how, status, message):
    with started(*COMMAND, *CHECK, "--nproc", "2") as parent:
        assert parent.stdout.readline().startswith("ringattn_nn")  # the ranks have met
        first, second = sorted(map(int, Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()))
        with killed_afterwards(first, second):
            # Rank 0 stalls and rank 1 waits for it, so that neither would end by itself.
            os.kill(first, signal.SIGSTOP)
            os.kill(parent.pid if victim == "parent" else second, how)
            parent.wait(LIMIT_SECONDS)
            assert ends_soon(second)
            if parent.returncode == -signal.SIGKILL:  # nobody is left to wake it
                os.kill(first, signal.SIGCONT)
            assert ends_soon(first)
        out, err = parent.communicate(timeout=LIMIT_SECONDS)
    assert parent.returncode == status
    assert message in err
    assert "Traceback" not in err
    assert "checks passed" not in out
