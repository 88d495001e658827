import json
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.support.cli_runner import run_command
from tests.support.sample_store import (
    FIRST_NONFINITE_RUN,
    HEALTH_ONLY,
    ODD_NAME,
    RUNS,
    generate_history,
    generate_values,
)
from tfdbg_broker.common.slicing import parse_slice
from tfdbg_broker.store.writer.store_setup import create_store


def parse_strict_json(result):
    assert (result.code, result.err) == (0, "")
    return json.loads(result.out, parse_constant=pytest.fail)


def test_ls_lists_recordings_and_the_tensors_of_the_last(sample):
    out = run_command("ls", sample).out
    assert re.search(r"^0 .* first\.py .* finished +2 ", out, re.M)
    assert re.search(rf"^dense/Relu:0 +float32 +\[16, 100\] +{RUNS} .* 1 NaN first in run 30$", out, re.M)
    assert re.search(rf"^{HEALTH_ONLY} .* not kept$", out, re.M)
    assert "An event was skipped." in out
    assert "\x1b" not in out


def test_ls_json_lists_recordings_and_tensors(sample):
    listing = parse_strict_json(run_command("ls", sample, "--json"))
    assert [(item["label"], item["runs"]) for item in listing["recordings"]] == [
        ("first.py", 2),
        ("train.py", RUNS),
    ]
    assert [item["tensor"] for item in listing["tensors"]] == list(generate_values(0))
    nonfinite = parse_strict_json(run_command("ls", sample, "--json", "--bad"))["tensors"]
    assert {item["tensor"]: item["first_bad_run"] for item in nonfinite} == {"dense/Relu:0": 30, "loss:0": 30}
    assert nonfinite[1]["health"]["min"] == "NaN"
    first = parse_strict_json(run_command("ls", sample, "--json", "--recording", "0", "--match", "^loss"))
    assert [(item["tensor"], item["entries"]) for item in first["tensors"]] == [("loss:0", 2)]


def test_ls_explains_an_empty_listing(sample, tmp_path):
    assert "no recordings yet" in run_command("ls", create_store(tmp_path / "new")).out
    assert "Near names: dense/Relu:0" in run_command("ls", sample, "--match", "dense/relu").out


@pytest.mark.parametrize("index", ["[::5, :2]", "3", "::-7, ::-40", "None, 2:4, None, 7:9", "-1, -1, None"])
def test_show_prints_exactly_the_sliced_values(sample, index):
    out = run_command("show", sample, "dense/Relu:0", "--time", "4", "--slice", index, "--all").out
    printed = [cell for line in re.findall(r"^\[.*?\](.*)", out, re.M) for cell in line.split()]
    assert np.array_equal(
        np.array(printed, np.float32), generate_values(4)["dense/Relu:0"][parse_slice(index)].ravel()
    )


def test_show_fits_a_wide_value_to_the_terminal_and_locates_its_nan(sample):
    out = run_command("show", sample, "dense/Relu").out
    value = generate_values(RUNS - 1)["dense/Relu:0"]
    assert max(map(len, out.splitlines())) <= 100
    assert re.search(rf"^\[15, :\] +{value[15, 0]!s} .* \.\.\. .* {value[15, 99]!s}$", out, re.M)
    assert "1 NaN" in out
    assert "at [3, 5]" in out
    assert out.splitlines()[-1].startswith("The middle is omitted")


def test_show_truncates_a_long_history_but_keeps_the_first_nonfinite_entry(sample):
    out = run_command("show", sample, "loss:0", "--time", ":").out
    rows = dict(re.findall(r"^ *\d+ +(\d+) +(\S+)$", out, re.M))
    assert (rows["0"], rows["29"], rows["30"], rows["49"]) == ("1.7e-05", "0.00051", "nan", "nan")
    assert "20" not in rows
    assert f"first in run {FIRST_NONFINITE_RUN}" in out


def test_show_json_adds_a_time_axis_for_a_range(sample):
    result = parse_strict_json(
        run_command("show", sample, "dense/Relu:0", "--time", "-21::10", "--slice", "3, 4:6", "--json")
    )
    assert result["runs"] == [29, 39, 49]
    assert result["health"]["nan"] == [0, 1, 1]
    values = np.array([[float(cell) for cell in row] for row in result["values"]])
    assert np.array_equal(values, generate_history("dense/Relu:0")[-21::10, 3, 4:6], equal_nan=True)


def test_show_explains_missing_values_and_keeps_health(sample):
    assert "Only its health was kept" in run_command("show", sample, HEALTH_ONLY).out
    result = parse_strict_json(run_command("show", sample, HEALTH_ONLY, "--json"))
    assert (result["values"], bool(result["absent"])) == (None, True)
    assert result["health"]["max"] == generate_values(RUNS - 1)[HEALTH_ONLY].max()
    assert "shapes differ" in run_command("show", sample, "growing:0", "--time", ":").out
    assert parse_strict_json(
        run_command("show", sample, "growing:0", "--time", ":3", "--slice", "-1", "--json")
    )["values"] == [
        [0, 1],
        [2, 3],
        [4, 5],
    ]
    assert "no elements" in run_command("show", sample, "empty:0").out


def test_show_escapes_control_characters(sample):
    out = run_command("show", sample, "words:0").out + run_command("show", sample, ODD_NAME).out
    assert "\x1b" not in out
    for text in ('"café, ☕"', r'"\x1b[31m\xff\n"', r"../<script>\x1b[2J:0", "1.5-2j", "not observed"):
        assert text in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["dense/relu:0"], "dense/Relu:0"),
        (["loss:0", "--time", "50"], "has 50 entries"),
        (["loss:0", "--time", "60:"], "selects nothing"),
        (["x:0", "--slice", "0, 3"], "out of range"),
        (["x:0", "--slice", "a"], "not an integer"),
        (["x:0", "--recording", "nope"], "nope"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_2(sample, arguments, cause):
    code, out, err = run_command("show", sample, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_ls_and_show_import_no_slow_library(sample):
    program = (
        "import sys; from tfdbg_broker.cli.main import parse_arguments\n"
        "for argv in (['ls', sys.argv[1]], ['show', sys.argv[1], 'dense/Relu:0']):\n"
        "    arguments = parse_arguments(argv); arguments.run_command(arguments)\n"
        "print(sorted({'numba', 'zarr', 'grpc', 'zmq', 'starlette', 'httpx'} & sys.modules.keys()))"
    )
    out = subprocess.run([sys.executable, "-c", program, sample], check=True, capture_output=True, text=True)
    assert out.stdout.splitlines()[-1] == "[]"
