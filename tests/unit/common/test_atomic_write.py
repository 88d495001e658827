"""Atomic file replacement."""

import os
import stat

import pytest

from tfdbg_broker.common.atomic_write import open_atomically, write_atomically


def test_file_is_replaced_only_when_block_ends(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with open_atomically(path, durable=True) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o600)
    assert os.listdir(tmp_path) == ["file"]


def test_failed_write_keeps_old_file_and_leaves_no_temporary_file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), open_atomically(path) as file:
        file.write(b"partial")
        raise KeyboardInterrupt
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["file"])


def test_single_writer_removes_stale_temporary_file_without_following_it(tmp_path):
    (other := tmp_path / "other").write_bytes(b"other")
    (tmp_path / ".file.partial").symlink_to(other)
    write_atomically(tmp_path / "file", b"new", single_writer=True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "file": b"new",
        "other": b"other",
    }
