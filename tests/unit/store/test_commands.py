"""`compact` and `rm`."""

import os
from pathlib import Path

import numpy as np

from tests.support.cli_runner import run_command
from tests.unit.store.model import ID, assert_bitwise_equal, read_watch_nodes, write_runs
from tfdbg_broker.store import open_store
from tfdbg_broker.store.maintenance import measure_disk_usage
from tfdbg_broker.store.writer import finalize

HISTORY = np.maximum(np.random.default_rng(0).normal(size=(4, 100_000)), 0).astype(np.float32)
RUNS = [{"relu:0": value} for value in HISTORY]


def test_compact_finalizes_and_shrinks_unclosed_recording(path):
    write_runs(path, RUNS, closed=False)
    size_before = measure_disk_usage(path)
    code, out, err = run_command("compact", path)
    assert code == 0 and "%|" in out + err and f"{ID} (train.py): " in out + err
    assert measure_disk_usage(path) < 0.75 * size_before
    assert open_store(path).recording().status == "interrupted"
    assert_bitwise_equal(read_watch_nodes(path)["relu:0"][:], HISTORY)
    assert "already compact" in run_command("compact", path).out


def test_compact_resumes_after_keyboard_interrupt(path, monkeypatch):
    write_runs(path, RUNS)
    compressed_sizes, compress_chunk = [], finalize.compress_chunk

    def compress_until_interrupt(data):
        compressed_sizes.append(data.nbytes)
        if len(compressed_sizes) == 3:
            raise KeyboardInterrupt
        return compress_chunk(data)

    monkeypatch.setattr(finalize, "compress_chunk", compress_until_interrupt)
    code, out, err = run_command("compact", path)
    assert code == 130 and "resumes from here" in out + err
    assert (run_command("compact", path).code, len(compressed_sizes)) == (0, 5)
    assert_bitwise_equal(open_store(path).recording()["relu:0"][:], HISTORY)


def test_compact_reports_damage_and_preserves_intact_arrays(path):
    write_runs(path, [{"a:0": value, "b:0": value} for value in HISTORY])
    os.truncate(path / "recordings" / ID / "watches/0/c.3.0", 100)
    code, out, err = run_command("compact", path)
    assert code == 2 and "watches/0/c.3.0 is truncated" in out + err
    recording = open_store(path).recording()
    assert_bitwise_equal(recording["a:0"][:3], HISTORY[:3])
    assert_bitwise_equal(recording["b:0"][:], HISTORY)


def test_rm_deletes_only_selected_recordings(path):
    for name in ("a1", "b2", "c3", "d4"):
        write_runs(path, RUNS[:1], recording=name)
    for arguments in ([], [" "], ["a1", "e5"]):
        assert run_command("rm", path, *arguments).code == 2
    Path(path, "recordings/d4/zarr.json").write_text("{")
    code, out, err = run_command("rm", path, 0, 1, "d")
    assert code == 0 and "Deleted a1 (train.py)" in out + err
    assert sorted(os.listdir(path / "recordings")) == ["c3", "zarr.json"]
