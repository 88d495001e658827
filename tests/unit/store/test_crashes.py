"""After a crash or an I/O error at any point, the last commit is intact and a new writer resumes from it."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest
import zarr

from tests.support.clients import ROOT
from tests.unit.store.model import (
    ID,
    OPENED,
    assert_matches_events,
    assert_zarr_matches_events,
    build_entry,
    generate_batches,
    write_batches,
    write_runs,
)
from tfdbg_broker.errors import UserError
from tfdbg_broker.proto.events import Position
from tfdbg_broker.store import maintenance, open_store
from tfdbg_broker.store.writer.recording_writer import RecordingWriter
from tfdbg_broker.store.writer.store_setup import create_store, find_unclosed_recordings

MUTATING_SYSCALLS = ("pwrite", "mkdir", "rename", "replace", "link", "unlink", "ftruncate", "rmdir")


class SimulatedCrash(BaseException):
    pass


@contextmanager
def inject_failure(failing_call, error):
    """Raise `error` from each mutating syscall from `failing_call` on. The first write is left half done."""
    calls, pwrite = itertools.count(), os.pwrite

    def wrap_syscall(function):
        def call_or_fail(*arguments, **options):
            if (number := next(calls)) < failing_call:
                return function(*arguments, **options)
            if function is pwrite and number == failing_call:
                pwrite(arguments[0], bytes(arguments[1][: len(arguments[1]) // 2]), arguments[2])
            raise error

        return call_or_fail

    with pytest.MonkeyPatch.context() as patch, suppress(type(error), UserError):
        for name in MUTATING_SYSCALLS:
            patch.setattr(os, name, wrap_syscall(getattr(os, name)))
        yield calls


def count_mutating_syscalls(action):
    with inject_failure(10**9, SimulatedCrash()) as calls:
        action()
    return next(calls)


def finish_and_verify(path, batches, budget=None):
    write_batches(path, batches, budget, commit_interval=4)
    for name in find_unclosed_recordings(path):
        with RecordingWriter(path, name) as writer:
            writer.commit(writer.position)
    assert_matches_events(open_store(path).recording(ID), batches)
    assert_zarr_matches_events(path, batches)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("seed", range(8))
def test_last_commit_survives_failure_of_any_syscall(tmp_path, seed):
    batches, random = generate_batches(seed, runs=8, watches=6), np.random.default_rng(seed)
    batches[5:5] = [batches[-1], [OPENED]]
    error = OSError(errno.ENOSPC, "No space left on device") if seed % 2 else SimulatedCrash()
    total = count_mutating_syscalls(
        lambda: write_batches(create_store(tmp_path / "whole"), batches, commit_interval=2)
    )
    path, acknowledged = create_store(tmp_path / "store"), [0]
    for failing_call in random.integers(total // 3, size=6):
        with inject_failure(failing_call, error):
            write_batches(path, batches, commit_interval=2, on_commit=acknowledged.append)
        store = open_store(path)
        assert store.unreadable == {}
        assert sum(recording.manifest.position.sequence for recording in store.recordings) >= acknowledged[-1]
        for recording in store.recordings:
            assert_matches_events(recording, batches)
    finish_and_verify(path, batches)


@pytest.mark.parametrize("free_bytes", [10**12, 0])
def test_interrupted_compaction_stays_readable_and_resumes(tmp_path, monkeypatch, free_bytes):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    large = np.random.default_rng(0).normal(size=(3, 70_000)).astype(np.float32).round(1)[[0, 0, 0, 1, 2]]
    runs = [{"large:0": value, "small:0": value[: 2000 + run]} for run, value in enumerate(large)]

    def compact_store(path):
        store = open_store(path)
        maintenance.compact_recording(store, store.recording())

    write_runs(reference_path := create_store(tmp_path / "whole"), runs)
    for failing_call in range(0, count_mutating_syscalls(lambda: compact_store(reference_path)), 4):
        write_runs(path := create_store(tmp_path / str(failing_call)), runs)
        with inject_failure(failing_call, SimulatedCrash()):
            compact_store(path)
        for is_finished in (False, True):
            recording = open_store(path).recording()
            assert np.array_equal(recording["large:0"][:], large)
            assert np.array_equal(recording["small:0"][:, :2000], large[:, :2000])
            zarr_array = zarr.open_array(path / "recordings" / ID / "watches/0", mode="r")
            assert np.array_equal(zarr_array[:], large) or not (free_bytes or is_finished or zarr_array.size)
            compact_store(path)
        assert not [file for file in path.rglob("*") if file.name.endswith(".partial")]


def test_failed_writer_rejects_further_commits(path):
    batches = generate_batches(0)
    write_batches(path, batches, stop=3)
    with RecordingWriter(path, ID) as writer:
        with inject_failure(2, OSError(errno.EIO, "Input/output error")):
            for event in batches[3]:
                writer.apply(event)
            writer.commit(Position("epoch", 4))
        with pytest.raises(OSError, match="Input/output error"):
            writer.commit(Position("epoch", 4))
    assert open_store(path).recording().manifest.position.sequence == 3


KILL_LOOP_PROGRAM = """
import os, random, signal, sys, time
from tests.unit.store.model import write_batches
from tests.unit.store.test_crashes import generate_large_batches
from tfdbg_broker.health import load_kernels

load_kernels()
batches, delays = generate_large_batches(), random.Random(0)
while sys.stdin.readline():
    read_end, write_end = os.pipe()
    if not (pid := os.fork()):
        write_batches(sys.argv[1], batches, on_commit=lambda count: os.write(write_end, b"%d " % count))
        signal.pause()
    acknowledged = os.read(read_end, 4096)
    time.sleep(delays.uniform(0, 0.006))
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    os.close(write_end)
    print((acknowledged + os.read(read_end, 4096)).split()[-1].decode(), flush=True)
"""


def generate_large_batches():
    batches, random = generate_batches(7, runs=80, watches=4), np.random.default_rng(0)
    for run, batch in enumerate(batches[1:-1]):
        value = random.random(70_000, np.float32)
        batch[1].entries.append(build_entry("large:0", run, value))
    return batches


def test_acknowledged_commits_survive_sigkill(path):
    batches = generate_large_batches()
    with subprocess.Popen(
        [sys.executable, "-c", KILL_LOOP_PROGRAM, path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=ROOT,
    ) as process:
        for _ in range(10):
            print(file=process.stdin, flush=True)
            acknowledged = int(process.stdout.readline())
            recording = open_store(path).recording()
            assert recording.manifest.position.sequence >= acknowledged
            assert_matches_events(recording, batches)
            if recording.manifest.closed:
                break
            assert recording.status == "interrupted"
    finish_and_verify(path, batches)
