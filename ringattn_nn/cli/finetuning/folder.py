"""The output folder: what counts as earlier work, which checkpoints are whole, and what may be deleted."""

from __future__ import annotations

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

SETTINGS = "finetune.json"
# Written last into a checkpoint, with the size of each of its files.
MANIFEST = "manifest.json"
DATA_CACHE = ".packed"
CHECKPOINT = re.compile(r"checkpoint-(\d+)")
KEPT_CHECKPOINTS = 2
# Narrow patterns, since --overwrite deletes what they match.
WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors", "adapter_model.safetensors")
MODEL_FILES = (
    *WEIGHT_FILES,
    "model.safetensors.index.json",
    "adapter_config.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
    "training_args.bin",
)
REPORT_FILES = ("loss.csv", "loss.png")


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.data_cache = path / DATA_CACHE

    def check(self, *, resume: bool, overwrite: bool) -> None:
        nearest = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise ValueError(f"--output {self.path}: {nearest} is not a folder that can be written to")
        if overwrite or nearest != self.path or all(entry == self.data_cache for entry in self.path.iterdir()):
            return
        advice = "Choose another --output, or pass --overwrite"
        if not (self.path / SETTINGS).exists():
            raise ValueError(f"{self.path} is not empty, and holds no run to resume. {advice}")
        if not resume:
            raise ValueError(f"{self.path} holds an earlier run. Pass --resume to go on with it. {advice}")
        if self.last_checkpoint() is not None:
            return
        if any(any(self.path.glob(pattern)) for pattern in WEIGHT_FILES):
            raise ValueError(f"{self.path} holds a finished model, and no whole checkpoint to resume from. {advice}")
        # A kill in the first save leaves one checkpoint, with no manifest. Anything more was once whole.
        found = self.checkpoints()
        if len(found) > 1 or any((checkpoint / MANIFEST).exists() for checkpoint in found):
            raise ValueError(
                f"{found[-1]} has lost files, and no checkpoint is whole, so --resume would start again. Put them "
                f"back, or train on from its weights with --model {found[-1]} and another --output"
            )

    def check_spares(self, option: str, path: Path) -> None:
        """Refuses an input that a run would delete or write over, by whichever links it is reached."""
        patterns = (*MODEL_FILES, *REPORT_FILES)
        of_run = [*self.checkpoints(), *(file for pattern in patterns for file in self.path.glob(pattern))]
        replaced = {self.path.resolve() / entry.name for entry in of_run}
        for needed in (path, *(path.iterdir() if path.is_dir() else ())):
            if replaced & {needed.resolve(), *needed.resolve().parents}:
                raise ValueError(f"{option} {path} is part of the run in {self.path}; choose another --output")

    def check_same_run(self, settings: dict[str, Any]) -> None:
        earlier = json.loads((self.path / SETTINGS).read_text())
        for name, value in settings.items():
            if earlier.get(name) != value:
                change = "other documents" if name == "--data" else f"{earlier.get(name)}, not {value}"
                raise ValueError(f"--resume needs the same {name}: the run in {self.path} had {change}")

    def start(self, settings: dict[str, Any]) -> None:
        """Deletes an earlier run, and nothing that a run does not write."""
        self.path.mkdir(parents=True, exist_ok=True)
        for checkpoint in self.checkpoints():
            shutil.rmtree(checkpoint)
        for pattern in (*MODEL_FILES, *REPORT_FILES):
            for file in self.path.glob(pattern):
                file.unlink()
        write_whole(self.path / SETTINGS, settings)

    def checkpoints(self) -> list[Path]:
        found = (entry for entry in self.path.glob("checkpoint-*") if CHECKPOINT.fullmatch(entry.name))
        return sorted(found, key=step_of)

    def last_checkpoint(self) -> Path | None:
        return next(filter(is_whole, reversed(self.checkpoints())), None)

    def seal(self, step: int) -> None:
        """Mark a checkpoint that every rank has finished writing, and only then delete old ones."""
        checkpoint = self.path / f"checkpoint-{step}"
        files = (file for file in checkpoint.rglob("*") if file.is_file() and not file.name.startswith(MANIFEST))
        write_whole(checkpoint / MANIFEST, {str(file.relative_to(checkpoint)): file.stat().st_size for file in files})
        kept = list(filter(is_whole, self.checkpoints()))[-KEPT_CHECKPOINTS:]
        for other in self.checkpoints():
            if other not in kept:
                shutil.rmtree(other)

    def copy_model(self, checkpoint: Path) -> None:
        for pattern in MODEL_FILES:
            for file in checkpoint.glob(pattern):
                shutil.copyfile(file, self.path / file.name)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def is_whole(checkpoint: Path) -> bool:
    try:
        sizes = json.loads((checkpoint / MANIFEST).read_text())
        return all((checkpoint / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, json.JSONDecodeError):
        return False


def write_whole(path: Path, content: dict[str, Any]) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(content, indent=2) + "\n")
    partial.replace(path)
