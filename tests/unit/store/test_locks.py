"""Writer locks on NFS, on file systems without them, and on a read-only or full disk."""

import errno
import fcntl
import os
import shutil
import stat

import numpy as np
import pytest

from tests.unit.store.model import ID, OPENED, write_batches, write_runs
from tfdbg_broker.common.private_files import PRIVATE_DIRECTORY
from tfdbg_broker.errors import UserError
from tfdbg_broker.proto.events import Position
from tfdbg_broker.store import maintenance, open_store
from tfdbg_broker.store.writer.recording_writer import RecordingWriter
from tfdbg_broker.store.writer.store_setup import lock_store

RUNS = [{"x:0": np.float32(run)} for run in range(3)]


def fail_opens(monkeypatch, flags, error_number):
    """Make `os.open` fail with `error_number` whenever it is given one of `flags`."""
    real_open = os.open

    def open_file(path, given_flags, *arguments, **options):
        if given_flags & flags:
            raise OSError(error_number, os.strerror(error_number))
        return real_open(path, given_flags, *arguments, **options)

    monkeypatch.setattr(os, "open", open_file)


def test_lock_is_visible_under_nfs_rules(path, monkeypatch):
    real_flock = fcntl.flock

    def emulate_nfs_flock(descriptor, operation):
        """Follow flock(2): an exclusive lock needs write access. A directory's lock stays on its host."""
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if operation & fcntl.LOCK_EX and is_read_only:
                raise OSError(errno.EBADF, os.strerror(errno.EBADF))
            real_flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", emulate_nfs_flock)
    store = open_store(path)
    with RecordingWriter(path, ID) as writer:
        writer.apply(OPENED)
        writer.commit(Position())
        assert store.recording().status == "live"
        with pytest.raises(UserError, match="is being written"):
            maintenance.compact_recording(store, store.recording())
        with pytest.raises(UserError, match="is being written"):
            maintenance.remove_recording(path, ID)
    with lock_store(path), pytest.raises(UserError, match="another broker"), lock_store(path):
        pass
    assert store.recording().status == "interrupted"


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_unsupported_flock_rejects_writers_and_warns_readers(path, monkeypatch, error_number):
    def refuse_flock(descriptor, operation):
        raise OSError(error_number, os.strerror(error_number))

    write_runs(path, RUNS, recording="ended")
    write_batches(path, [[OPENED]], recording="open")
    monkeypatch.setattr(fcntl, "flock", refuse_flock)
    store = open_store(path)
    ended, unclosed = store.recordings
    for modify_store in (
        lock_store(path).__enter__,
        lambda: RecordingWriter(path, "new"),
        lambda: maintenance.compact_recording(store, unclosed),
        lambda: maintenance.remove_recording(path, "open"),
    ):
        with pytest.raises(UserError, match="does not support flock"):
            modify_store()
    assert (ended["x"][:].tolist(), ended.notices) == ([0, 1, 2], [])
    assert "may still be live" in repr(unclosed)


@pytest.mark.parametrize("has_lock_files", [True, False])
def test_read_only_store_opens(path, monkeypatch, has_lock_files):
    write_runs(path, RUNS, closed=False)
    if not has_lock_files:
        shutil.rmtree(path / PRIVATE_DIRECTORY)
    files = set(path.rglob("*"))
    fail_opens(monkeypatch, os.O_WRONLY | os.O_RDWR | os.O_CREAT, errno.EROFS)
    recording = open_store(path).recording()
    assert (recording.status, recording.notices, recording["x"][:].tolist()) == ("interrupted", [], [0, 1, 2])
    assert set(path.rglob("*")) == files
    with pytest.raises(UserError, match="Read-only file system"):
        maintenance.compact_recording(open_store(path), recording)


def test_remove_succeeds_when_lock_file_cannot_be_created(path, monkeypatch):
    write_runs(path, RUNS)
    shutil.rmtree(path / PRIVATE_DIRECTORY)
    fail_opens(monkeypatch, os.O_CREAT, errno.ENOSPC)
    maintenance.remove_recording(path, ID)
    assert os.listdir(path / "recordings") == ["zarr.json"]


def test_symlink_does_not_redirect_lock_files(path, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (path / PRIVATE_DIRECTORY).symlink_to(outside)
    with pytest.raises(UserError, match="not a plain directory"), lock_store(path):
        pass
    assert os.listdir(outside) == []
