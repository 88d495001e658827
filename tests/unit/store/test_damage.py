"""A damaged or untrusted store raises a clear error. It never yields wrong values or accesses other files."""

import json
import os
import shutil
from contextlib import suppress

import numpy as np
import pytest

from tests.unit.store.model import (
    CLOSED,
    ID,
    OPENED,
    assert_bitwise_equal,
    build_entry,
    build_run_events,
    decode_value,
    generate_batches,
    list_entries,
    read_zarr_nodes,
    write_batches,
    write_runs,
)
from tfdbg_broker.errors import UserError
from tfdbg_broker.proto.events import Position
from tfdbg_broker.store import DamagedStore, NewerFormat, maintenance, open_store
from tfdbg_broker.store.writer.recording_writer import RecordingWriter
from tfdbg_broker.store.writer.store_setup import create_store, lock_store

RUNS = [{"a:0": np.full(16, 1.0 + run, np.float32), "b:0": np.float32(1 + run)} for run in range(10)]
BATCHES = [
    [OPENED],
    *(
        build_run_events(run, [build_entry(name, run, RUNS[run][name]) for name in RUNS[0]])
        for run in range(10)
    ),
    [CLOSED],
]
DAMAGE_FUNCTIONS = {
    "deleted": os.unlink,
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2 - 1),
}

pytestmark = pytest.mark.usefixtures("small_chunks")


def get_recording_directory(path):
    return path / "recordings" / ID


def read_intact_minima(timeline):
    minima = []
    for position in range(len(timeline)):
        with suppress(DamagedStore):
            minima.append(int(timeline[position].min()))
    return minima


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
def test_damaged_chunk_is_named_and_other_chunks_stay_readable(path, damage):
    recording = write_runs(path, RUNS)
    DAMAGE_FUNCTIONS[damage](get_recording_directory(path) / "watches/0/c.1.0")
    with pytest.raises(
        DamagedStore, match=f"recording {ID} is damaged: its file watches/0/c.1.0 is (missing|truncated)"
    ):
        recording["a:0"][:]
    assert read_intact_minima(recording["a:0"]) == [1, 2, 3, 4, *[5] * (damage == "truncated"), 9, 10]
    assert recording["a:0"].health["max"].tolist() == recording["b:0"][:].tolist() == list(range(1, 11))


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
@pytest.mark.parametrize("stop", [7, 11])
def test_chunk_damaged_during_writing_never_reads_as_zeros(path, damage, stop):
    def damage_chunk(count):
        if count == stop:
            DAMAGE_FUNCTIONS[damage](get_recording_directory(path) / f"watches/0/c.{(stop - 2) // 4}.0")

    with suppress(OSError):
        write_batches(path, BATCHES, on_commit=damage_chunk)
    recording = write_batches(path, BATCHES)
    assert read_intact_minima(recording["a:0"]) == (
        [1, 2, 3, 4, 7, 8, 9, 10] if stop == 7 else list(range(1, 9))
    )
    assert all(node[:].all() for node in read_zarr_nodes(path).values() if hasattr(node, "shape"))


def test_index_damaged_during_writing_ends_recording(path):
    with pytest.raises(OSError, match=r"index/max.* was deleted or truncated"):
        write_batches(
            path,
            BATCHES,
            on_commit=lambda count: count == 5 and (get_recording_directory(path) / "index/max/c.0").unlink(),
        )
    with lock_store(path):
        with pytest.raises(DamagedStore, match="index/max"):
            RecordingWriter(path, ID)
        recording = open_store(path).recording()
    assert (recording.status, recording["b:0"][:].tolist()) == ("interrupted", [1, 2, 3, 4])
    with pytest.raises(DamagedStore, match="index/max"):
        recording["b:0"].health["max"]


def read_all_values(path):
    """Yield each value that can be read, by row. Any error but a UserError fails the test."""
    for recording in open_store(path).recordings:
        for name in (
            "graph",
            "sources",
            "reports",
            "notices",
            "exceptions",
            "_repr_html_",
            "count_entries_by_watch",
        ):
            with suppress(UserError):
                callable(member := getattr(recording, name)) and member()
        with suppress(UserError):
            list(recording.runs), recording.get_run_rows(-1), recording.find("max>0")
        with suppress(UserError):
            for timeline in map(recording.timeline, recording.tensors):
                with suppress(UserError):
                    timeline._repr_html_(), timeline[:]
        for row in range(min(recording.rows, 100)):
            with suppress(UserError):
                yield row, recording.value(row)


@pytest.mark.parametrize("seed", range(2))
def test_damage_to_any_file_raises_only_user_errors(path, seed):
    batches, random = generate_batches(seed, runs=4, watches=5), np.random.default_rng(seed)
    write_batches(path, batches, commit_interval=4)
    if seed % 2:
        maintenance.compact_recording(open_store(path), open_store(path).recording())
    expected = list_entries(batches)
    chunks = [
        file
        for file in sorted(get_recording_directory(path).rglob("*"))
        if file.is_file() and file.name != "zarr.json"
    ]
    for file in [get_recording_directory(path) / "zarr.json", *chunks]:
        original = file.read_bytes()
        DAMAGE_FUNCTIONS[random.choice(list(DAMAGE_FUNCTIONS))](file)
        for row, value in read_all_values(path):
            assert_bitwise_equal(value, decode_value(expected[row]))
        corrupted = np.frombuffer(original, np.uint8).copy()
        corrupted[random.integers(len(original), size=3)] = random.choice([0, 48, 57, 127, 255], 3)
        file.write_bytes(corrupted.tobytes())
        list(read_all_values(path))
        file.write_bytes(original)


def change_attributes(file, **changes):
    metadata = json.loads(file.read_text())
    metadata["attributes"] |= changes
    file.write_text(json.dumps(metadata))


def test_newer_format_is_rejected_with_its_version(path):
    write_runs(path, RUNS)
    write_runs(path, RUNS, recording="other")
    change_attributes(get_recording_directory(path) / "zarr.json", tfdbg_broker_format=3, lengths="anything")
    store = open_store(path)
    assert [recording.id for recording in store.recordings] == ["other"]
    with pytest.raises(NewerFormat, match=f"recording {ID} is in format 3"):
        store.recording(ID)
    change_attributes(path / "zarr.json", tfdbg_broker_format=3)
    for function in (open_store, create_store):
        with pytest.raises(
            NewerFormat, match="is in format 3, and this release reads formats 1 to 2: upgrade"
        ):
            function(path)


@pytest.mark.parametrize("version", [0, "2", True, None])
def test_invalid_format_version_is_damage(path, version):
    change_attributes(path / "zarr.json", tfdbg_broker_format=version)
    with pytest.raises(DamagedStore, match="not a format number"):
        open_store(path)


@pytest.mark.parametrize("log", ["index", "catalog", "runs"])
def test_corrupt_length_is_rejected(path, log):
    lengths = write_runs(path, RUNS).manifest.lengths
    change_attributes(get_recording_directory(path) / "zarr.json", lengths=lengths | {log: 2**49})
    with pytest.raises(DamagedStore):
        open_store(path).recording()["a:0"][:]


@pytest.mark.parametrize(
    "key", ["watches/0/c.0.0", "watches/0", "watches", "index/offset", "catalog/c.0", "zarr.json", "."]
)
def test_symlinks_redirect_no_read_or_write_outside_store(path, tmp_path, key):
    write_batches(path, BATCHES, stop=4)
    inside, outside = get_recording_directory(path) / key, tmp_path / "outside"
    shutil.move(inside, outside)
    inside.symlink_to(outside)

    def read_outside_files():
        return {file: file.is_file() and file.read_bytes() for file in [outside, *outside.rglob("*")]}

    before = read_outside_files()
    with pytest.raises(DamagedStore, match="not a plain"):
        open_store(path).recording(ID)["a:0"][:]
    with suppress(UserError, OSError):
        write_batches(path, BATCHES)
    with suppress(UserError):
        maintenance.compact_recording(open_store(path), open_store(path).recording(ID))
    maintenance.remove_recording(path, ID)
    assert read_outside_files() == before
    assert open_store(path).list_ids() == []


def test_fifo_at_chunk_path_does_not_block(path):
    recording = write_runs(path, RUNS)
    (chunk := get_recording_directory(path) / "watches/1/c.0").unlink()
    os.mkfifo(chunk)
    with pytest.raises(DamagedStore, match="not a plain file"):
        recording["b:0"][-1]


def test_tensor_names_are_never_used_as_paths(path, tmp_path):
    names = ["../../../../x:0", "/etc/x:0", "zarr.json", "a\0b"]
    recording = write_runs(path, [dict.fromkeys(names, np.int8(run)) for run in range(2)])
    assert [recording[name][-1] for name in names] == [1] * 4
    assert (os.listdir(tmp_path), sorted(read_zarr_nodes(path))) == (["store"], ["0", "1", "2", "3"])
    with pytest.raises(UserError, match="not a valid recording id"):
        RecordingWriter(path, "../x").commit(Position())
