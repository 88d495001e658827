"""Reading each kind of value, through `open_store` and through plain Zarr."""

import numpy as np
import pytest
import zarr

from tests.unit.store.model import (
    CLOSED,
    DTYPES,
    ID,
    OPENED,
    assert_bitwise_equal,
    assert_matches_events,
    assert_zarr_matches_events,
    build_entry,
    build_run_events,
    generate_value,
    read_watch_nodes,
    write_batches,
    write_runs,
)
from tfdbg_broker.store import ShapesDiffer, ValueNotKept
from tfdbg_broker.store.maintenance import measure_disk_usage


def test_every_dtype_round_trips_bitwise(path):
    random = np.random.default_rng(0)
    values = {dtype: generate_value(random, dtype, (3, 4, 5)) for dtype in DTYPES}
    runs = [
        build_run_events(run, [build_entry(dtype, run, values[dtype][run], dtype) for dtype in DTYPES])
        for run in range(3)
    ]
    batches = [[OPENED], *runs, [CLOSED]]
    recording = write_batches(path, batches)
    for dtype, history in values.items():
        assert recording[dtype].dtype == dtype
        assert_bitwise_equal(recording[dtype][:], history)
        assert_bitwise_equal(recording[dtype][::-1, 1, ::2], history[::-1, 1, ::2])
    assert_matches_events(recording, batches)
    assert_zarr_matches_events(path, batches)


@pytest.mark.parametrize(("runs", "size"), [(1, 3), (70, 16_384), (40, 50_001), (3, 1_500_001)])
def test_plain_zarr_reads_finalized_timeline(path, runs, size):
    history = generate_value(np.random.default_rng(size), "float32", (runs, size))
    history[-1] = 0  # equal to the fill value
    write_runs(path, [{"a/b:0": value} for value in history], commit_interval=7)
    array = read_watch_nodes(path)["a/b:0"]
    assert_bitwise_equal(array[:], history)
    assert array.nchunks_initialized == array.nchunks


def test_plain_zarr_sees_no_rows_of_unclosed_recording(path):
    recording = write_runs(path, [{"x:0": np.float32([run, 1])} for run in range(5)], closed=False)
    assert (recording.status, len(recording["x:0"])) == ("interrupted", 5)
    nodes = dict(zarr.open_group(path / "recordings", mode="r").members(max_depth=None))
    assert {node.shape[0] for node in nodes.values() if isinstance(node, zarr.Array)} == {0}
    assert read_watch_nodes(path)["x:0"].attrs["unfinished"]


@pytest.mark.parametrize("size", [500, 100_000])
def test_constant_is_stored_once(path, size):
    value = np.arange(size, dtype=np.float32)
    recording = write_runs(
        path, [{"c:0": value, "s:0": np.array([b"same"], object)}] * 300, commit_interval=50
    )
    assert measure_disk_usage(path / "recordings" / ID / "watches") < value.nbytes + 50_000
    assert_bitwise_equal(recording["c:0"][::50], np.tile(value, (6, 1)))
    assert recording["s:0"][:, 0].tolist() == [b"same"] * 300


def test_repeated_large_value_is_deduplicated_in_plain_zarr_array(path):
    history = np.repeat(np.random.default_rng(0).random((2, 100_000), np.float32), 40, axis=0)
    history[60, 1] += 1  # between the bytes that are sampled
    write_runs(path, [{"frozen:0": value} for value in history], commit_interval=9)
    assert_bitwise_equal(read_watch_nodes(path)["frozen:0"][:], history)
    assert measure_disk_usage(path) < history.nbytes / 8


def test_changing_shapes_share_one_array(path):
    values = [np.full((1 + run, 3), run, np.int32) for run in range(200)]
    timeline = write_runs(path, [{"x:0": value} for value in values])["x:0"]
    assert timeline.shape is None
    for actual, value in zip(timeline, values, strict=True):
        assert_bitwise_equal(actual, value)
    assert_bitwise_equal(timeline[:, -1], np.stack([value[-1] for value in values]))
    assert sorted(read_watch_nodes(path)["x:0"].array_keys()) == ["flat", "stacked-0"]
    with pytest.raises(
        ShapesDiffer, match=r"x:0 .* int32\[4, 3\] at entry 3 \(run 3\); int32\[5, 3\] at entry 4"
    ):
        timeline[3:5]


def test_missing_value_error_names_its_entries(path):
    runs = [
        build_run_events(run, [build_entry("x:0", run, [1.0, run], **({} if run > 2 else {"data": None}))])
        for run in range(5)
    ]
    timeline = write_batches(path, [[OPENED], *runs, [CLOSED]])["x:0"]
    assert timeline.kept.tolist() == [False, False, False, True, True]
    assert timeline[timeline.kept, 1].tolist() == [3, 4]
    assert timeline.health["zero"].tolist() == [-1, -1, -1, 0, 0]
    with pytest.raises(ValueNotKept, match=r"x:0 at entries 0 to 2 \(runs 0 to 2\) was not kept"):
        timeline[:]
    with pytest.raises(ValueNotKept, match="entries 0 to 2"):
        list(timeline)


def test_modifying_returned_value_does_not_affect_store(path):
    timeline = write_runs(path, [{"x:0": np.full(100_000, run, np.float32)} for run in range(2)])["x:0"]
    timeline[-1][:] = timeline[:][:] = 7
    assert timeline[:, 0].tolist() == [0, 1]
