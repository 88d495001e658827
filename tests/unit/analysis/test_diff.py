"""The first difference between two recordings."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import floats, sampled_from

from tests.support.analysis.recording_builder import SOURCE, build_node, write_recording
from tests.support.cli_runner import run_command
from tfdbg_broker.analysis.diff import diff
from tfdbg_broker.analysis.diff.comparison import _compute_errors, _is_certainly_close
from tfdbg_broker.proto.events import RunKind

NODES = [
    build_node("x", "Placeholder", role="feed"),
    build_node("left", "Tanh", "x"),
    build_node("right", "Exp", "x"),
    build_node("loss", "AddV2", "left", "right"),
]


def generate_runs(count=6, drift=lambda run: 0):
    """Yield `count` runs, in each of which `drift(run)` is added to one element of `right`."""
    for run in range(count):
        x = np.random.default_rng(run).normal(size=(3, 4)).astype(np.float32)
        left, right = np.tanh(x), np.exp(x)
        right[1, 2] += drift(run)
        yield {"x": x, "left": left, "right": right, "loss": left + right}


def compute_drift(run):
    return max(run - 2, 0) * 0.25


@pytest.fixture
def record_runs(tmp_path):
    return lambda values, nodes=NODES, **options: write_recording(
        tmp_path, values, nodes, ["loss"], **options
    )


def test_first_difference_has_error_growth_and_line(record_runs):
    comparison = diff(record_runs(generate_runs()), record_runs(generate_runs(drift=compute_drift)))
    first = comparison.first
    assert (first.tensor, first.run, first.index, first.count) == ("right:0", 3, (1, 2), 1)
    assert (first.file, first.line, first.error) == (SOURCE, 3, pytest.approx(0.25))
    assert [difference.tensor for difference in comparison.following] == ["loss:0"]
    assert comparison.growth[0].errors == pytest.approx([compute_drift(run) for run in range(6)])


def test_reordered_parallel_ops_compare_same(record_runs):
    swapped = ({name: run[name] for name in ("x", "right", "left", "loss")} for run in generate_runs())
    comparison = diff(record_runs(generate_runs()), record_runs(swapped))
    assert (comparison.verdict, comparison.by_values) == ("same", 24)


def test_tolerance_accepts_rounding_and_is_configurable(record_runs):
    baseline, rounded = record_runs(generate_runs()), record_runs(generate_runs(drift=lambda run: 1e-6))
    assert diff(baseline, rounded).first is None
    assert diff(baseline, rounded, rtol=0).first.run == 0
    assert diff(baseline, record_runs(generate_runs(drift=compute_drift)), atol=0.3).first.run == 4


@pytest.mark.parametrize(
    ("values", "other_values", "differs"),
    [
        (np.nan, np.nan, False),
        (np.inf, np.inf, False),
        (np.nan, 1.0, True),
        (np.inf, -np.inf, True),
        (1e-12, 2e-12, True),
        (2**62, 2**62 + 1, True),
        ([1.0, 2.0], [1.0, 2.0, 3.0], True),
        (np.array([b"a"], object), np.array([b"b"], object), True),
    ],
)
def test_special_values_compare_by_identity(record_runs, values, other_values, differs):
    assert bool(diff(record_runs([{"x": values}]), record_runs([{"x": other_values}])).first) == differs


def test_renumbered_nodes_and_extra_runs_are_aligned(record_runs):
    nodes = [
        build_node("x", "Placeholder"),
        build_node("Tanh", "Tanh", "x"),
        build_node("Cast", "Cast", "Tanh"),
    ]
    other_nodes = [
        nodes[0],
        build_node("Cast", "Cast", "x"),
        build_node("Tanh", "Tanh", "Cast"),
        build_node("Cast_1", "Cast", "Tanh"),
    ]
    values = [{"x": run["x"], "Tanh": run["left"], "Cast": run["left"]} for run in generate_runs(4)]
    other_values = [
        {"x": run["x"], "Cast": run["x"], "Tanh": run["left"], "Cast_1": run["left"]}
        for run in generate_runs(6)
    ]
    comparison = diff(record_runs(values, nodes), record_runs(other_values, other_nodes))
    assert (comparison.first, comparison.renamed) == (None, {"Cast:0": "Cast_1:0"})
    assert (comparison.other_unmatched.tensors, comparison.other_unmatched.runs) == (["Cast:0"], 2)


def test_unpaired_run_is_skipped(record_runs):
    train, evaluate = (
        RunKind(("graph",), fetches=("loss:0",), phase=phase) for phase in ("train", "evaluate")
    )
    first, second, extra = generate_runs(3)
    recording = record_runs([first, second], kinds=[train] * 2)
    comparison = diff(recording, record_runs([first, extra, second], kinds=[train, evaluate, train]))
    assert (comparison.first, comparison.other_unmatched.runs) == (None, 1)


def test_health_is_compared_when_values_are_not_kept(record_runs):
    comparison = diff(
        record_runs(generate_runs()), record_runs(generate_runs(drift=compute_drift), keep=False)
    )
    assert (comparison.first.tensor, comparison.first.run, comparison.first.compared) == (
        "right:0",
        3,
        "health",
    )
    assert "compared by health" in comparison.notes[0]


def test_difference_in_last_chunk_is_found(record_runs):
    value = np.zeros((3, 1500, 1000), np.float32)
    changed = value.copy()
    changed[-1, -1, -1] = 1
    assert diff(record_runs([{"x": value}]), record_runs([{"x": changed}])).first.index == (2, 1499, 999)


def test_disjoint_tensors_are_inconclusive(record_runs):
    comparison = diff(record_runs([{"left": 1.0}]), record_runs([{"right": 1.0}]))
    assert (comparison.verdict, comparison.summary) == (
        "inconclusive",
        "Inconclusive: nothing could be compared.",
    )
    assert any("only the first recording observed (left:0)" in gap for gap in comparison.gaps)
    assert any("only the second recording observed (right:0)" in gap for gap in comparison.gaps)


def test_diff_command_exits_by_verdict(record_runs, tmp_path):
    record_runs(generate_runs())
    usage_error = run_command("diff", tmp_path)
    assert (usage_error.code, usage_error.err.count("\n")) == (2, 1)
    record_runs(generate_runs())
    same = run_command("diff", tmp_path, "--json")
    assert (same.code, json.loads(same.out)["verdict"]) == (0, "same")
    record_runs(generate_runs(4))
    shorter = run_command("diff", tmp_path)
    assert shorter.code == 3
    assert "runs 4 to 5 of the first recording" in shorter.out
    assert "No difference" not in shorter.out
    record_runs(generate_runs(drift=compute_drift))
    different = run_command("diff", tmp_path)
    assert different.code == 1
    assert "right:0 in run 3" in different.out


@given(
    arrays(np.float32, (2, 1), elements=floats(width=32)),
    floats(0, 2),
    sampled_from([0, 1e-5, 0.1, 3]),
    sampled_from([0, 1e-45, 1e-6]),
)
def test_fast_closeness_check_agrees_with_exact_check(first, scale, rtol, atol):
    with np.errstate(all="ignore"):
        second = (first + scale * (atol + rtol * np.abs(first.astype(np.float64)))).astype(np.float32)
    pairs = first, second, rtol, np.full(2, float(atol))
    assert not (_is_certainly_close(*pairs) and _compute_errors(*pairs)[1].any())
