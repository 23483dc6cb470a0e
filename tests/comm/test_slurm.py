"""Ranks started by a real Slurm, with nodes gpu07 and gpu08, and by MPICH inside it. `make launchers` runs these."""

import os
import pty
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.sweep, pytest.mark.skipif("MPICH_DIR" not in os.environ, reason="run `make launchers`")]

ROOT = Path(__file__).parents[2]
PROGRAM = """
import os, socket, torch, torch.distributed as dist, ringattn_nn as ra
ra.init_distributed(device="cpu", timeout=120)
size = torch.ones(1, dtype=torch.int64)
dist.all_reduce(size)
place = dist.get_rank(), size.item(), socket.gethostname(), *map(os.getenv, ("LOCAL_WORLD_SIZE", "MASTER_ADDR"))
os.write(1, "joined {} of {} on {} with {} at {};".format(*place).encode())
dist.barrier()
"""


@pytest.fixture
def rank(tmp_path):
    """The command of one rank."""
    (tmp_path / "rank.py").write_text(PROGRAM)
    return shlex.join([sys.executable, str(tmp_path / "rank.py")])


def places(output):
    return sorted(re.findall(r"joined (.*?);", output))


def places_under(command):
    result = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return places(result.stdout)


def places_in_a_terminal(command, typed=""):
    ours, theirs = pty.openpty()
    with subprocess.Popen(shlex.split(command), stdin=theirs, stdout=theirs, stderr=theirs) as job:
        os.close(theirs)
        output = b""
        with pytest.raises(OSError, match="Input/output"):  # how a terminal ends
            while chunk := os.read(ours, 4096):
                output += chunk
                if typed and b"# " in output:  # root's prompt
                    os.write(ours, f"{typed}; exit\n".encode())
                    typed = ""
    os.close(ours)
    assert job.returncode == 0, output
    return places(output.decode())


@pytest.mark.parametrize("options", ["", "--mpi=cray_shasta"])
def test_ranks_know_how_many_share_their_node(rank, options):
    expected = ["0 of 3 on gpu07 with 2 at gpu07", "1 of 3 on gpu07 with 2 at gpu07", "2 of 3 on gpu08 with 1 at gpu07"]
    assert places_under(f"srun -N2 -n3 {options} {rank}") == expected


@pytest.mark.parametrize(
    "launcher",
    ["srun -n2 -m arbitrary -w gpu08,gpu07", "$MPICH_DIR/bin/mpiexec -hosts gpu08,gpu07 -n 2 -ppn 1"],
    ids=["srun", "MPICH"],
)
def test_the_meeting_host_is_rank_0s_in_any_order_of_hosts(rank, launcher):
    first, second = (place.split() for place in places_under(f"salloc -N2 -n2 {launcher} {rank}"))
    assert {first[4], second[4]} == {"gpu07", "gpu08"} and first[2] == "2"
    assert first[-1] == second[-1] == first[4]


def test_a_command_typed_in_an_interactive_step_runs_alone_and_can_start_ranks(rank):
    found = places_in_a_terminal("srun -N2 -n2 --pty bash --norc", f"{rank}; srun --overlap {rank}")
    assert found == ["0 of 1 on gpu07 with None at None", *(f"{n} of 2 on gpu0{7 + n} with 1 at gpu07" for n in (0, 1))]


def test_ranks_that_srun_gives_a_terminal_still_meet(rank):
    assert places_in_a_terminal(f"srun -N2 -n2 --pty {rank}") == ["0 of 2 on gpu07 with 1 at gpu07"]


def test_the_manuals_job_script(tmp_path):
    script = re.search(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)[1]
    (tmp_path / "job.sh").write_text(re.sub(r"#SBATCH --gpus.*\n", "", script))
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    smaller = ["--ntasks-per-node=1", "--cpus-per-task=1"]
    subprocess.run(["sbatch", "--wait", "--output=log", *smaller, "job.sh"], cwd=tmp_path, check=False)
    log = (tmp_path / "log").read_text()
    assert "2 hosts" in log and "checks passed" in log and len(places(log)) == 2, log
