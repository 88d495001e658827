"""Every injected-bug model trains twice: with values kept, and with health only under `--break-on harm`."""

import contextlib
import json
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.support.analysis.injected_bugs import FRAMEWORKS, get_module_path, list_models
from tests.support.broker import Broker
from tests.support.cli_runner import run_command
from tests.support.clients import ClientProgram
from tfdbg_broker.analysis.diff import diff
from tfdbg_broker.analysis.explain import explain

MODELS = [model for framework in FRAMEWORKS for model in list_models(framework)]
BUGS = [model for model in MODELS if model.op]
HEALTHY = [model for model in MODELS if model.name.startswith("healthy")]


class ModelRecordings(NamedTuple):
    values: object
    health: object
    stops: list
    store: object


@pytest.fixture(scope="module")
def get_training(tmp_path_factory):
    """Return a function from a model to its `ModelRecordings`. Each framework runs on first use."""
    directory, results = tmp_path_factory.mktemp("injected_bugs"), {}
    recording_broker = Broker(directory, "--record", store=directory / "values")
    pausing_broker = Broker(directory, "--health", "--break-on", "harm", store=directory / "health")

    def train_framework(framework):
        models, stops = list_models(framework), []
        source = f"import runpy; runpy.run_path({str(get_module_path(framework))!r}, run_name='__main__')"
        with ClientProgram(directory, source, recording_broker.address, pausing_broker.address) as program:
            while program.process.poll() is None:
                with contextlib.suppress(TimeoutError):
                    stops.append(debugger.wait(timeout=0.2))
                    stops[-1].resume()
            program.finish()
        recordings = [
            broker.wait_for_recordings(len(results) + len(models))[-len(models) :]
            for broker in (recording_broker, pausing_broker)
        ]
        for model, values, health in zip(models, *recordings, strict=True):
            model_stops = [stop for stop in stops if stop.recording == health.id]
            results[model] = ModelRecordings(values, health, model_stops, recording_broker.store)

    def get_result(model):
        if model not in results:
            train_framework(model.framework)
        return results[model]

    with recording_broker, pausing_broker:
        debugger = pausing_broker.connect()
        yield get_result


def find_model(name):
    return next(model for model in MODELS if name in (model.name, str(model)))


def test_model_set_has_minimum_size():
    assert len(BUGS) >= 15
    assert len(HEALTHY) >= 5
    assert len(BUGS) + len(HEALTHY) == len(MODELS)


@pytest.mark.parametrize("kept", ["values", "health"])
@pytest.mark.parametrize("model", BUGS, ids=str)
def test_explain_reports_only_injected_bug(get_training, model, kept):
    findings = explain(getattr(get_training(model), kept)).findings
    reported = [
        (finding.file, finding.line, finding.op) for finding in findings if finding.harmful is not False
    ]
    assert reported == [(str(get_module_path(model.framework)), model.line, model.op)]
    assert findings[0].harmful
    assert findings[0].path[0].tensor == findings[0].tensor


@pytest.mark.parametrize("model", BUGS, ids=str)
def test_harm_condition_pauses_after_first_harmful_run(get_training, model):
    stop, finding = get_training(model).stops[0], explain(get_training(model).health).findings[0]
    assert (stop.reason, stop.condition, stop.tensor) == ("condition", "harm", None)
    assert stop.run == finding.path[-1].run


@pytest.mark.parametrize("model", HEALTHY, ids=str)
def test_deliberate_infinity_is_harmless_and_does_not_pause(get_training, model):
    for recording in get_training(model)[:2]:
        explanation = explain(recording)
        assert {finding.harmful for finding in explanation.findings} == {False}
        assert (explanation.verdict, explanation.gaps) == ("clean", [])
    assert not get_training(model).stops


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_repeated_training_has_no_difference(get_training, model):
    comparison = diff(*get_training(model)[:2])
    assert comparison.first is None
    assert comparison.by_health
    assert comparison.unmatched.tensors == comparison.other_unmatched.tensors == []


def test_log_of_zero_finding_has_elements_trend_and_path(get_training):
    recording = get_training(find_model("bug_saturated_softmax")).values
    finding = explain(recording).findings[0]
    assert finding.elements
    for element in finding.elements:
        assert recording["Softmax:0"][finding.run - 1][element.index] == 0
        assert element.text == "Log(0) = -inf"
    [trend] = finding.lead_up
    assert (trend.tensor, trend.statistic) == ("Softmax:0", "min")
    assert trend.values == sorted(trend.values, reverse=True)
    assert [step.op for step in finding.path] == ["Log", "Mul", "Mean", "Neg"]
    assert finding.turned.step.op == "Mul"


def test_nonfinite_weight_traces_to_earlier_update(get_training):
    finding = explain(get_training(find_model("bug_adam_without_epsilon")).values).findings[0]
    assert (finding.origin, finding.run, finding.path[-1].run) == ("update", 1, 2)


def test_overflow_finding_reports_diverging_weight(get_training):
    finding = explain(get_training(find_model("bug_learning_rate_too_high")).health).findings[0]
    assert "the weight" in finding.lead_up[-1].text
    assert "learning rate" in finding.advice


@pytest.mark.parametrize("name", ["bug_log_behind_where", "bug_root_behind_where"])
def test_output_masking_reaches_gradient_and_advises_input_mask(get_training, name):
    finding = explain(get_training(find_model(name)).values).findings[0]
    assert finding.reached == "gradient"
    assert "masked" in finding.outcome
    assert "mask its input" in finding.advice


def get_first_finding(get_training, name):
    return explain(get_training(find_model(name)).health).findings[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bug_statistics_that_fail_an_argument_check", "It caused the program to raise ValueError."),
        ("bug_assertion_without_a_message", "It caused the program to raise AssertionError."),
        ("bug_nan_cast_to_an_index", "It caused embedding to raise IndexError."),
        ("bug_log_before_check_numerics", "It caused CheckNumerics to raise InvalidArgumentError."),
        ("bug_second_moment_overflow", "the optimizer state 'weight.square_avg'"),
        ("bug_metric_of_an_empty_selection", "the metric state"),
        ("pytorch.bug_nan_loss_in_a_skipped_step", "The loss scaler skipped"),
        ("bug_standardizing_a_constant_row", "and also the weight"),
    ],
)
def test_outcome_states_consequence(get_training, name, expected):
    assert expected in get_first_finding(get_training, name).outcome


@pytest.mark.parametrize(
    "name",
    [
        "bug_metric_of_an_empty_selection",
        "keras_fit.bug_nan_loss_in_a_skipped_step",
        "pytorch.bug_nan_loss_in_a_skipped_step",
    ],
)
def test_outcome_omits_finite_weights(get_training, name):
    assert "weight" not in get_first_finding(get_training, name).outcome


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bug_adam_on_float16", "keep the weights in float32"),
        ("bug_all_labels_ignored", "a batch without labels"),
        ("bug_all_smoothed_labels_ignored", "a batch without labels"),
        ("bug_mean_over_an_empty_mask", "The divisor is a count"),
        ("bug_repeated_eigenvalues", "eigenvalues"),
        ("bug_root_in_an_accumulated_gradient", "derivative of a square root"),
        ("bug_two_masks_that_cover_a_row", "A fully masked row"),
    ],
)
def test_advice_matches_op_context(get_training, name, expected):
    advice = get_first_finding(get_training, name).advice
    assert expected in advice
    assert "Add an epsilon" not in advice


def test_optimizer_fault_merges_all_parameters(get_training):
    assert len(get_first_finding(get_training, "bug_adam_on_float16").related) == 3


def test_summary_lists_fully_masked_rows(get_training):
    # Query 0 of example 1, for both heads: the causal mask leaves it only key 0, which is padding.
    assert (
        "rows [2, 0, :] and [3, 0, :] "
        in get_first_finding(get_training, "bug_two_masks_that_cover_a_row").summary
    )


@pytest.mark.parametrize(
    ("name", "run", "step"),
    [
        ("bug_saturated_softmax", 4, 3),  # run 0 initializes the variables
        ("bug_root_in_an_accumulated_gradient", 3, 1),
        ("bug_standardizing_a_constant_row", 3, 3),
        ("keras_fit.bug_nan_loss_in_a_skipped_step", 3, 3),
    ],
)
def test_step_counts_earlier_optimizer_updates(get_training, name, run, step):
    finding = get_first_finding(get_training, name)
    assert (finding.run, finding.step) == (run, step)


def test_explain_command_prints_report_and_exits_by_verdict(get_training):
    bug, healthy = (
        get_training(find_model("bug_saturated_softmax")),
        get_training(find_model("healthy_attention_mask")),
    )
    code, out, _ = run_command("explain", bug.store, "--recording", bug.values.id)
    assert code == 1
    for text in (
        "Log:0 in run 4",
        "logs = tf.log(probabilities)",
        "Log(0) = -inf",
        "decreased from",
        "Neg:0",
    ):
        assert text in out
    code, out, _ = run_command("explain", bug.store, "--recording", bug.values.id, "--json")
    first = json.loads(out, parse_constant=pytest.fail)["findings"][0]
    assert (code, first["tensor"], first["op"], first["run"], first["harmful"]) == (
        1,
        "Log:0",
        "Log",
        4,
        True,
    )
    code, out, _ = run_command("explain", healthy.store, "--recording", healthy.values.id, "--all")
    assert code == 0
    assert "Harmless" in out


def test_explain_command_imports_no_framework(get_training):
    bug = get_training(find_model("bug_saturated_softmax"))
    script = (
        "import sys; from tfdbg_broker.cli.main import main; code = main(); "
        "print(code, {'tensorflow', 'torch', 'numba'} & set(sys.modules))"
    )
    arguments = [sys.executable, "-c", script, "explain", bug.store, "--recording", bug.values.id]
    assert subprocess.run(arguments, capture_output=True, text=True).stdout.endswith("1 set()\n")
