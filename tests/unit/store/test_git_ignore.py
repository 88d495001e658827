"""Which files git stages from a store that shares its directory with the user's files."""

import os
import subprocess

import numpy as np
import pytest

from tests.unit.store.model import ID, write_runs
from tfdbg_broker.common.connection_file import read_connection, remove_connection, write_connection
from tfdbg_broker.store import open_store
from tfdbg_broker.store.writer.store_setup import create_store, lock_store

URL = "http://127.0.0.1:1/?token=secret-token"
RUNS = [{"x:0": np.float32(1)}]


def stage_all_files(directory):
    """Return the names that `git add .` stages in `directory`, and their diff."""
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "HOME": str(directory / "none")}
    commands = (["init"], ["add", "."], ["ls-files"], ["diff", "--cached", "--text"])
    *_, names, diff = (
        subprocess.run(
            ["git", *arguments],
            cwd=directory,
            env=environment,
            check=True,
            capture_output=True,
        ).stdout
        for arguments in commands
    )
    return set(names.decode().splitlines()), diff


@pytest.mark.parametrize(
    ("ignore_files", "unignored"),
    [
        ({}, set()),
        ({".gitignore": "*.log"}, {"zarr.json", "connection.json"}),
        ({".gitignore": "*\n!*/\n!*.json\n!*.txt\n!.gitignore\n"}, {"zarr.json", "connection.json"}),
        ({"recordings/.gitignore": "*.wav\n"}, set()),
    ],
)
def test_git_stages_neither_token_nor_recordings(tmp_path, ignore_files, unignored):
    user_files = {"notes.txt": "a", "recordings/take-1/notes.txt": "b"} | ignore_files
    for name, text in user_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with lock_store(create_store(tmp_path)):
        write_runs(tmp_path, RUNS)
        write_connection(tmp_path, URL)
        names, diff = stage_all_files(create_store(tmp_path))
    assert names == user_files.keys() | unignored
    assert b"secret-token" not in diff
    assert {name: (tmp_path / name).read_text() for name in user_files} == user_files
    assert read_connection(tmp_path) == URL and URL in (tmp_path / "connection.json").read_text()
    remove_connection(tmp_path)
    assert not list(tmp_path.rglob("connection.json"))


def test_create_store_ignores_existing_recordings(path):
    write_runs(path, RUNS)
    (path / ".gitignore").write_text("*.log\n")
    assert stage_all_files(create_store(path))[0] == {".gitignore", "zarr.json"}
    assert open_store(path).list_ids() == [ID]
