"""The rows on disk are whole for every rank, whatever the file system's locks do."""

import errno
import fcntl
import os
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from ringattn_nn.finetune.data.packing import pack
from ringattn_nn.finetune.data.rows import Rows

# Longer than a file's buffer, so that each reaches the disk as it is written.
DOCUMENTS = [np.arange(start, start + 5000, dtype=np.int32) for start in (1, 10_000, 20_000)]


def rows_of(folder, rank, midway=lambda: None):
    def documents():
        yield iter(DOCUMENTS[:1])
        midway()
        yield from (iter([each]) for each in DOCUMENTS[1:])

    with mock.patch.multiple(dist, is_initialized=lambda: True, get_rank=lambda: rank):
        return Rows.cached(folder, documents(), 5000, pack)


def is_right(rows):
    return sorted(piece.tolist() for row in rows for piece in row) == [each.tolist() for each in DOCUMENTS]


def kill():
    raise KeyboardInterrupt


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, None], ids=["no flock", "no lock daemon", "localflock"])
def locks_that_keep_no_one_out(request, monkeypatch):
    def lock(*_):
        if request.param:
            raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(os, "lockf", lock)
    monkeypatch.setattr(fcntl, "flock", lock)


@pytest.mark.usefixtures("locks_that_keep_no_one_out")
def test_a_rank_that_starts_later_does_not_spoil_the_rows_of_another(tmp_path):
    def rank_1_opens_its_files():
        with mock.patch.object(dist, "get_rank", lambda: 1), pytest.raises(KeyboardInterrupt):
            Rows.cached(tmp_path, iter(kill, None), 5000, pack)

    assert is_right(rows_of(tmp_path, 0, rank_1_opens_its_files))


@pytest.mark.usefixtures("locks_that_keep_no_one_out")
def test_of_two_ranks_that_write_at_once_one_copy_stays(tmp_path):
    quicker = []
    slower = rows_of(tmp_path, 0, lambda: quicker.append(rows_of(tmp_path, 1)))
    assert is_right(slower) and is_right(quicker[0])
    assert len(list(tmp_path.rglob("tokens"))) == 1


def test_rows_are_written_again_after_a_kill_and_then_never(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        rows_of(tmp_path, 0, kill)
    assert is_right(rows_of(tmp_path, 0))
    assert is_right(rows_of(tmp_path, 1, lambda: pytest.fail("tokenized again")))
