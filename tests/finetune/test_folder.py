"""The output folder loses nothing that was whole."""

import errno
import fcntl
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint

from ringattn_nn.finetune import FinetuneOptions
from ringattn_nn.finetune.folder import LOCK, OutputFolder, is_whole
from ringattn_nn.finetune.inputs import check_output, read_data


def write_checkpoint(folder, step, seal=True, run="old"):
    (folder.path / f"checkpoint-{step}").mkdir(exist_ok=True)
    folder.unseal(step)
    for name in ("optimizer.pt", "model.safetensors"):
        (folder.path / f"checkpoint-{step}" / name).write_text(run)
    (folder.path / f"checkpoint-{step}" / "trainer_state.json").write_text('{"max_steps": 6}')
    if seal:
        folder.seal(step)


def write_model(folder, run, names=("config.json", "vocab.json", "model.safetensors")):
    folder.begin_model()
    for name in names:
        (folder.saving / name).write_text(run)
    folder.publish_model()


def finished_run(path):
    folder = OutputFolder(path)
    folder.start({"--model": "old"}, overwrite=False)
    for step in (1, 2):
        write_checkpoint(folder, step)
    write_model(folder, "old")
    return folder


def names_in(path):
    return sorted(entry.name for entry in path.iterdir())


def test_only_a_whole_checkpoint_is_resumed(tmp_path):
    folder = OutputFolder(tmp_path)
    for step in (8, 9, 10):
        write_checkpoint(folder, step)
    write_checkpoint(folder, 11, seal=False)
    assert names_in(tmp_path) == ["checkpoint-10", "checkpoint-11", "checkpoint-9"]
    assert folder.last_checkpoint().name == "checkpoint-10"
    (tmp_path / "checkpoint-10" / "optimizer.pt").write_text("o")
    assert folder.last_checkpoint().name == "checkpoint-9"


def test_a_checkpoint_that_was_cut_down_to_its_weights_stays(tmp_path):
    folder = finished_run(tmp_path)
    (tmp_path / "checkpoint-1" / "optimizer.pt").unlink()
    write_checkpoint(folder, 3, seal=False)
    for step in (4, 5):
        write_checkpoint(folder, step)
    assert [path.name for path in folder.checkpoints()] == ["checkpoint-1", "checkpoint-4", "checkpoint-5"]


def test_resuming_does_not_start_again_over_checkpoints_that_lost_files(tmp_path):
    folder = OutputFolder(tmp_path)
    folder.start({"--model": "any"}, overwrite=False)
    write_checkpoint(folder, 2, seal=False)
    folder.check(resume=True, overwrite=False)
    folder.seal(2)
    (tmp_path / "checkpoint-2" / "optimizer.pt").unlink()
    with pytest.raises(ValueError, match="checkpoint-2 has lost files"):
        folder.check(resume=True, overwrite=False)


@pytest.mark.parametrize("deleted", [["optimizer.pt"], ["optimizer.pt", "manifest.json"]])
def test_resuming_does_not_write_over_a_checkpoint_that_was_cut_down(tmp_path, deleted):
    folder = OutputFolder(tmp_path)
    folder.start({"--model": "any"}, overwrite=False)
    write_checkpoint(folder, 2)
    write_checkpoint(folder, 4, seal=False)
    folder.check_resumes(tmp_path / "checkpoint-2", steps=6)  # a kill in the save
    folder.seal(4)
    (tmp_path / "loss.csv").write_text("step,loss\n4,2.5\n")
    for name in deleted:
        (tmp_path / "checkpoint-4" / name).unlink()
    with pytest.raises(ValueError, match="checkpoint-4 has lost files"):
        folder.check_resumes(tmp_path / "checkpoint-2", steps=6)
    shutil.rmtree(tmp_path / "checkpoint-2")
    with pytest.raises(ValueError, match="checkpoint-4 has lost files"):
        folder.check(resume=True, overwrite=False)


def test_earlier_work_is_never_overwritten_unasked(tmp_path):
    folder = OutputFolder(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    for resume in (False, True):
        with pytest.raises(ValueError, match="not empty"):
            folder.check(resume=resume, overwrite=False)
    folder.check(resume=False, overwrite=True)
    (tmp_path / "adapter_model.safetensors").write_text("weights")
    with pytest.raises(ValueError, match=r"no run wrote its adapter_model\.safetensors"):
        folder.check(resume=False, overwrite=True)
    (tmp_path / "finetune.json").write_text('{"--model": "any"}')
    with pytest.raises(ValueError, match="--resume"):
        folder.check(resume=False, overwrite=False)
    with pytest.raises(ValueError, match="finished model"):
        folder.check(resume=True, overwrite=False)


def test_the_lock_of_a_killed_run_stops_nothing(tmp_path):
    folder = OutputFolder(tmp_path)
    script = f"import filelock; (lock := filelock.FileLock({str(tmp_path / LOCK)!r})).acquire(); "
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script + "print(); input()"], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(ValueError, match="another run is using"), folder.claimed():
            pass
        assert names_in(tmp_path) == [LOCK]
        holder.kill()
    with folder.claimed():
        folder.check(resume=False, overwrite=False)
    assert names_in(tmp_path) == []


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_second_run_keeps_out_where_the_file_system_has_no_locks(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    with OutputFolder(tmp_path).claimed():
        with pytest.raises(ValueError, match="another run is using"), OutputFolder(tmp_path).claimed():
            pass
        finished_run(tmp_path)
    with OutputFolder(tmp_path).claimed():
        assert is_whole(tmp_path / "checkpoint-2")


def test_where_locks_hold_on_one_node_alone_the_earlier_run_stops_before_it_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    first, second = OutputFolder(tmp_path), OutputFolder(tmp_path)
    with first.claimed():
        first.take_over()
        first.check_owned()
        with second.claimed():
            second.take_over()
            second.check_owned()
        with pytest.raises(ValueError, match="another run has started"):
            first.check_owned()
    assert names_in(tmp_path) == []


def write_in_parts(tensors, path):
    writer = checkpoint.FileSystemWriter(path.with_name("sharded"))
    path.with_name("sharded").mkdir()
    (path.with_name("sharded") / "__0_0.distcp").symlink_to(path)
    checkpoint.save(tensors, storage_writer=writer, no_dist=True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("write", [torch.save, write_in_parts, lambda _, path: path.write_text("x")])
def test_every_writer_says_that_the_disk_is_full(tmp_path, write):
    (path := tmp_path / "optimizer.pt").symlink_to("/dev/full")
    with pytest.raises(OSError, match="the disk is full"), OutputFolder(tmp_path).writing("it"):
        write({"weight": torch.ones(1 << 16)}, path)


def test_a_finetune_json_of_the_users_is_no_run(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "finetune.json").write_text('[{"text": "mine"}]')
    with pytest.raises(ValueError, match=r"no run wrote its finetune\.json"):
        OutputFolder(tmp_path / "set").check(resume=False, overwrite=True)
    assert list(read_data(FinetuneOptions(model="any", data=tmp_path))[0].corpus) == ["mine"]


def test_a_run_inside_its_data_folder_finds_the_same_data_again(tmp_path):
    (tmp_path / "dev.txt").write_text("a book")
    out = finished_run(tmp_path / "out").path
    (out / "finetune.json").write_text('{"version": 2, "--model": "any"}')
    training, _ = read_data(FinetuneOptions(model="any", data=tmp_path, output=out, resume=True))
    assert list(training.corpus) == ["a book"]
    assert training.summary.listing[1] == f"skipped {out}: it is the output of a run"


def test_a_folder_whose_visible_files_were_deleted_is_empty(tmp_path):
    folder = finished_run(tmp_path)
    for entry in list(tmp_path.glob("[!.]*")):
        folder.delete(entry)
    folder.recover()
    assert names_in(tmp_path) == []


def test_overwriting_leaves_the_users_files_of_like_names(tmp_path):
    folder = finished_run(tmp_path)
    of_the_user = ["README.md", "checkpoint-best", "model_best.safetensors", "tokenizer.py"]
    for name in of_the_user:
        (tmp_path / name).write_text("mine")
    folder.start({"--model": "any"}, overwrite=True)
    write_model(folder, "new", ["adapter_model.safetensors", "README.md"])
    assert names_in(tmp_path) == sorted([".model.json", "adapter_model.safetensors", "finetune.json", *of_the_user])
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_run_does_not_replace_what_it_is_made_from(tmp_path):
    out = finished_run(tmp_path / "out").path
    (tmp_path / "link").symlink_to(out / "checkpoint-2")
    for name in ("adapter", "linked files", "out/base"):
        (tmp_path / name).mkdir()
    (tmp_path / "adapter" / "adapter_config.json").write_text(f'{{"base_model_name_or_path": "{out}"}}')
    (tmp_path / "linked files" / "model.safetensors").symlink_to(out / "model.safetensors")
    for model in ("out", "out/checkpoint-2", "link", "adapter", "linked files"):
        with pytest.raises(ValueError, match="choose another"):
            check_output(FinetuneOptions(model=tmp_path / model, data="a.txt", output=out, overwrite=True))
    check_output(FinetuneOptions(model=out / "base", data="a.txt", output=out, overwrite=True))
    with pytest.raises(ValueError, match=r"--data .* is part of the run"):
        read_data(FinetuneOptions(model="any", data=out / "vocab.json", output=out, overwrite=True))


class Killed(BaseException):
    pass


def kill_at(patch, moment):
    """That change to a folder, and every later one, does not happen."""
    changes = itertools.count()

    def dying(function):
        def call(*args, **kwargs):
            if next(changes) >= moment:
                raise Killed
            return function(*args, **kwargs)

        return call

    for name in ("rename", "replace", "unlink", "rmdir", "mkdir", "fsync"):
        patch.setattr(os, name, dying(getattr(os, name)))


def whole_work(path):
    """Whose models and checkpoints are whole."""
    found = set()
    for place in (path, path / ".replaced"):
        found |= {(path / "optimizer.pt").read_text() for path in place.glob("checkpoint-*") if is_whole(path)}
        if (place / "model.safetensors").exists():
            [run] = {(place / name).read_text() for name in ("config.json", "vocab.json", "model.safetensors")}
            found.add(f"{run} model")
    return found


@pytest.mark.parametrize("overwrite", [False, True], ids=["resume", "overwrite"])
@pytest.mark.parametrize("steps", [(), (3, 4)], ids=["no checkpoints", "checkpoints"])
def test_a_kill_at_any_point_loses_nothing_that_was_whole(tmp_path, monkeypatch, overwrite, steps):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    finished_run(tmp_path / "start")
    for moment in itertools.count():
        folder = OutputFolder(shutil.copytree(tmp_path / "start", tmp_path / str(moment)))
        sealed = []
        try:
            with monkeypatch.context() as patch:
                kill_at(patch, moment)
                if overwrite:
                    folder.start({"--model": "new"}, overwrite)
                for step in steps:
                    write_checkpoint(folder, step, run="new")
                    sealed.append(step)
                write_model(folder, "new")
            break
        except Killed:
            folder.recover()
        work = whole_work(folder.path)
        assert (
            work >= {"old", "old model"}
            or "new model" in work
            or ("new" in work and (overwrite or "old model" in work))
        )
        if sealed or not overwrite:
            folder.check(resume=True, overwrite=False)
            assert folder.last_checkpoint().name >= f"checkpoint-{max(sealed, default=2)}"
        folder.check(resume=False, overwrite=True)
        folder.start({"--model": "third"}, overwrite=True)
        assert whole_work(folder.path), "a second --overwrite must also keep something until it has saved"
        write_model(folder, "third")
        assert whole_work(folder.path) == {"third model"}
    assert moment > 10
