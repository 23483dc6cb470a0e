"""Choosing and loading "xmx", and the device code that it ships."""

import shutil
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import ringattn_nn as ra
from ringattn_nn.backends import xmx
from ringattn_nn.backends.library import built_file

GPU, CPU = torch.device("xpu:1"), torch.device("cpu")
LIBRARY = built_file("libringattn_xmx.so")
needs_library = pytest.mark.skipif(LIBRARY is None, reason='"xmx" was not built')

SPIRV_MAGIC, SPIRV_HEADER_BYTES = struct.pack("<I", 0x07230203), 20
OP_TYPE_FLOAT, OP_FUNCTION, OP_FUNCTION_END = 22, 54, 56


@pytest.fixture
def gpu(monkeypatch):
    """An XPU build of torch whose library only records its calls. GPU 1 has the matrix shape, GPU 0 does not."""
    fake = SimpleNamespace(calls=[], opened=[], queue_of={0: 100, 1: 101})
    library = SimpleNamespace(
        ra_xmx_check_device=lambda queue, dtype: fake.calls.append("check") or queue == 100,
        ra_xmx_wait=lambda queue: fake.calls.append("wait"),
        ra_forward=lambda args: fake.calls.append(args.block.stream),
        ra_last_error=lambda: b"Arc A770 has no matrix unit for 8 x 16 x 16 products",
    )
    monkeypatch.setattr(torch.version, "xpu", "20250302", raising=False)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "current_stream", lambda on: SimpleNamespace(sycl_queue=fake.queue_of[on.index]))
    monkeypatch.setattr(xmx, "_compiler_version", lambda: "20250302")
    monkeypatch.setattr(xmx, "library_path", lambda name, backend: name)
    monkeypatch.setattr(xmx, "open_library", lambda path: fake.opened.append(path) or library)
    return fake


@pytest.mark.parametrize(
    ("compiler", "runtime", "fits"),
    [
        ("20250302", "20250301", True),
        ("20250100", "20250302", True),
        ("20250302", "20250201", False),
        ("20250302", "20260000", False),
        ("20260000", "20250302", False),
    ],
)
def test_a_runtime_serves_earlier_libraries_of_its_year(compiler, runtime, fits):
    assert (xmx.runtime_mismatch(compiler, runtime) is None) == fits


def test_another_runtime_is_found_before_loading(gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "xpu", "20250101")
    reason = xmx.XmxBackend().why_unavailable()
    assert all(part in reason for part in ("oneAPI 2025.3", "2025.1/oneapi-vars.sh", "pip install"))
    assert not gpu.opened


def test_a_torch_that_hides_its_runtime_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "xpu", None)
    assert "2.8 or newer" in xmx.XmxBackend().why_unavailable()
    assert not gpu.opened


def test_each_gpu_is_asked_once_for_its_matrix_shape(gpu):
    backend = xmx.XmxBackend()
    for _ in range(2):
        assert backend.why_unsuited(GPU, torch.bfloat16, 128) is None
        assert "no matrix unit" in backend.why_unsuited(torch.device("xpu:0"), torch.bfloat16, 128)
    assert gpu.calls == ["check", "check"]


def test_a_gpu_launch_takes_the_current_queue_and_does_not_wait(gpu):
    backend = xmx.XmxBackend()
    q = SimpleNamespace(device=GPU, dtype=torch.float16)
    for gpu.queue_of[1] in (101, 202):
        args = xmx.abi.ForwardArgs(xmx.abi.Block(stream=backend.place(q)[0]))
        backend.check(backend.library.ra_forward(args), args)
    assert gpu.calls == ["check", 101, 202]


@pytest.mark.parametrize(
    ("device", "dtype", "head_dim", "reason"),
    [
        (GPU, torch.float32, 64, "bfloat16 and float16"),
        (GPU, torch.bfloat16, 264, "up to 256"),
        (torch.device("cuda"), torch.bfloat16, 64, "not cuda"),
        (CPU, torch.float16, 64, "amx_fp16"),
    ],
)
def test_unsuited_tensors_get_a_reason_without_loading(gpu, monkeypatch, device, dtype, head_dim, reason):
    monkeypatch.setattr(xmx, "_cpu_flags", lambda: {"amx_bf16"})
    assert reason in xmx.XmxBackend().why_unsuited(device, dtype, head_dim)
    assert not gpu.opened


def test_naming_it_on_a_cpu_without_amx_is_an_error(monkeypatch):
    monkeypatch.setattr(xmx, "_cpu_flags", set)
    q = torch.zeros(1, 4, 1, 64, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="no AMX"):
        ra.attention(q, q, q, backend="xmx")


def test_amx_is_refused_once_sycl_cpu_has_started():
    """In a process of its own, so that it does not itself keep "xmx" from the tests that follow."""
    script = """if True:
        import torch
        from ringattn_nn.backends import BACKENDS, xmx
        xmx._cpu_flags = lambda: {"amx_bf16"}
        assert BACKENDS["xmx"].why_unsuited(torch.device("cpu"), torch.bfloat16, 64) is None
        if BACKENDS["sycl-cpu"].why_unavailable() is None:
            print(BACKENDS["xmx"].why_unsuited(torch.device("cpu"), torch.bfloat16, 64))
    """
    reason = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, text=True).stdout
    if not reason:
        pytest.skip('"sycl-cpu" cannot run here')
    assert "another process" in reason


def spirv_modules():
    """Each SPIR-V module of the library, with the widths of its floating-point types."""
    for module in (SPIRV_MAGIC + rest for rest in LIBRARY.read_bytes().split(SPIRV_MAGIC)[1:]):
        end, previous, widths = SPIRV_HEADER_BYTES, None, set()
        while True:
            opcode, words = struct.unpack_from("<HH", module.ljust(end + 4), end)
            if not words or (previous == OP_FUNCTION_END and opcode != OP_FUNCTION):
                break
            if opcode == OP_TYPE_FLOAT:
                widths.add(module[end + 8])
            end, previous = end + 4 * words, opcode
        yield module[:end], widths


@needs_library
def test_device_code_has_no_fp64():
    assert set().union(*(widths for _, widths in spirv_modules())) == {16, 32}


@needs_library
def test_the_build_records_its_compiler():
    assert xmx._release(xmx._compiler_version()) >= (2025, 0)


@needs_library
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("device", ["pvc", "bmg"])
def test_gpu_code_uses_the_matrix_unit_and_stays_in_registers(device, tmp_path):
    """Private memory would also show that a matrix was left in an array, which the GPU's compiler gets wrong."""
    if not shutil.which("ocloc") or subprocess.run(["ocloc", "ids", device], capture_output=True).returncode:
        pytest.skip(f"no ocloc that knows {device}")
    modules = {module for module, _ in spirv_modules() if b"num-thread-per-eu 4" in module}
    assert len(modules) >= 24  # 3 kernels, 2 dtypes, 2 tile shapes, 2 kinds of scores
    for module in modules:
        (tmp_path / "kernel.spv").write_bytes(module)
        command = f"ocloc compile -spirv_input -file kernel.spv -device {device} -output_no_suffix -output kernel"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
        report = b" ".join((tmp_path / "kernel.bin").read_bytes().split())
        assert b"has_dpas: true" in report and b"grf_count: 256" in report
        assert b"spill_size" not in report and b"private_size" not in report
