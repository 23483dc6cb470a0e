"""The Python examples of docs/finetuning.md, on four ranks."""

import math
import os
import re
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[2] / "docs" / "finetuning.md"
EXAMPLES = re.findall(r"^```python\n(.*?)^```", GUIDE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_example(source, folder):
    """Returns the sum of the trained weights."""
    names, start = {}, Path.cwd()
    os.chdir(folder)
    try:
        exec(source, names)
    finally:
        os.chdir(start)
    weights = (weight.detach() for weight in names["model"].parameters())
    return sum(float((weight.full_tensor() if hasattr(weight, "full_tensor") else weight).sum()) for weight in weights)


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_an_example_leaves_all_ranks_with_one_model(ranks, tmp_path, number):
    [total] = set(ranks.run(run_example, EXAMPLES[number], tmp_path))
    assert math.isfinite(total)
