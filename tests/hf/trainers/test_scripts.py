"""The scripts in examples/trl, against what they are without their two marked lines."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.hf.models import relative_error
from tests.hf.trainers.runs import datasets, make_rows, save_model
from tests.support.ranks import reserve_port
from tests.support.sweeps import only

SCRIPTS = Path(__file__).parents[3] / "examples" / "trl"
ARGUMENTS = "--use_cpu --bf16 false --optim sgd --learning_rate 0.05 --max_steps 2 --report_to none --disable_tqdm true"
OWN_ARGUMENTS = {"SFT": "--packing --max_length 32", "DPO": "", "GRPO": "--max_completion_length 16"}


def as_stock(source):
    assert len(re.findall(r"# (new|changed)$", source, re.MULTILINE)) == 2
    source = re.sub(r".*# new\n", "", source)
    return re.sub(r"hf\.sequence_parallel\((\w+)\).*# changed", r"\1(**options)", source)


def run_script(source, arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["script", *arguments])
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        exec(source, {})


def prepare(kind, folder):
    (folder / "data").mkdir()
    make_rows(kind).to_json(folder / "data" / "train.jsonl")
    paths = ["--model_name_or_path", save_model(folder / "model"), "--dataset_name", str(folder / "data")]
    return SCRIPTS / f"{kind.lower()}.py", [*paths, *ARGUMENTS.split(), *OWN_ARGUMENTS[kind].split(), "--output_dir"]


def assert_as_stock(script, arguments, folder):
    run_script(as_stock(script.read_text()), [*arguments, str(folder / "stock")])
    start, stock, ours = (load_file(folder / name / "model.safetensors") for name in ("model", "stock", "ours"))
    for name in ("lm_head.weight", "model.layers.0.self_attn.k_proj.weight"):
        assert relative_error(ours[name] - start[name], stock[name] - start[name]) < 1e-3


@pytest.mark.parametrize("kind", only(["SFT"], OWN_ARGUMENTS))  # test_trl.py has each trainer
def test_a_script_trains_the_model_that_stock_trl_does(ranks, tmp_path, kind):
    script, arguments = prepare(kind, tmp_path)
    ranks.run(run_script, script.read_text(), [*arguments, str(tmp_path / "ours")])
    assert_as_stock(script, arguments, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", OWN_ARGUMENTS)
def test_under_torchrun(tmp_path, kind):
    script, arguments = prepare(kind, tmp_path)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={reserve_port()}"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([*launcher, script, *arguments, tmp_path / "ours"], env=offline, check=True, timeout=280)
    assert_as_stock(script, arguments, tmp_path)
