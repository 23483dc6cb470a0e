"""Loading the CPU backends, and their threads. Most tests need a process in which no runtime has started."""

import os
from ctypes.util import find_library
from pathlib import Path

import pytest
import torch

import ringattn_nn as ra
from ringattn_nn.backends import BACKENDS, library, sycl_runtime
from ringattn_nn.backends.cpu import OpenMpBackend, SyclCpuBackend, usable_instruction_sets
from tests.backends.test_cpu_kernels import available
from tests.comm.jobs import results_of

several_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")


@pytest.fixture(params=["openmp", "sycl-cpu"])
def name(request):
    return available(BACKENDS[request.param]).name


@pytest.fixture
def sycl():
    return available(BACKENDS["sycl-cpu"])


def in_a_new_process(function, *args, **variables):
    return results_of([variables], function, *args)[0]


def test_what_is_built_and_installed_starts():
    """Other tests skip a backend that does not start, which would hide a broken build."""
    assert library.built_file("openmp.missing") or BACKENDS["openmp"].why_unavailable() is None
    installed = sycl_runtime.wheel_file("intel-opencl-rt", "libintelocl.so")
    if installed and library.built_file("libringattn_sycl_portable.so") and "ONEAPI_DEVICE_SELECTOR" not in os.environ:
        assert BACKENDS["sycl-cpu"].why_unavailable() is None


def test_the_best_build_is_the_default(monkeypatch):
    monkeypatch.delenv("RINGATTN_CPU_ISA", raising=False)
    assert available(OpenMpBackend()).describe().startswith(usable_instruction_sets()[-1])
    monkeypatch.setenv("RINGATTN_CPU_ISA", "portable")
    assert available(OpenMpBackend()).describe().startswith("portable")


@pytest.mark.parametrize("asked", ["avx512", "sse"])
def test_a_build_that_cannot_run_is_refused(monkeypatch, asked):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setenv("RINGATTN_CPU_ISA", asked)
    assert OpenMpBackend().why_unavailable() == f"RINGATTN_CPU_ISA is '{asked}'; this processor runs portable, avx2"


def test_other_processors_get_the_portable_build(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "SVE256")
    assert usable_instruction_sets() == ("portable",)


def test_the_build_says_why_it_left_a_back_end_out(monkeypatch, tmp_path):
    note = tmp_path / "sycl-cpu.missing"
    note.write_text("RINGATTN_SYCL was off\n")
    monkeypatch.setattr(library, "built_file", lambda name: note if name == note.name else None)
    assert SyclCpuBackend().why_unavailable() == "it was not built: RINGATTN_SYCL was off"


def why_sycl_is_unavailable():
    return BACKENDS["sycl-cpu"].why_unavailable()


def test_another_opencl_driver_for_the_cpu_is_passed_over(sycl):
    pocl = find_library("pocl") or pytest.skip("it needs PoCL")
    assert in_a_new_process(why_sycl_is_unavailable, OCL_ICD_FILENAMES=pocl) is None


def attend_on_the_default():
    ones = torch.ones(1, 4, 1, 8)
    return BACKENDS["sycl-cpu"].why_unavailable(), ra.attention(ones, ones, ones).mean().item()


def attend_without_the_wheels():
    sycl_runtime.wheel_file = lambda distribution, name: None
    return attend_on_the_default()


def test_a_missing_runtime_names_the_extra(sycl):
    reason, mean = in_a_new_process(attend_without_the_wheels)
    if reason is None:
        pytest.skip("this machine has Intel's runtime outside the wheels")
    assert "pip install 'ringattn_nn[sycl]'" in reason
    assert mean == 1


def attend_on_an_xpu_build_of_torch():
    torch.version.xpu = "20260000"
    return *attend_on_the_default(), "libsycl" in Path("/proc/self/maps").read_text()


def test_no_second_runtime_is_loaded_beside_an_xpu_torchs(sycl):
    reason, mean, has_a_runtime = in_a_new_process(attend_on_an_xpu_build_of_torch)
    if reason is None:
        pytest.skip("this machine has Intel's runtime outside the wheels")
    assert "this XPU torch has loaded its own" in reason
    assert (mean, has_a_runtime) == (1, False)


def test_a_selector_that_hides_the_cpu_is_named(sycl):
    reason, mean = in_a_new_process(attend_on_the_default, ONEAPI_DEVICE_SELECTOR="level_zero:gpu")
    assert "ONEAPI_DEVICE_SELECTOR=level_zero:gpu" in reason
    assert mean == 1


def threads():
    return [int(task.name) for task in Path("/proc/self/task").iterdir()]


def state_of_the_process():
    caught = int(Path("/proc/self/status").read_text().split("SigCgt:")[1].split()[0], 16)
    return dict(os.environ), os.sched_getaffinity(0), caught % 2**31  # the C library keeps the next signals


def start_sycl():
    before = state_of_the_process()
    torch.set_num_threads(2)
    ra.attention(*torch.ones(3, 1, 512, 4, 64), backend="sycl-cpu")
    return before == state_of_the_process(), {len(os.sched_getaffinity(t)) for t in threads()}


@pytest.mark.parametrize("variables", [{}, {"OCL_ICD_FILENAMES": "libanother_driver.so"}])
def test_starting_sycl_changes_no_variable_or_signal_handler_and_pins_no_thread(sycl, variables):
    assert in_a_new_process(start_sycl, **variables) == (True, {len(os.sched_getaffinity(0))})


def nanoseconds_run():
    return {thread: int(Path(f"/proc/self/task/{thread}/schedstat").read_text().split()[0]) for thread in threads()}


def busy_threads(name, counts):
    """How many threads did a good part of one call, for each of torch's settings in turn."""
    q, k = torch.ones(1, 4096, 4, 64), torch.ones(1, 4096, 1, 64)
    assert BACKENDS[name].why_unavailable() is None
    busy = []
    for count in counts:
        torch.set_num_threads(count)
        ra.attention(q, k, k, backend=name)  # the line above may start a pool of torch's, which spins at first
        before = nanoseconds_run()
        ra.attention(q, k, k, backend=name)
        spent = [now - before.get(thread, 0) for thread, now in nanoseconds_run().items()]
        busy.append(sum(seconds > sum(spent) / 8 for seconds in spent))
    return busy


@several_cores
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the system does not time threads")
def test_threads_follow_torch(name):
    assert in_a_new_process(busy_threads, name, [1, 2, 1]) == [1, 2, 1]


def attend_in_loader_workers(name):
    def attend(sample):
        return ra.attention(sample, sample, sample, backend=name)

    samples = list(torch.randn(4, 1, 100, 2, 8))
    torch.set_num_threads(2)
    expected = [attend(sample) for sample in samples]
    loader = torch.utils.data.DataLoader(
        samples,
        batch_size=None,
        collate_fn=attend,
        num_workers=2,
        multiprocessing_context="fork",
        worker_init_fn=lambda worker: torch.set_num_threads(1 + worker),
        timeout=30,
    )
    return all(torch.allclose(found, wanted) for found, wanted in zip(loader, expected, strict=True))


def test_forked_loader_workers_can_attend(name):
    assert in_a_new_process(attend_in_loader_workers, name)


def threads_started_by_openmp():
    torch.set_num_threads(2)
    ones = torch.ones(1, 512, 4, 64)
    running = len(threads())
    ra.attention(ones, ones, ones, backend="openmp")
    return len(threads()) - running


def test_openmp_shares_torchs_threads():
    available(BACKENDS["openmp"])
    assert in_a_new_process(threads_started_by_openmp) == 0
