"""A store that release 0.1.0 wrote must be fully readable by every later release. Never regenerate it.

It holds a stock session's recording, a probe's that was compacted, and the same under a disk budget.
"""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import zarr

from tests.unit.store.model import write_runs
from tfdbg_broker.analysis.explain import explain
from tfdbg_broker.proto.events import Position, RecordingClosed
from tfdbg_broker.store import ValueNotKept, maintenance, open_store
from tfdbg_broker.store.writer.recording_writer import RecordingWriter
from tfdbg_broker.store.writer.store_setup import create_store

FED = np.float32([np.arange(3) + 3 - run for run in range(4)])
NEGATED = -np.arange(40, dtype=np.float32).repeat(8192).reshape(40, -1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.xz"), directory, filter="data")
    return directory / "store"


def test_every_entry_is_readable(path):
    store = open_store(path)
    assert store.unreadable == {}
    shapes = [(recording.status, recording.run_count, recording.rows) for recording in store.recordings]
    assert shapes == [("finished", 4, 40), ("finished", 40, 80), ("finished", 40, 80)]
    for recording in store.recordings:
        for entry in recording.entries(range(recording.rows)):
            assert entry.state != "kept" or recording.value(entry.row).shape == entry.shape


def test_session_recording_has_values_graph_and_source(path):
    recording = open_store(path).recordings[0]
    np.testing.assert_array_equal(recording["x"][:], FED, strict=True)
    np.testing.assert_array_equal(recording["half"][:], FED.astype(ml_dtypes.bfloat16), strict=True)
    assert [value.tolist() for value in recording["ragged"]] == [[], [1], [2, 2], [3, 3, 3]]
    assert recording["text"][:].tolist() == [b"0", b"1", b"2", b"3"]
    assert recording["constant"][:].tolist() == [[b"\xff\0", b""]] * 4
    assert recording["log"].health["neg_inf"].tolist() == [0, 0, 0, 1]
    assert recording.run(0).kind.feeds == ("size:0", "x:0")
    (finding,) = explain(recording).findings
    assert (finding.tensor, finding.run, finding.harmful) == ("log:0", 3, True)
    assert "tf.log(x" in finding.source


def test_compacted_recording_has_values_and_reports(path):
    recording = open_store(path).recordings[1]
    np.testing.assert_array_equal(recording["block/Neg"][:], NEGATED)
    assert recording.reports["block/rate"].values.tolist() == [run / 2 for run in range(40)]
    watches = zarr.open_group(path / "recordings" / recording.id / "watches", mode="r")
    arrays = {array.attrs["tensor"]: array for _, array in watches.arrays()}
    np.testing.assert_array_equal(arrays["block/Neg:0"][:], NEGATED)


def test_missing_values_keep_their_states(path):
    recording = open_store(path).recordings[2]
    timeline = recording["block/Neg"]
    assert (timeline.entry(0).state, recording["block/input"].entry(-1).state) == ("evicted", "not_kept")
    np.testing.assert_array_equal(timeline[timeline.kept], NEGATED[-timeline.kept.sum() :])
    np.testing.assert_array_equal(timeline.health["min"], NEGATED[:, 0])
    with pytest.raises(ValueNotKept):
        timeline[0]


def read_files(path):
    return {file.relative_to(path): file.is_file() and file.read_bytes() for file in path.rglob("*")}


def read_format(directory):
    return json.loads((directory / "zarr.json").read_text())["attributes"]["tfdbg_broker_format"]


def test_reading_modifies_no_file_and_finds_no_exception(path):
    before = read_files(path)
    for recording in open_store(path).recordings:
        assert (recording.exceptions, recording.exception, recording.rank) == ([], None, None)
        assert "finished" in repr(recording)
    assert read_files(path) == before


def test_compaction_preserves_format_1(path, tmp_path):
    copy = shutil.copytree(path, tmp_path / "store")
    store = open_store(copy)
    for recording in store.recordings:
        maintenance.compact_recording(store, recording)
    for compacted, original in zip(store.recordings, open_store(path).recordings, strict=True):
        assert compacted.compacted and read_format(copy / "recordings" / compacted.id) == 1
        for entry in original.entries(range(original.rows)):
            if entry.state == "kept":
                np.testing.assert_array_equal(compacted.value(entry.row), original.value(entry.row))


def test_only_recordings_with_new_data_move_to_format_2(path, tmp_path):
    copy = shutil.copytree(path, tmp_path / "store")
    before = read_files(copy)
    write_runs(create_store(copy), [{"x:0": np.float32(1)}], recording="3")
    assert before.items() <= read_files(copy).items()
    with RecordingWriter(copy, open_store(copy).list_ids()[0]) as writer:
        writer.apply(RecordingClosed("failed", 1.9e9))
        writer.commit(Position())
    recordings = open_store(copy).recordings
    assert [read_format(copy / "recordings" / recording.id) for recording in recordings] == [2, 1, 1, 2]
    assert read_format(copy) == 1
    np.testing.assert_array_equal(recordings[0]["x"][:], FED)
    assert recordings[3]["x"][:].tolist() == [1]
