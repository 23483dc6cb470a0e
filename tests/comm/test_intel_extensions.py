import sys

import pytest
import torch

from ringattn_nn.comm import LaunchError, intel_extensions, startup
from ringattn_nn.comm.intel_extensions import IPEX, ONECCL_BINDINGS
from ringattn_nn.comm.launchers import Launch


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package with that version and source first on the path."""

    def install(extension, version, source=""):
        metadata = tmp_path / f"{extension.distribution.replace('-', '_')}-{version}.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {extension.distribution}\nVersion: {version}\n")
        (tmp_path / f"{extension.module}.py").write_text(source)
        monkeypatch.setitem(sys.modules, extension.module, None)  # so that the import is undone afterwards
        del sys.modules[extension.module]
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(
    ("torch_version", "remedy"), [("2.7.1", r"install intel-extension-for-pytorch==2\.7"), ("2.13.0+xpu", "ended")]
)
def test_a_mismatch_is_a_message_and_imports_nothing(install, monkeypatch, torch_version, remedy):
    monkeypatch.setattr(torch, "__version__", torch_version)
    install(IPEX, "2.8.10+xpu", "raise SystemExit(127)")
    with pytest.raises(LaunchError, match=f"2.8.10.xpu does not fit torch .*{remedy}"):
        IPEX.load()


def test_an_exit_at_import_becomes_an_error(install, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.8.0")
    install(IPEX, "2.8.0", "raise SystemExit(127)")
    with pytest.raises(LaunchError, match="does not import: SystemExit"):
        IPEX.load()


@pytest.mark.parametrize("device", ["cpu", "xpu"])
def test_ccl_loads_ipex_only_for_a_gpu(install, monkeypatch, device):
    monkeypatch.setattr(torch, "__version__", "2.5.1+cxx11.abi")
    install(IPEX, "2.5.10+xpu")
    install(ONECCL_BINDINGS, "2.5.0+xpu")
    intel_extensions.load_ccl(torch.device(device))
    assert ONECCL_BINDINGS.module in sys.modules
    assert (IPEX.module in sys.modules) == (device == "xpu")


@pytest.mark.parametrize(
    ("torch_version", "ipex_version", "sees_gpu", "needed"),
    [
        ("2.5.1", "2.5.10+xpu", False, True),
        ("2.8.0", "2.8.10+xpu", True, False),
        ("2.8.0", "2.8.0", False, False),
        ("2.10.0", "2.8.10+xpu", False, False),
    ],
)
def test_ipex_is_needed_only_by_an_old_torch_that_sees_no_gpu(
    install, monkeypatch, torch_version, ipex_version, sees_gpu, needed
):
    monkeypatch.setattr(torch, "__version__", torch_version)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: sees_gpu)
    install(IPEX, ipex_version)
    assert intel_extensions.torch_needs_ipex() == needed


@pytest.mark.parametrize(("has_xccl", "backend"), [(True, "xccl"), (False, "ccl")])
def test_an_intel_gpu_takes_xccl_where_torch_has_it(monkeypatch, has_xccl, backend):
    monkeypatch.setattr(torch.distributed, "is_xccl_available", lambda: has_xccl, raising=False)
    assert startup._default_backend(torch.device("xpu"), Launch("PALS", 0, 2, 0, 2)) == backend
