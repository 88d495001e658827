"""Finding recordings, tensors, runs and entries."""

import copy
import gc
import resource
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.unit.store.model import (
    CLOSED,
    ID,
    OPENED,
    build_entry,
    build_run_events,
    write_batches,
    write_runs,
)
from tfdbg_broker.errors import UserError
from tfdbg_broker.proto import events
from tfdbg_broker.proto.events import EntryBatch, Position, RunEnded, RunKind, RunStarted
from tfdbg_broker.store import UnknownTensor, open_store
from tfdbg_broker.store.errors import InvalidEvent
from tfdbg_broker.store.writer.recording_writer import RecordingWriter
from tfdbg_broker.store.writer.store_setup import create_store, find_unclosed_recordings, lock_store

ONE_RUN = [{"dense/Relu:0": np.float32([1, 2]), "café:0": np.int8(1)}]


def test_recording_is_selected_by_position_or_id_prefix(path):
    for name in ("20270102-b", "20270101-a", "20270102-c"):
        write_runs(path, ONE_RUN, recording=name)
    store = open_store(f" file://{path} ")
    assert [snapshot.id for snapshot in store.recordings] == ["20270101-a", "20270102-b", "20270102-c"]
    assert [store.recording(key).id[-1] for key in (None, 0, "-2", " 20270101 ")] == ["c", "a", "b", "a"]
    for key, cause in (
        (3, "position from 0 to 2"),
        ("20270102", "pass a longer prefix"),
        ("../x", "no recording"),
    ):
        with pytest.raises(UserError, match=cause):
            store.recording(key)


def test_recording_is_selected_by_unambiguous_label(path):
    labels = {"a1": "train.py", "a2": "café.py (rank 1)", "a3": "train.py", "a4": "0", "a5": "a", "a6": "77"}
    for name, label in labels.items():
        write_batches(path, [[events.RecordingOpened(label, "torch", 1.8e9)], [CLOSED]], recording=name)
    store = open_store(path)
    keys = (" cafe\N{COMBINING ACUTE ACCENT}.py (rank 1) ", "0", "a", "77")
    assert [store.resolve_id(key) for key in keys] == ["a2", "a1", "a5", "a6"]
    with pytest.raises(UserError, match=r"2 recordings have the label 'train.py'.* 2 \(a3\), 0 \(a1\)$"):
        store.recording("train.py")
    for key in ("train", 77):
        with pytest.raises(UserError, match="there is no recording"):
            store.recording(key)


@pytest.mark.parametrize("is_read_before", [False, True])
def test_snapshot_ignores_later_commits(path, is_read_before):
    def create_batch(run):
        kind = RunKind((f"graph{run}",))
        return [
            events.GraphPart(f"graph{run}", [events.Node(f"t{run}", "Op")]),
            events.SourceFile("train.py", [f"x = {run}"], modified=bool(run)),
            RunStarted(run, run, kind),
            EntryBatch([build_entry(name, run, np.ones(run + 1)) for name in ("t0:0", f"u{run}:0")]),
            RunEnded(0, run + 0.5, kind),
            events.Report(run, "", {"loss": run, f"metric{run}": run}),
            events.Notice("skipped", f"Text {run}."),
            events.Notice(f"code{run}", "Text."),
            events.ProgramException("ValueError", str(run), "", run),
        ]

    def read_state(recording):
        timeline = recording["t0:0"]
        return copy.deepcopy(
            [
                *(recording.notices, recording.exceptions, recording.forms, recording.watches),
                *(recording.tensors, recording.sources, recording.modified_sources),
                *(list(recording.runs), recording.runs.kinds, list(recording.graph.nodes)),
                {name: series.values.tolist() for name, series in recording.reports.items()},
                *(timeline.shape, timeline.rows.tolist(), timeline[-1].tolist(), "u1:0" in recording),
                [counts.tolist() for counts in recording.count_entries_by_watch()],
            ]
        )

    batches = [[OPENED], create_batch(0), create_batch(1)]
    expected = read_state(write_batches(path, batches, stop=2))
    snapshot = open_store(path).recording()
    if is_read_before:
        read_state(snapshot)
    write_batches(path, batches)
    assert all(new != old for new, old in zip(read_state(snapshot.refreshed()), expected, strict=True))
    assert read_state(snapshot) == expected


def test_open_store_explains_invalid_location(path, tmp_path):
    write_runs(path, ONE_RUN)
    causes = {
        tmp_path / "no": "no such directory",
        tmp_path: "not a store",
        path / "recordings" / ID: "two directories up",
    }
    for location, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            open_store(location)


def test_store_is_owner_only_and_ignores_only_its_own_files(path, tmp_path):
    write_runs(path, ONE_RUN)
    assert not [file for file in [path, *path.rglob("[!.]*")] if file.stat().st_mode & 0o077]
    assert (path / ".gitignore").read_text() == "*\n"
    assert "*" not in (create_store(tmp_path) / ".gitignore").read_text()


def test_tensor_lookup_normalizes_name(path):
    recording = write_runs(path, ONE_RUN)
    assert recording[" dense/Relu "].tensor == "dense/Relu:0"
    assert recording["cafe\N{COMBINING ACUTE ACCENT}"].tensor == "café:0"
    with pytest.raises(UnknownTensor, match="Near names: dense/Relu:0"):
        recording["dense/relu:0"]


def test_tensor_on_two_devices_has_two_timelines(path):
    entries = [build_entry("x:0", 0, number, device=f"/task:{number}/CPU:0") for number in (0, 1)]
    recording = write_batches(path, [[OPENED], build_run_events(0, entries), [CLOSED]])
    assert recording.tensors == ["x:0"]
    assert recording.timeline("x:0", device="task:1")[-1] == 1
    with pytest.raises(UserError, match="several devices"):
        recording["x:0"]


def test_runs_reports_sources_and_notices_round_trip(path):
    kind = RunKind(fetches=("loss:0",))
    batch = [
        events.SourceFile("train.py", ["x = 1"]),
        RunStarted(0, 10.0, RunKind()),
        EntryBatch([build_entry("x:0", 0, 0.0)]),
        RunStarted(1, 11.0, kind),
        EntryBatch([build_entry("x:0", 1, 1.0), build_entry("late:0", 0, 2.0)]),
        RunEnded(0, 12.0, kind),
        events.Report(1, "head", {"loss": 0.5}),
        *[events.Notice("skipped", "It was skipped.", 2)] * 2,
    ]
    recording = write_batches(path, [[OPENED], batch])
    assert [run[1:5] for run in recording.runs] == [(10, 12, kind, True), (11, None, kind, False)]
    assert [recording.get_run_rows(run).tolist() for run in (0, 1)] == [[0, 2], [1]]
    assert recording.reports["head/loss"].values.tolist() == [0.5]
    assert recording.sources == {"train.py": ["x = 1"]}
    assert recording.notices == [events.Notice("skipped", "It was skipped.", 4)]
    assert (recording.run_count, recording.rows) == (2, 3)


@pytest.mark.usefixtures("small_chunks")
def test_find_and_entry_counts_match_linear_search(path):
    values = np.random.default_rng(0).normal(size=(60, 30))
    values[[20, 41], [3, 17]] = np.nan
    recording = write_runs(
        path, [{f"t{watch}:0": value for watch, value in enumerate(row)} for row in values]
    )
    assert (recording.find("nan"), recording.find("bad", backwards=True)) == (20 * 30 + 3, 41 * 30 + 17)
    assert recording.find("max>2", start=700) == 700 + np.argmax(values.ravel()[700:] > 2)
    assert recording.find("nan in ^t17") == 41 * 30 + 17
    assert recording.find("nan", stop=20 * 30 + 3) is None
    counts, last_rows = recording.count_entries_by_watch(65)
    assert (counts[4:6].tolist(), last_rows[4:6].tolist()) == ([3, 2], [64, 35])
    assert all(recording[f"t{watch}"].rows.tolist() == list(range(watch, 1800, 30)) for watch in range(30))


def test_status_reflects_writer_and_store_locks(path):
    store = open_store(path)
    with RecordingWriter(path, ID) as writer:
        writer.apply(OPENED)
        writer.commit(Position())
        assert (store.recording().status, find_unclosed_recordings(path)) == ("live", [])
        with pytest.raises(UserError, match="is being written"):
            RecordingWriter(path, ID)
    with lock_store(path):
        assert (store.recording().status, find_unclosed_recordings(path)) == ("live", [ID])
    assert store.recording().status == "interrupted"


def test_writer_skips_invalid_events_and_stays_usable(path):
    truncated, unknown = (
        build_entry("a:0", 0, [1, 2], data=memoryview(b"1")),
        build_entry("b:0", 0, 1, "float7"),
    )
    with RecordingWriter(path, ID) as writer:
        for event in (
            RunStarted(-1, 0.0, RunKind()),
            EntryBatch([truncated, build_entry("c:0", 0, 3.0), unknown]),
        ):
            with pytest.raises(InvalidEvent):
                writer.apply(event)
        writer.commit(Position())
    recording = open_store(path).recording()
    assert (recording.tensors, recording["c"][:].tolist(), recording["c"].health["max"].tolist()) == (
        ["c:0"],
        [3],
        [3],
    )


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("budget", [None, 1_000_000])
def test_concurrent_reader_sees_only_complete_commits(path, budget):
    runs = [{"x:0": np.full(700 + run % 2, run), "c:0": np.ones(3)} for run in range(150)]
    store, seen_run_counts = open_store(path), set()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(write_runs, path, runs, budget, commit_interval=1)
        while not future.done() or not seen_run_counts:
            for recording in (snapshot for snapshot in store.recordings if snapshot.rows):
                seen_run_counts.add(count := recording.run_count)
                assert recording.rows == 2 * count
                assert recording["x:0"].health["max"].tolist() == list(range(count))
                try:
                    assert (recording["x:0"][-1] == count - 1).all() and recording["c:0"][-1].all()
                except LookupError:
                    assert recording.refreshed().evicted
    assert future.result().status == "finished"


def test_many_watches_need_few_file_descriptors(path):
    runs = [{f"t{watch}:0": np.float32([watch, run]) for watch in range(1000)} for run in range(2)]
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        recording = write_runs(path, runs, commit_interval=1)
        assert [recording[name][-1].tolist() for name in runs[0]] == [[watch, 1] for watch in range(1000)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_writer_memory_does_not_grow_with_entry_count(path):
    def write_and_measure_memory(writer, runs):
        for run in runs:
            for event in build_run_events(
                run, [build_entry(f"t{watch}:0", run, [watch, run]) for watch in range(20)]
            ):
                writer.apply(event)
        writer.commit(Position())
        # The interpreter's free lists and attribute cache hold tens of kilobytes that are not the writer's.
        gc.collect()
        (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
        return tracemalloc.get_traced_memory()[0]

    with RecordingWriter(path, ID) as writer:
        write_and_measure_memory(writer, range(10))
        tracemalloc.start()
        try:
            sizes = [
                write_and_measure_memory(writer, range(start, start + 100)) for start in range(10, 410, 100)
            ]
        finally:
            tracemalloc.stop()
    assert sizes[-1] - sizes[0] < 300 * 20 * 4


def test_reprs_summarize_and_escape_names(path):
    name = "<script>\x1b[2J:0"
    recording = write_runs(
        path, [{name: np.float32([1.7e-5, np.nan if run > 19 else 1])} for run in range(30)]
    )
    store, timeline = open_store(path), recording[name]
    assert ID in repr(store) and "30 runs" in repr(store)
    assert "30 entries, first non-finite value in <script>\\x1b[2J:0 at run 20" in repr(recording)
    assert "30 entries of float32[2], runs 0 to 29, non-finite values in 10 from run 20" in repr(timeline)
    for markup in (recording._repr_html_(), timeline._repr_html_()):
        assert "&lt;script&gt;" in markup and "<script>" not in markup and "1.7e-05" in markup
    assert "train.py" in store._repr_html_()
