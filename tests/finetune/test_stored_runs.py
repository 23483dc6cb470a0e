"""Runs that earlier releases stopped at step 2 of 8 resume to the weights that those releases reached.

`stored/` holds what the releases wrote, with the model's path replaced and without the plots: version 1 is commit
a88539a, version 2 is commit 30530d8, and version 3 is the commit that added its folders. Never write these folders
again. A new version gets a new one.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.finetune.tiny import losses, run_command
from tests.support.sweeps import only

STORED = Path(__file__).parent / "stored"
COMMON = "--seq-len 16 --batch-size 2 --lr 0.01 --seed 3 --steps 8 --save-every 2 --device cpu --backend torch --resume"
RUNS = {
    "version-1": ("data-1", ""),
    "version-2": ("data-2", "--train-on assistant --eval-share 0.05 --schedule cosine"),
    "version-2-lora": ("data-2", "--lora 2"),
    "version-2-fsdp": ("data-2", "--fsdp"),
    "version-3": ("data-3", "--train-on assistant --eval-share 0.1 --schedule cosine"),
    "version-3-fsdp": ("data-3", "--fsdp"),
}


def copy_of(name, folder):
    settings = shutil.copytree(STORED / name, folder) / "finetune.json"
    settings.write_text(settings.read_text().replace("/path/to/my/model", str((STORED / "model").resolve())))
    return folder


def resume(pool, name, folder, data=None):
    usual_data, flags = RUNS[name]
    places = ["--model", STORED / "model", "--data", data or STORED / usual_data, "--output", folder]
    return pool.run(run_command, "finetune", *places, *COMMON.split(), *flags.split())[0]


@pytest.mark.parametrize("name", only(["version-1", "version-2", "version-2-fsdp", "version-3"], list(RUNS)))
def test_a_stored_run_resumes_to_the_weights_of_its_release(one_rank, pair, tmp_path, name):
    out = copy_of(name, tmp_path / "out")
    settings = (out / "finetune.json").read_text()
    assert "resuming from" in resume(pair if "fsdp" in name else one_rank, name, out)
    assert losses(out) == pytest.approx(losses(STORED / "resumed", f"{name}.csv"), abs=1e-4)
    [weights] = out.glob("*model.safetensors")
    expected = load_file(STORED / "resumed" / f"{name}.safetensors")
    torch.testing.assert_close(load_file(weights), expected, atol=2e-5, rtol=0)
    assert (out / "finetune.json").read_text() == settings
