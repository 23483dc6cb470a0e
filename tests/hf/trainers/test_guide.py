"""The Python examples of docs/finetuning.md, and the loops in examples/ that it names, on four ranks."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.hf.models import relative_error

ROOT = Path(__file__).parents[3]
GUIDE = (ROOT / "docs" / "finetuning.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"^```python\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)
LOOPS = {"accelerate": "accelerate_loop.py", "lightning": "lightning_loop.py"}


def run_example(source, folder):
    """Returns the trained weights, and the shape and samples that the example has made."""
    AcceleratorState._reset_state(True), GradientState._reset_state()  # as in a new process
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ):
        patch.chdir(folder)
        exec(source, names := {})
    weights = (weight.detach() for weight in names["model"].parameters())
    whole = parameters_to_vector(part.full_tensor() if hasattr(part, "full_tensor") else part for part in weights)
    return whole.cpu(), names["shape"].to_diff_dict(), names.get("samples")


@pytest.mark.parametrize("source", EXAMPLES, ids=lambda _: "")
def test_an_example_leaves_all_ranks_with_one_model(ranks, tmp_path, source):
    first, *others = (weights for weights, *_ in ranks.run(run_example, source, tmp_path))
    assert first.isfinite().all() and all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("library", LOOPS)
def test_a_loop_takes_the_steps_of_one_process(ranks, tmp_path, library):
    """Two groups and two micro-batches make four samples a step, and the rate halves once a step."""
    pytest.importorskip(library)
    results = ranks.run(run_example, (ROOT / "examples" / LOOPS[library]).read_text(), tmp_path)
    _, shape, samples = results[0]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig.from_dict(shape))
    start = parameters_to_vector(model.parameters()).detach()
    for step, batch in enumerate(DataLoader(samples, 4)):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * 0.5**step)
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    update = parameters_to_vector(model.parameters()).detach() - start
    assert all(relative_error(weights - start, update) < 1e-4 for weights, *_ in results)
