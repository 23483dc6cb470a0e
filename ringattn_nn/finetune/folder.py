"""The output folder: what counts as earlier work, which checkpoints are whole, and what may be deleted.

Work is deleted only once something whole stands in its place, and every step can be taken up again after a kill.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

LOCK = ".finetune.lock"
OWNER = ".finetune.owner"  # names the run that last began to train here
SETTINGS = "finetune.json"
# Written last into a checkpoint, with the size of each of its files.
MANIFEST = "manifest.json"
MODEL_LIST = ".model.json"  # the names that the final model's save wrote
DATA_CACHE = ".packed"
CHECKPOINT_DATA = "packed"  # in each checkpoint, as links to the same files
SAVING = ".saving"  # the final model, until it is whole
REPLACED = ".replaced"  # the run that --overwrite replaces, until the new one has saved something
TRASH = ".trash"  # a folder is renamed before it is deleted, so that none is ever seen with files missing
OWN_NAMES = (LOCK, OWNER, DATA_CACHE, SAVING, REPLACED, TRASH, SETTINGS + ".partial")
ADAPTER = "adapter"  # beside a merged model
CHECKPOINT = re.compile(r"checkpoint-(\d+)")
FULL_DISK = re.compile("No space left|quota exceeded|File too large|write failed|unexpected pos|iostream error")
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
REPORT_FILES = ("loss.csv", "eval_loss.csv", "loss.png")
POSITION_COLUMNS = ("model", "start", "end", "tokens", "loss")  # of the table that `evaluate` writes
TRAINING_STATE = (
    "optimizer*",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*",
    "trainer_state.json",
    "*_fsdp*",
    MANIFEST,
    CHECKPOINT_DATA,
)


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.data_cache, self.saving, self.replaced = path / DATA_CACHE, path / SAVING, path / REPLACED
        self.owner = uuid.uuid4().hex

    def nearest_existing(self) -> Path:
        return next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())

    def check_writable(self) -> None:
        nearest = self.nearest_existing()
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise ValueError(f"--output {self.path}: {nearest} is not a folder that can be written to")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """One run at a time. Recovery needs that too: a save that is under way looks like one that was broken off."""
        self.check_writable()
        is_new, lock = not self.path.exists(), filelock.FileLock(self.path / LOCK, timeout=0, thread_local=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise ValueError(
                f"another run is using {self.path}. Stop it or let it end, or choose another --output. If it was "
                f"killed, and the file system has no locks, delete {LOCK} there"
            ) from None
        try:
            self.recover()
            yield
        finally:
            if self.is_owned():
                (self.path / OWNER).unlink()
            (self.path / LOCK).unlink(missing_ok=True)
            lock.release()
            if is_new and not any(self.path.iterdir()):
                self.path.rmdir()

    def take_over(self) -> None:
        """Where a lock holds on one node alone, a second run gets this far. The first then stops before it writes."""
        (self.path / OWNER).write_text(self.owner)

    def is_owned(self) -> bool:
        return (self.path / OWNER).exists() and (self.path / OWNER).read_text() == self.owner

    def check_owned(self) -> None:
        if not self.is_owned():
            raise ValueError(f"another run has started in {self.path}, so this one stops without saving")

    def check(self, *, resume: bool, overwrite: bool) -> None:
        self.check_writable()
        if not self.path.exists() or all(entry.name in OWN_NAMES for entry in self.path.iterdir()):
            return
        advice = "Choose another --output, or pass --overwrite"
        if not is_run(self.path):
            if foreign := [*self.entries(), *self.path.glob(SETTINGS)]:
                raise ValueError(
                    f"{self.path} is not empty: no run wrote its {foreign[0].name}. Choose another --output"
                )
            if not overwrite:
                raise ValueError(f"{self.path} is not empty, and holds no run to resume. {advice}")
        elif not (resume or overwrite):
            raise ValueError(f"{self.path} holds an earlier run. Pass --resume to go on with it. {advice}")
        elif resume and self.last_checkpoint() is None:
            # A kill in the first save leaves one checkpoint, with no manifest. Anything more was once whole.
            found = self.checkpoints()
            if len(found) > 1 or any((path / MANIFEST).exists() or self.is_cut_down(path) for path in found):
                raise ValueError(
                    f"{found[-1]} has lost files, and no checkpoint is whole, so --resume would start again. Put them "
                    f"back, or train on from its weights with --model {found[-1]} and another --output"
                )
            if has_weights(self.path):
                raise ValueError(
                    f"{self.path} holds a finished model, and no whole checkpoint to resume from. {advice}"
                )

    def check_spares(self, option: str, inputs: Iterable[Path]) -> None:
        """Refuses an input that a run would delete or write over, by whichever links it is reached."""
        doomed = {self.path.resolve() / name for name in (SETTINGS, *OWN_NAMES, *(e.name for e in self.entries()))}
        for path in inputs:
            for needed in (path, *(path.iterdir() if path.is_dir() else ())):
                if doomed & {needed.resolve(), *needed.resolve().parents, needed.parent.resolve() / needed.name}:
                    raise ValueError(f"{option} {path} is part of the run in {self.path}; choose another --output")

    def settings(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / SETTINGS).read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.path / SETTINGS} is damaged ({error}), so the run cannot be resumed") from error

    def entries(self) -> list[Path]:
        """All that a run has written, but for its settings."""
        return [*self.checkpoints(), *matching(self.path, REPORT_FILES), *self.model_entries()]

    def model_entries(self) -> list[Path]:
        listed = json.loads((self.path / MODEL_LIST).read_text()) if (self.path / MODEL_LIST).exists() else []
        named = [entry for entry in self.path.glob("*") if entry.name in listed]
        return sorted({*matching(self.path, (*MODEL_FILES, MODEL_LIST)), *named})

    def checkpoints(self) -> list[Path]:
        found = (entry for entry in self.path.glob("checkpoint-*") if CHECKPOINT.fullmatch(entry.name))
        return sorted(found, key=step_of)

    def last_checkpoint(self) -> Path | None:
        return next(filter(is_whole, reversed(self.checkpoints())), None)

    def step_of_model(self) -> int:
        """0 if there is no final model."""
        return self.step_of_losses() if has_weights(self.path) else 0

    def step_of_losses(self) -> int:
        losses = self.path / "loss.csv"
        steps = re.findall(r"^(\d+),", losses.read_text(), re.MULTILINE) if losses.exists() else []
        return int(steps[-1]) if steps else 0

    def is_cut_down(self, checkpoint: Path) -> bool:
        """Whether it was whole, and someone has deleted files but kept its weights. No kill does that."""
        try:
            has_lost_files = not all((checkpoint / n).exists() for n in json.loads((checkpoint / MANIFEST).read_text()))
        except (OSError, ValueError):  # the losses are written after the manifest
            has_lost_files = step_of(checkpoint) == self.step_of_losses()
        return has_lost_files and has_weights(checkpoint)

    def check_resumes(self, checkpoint: Path, steps: int) -> None:
        """Going on from an earlier step must not replace later work."""
        if (reached := self.step_of_model()) > max(steps, step_of(checkpoint)):
            raise ValueError(f"the model in {self.path} has reached step {reached}; --resume would end before that")
        if steps < (planned := planned_steps(checkpoint)):
            raise ValueError(
                f"the run in {self.path} has a schedule of {planned} steps, which --resume cannot shorten to {steps}. "
                f"Leave out --steps and --epochs; the model so far is {checkpoint}"
            )
        for later in self.checkpoints():
            if step_of(checkpoint) < step_of(later) <= steps and self.is_cut_down(later):
                raise ValueError(
                    f"{later} has lost files, so --resume would go on from {checkpoint.name} and write over it. Put "
                    f"them back, or move it out of {self.path}"
                )

    def recover(self) -> None:
        """Finishes or undoes what a kill broke off."""
        if self.replaced.is_dir() and not (self.replaced / SETTINGS).exists():
            for entry in list(self.replaced.iterdir()):
                entry.rename(self.path / entry.name)
            self.replaced.rmdir()
        if (self.saving / MANIFEST).exists():
            self.move_model_in()
        if (self.path / MODEL_LIST).exists() and not (self.path / SETTINGS).exists():  # `rm out/*` leaves it
            (self.path / MODEL_LIST).unlink()

    def start(self, settings: dict[str, Any], overwrite: bool) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if overwrite and (self.last_checkpoint() or has_weights(self.path)):
            self.delete(self.replaced)
        if overwrite and self.replaced.exists():  # the run here saved nothing, so the one before it stays
            for entry in self.entries():
                self.delete(entry)
        elif overwrite and (entries := self.entries()):
            self.replaced.mkdir()
            for entry in entries:
                entry.rename(self.replaced / entry.name)
            copy = shutil.copyfile(self.path / SETTINGS, self.path / f"{SETTINGS}.partial")
            copy.replace(self.replaced / SETTINGS)  # last: without it, `recover` moves the rest back
        write_whole(self.path / SETTINGS, settings)

    def unseal(self, step: int) -> None:
        """A damaged checkpoint's manifest must not vouch for what is written over it."""
        (self.path / f"checkpoint-{step}" / MANIFEST).unlink(missing_ok=True)

    def seal(self, step: int, first_step: int = 0) -> None:
        """Marks a checkpoint that every rank has finished writing, and only then deletes old ones.

        A checkpoint that has lost files stays: someone may have cut it down to its weights, to keep those.
        """
        write_manifest(self.path / f"checkpoint-{step}")
        earlier = [checkpoint for checkpoint in self.checkpoints() if step_of(checkpoint) <= step]
        half_written = [path for path in earlier if step_of(path) > first_step and not (path / MANIFEST).exists()]
        for entry in (*list(filter(is_whole, earlier))[:-KEPT_CHECKPOINTS], *half_written, self.replaced):
            self.delete(entry)

    def begin_model(self) -> None:
        self.delete(self.saving)
        self.saving.mkdir()

    def copy_model(self, checkpoint: Path, folder: Path) -> None:
        shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns(*TRAINING_STATE), dirs_exist_ok=True)

    def publish_model(self) -> None:
        """Puts the model in `saving` in the place of the folder's."""
        if not has_weights(self.saving):
            raise ValueError(f"no weights were saved in {self.saving}; the rest of {self.path} is as it was")
        (self.saving / "README.md").unlink(missing_ok=True)  # peft's blank model card; the user may have a README
        write_whole(self.saving / MODEL_LIST, sorted(entry.name for entry in self.saving.iterdir()))
        write_manifest(self.saving)
        self.move_model_in()

    def move_model_in(self) -> None:
        names = {Path(name).parts[0] for name in json.loads((self.saving / MANIFEST).read_text())}
        for entry in self.model_entries():
            if entry.name != MODEL_LIST and (entry.name not in names or (self.saving / entry.name).exists()):
                self.delete(entry)
        for name in sorted(names, key=lambda name: name.endswith(".safetensors")):  # with weights, it must be whole
            if (self.saving / name).exists():
                (self.saving / name).replace(self.path / name)
        self.delete(self.saving)
        self.delete(self.replaced)

    def delete(self, entry: Path) -> None:
        shutil.rmtree(self.path / TRASH, ignore_errors=True)
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry.rename(self.path / TRASH))
        else:
            entry.unlink(missing_ok=True)

    @contextmanager
    def writing(self, what: str) -> Iterator[None]:
        """On a full disk, safetensors, torch.save and tokenizers each raise an error of their own."""
        from torch.distributed.checkpoint import CheckpointException  # it is no `Exception`

        try:
            yield
        except (Exception, CheckpointException) as error:
            is_full = FULL_DISK.search(str(error))
            if not (is_full or isinstance(error, OSError) or "os error" in str(error)):
                raise
            free = shutil.disk_usage(self.nearest_existing()).free / 2**20
            cause = f"the disk is full or over its quota, with {free:,.0f} MiB free" if is_full else str(error)
            raise OSError(
                f"could not write {what} in {self.path}: {cause}. What was whole is kept: mend that, and pass --resume"
            ) from error


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [entry for pattern in patterns for entry in folder.glob(pattern)]


def start_of(file: Path) -> bytes:
    """Enough to tell this program's file from another of the same name."""
    with file.open("rb") as opened:
        return opened.read(1 << 16)


def is_run(folder: Path) -> bool:
    """People also call their own data or settings finetune.json."""
    return (folder / SETTINGS).is_file() and b'"--model":' in start_of(folder / SETTINGS)


def has_weights(folder: Path) -> bool:
    return bool(matching(folder, WEIGHT_FILES))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def planned_steps(checkpoint: Path) -> int:
    return json.loads((checkpoint / "trainer_state.json").read_text())["max_steps"]


def is_whole(checkpoint: Path) -> bool:
    try:
        sizes = json.loads((checkpoint / MANIFEST).read_text())
        return all((checkpoint / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def write_manifest(folder: Path) -> None:
    files = [file for file in folder.rglob("*") if file.is_file() and not file.name.startswith(MANIFEST)]
    for file in files:
        flush(file)
    write_whole(folder / MANIFEST, {str(file.relative_to(folder)): file.stat().st_size for file in files})


def flush(file: Path) -> None:
    """After a loss of power, a file may have its size and not its bytes."""
    with file.open("rb") as opened:
        os.fsync(opened.fileno())


def write_whole(path: Path, content: Any) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(content, indent=2) + "\n")
    flush(partial)
    partial.replace(path)
