"""finetune.json: what must stay the same for a resumed run to be the same run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ringattn_nn.finetune.folder import OutputFolder
from ringattn_nn.finetune.options import FinetuneOptions, flag

# 3: a checkpoint holds the run's rows, so that it resumes whatever becomes of the readers.
VERSION = 3
# Earlier versions lack some of these options, and ran as with these values. Version 1 stored no number.
LATER_OPTIONS: dict[str, Any] = {
    "train_on": None,
    "eval_share": None,
    "rope_scaling": None,
    "rope_factor": None,
    "rope_theta": None,
    "warmup": 0.03,
    "schedule": "linear",
    "weight_decay": 0.0,
    "optimizer": "adamw",
    "lora_alpha": None,
    "lora_dropout": None,
    "lora_target_modules": [],
    "load_in_4bit": False,
}


def settings_of(options: FinetuneOptions, model: str, digest: str, lora: int | None, replicas: int) -> dict[str, Any]:
    return {
        "version": VERSION,
        "--model": model,
        "--data": digest,
        "--lora": lora,
        "--lr": options.learning_rate,
        **{flag(name): getattr(options, name) for name in ("seq_len", "batch_size", "accumulate", "seed", "fsdp")},
        **{flag(name): getattr(options, name) for name in LATER_OPTIONS},
        "--lora-target-modules": sorted(options.lora_target_modules),
        "number of data-parallel replicas": replicas,
    }


def stored_settings(folder: OutputFolder) -> dict[str, Any]:
    settings = {"version": 1, **{flag(name): value for name, value in LATER_OPTIONS.items()}, **folder.settings()}
    if settings["version"] not in range(1, VERSION + 1):
        raise ValueError(f"{folder.path} is of version {settings['version']}; to resume it, upgrade ringattn_nn")
    return settings


def resumed_settings(options: FinetuneOptions) -> dict[str, Any] | None:
    """Those of the run that --resume goes on with, if it has a whole checkpoint."""
    if not options.resume or options.output is None:
        return None
    folder = OutputFolder(Path(options.output))
    return stored_settings(folder) if folder.last_checkpoint() else None


def check_same_run(earlier: dict[str, Any], settings: dict[str, Any], folder: Path) -> None:
    for name, value in settings.items():
        if name != "version" and earlier.get(name) != value:
            change = "other documents" if name == "--data" else f"{earlier.get(name)}, not {value}"
            raise ValueError(f"--resume needs the same {name}: the run in {folder} had {change}")
