import os
import socket
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from ringattn_nn.comm import LaunchError, init_distributed, launchers, startup
from ringattn_nn.comm.launchers import LOOPBACK, Launch, detect_launch, meeting_point, slurm_hosts
from tests.comm.jobs import results_of, torchrun_variables
from tests.support.ranks import reserve_port

# Rank, size, local rank and local size, by launcher.
VARIABLES = {
    "torchrun": "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE",
    "Open MPI": "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE",
    "PALS": "PALS_RANKID WORLD_SIZE PALS_LOCAL_RANKID PALS_LOCAL_SIZE",
    "Intel MPI or MPICH": "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    "Slurm": "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID",
}
BATCH_SHELL = {"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "SLURM_JOB_ID": "77", "SLURM_JOB_NODELIST": "gpu[03-04]"}


def started_by(launcher, *place):
    return dict(zip(VARIABLES[launcher].split(), map(str, place or (5, 8, 1, 4)), strict=False))


def where(environment):
    return meeting_point(detect_launch(environment), environment)


@pytest.fixture(autouse=True)
def no_mpi4py(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)


@pytest.mark.parametrize("launcher", VARIABLES)
def test_each_launcher_is_read_inside_a_slurm_job_too(launcher):
    assert detect_launch(started_by(launcher))[:4] == (launcher, 5, 8, 1)
    assert detect_launch(started_by("Slurm", 1, 2, 0) | started_by(launcher))[:4] == (launcher, 5, 8, 1)


def test_slurms_imitation_of_pals_is_slurm():
    step = {"SLURM_STEP_ID": "2", "SLURM_STEP_NODELIST": "nid[003-004]", "SLURM_JOB_NODELIST": "nid[001-004]"}
    environment = BATCH_SHELL | step | started_by("Slurm") | {"PALS_RANKID": "5", "PMI_SIZE": "8", "PALS_APID": "77.2"}
    assert detect_launch(environment).launcher == "Slurm" and where(environment)[0] == "nid003"
    assert detect_launch(environment | {"PALS_APID": "0f3a"}).launcher == "PALS"


def test_a_batch_scripts_shell_is_not_a_rank():
    assert detect_launch(BATCH_SHELL) is None


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"RANK": "0"}, "WORLD_SIZE is not: set it"),
        ({"PALS_RANKID": "3"}, "WORLD_SIZE is not: set it"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2, which must be below"),
        ({"RANK": "-1", "WORLD_SIZE": "2"}, "RANK must be a whole number"),
        (started_by("Open MPI"), "set MASTER_ADDR"),
        (started_by("torchrun") | BATCH_SHELL, "set MASTER_ADDR"),
        (started_by("torchrun") | {"MASTER_PORT": "70000"}, "MASTER_PORT must be from 1"),
    ],
)
def test_what_cannot_be_told_names_the_variable(environment, message):
    with pytest.raises(LaunchError, match=message):
        where(environment)


def test_the_first_host_comes_from_the_user_or_the_scheduler(tmp_path):
    (tmp_path / "nodes").write_text("x4001.hsn\nx4002.hsn\n")
    pbs = started_by("PALS") | {"PBS_NODEFILE": str(tmp_path / "nodes")}
    assert where(pbs)[0] == "x4001.hsn"
    assert where(pbs | {"MASTER_ADDR": "login", "MASTER_PORT": "1234"}) == ("login", 1234, None)
    assert where(BATCH_SHELL | started_by("Slurm") | {"SLURM_STEP_NODELIST": "gpu04"})[0] == "gpu04"
    assert where(BATCH_SHELL | started_by("Open MPI"))[0] == "gpu03"
    assert where(started_by("Open MPI", 1, 2, 1, 2))[0] == LOOPBACK


def test_mpi4py_gives_the_size_and_the_first_host(monkeypatch):
    world = SimpleNamespace(Get_size=lambda: 24, bcast=lambda host, root: f"host of rank {root}")
    monkeypatch.setattr(launchers, "_mpi_world", lambda: world)
    assert detect_launch({"PALS_RANKID": "13"}).size == 24
    assert where({"PALS_RANKID": "13"})[0] == "host of rank 0"


@pytest.mark.parametrize(
    ("pattern", "hosts"),
    [
        ("gpu7", "gpu7"),
        ("gpu[08-10,12],cpu3", "gpu08 gpu09 gpu10 gpu12 cpu3"),
        ("r[1,3]n[004-005]-ib", "r1n004-ib r1n005-ib r3n004-ib r3n005-ib"),
    ],
)
def test_slurm_host_lists(pattern, hosts):
    assert slurm_hosts(pattern) == hosts.split()


def test_slurm_tells_how_many_ranks_share_each_node():
    step = started_by("Slurm", 5, 26, 1) | {"SLURM_STEP_TASKS_PER_NODE": "8(x3),2", "SLURM_STEP_NUM_NODES": "4"}
    assert [detect_launch(step | {"SLURM_NODEID": str(node)}).local_size for node in range(4)] == [8, 8, 8, 2]


def join_from_the_second_host_first():
    socket.gethostname = lambda: ["localhost", LOOPBACK][int(os.environ["PMI_RANK"])]
    return join_and_sum()[0], os.environ["MASTER_ADDR"]


def test_rank_0_need_not_be_on_the_schedulers_first_host(tmp_path):
    (tmp_path / "nodes").write_text(f"{LOOPBACK}\nlocalhost\n")
    shared = {"MASTER_PORT": str(reserve_port()), "PBS_NODEFILE": str(tmp_path / "nodes")}
    variables = [shared | started_by("Intel MPI or MPICH", rank, 2, 0, 1) for rank in range(2)]
    assert results_of(variables, join_from_the_second_host_first) == [(3, "localhost")] * 2


def test_the_port_is_the_jobs_own_and_the_same_on_all_its_hosts():
    job = BATCH_SHELL | started_by("Intel MPI or MPICH")
    assert where(job) == where(job | {"PMI_RANK": "0", "SLURM_STEP_ID": "2", "I_MPI_HYDRA_UUID": "other"})
    assert where(job) != where(job | {"SLURM_JOB_ID": "78"})


@pytest.fixture
def gpus(monkeypatch):
    module = SimpleNamespace(count=4, chosen=[], is_available=lambda: True)
    module.device_count, module.set_device = lambda: module.count, module.chosen.append
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    return module


def test_a_rank_takes_its_local_device_or_the_only_visible_one(gpus):
    launch = Launch("PALS", 15, 24, local_rank=3, local_size=12)
    assert startup._claim_device("xpu", launch) == torch.device("xpu:3")
    gpus.count = 1
    assert startup._claim_device("xpu", launch) == torch.device("xpu:0")
    assert gpus.chosen == [3, 0]


@pytest.mark.parametrize(("local_rank", "message"), [(None, "set LOCAL_RANK"), (4, "one rank per device")])
def test_a_rank_without_a_device_says_so(gpus, local_rank, message):
    with pytest.raises(LaunchError, match=message):
        startup._claim_device("cuda", Launch("PMI", 5, 8, local_rank, None))


def join_and_sum():
    device = init_distributed(device="cpu", timeout=30)
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    assert init_distributed() == device
    with pytest.raises(ValueError, match="already initialised"):
        init_distributed("nccl")
    dist.barrier()
    return total.item(), os.environ.get("RANK"), os.environ.get("LOCAL_RANK")


@pytest.mark.parametrize("launcher", VARIABLES)
def test_two_real_ranks_meet_with_each_launchers_variables(launcher):
    shared = {"MASTER_PORT": str(reserve_port()), "SLURM_STEP_NUM_NODES": "1"}
    variables = [shared | started_by(launcher, rank, 2, rank, 2) for rank in range(2)]
    assert results_of(variables, join_and_sum) == [(3, "0", "0"), (3, "1", "1")]


def test_the_port_of_a_job_is_taken_before_its_ranks_start():
    variables = torchrun_variables(2)
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind((LOOPBACK, int(variables[0]["MASTER_PORT"])))
    assert results_of(variables, join_and_sum) == [(3, "0", "0"), (3, "1", "1")]


def test_no_launcher_is_a_world_of_one():
    assert results_of([{}], join_and_sum) == [(1, None, None)]


def failure_of(options):
    with pytest.raises((LaunchError, ValueError)) as caught:
        init_distributed(**options)
    return str(caught.value)


def test_a_rank_that_nobody_joins_gives_up():
    (message,) = results_of(torchrun_variables(2)[:1], failure_of, {"device": "cpu", "timeout": 1})
    assert "rank 0 of 2 could not meet the others" in message


def test_a_port_in_use_names_the_variable():
    with socket.create_server((LOOPBACK, 0)) as taken:
        variables = torchrun_variables(2)[0] | {"MASTER_PORT": str(taken.getsockname()[1])}
        (message,) = results_of([variables], failure_of, {"device": "cpu", "timeout": 5})
    assert "MASTER_PORT to a free port" in message


def test_gloo_that_cannot_connect_names_the_variable():
    (message,) = results_of([{"GLOO_SOCKET_IFNAME": "nowhere0"}], failure_of, {"device": "cpu"})
    assert "Set GLOO_SOCKET_IFNAME" in message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "carrier-pigeon", "device": "cpu"}, "backend='carrier-pigeon' is not in this torch"),
        ({"backend": "ccl", "device": "cpu"}, "oneccl_bind_pt is not installed"),
        ({"device": "tpu"}, "device must be one of"),
    ],
)
def test_what_is_not_here_is_refused(options, message):
    assert message in results_of([{}], failure_of, options)[0]
