"""What pyproject.toml asks of an environment. `make install-routes` puts the first question to pip itself."""

import re
from pathlib import Path

import pytest
from packaging.licenses import canonicalize_license_expression
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]
PINNED_BY_SOME_TORCH = ("triton", "nvidia", "intel-cmplr", "intel-sycl", "intel-opencl", "impi-rt", "tbb", "tcmlib")


@pytest.fixture
def extras():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    return {name: list(map(Requirement, lines)) for name, lines in project["optional-dependencies"].items()}


def test_no_extra_bounds_torch_or_what_a_torch_pins(extras):
    bounded = {need.name for extra in extras.values() for need in extra if need.specifier}
    assert "transformers" in bounded
    assert not [name for name in bounded if name == "torch" or name.startswith(PINNED_BY_SOME_TORCH)]


def test_every_library_that_a_wheel_copies_has_its_notice():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "Apache-2.0 WITH LLVM-exception AND LicenseRef-Intel" in canonicalize_license_expression(project["license"])
    notices = "".join((ROOT / name).read_text() for name in project["license-files"])
    copied = re.search(r"foreach\(name (libsycl.*?)\)", (ROOT / "cmake/Libraries.cmake").read_text(), re.DOTALL)[1]
    names = [name for name in re.findall(r"\S+\.\S+", copied) if not name.endswith(".spv")]
    assert "LICENSE.TXT" in names and [name for name in names if name not in notices] == []


def test_the_floors_are_the_versions_that_are_tested(extras):
    pins = (line.split("==") for line in (ROOT / ".ci/oldest.txt").read_text().splitlines() if "==" in line)
    floors = {
        need.name: need.specifier
        for name in ("hf", "trl", "liger", "diffusers")
        for need in extras[name]
        if need.specifier
    }
    assert floors == {name: SpecifierSet(f">={version}") for name, version in pins}
