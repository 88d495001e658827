import csv
import json

import numpy as np
import pytest

from tests.support.cli_runner import run_command
from tests.support.sample_store import HEALTH_ONLY, ODD_NAME, RUNS, generate_history, generate_values
from tfdbg_broker.cli.output import file_export
from tfdbg_broker.common.slicing import parse_slice, parse_time


@pytest.fixture
def export(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(file_export, "_BATCH_ELEMENTS", 50)  # so that small histories take several batches

    def export_file(name, *arguments):
        result = run_command("export", sample, *arguments, "-o", tmp_path / name)
        assert (result.code, result.err) == (0, "")
        return tmp_path / name

    return export_file


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("tensor", ["dense/Relu:0", "x:0", "loss:0", "empty:0", ODD_NAME])
@pytest.mark.parametrize(("time", "index"), [("-1", ""), (":", ""), ("::-3", "..., None"), ("7:8", "")])
def test_npy_export_is_bit_exact(export, tensor, time, index):
    loaded = np.load(export("a.npy", tensor, "--time", time, "--slice", index))
    expected = generate_history(tensor)[parse_time(time), *parse_slice(index)]
    assert (loaded.dtype, loaded.shape, loaded.tobytes()) == (
        expected.dtype,
        expected.shape,
        expected.tobytes(),
    )


def test_npz_export_has_values_runs_and_health_without_pickle(export):
    loaded = np.load(export("a.NPZ", "half:0", "--time", "::10"))
    assert np.array_equal(loaded["values"], generate_history("half:0")[::10].astype(np.float32))
    assert loaded["runs"].tolist() == [0, 10, 20, 30, 40]
    assert np.array_equal(loaded["max"], loaded["values"].max(axis=1))
    assert (
        np.load(export("b.npy", "words:0", "--time", ":2")).tolist()
        == generate_history("words:0")[:2].tolist()
    )


def test_csv_export_of_a_matrix_is_an_exact_grid_without_header(export):
    loaded = np.loadtxt(export("a.csv", "dense/Relu:0"), np.float32, delimiter=",")
    assert np.array_equal(loaded, generate_values(RUNS - 1)["dense/Relu:0"], equal_nan=True)


def test_csv_export_of_a_history_has_index_columns(export):
    assert read_csv_rows(export("a.csv", "loss:0", "--time", "29:31")) == [
        ["run", "value"],
        ["29", "0.00051"],
        ["30", "nan"],
    ]
    header, *rows = read_csv_rows(export("b.csv", "x:0", "--time", "::-1"))
    assert header == ["run", "axis0", "axis1", "0", "1", "2", "3"]
    history, table = generate_history("x:0"), np.array(rows, int)
    assert len(table) == RUNS * 6
    assert np.array_equal(history[*table[:, :3].T], table[:, 3:])


def test_csv_export_escapes_formulas(export):
    assert read_csv_rows(export("a.csv", "words:0")) == [["'=SUM(A1:A9)"], ["café, ☕"], ["\x1b[31m\\xff\n"]]


@pytest.mark.parametrize("text", ["+1", "-A1", "@x", "  =1", "\tx", "\N{FULLWIDTH EQUALS SIGN}1"])
def test_every_formula_prefix_is_escaped(text):
    assert file_export._format_text_cell(text.encode()) == f"'{text}"


def test_graph_export_is_strict_json(export):
    text = export("graph.json", "--graph").read_text()
    assert {"nodes", "scopes"} <= json.loads(text, parse_constant=pytest.fail).keys()
    assert "unwatched" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["growing:0", "--time", ":", "-o", "old.npy"], "shape"),
        ([HEALTH_ONLY, "-o", "old.npy"], "kept"),
        (["loss:0", "-o", "a.txt"], ".npy, .npz or .csv"),
        (["loss:0"], "-o"),
        (["loss:0", "-o", "missing/a.npy"], "No such file"),
        (["loss:0", "--graph", "-o", "a.json"], "exactly one of"),
        (["--graph", "-o", "old.npy"], "JSON"),
    ],
)
def test_failed_export_reports_the_cause_and_changes_no_file(sample, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.npy").write_text("earlier")
    code, _, err = run_command("export", sample, *arguments)
    assert (code, err.count("\n")) == (2, 1)
    assert cause in err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.npy": "earlier"}
