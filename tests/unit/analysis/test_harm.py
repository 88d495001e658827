"""Which non-finite values are harm: guarded losses, masked outputs and diverging weights."""

import numpy as np
import pytest

from tests.support.analysis.recording_builder import build_node, write_recording
from tfdbg_broker.analysis.checks import CheckResult, run_check
from tfdbg_broker.analysis.explain import explain
from tfdbg_broker.errors import UserError
from tfdbg_broker.proto.events import Node

WEIGHT = build_node("weight", "parameter", role="weight", weight="weight")
MASKED_MODEL = [
    WEIGHT,
    build_node("logits", "masked_fill", "weight"),
    build_node("log_probabilities", "_log_softmax", "logits"),
    build_node("loss", "mean", "log_probabilities"),
]
MASKED_VALUES = {"weight": [1.0, 2.0], "logits": [1.0, -np.inf], "log_probabilities": [0.0, -np.inf]}


def build_condition(op, *inputs):
    return Node("condition", op, inputs=tuple(f"{name}:0" for name in inputs), outputs=("bool",))


def record_guard(store, condition, source=WEIGHT, value=np.nan, extra_nodes=()):
    nodes = [source, build_node("loss", "log", source.name), condition, *extra_nodes]
    values = {source.name: -1.0, "loss": value, "condition": True} | {node.name: 0.0 for node in extra_nodes}
    return write_recording(store, [values], nodes, ["condition"], client="torch")


@pytest.mark.parametrize(
    "condition",
    [build_condition("isnan", "loss"), build_condition("eq", "loss", "loss")],
    ids=["isnan", "isfinite"],
)
def test_nan_loss_behind_guard_is_harm(tmp_path, condition):
    recording = record_guard(tmp_path, condition)
    [finding] = explain(recording).findings
    assert (finding.tensor, finding.harmful, finding.reached) == ("loss:0", True, "result")
    assert run_check("harm", recording, 0) == CheckResult("harm", 0, True)


@pytest.mark.parametrize(
    "options",
    [
        {"source": build_node("label", "input", role="feed")},
        {"value": [np.nan, 1.0]},
        {"extra_nodes": [build_node("replacement", "where", "condition", "loss")]},
    ],
    ids=["independent of the weights", "not a scalar", "replaced in the graph"],
)
def test_checked_nan_that_is_not_skipped_loss_is_harmless(tmp_path, options):
    recording = record_guard(tmp_path, build_condition("isnan", "loss"), **options)
    assert [finding.harmful for finding in explain(recording).findings] == [False]
    assert not run_check("harm", recording, 0).triggered


def test_unknown_check_name_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"name='drift'.*harm"):
        run_check("drift", record_guard(tmp_path, build_condition("isnan", "loss")), 0)


@pytest.mark.parametrize(("loss", "verdict"), [(0.5, "clean"), (np.inf, "harm")])
def test_masked_logits_are_harmless_unless_loss_is_infinite(tmp_path, loss, verdict):
    runs = [MASKED_VALUES | {"loss": loss}]
    recording = write_recording(tmp_path, runs, MASKED_MODEL, ["logits", "loss"], client="torch")
    assert explain(recording).verdict == verdict


def test_nan_in_previously_masked_result_is_harm(tmp_path):
    runs = [MASKED_VALUES, MASKED_VALUES | {"logits": [-np.inf] * 2, "log_probabilities": [np.nan] * 2}]
    recording = write_recording(tmp_path, runs, MASKED_MODEL[:3], ["log_probabilities"], client="torch")
    explanation = explain(recording)
    assert (explanation.verdict, explanation.findings[0].run) == ("harm", 1)


def test_computed_negative_infinity_in_result_is_harm(tmp_path):
    nodes = [WEIGHT, build_node("logits", "log", "weight")]
    runs = [{"weight": [1.0, 0.0], "logits": [0.0, -np.inf]}]
    assert explain(write_recording(tmp_path, runs, nodes, ["logits"], client="torch")).verdict == "harm"


def test_overflows_from_diverging_weight_are_one_finding(tmp_path):
    nodes = [WEIGHT, build_node("hidden", "mm", "weight"), build_node("loss", "mse_loss", "hidden")]
    rows = np.float32([[1, 1, 1], [1e20, 1e21, np.inf], [1e38, np.inf, np.inf]])
    runs = [dict(zip(("weight", "hidden", "loss"), row, strict=True)) for row in rows]
    [finding] = explain(write_recording(tmp_path, runs, nodes, ["loss"], client="torch")).findings
    assert (finding.tensor, finding.related) == ("loss:0", ["hidden:0"])
