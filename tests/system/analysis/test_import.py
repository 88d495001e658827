"""Imports real dumps of both formats, corrupt dumps, and directories without a dump."""

import json
import shutil
import struct
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cli_runner import run_command
from tfdbg_broker.analysis.diff import diff
from tfdbg_broker.analysis.explain import explain
from tfdbg_broker.analysis.graph_export import export_graph
from tfdbg_broker.importers import find_dumps, import_dump
from tfdbg_broker.importers.debugger_v2.tfrecord import compute_checksum
from tfdbg_broker.store import open_store

MODES_WITH_HEALTH = ["CURT_HEALTH", "CONCISE_HEALTH", "FULL_HEALTH", "FULL_TENSOR"]


def copy_dump(dumps, name, tmp_path):
    return shutil.copytree(dumps.directory / name, tmp_path / "dump")


def run_import(directory, store):
    code, stdout, stderr = run_command("import", directory, "--store", store, "--json")
    assert code == 0, stderr
    return json.loads(stdout)["recordings"]


def test_session_dump_values_match_the_program(either_session_dumps):
    recordings = either_session_dumps.recordings
    for name in ("reference", "resource", "optimized", "split"):
        timeline = recordings[name]["loss:0"]
        np.testing.assert_array_equal(timeline[:], np.load(either_session_dumps.directory / f"{name}.npy"))
        assert timeline.runs.tolist() == [0, 1, 2]
    assert recordings["dtypes"]["bfloat16:0"][0].dtype == ml_dtypes.bfloat16
    assert recordings["dtypes"]["text:0"][0].tolist() == [b"\xff\x00", b""]
    losses = np.load(either_session_dumps.directory / "summaries.npy")
    summaries = recordings["summaries"].timeline("loss:0", debug_op="DebugNumericSummary")
    np.testing.assert_array_equal(summaries.health["max"], losses)


def test_session_dumps_support_explain_and_diff(session_dumps):
    recordings = session_dumps.recordings
    explanation = explain(recordings["log_of_zero"])
    assert (explanation.findings[0].tensor, explanation.harmful) == ("log:0", True)
    assert "fused Abs, Log" in explanation.findings[0].horizon
    assert any("opt_level" in note for note in explanation.notes)
    [counted] = explain(recordings["counted"]).findings
    assert (counted.tensor, counted.harmful) == ("root:0", True)
    assert "only for NaN" in counted.horizon
    assert diff(recordings["optimized"], recordings["split"]).first is None
    assert diff(recordings["reference"], recordings["split"]).first is not None


@pytest.mark.parametrize("mode", MODES_WITH_HEALTH)
@pytest.mark.parametrize("execution", ["function", "eager"])
def test_v2_mode_with_health_locates_the_origin_line(v2_dumps, execution, mode):
    recording = v2_dumps.recordings[f"{execution}/{mode}"]
    [finding] = explain(recording).findings
    assert (finding.op, finding.run, finding.harmful) == ("Log", 3, True)
    assert (finding.file, finding.line) == (str(v2_dumps.script), v2_dumps.find_line("culprit: plain"))
    assert recording.run_count == 5


@pytest.mark.parametrize("mode", ["NO_TENSOR", "SHAPE"])
@pytest.mark.parametrize("execution", ["function", "eager"])
def test_v2_mode_without_health_is_inconclusive(v2_dumps, execution, mode):
    recording = v2_dumps.recordings[f"{execution}/{mode}"]
    explanation = explain(recording)
    assert explanation.verdict == "inconclusive"
    assert any("FULL_HEALTH" in gap for gap in explanation.gaps)


@pytest.mark.parametrize("name", ["nested", "keras", "session"])
def test_v2_origin_is_located_in_nested_functions_keras_and_sessions(v2_dumps, name):
    [finding] = explain(v2_dumps.recordings[name]).findings
    assert (finding.op, finding.run, finding.line) == ("Log", 3, v2_dumps.find_line(f"culprit: {name}"))


def test_v2_values_round_trip(v2_dumps):
    logs = v2_dumps.recordings["function/FULL_TENSOR"]["run_step/Log:0"][:, 0, 1]
    np.testing.assert_allclose(logs, [np.log(3), np.log(2), 0, -np.inf, -np.inf], rtol=1e-6)
    recording = v2_dumps.recordings["dtypes"]
    values = [recording[tensor][0] for tensor in recording.tensors]
    assert values.pop().tolist() == [b"A\xff", b""]
    assert [value.tolist() for value in values] == [3, [0, 2]] * 6 + [True, [False, True], 3, [0, 2]]
    assert len({value.dtype for value in values}) == 8


def test_circular_buffer_is_a_coverage_gap(v2_dumps):
    assert any("circular_buffer_size=-1" in gap for gap in explain(v2_dumps.recordings["buffered"]).gaps)


def test_v2_programs_are_separate_recordings_and_workers_are_merged(v2_dumps, tmp_path):
    directory = copy_dump(v2_dumps, "session", tmp_path)
    shutil.copytree(v2_dumps.directory / "nested", directory, dirs_exist_ok=True)
    assert sorted(result["entries"] for result in run_import(directory, tmp_path / "store")) == sorted(
        v2_dumps.recordings[name].rows for name in ("session", "nested")
    )
    assert len({path.stem for path in (v2_dumps.directory / "workers").iterdir()}) == 2
    recording = v2_dumps.recordings["workers"]
    assert recording.rows == v2_dumps.recordings["session"].rows
    assert explain(recording).findings[0].line == v2_dumps.find_line("culprit: session")


def test_truncated_v2_dump_imports_the_readable_records(v2_dumps, tmp_path):
    [traces] = copy_dump(v2_dumps, "session", tmp_path).glob("*.graph_execution_traces")
    traces.write_bytes(traces.read_bytes()[:-9])
    code, stdout, _ = run_command("import", traces.parent, "--store", tmp_path / "store")
    assert code == 0
    assert "14 entries, 1 skipped" in stdout
    assert "truncated" in stdout


def test_corrupt_session_dump_files_are_counted_as_skipped(session_dumps, tmp_path):
    directory = copy_dump(session_dumps, "resource", tmp_path)
    first, second, _ = sorted(directory.rglob("loss_0_DebugIdentity_*"))
    first.write_bytes(first.read_bytes()[:-3])
    second.write_bytes(b"")
    [result] = run_import(directory, tmp_path / "store")
    assert (result["runs"], result["skipped"]) == (3, 2)
    assert open_store(tmp_path / "store").recordings[-1]["loss:0"].runs.tolist() == [2]


def test_single_run_directory_is_imported(session_dumps, tmp_path):
    [result] = run_import(next((session_dumps.directory / "resource").iterdir()), tmp_path / "store")
    assert result["runs"] == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent", "does not exist"),
        ("events.out.tfevents.1", "not a directory"),
        (".", "TensorBoard's event files"),
    ],
)
def test_directory_without_a_dump_is_rejected_with_the_expected_layout(tmp_path, name, cause):
    (tmp_path / "events.out.tfevents.1").touch()
    code, _, stderr = run_command("import", tmp_path / name, "--store", tmp_path / "store")
    assert code == 2
    assert cause in stderr
    assert "enable_dump_debug_info" in stderr
    assert not (tmp_path / "store").exists()


def test_import_reports_progress_and_does_not_import_tensorflow(v2_dumps, session_dumps, tmp_path):
    for dump in (*find_dumps(v2_dumps.directory / "nested"), *find_dumps(session_dumps.directory / "split")):
        byte_counts = []
        import_dump(dump, tmp_path / "store", byte_counts.append)
        assert 0.99 * dump.size < sum(byte_counts) <= dump.size
    shutil.copytree(session_dumps.directory / "dtypes", tmp_path / "both/old")
    shutil.copytree(v2_dumps.directory / "nested", tmp_path / "both/new")
    script = (
        "import sys; sys.modules['tensorflow'] = None; from tfdbg_broker.cli.main import main; exit(main())"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, "import", "both"], cwd=tmp_path, capture_output=True
    )
    assert process.stdout.count(b"Imported") == 2, process.stderr


EDITS = st.lists(
    st.tuples(st.integers(0, 10**6), st.integers(0, 10**6), st.binary(max_size=3)), min_size=1, max_size=12
)


def apply_edit(data, offset, replacement):
    offset %= len(data) or 1
    return data[:offset] + replacement + data[offset + max(len(replacement), 1) :]


def iter_records(data):
    while data:
        [length] = struct.unpack_from("<Q", data)
        yield data[12 : 12 + length]
        data = data[16 + length :]


def frame_record(record):
    """Frame `record` with valid checksums, so that its corruption reaches the parsers."""
    length = struct.pack("<Q", len(record))
    return (
        length
        + struct.pack("<I", compute_checksum(length))
        + record
        + struct.pack("<I", compute_checksum(record))
    )


def assert_usable(directory):
    for dump in find_dumps(directory / "dump"):
        if recording_id := import_dump(dump, directory / "store").recording:
            recording = open_store(directory / "store").recording(recording_id)
            assert explain(recording).summary
            assert export_graph(recording)["recording"] == recording_id
    shutil.rmtree(directory)


@settings(max_examples=40)
@given(name=st.sampled_from(["devices", "log_of_zero", "dtypes", "counted"]), edits=EDITS)
def test_fuzzed_session_dump_imports_without_error(session_dumps, tmp_path_factory, name, edits):
    directory = tmp_path_factory.mktemp("fuzz")
    files = sorted(path for path in copy_dump(session_dumps, name, directory).rglob("*") if path.is_file())
    for choice, offset, replacement in edits:
        path = files[choice % len(files)]
        path.write_bytes(apply_edit(path.read_bytes(), offset, replacement))
    assert_usable(directory)


@settings(max_examples=40)
@given(name=st.sampled_from(["nested", "dtypes", "eager/CONCISE_HEALTH", "function/SHAPE"]), edits=EDITS)
def test_fuzzed_v2_dump_imports_without_error(v2_dumps, tmp_path_factory, name, edits):
    directory = tmp_path_factory.mktemp("fuzz")
    (directory / "dump").mkdir()
    paths = sorted(path for path in (v2_dumps.directory / name).iterdir() if path.suffix != ".source_files")
    files = {path.name: list(iter_records(path.read_bytes())) for path in paths}
    nonempty_files = [records for records in files.values() if records]
    for choice, offset, replacement in edits:
        records = nonempty_files[choice % len(nonempty_files)]
        index = choice // len(nonempty_files) % len(records)
        records[index] = apply_edit(records[index], offset, replacement)
    for file, records in files.items():
        (directory / "dump" / file).write_bytes(b"".join(map(frame_record, records)))
    assert_usable(directory)
