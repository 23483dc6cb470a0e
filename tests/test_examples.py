"""The scripts in examples/ are run by the tests of their areas. This sees that none is left out."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(path.relative_to(ROOT / "examples").as_posix() for path in (ROOT / "examples").rglob("*.py"))
TESTS = [text.lower() for path in (ROOT / "tests").rglob("*.py") if "examples" in (text := path.read_text())]


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_example_is_described_listed_and_named_by_a_test(script):
    assert ast.get_docstring(ast.parse((ROOT / "examples" / script).read_text()))
    assert f"]({script})" in (ROOT / "examples" / "README.md").read_text()
    assert any(re.search(rf'["/]{Path(script).stem}[".]', text) for text in TESTS)
