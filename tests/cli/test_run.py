"""`ringattn-nn run`, against the same script in one process."""

import os
import runpy
import subprocess
import sys
from unittest import mock

import pytest

from ringattn_nn import cli
from tests.support.ranks import reserve_port

pytest.importorskip("trl")
from safetensors.torch import load_file

from tests.hf.models import relative_error
from tests.hf.trainers.runs import datasets, make_rows, save_model

RECIPE = """
model_name_or_path: {folder}/model
dataset_name: {folder}/data
optim: sgd
learning_rate: 0.05
max_steps: 2
bf16: false
report_to: none
disable_tqdm: true
"""
SCRIPT = """
import os, sys
os.environ["HF_HOME"] = sys.argv[1]
from huggingface_hub.constants import HF_HOME
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

class Own(Trainer):
    pass

assert HF_HOME == sys.argv[1] and sys.argv[2:] == ["--ring", "3"]
trainer = Own(AutoModelForCausalLM.from_pretrained(sys.argv[1] + "/model"), TrainingArguments(sys.argv[1]))
# In one write, since the ranks share the pipe.
os.write(1, f"{type(trainer).__name__} {trainer.sp_config.ring_size} {trainer.sp_config.ulysses_size};".encode())
"""


def recipe_for(folder):
    save_model(folder / "model")
    make_rows("SFT").to_json(folder / "data" / "train.jsonl")
    (folder / "recipe.yaml").write_text(RECIPE.format(folder=folder))
    return ["trl.scripts.sft", "--config", str(folder / "recipe.yaml"), "--output_dir"]


def in_this_process(words):
    """Returns the exit status, and the most tokens of a row that a layer took. The world outlives the script."""
    from transformers import Trainer
    from transformers.models.llama.modeling_llama import LlamaMLP

    with (
        mock.patch.dict(os.environ),
        mock.patch.multiple(sys, argv=words, path=list(sys.path)),
        mock.patch.object(datasets.config, "HF_HUB_OFFLINE", True),
        mock.patch.object(Trainer, "end", create=True),
        mock.patch.object(cli.ranks, "leave_world"),
        mock.patch.object(LlamaMLP, "__call__", autospec=True, side_effect=LlamaMLP.__call__) as calls,
    ):
        status = cli.main(words) if words[0] == "run" else runpy.run_module(words[0], run_name="__main__")
    return status, max((call.args[1].shape[1] for call in calls.call_args_list), default=0)


def assert_as_stock(recipe, folder):
    _, widest = in_this_process([*recipe, str(folder / "stock"), "--use_cpu"])
    start, stock, ours = (load_file(folder / name / "model.safetensors") for name in ("model", "stock", "ours"))
    assert max(relative_error(ours[name] - start[name], stock[name] - start[name]) for name in start) < 2e-3
    return widest


def test_trls_own_script_trains_the_model_that_one_process_does(ranks, tmp_path):
    recipe = recipe_for(tmp_path)
    words = ["run", "--ring", "2", "-m", *recipe, str(tmp_path / "ours"), "--per_device_train_batch_size", "4"]
    results = ranks.run(in_this_process, words)
    widest = assert_as_stock(recipe, tmp_path)
    assert all(status == 0 and width <= -(-widest // 2) for status, width in results)


OPTIONS = """
import sys
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

class Own(Trainer):
    def __init__(self, model, args):
        super().__init__(model, args)

for kind in (Trainer, Own):
    model, args = AutoModelForCausalLM.from_pretrained(sys.argv[1]), TrainingArguments(sys.argv[1])
    trainer = kind(model, args, chunked_loss=False, check_own_code=False)
    assert (trainer.sp_config.size, trainer.chunked_loss, trainer.check_own_code) == (2, False, False)
"""


def test_a_script_can_pass_the_options_that_errors_advise(pair, tmp_path):
    (script := tmp_path / "train.py").write_text(OPTIONS)
    assert pair.run(in_this_process, ["run", str(script), save_model(tmp_path / "model")]) == [(0, 0)] * 2


def test_a_script_that_makes_no_trainer_is_an_error(tmp_path, capsys):
    (script := tmp_path / "loop.py").write_text("raise SystemExit")
    assert in_this_process(["run", str(script)])[0] == 1
    assert "made no transformers Trainer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "give a script"), (["nowhere.py"], "no script"), (["--nproc", "2", "--ring", "3", "-m", "x"], "not divide")],
)
def test_bad_arguments(words, message, capsys):
    assert cli.main(["run", *words]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.sweep
@pytest.mark.parametrize("launcher", ["--nproc", "torchrun", "accelerate launch", "srun"])
def test_under_each_launcher(tmp_path, launcher):
    if launcher == "srun" and "MPICH_DIR" not in os.environ:
        pytest.skip("run `make launchers`")
    recipe, port = recipe_for(tmp_path), reserve_port()
    (tmp_path / "launch.yaml").write_text(
        "distributed_type: FSDP\nnum_processes: 2\nfsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: true,"
        " fsdp_cpu_ram_efficient_loading: false, fsdp_state_dict_type: FULL_STATE_DICT}\n"
        "parallelism_config: {parallelism_config_cp_size: 2}\n"
    )
    accelerate = ["accelerate.commands.launch", f"--config_file={tmp_path}/launch.yaml", f"--main_process_port={port}"]
    start = {
        "--nproc": ["ringattn_nn", "run", "--nproc", "2"],
        "torchrun": [
            "torch.distributed.run",
            "--nproc-per-node=2",
            f"--master-port={port}",
            "-m",
            "ringattn_nn",
            "run",
        ],
        "accelerate launch": [*accelerate, "-m", "ringattn_nn", "run"],
        "srun": ["ringattn_nn", "run"],
    }[launcher]
    slurm = ["srun", "--nodes=2", "--ntasks=2"] if launcher == "srun" else []
    command = [*slurm, sys.executable, "-m", *start, "-m", *recipe, tmp_path / "ours"]
    subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True, timeout=280)
    assert_as_stock(recipe, tmp_path)


@pytest.mark.sweep
def test_a_script_keeps_its_arguments_and_sets_up_transformers_itself(tmp_path):
    save_model(tmp_path / "model")
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "ringattn_nn", "run", "--nproc=2", "--ulysses=2", script, tmp_path, "--ring", "3"]
    assert subprocess.run(command, check=True, timeout=280, capture_output=True, text=True).stdout.count("Own 1 2") == 2
