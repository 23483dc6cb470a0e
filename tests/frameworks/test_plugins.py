"""The plug-ins in examples/ on the real ms-swift and axolotl, against each without it. Run by `make frameworks`."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from tests.hf.models import relative_error
from tests.hf.trainers.runs import make_rows, save_model
from tests.support.ranks import reserve_port

pytestmark = pytest.mark.sweep
EXAMPLES = Path(__file__).parents[2] / "examples"
OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HF": "1", "AXOLOTL_DO_NOT_TRACK": "1", "ACCELERATE_USE_CPU": "true"}


def swift(folder, output, rows, sharded):
    options = {
        **{"model": folder / "model", "model_type": "llama", "template": "default", "check_model": "false"},
        **{"dataset": folder / "chats.jsonl", "output_dir": output, "add_version": "false", "report_to": "none"},
        **{"tuner_type": "full", "torch_dtype": "float32", "bf16": "false", "fp16": "false", "use_cpu": "true"},
        **{"optim": "sgd", "learning_rate": 0.05, "per_device_train_batch_size": rows, "num_train_epochs": 1},
        **{"gradient_accumulation_steps": 2, "logging_steps": 1, "dataloader_num_workers": 0},
        **({"ddp_backend": "gloo"} if sharded or rows < 4 else {}),
        **({"external_plugins": EXAMPLES / "swift_plugin.py"} if sharded else {}),
    }
    return ["swift.cli.sft", *(f"--{name}={value}" for name, value in options.items())]


def axolotl(folder, output, rows, sharded):
    recipe = {
        **{"base_model": str(folder / "model"), "output_dir": str(output), "sequence_len": 128, "seed": 0},
        "datasets": [{"path": str(folder / "chats.jsonl"), "type": "chat_template", "ds_type": "json"}],
        **{"dataset_prepared_path": str(folder / "prepared"), "dataset_num_proc": 1, "pad_to_sequence_len": False},
        **{"bf16": False, "fp16": False, "float32": True, "optimizer": "sgd", "learning_rate": 0.05, "num_epochs": 1},
        **{"micro_batch_size": rows, "gradient_accumulation_steps": 2, "logging_steps": 1, "save_steps": 3},
        "dataloader_num_workers": 0,
        **({"plugins": ["axolotl_plugin.RingAttnPlugin"], "ring": 2} if sharded else {}),
    }
    output.with_suffix(".yaml").write_text(yaml.safe_dump(recipe))
    return ["axolotl.cli.train", str(output.with_suffix(".yaml"))]


def train(framework, folder, groups, sharded):
    """An epoch of three steps. Returns the losses, the weights, and the most tokens on a rank in the last."""
    ranks, output = groups * (2 if sharded else 1), folder / ("ours" if sharded else "stock")
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={reserve_port()}"]
    words = framework(folder, output, 4 // groups, sharded)
    command = [sys.executable, *launcher * (ranks > 1), Path(__file__).with_name("watched.py"), *words]
    variables = os.environ | OFFLINE | {"RING": "2", "PYTHONPATH": f"{EXAMPLES}{os.pathsep}{EXAMPLES.parent}"}
    done = subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-9000:]
    assert f"with ringattn_nn: {sharded}" in done.stdout
    logs = json.loads((output / "checkpoint-3" / "trainer_state.json").read_text())["log_history"]
    tokens = max(map(int, re.findall(r"last tokens (\d+)", done.stdout)))
    return [entry["loss"] for entry in logs], load_file(output / "checkpoint-3" / "model.safetensors"), tokens


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("framework", [swift, axolotl])
def test_groups_of_two_match_as_many_stock_processes(tmp_path, framework, groups):
    if not find_spec(framework.__name__):
        pytest.skip(f"needs {framework.__name__}")
    start = load_file(Path(save_model(tmp_path / "model"), "model.safetensors"))
    make_rows("chats", 24).to_json(tmp_path / "chats.jsonl")
    losses, weights, tokens = train(framework, tmp_path, groups, False)
    found_losses, found, own_tokens = train(framework, tmp_path, groups, True)
    assert len(losses) == 3 and found_losses == pytest.approx(losses, rel=1e-4)
    assert max(relative_error(found[name] - start[name], weights[name] - start[name]) for name in start) < 2e-3
    assert own_tokens <= (tokens + 4) / 2  # each row may have filler
