"""What every probe must do, for any framework. Each test runs once for each driver."""

import gc
import socket
import sys
import uuid
from functools import cache

import numpy as np
import pytest

from tests.contract.probes import program
from tests.contract.probes.drivers import DRIVERS
from tests.support.broker import TIMEOUT_SECONDS
from tests.support.debugger_thread import run_debugger_thread
from tests.support.recordings import (
    assert_finished,
    find_nodes,
    get_notices,
    get_source_line,
    list_run_tensors,
)
from tfdbg_broker.analysis.explain import explain
from tfdbg_broker.graph import iter_watchable_tensors
from tfdbg_broker.health import compute_health
from tfdbg_broker.probe.core import Recorder
from tfdbg_broker.probe.core.graph.call_stacks import is_probe_file
from tfdbg_broker.probe.core.transport import connection
from tfdbg_broker.store import ValueNotKept, open_store

BATCHES = program.build_batches()
REFERENCE_STEPS = program.compute_reference(BATCHES)
LAST_RUN = program.STEP_COUNT - 1

for_each_driver = pytest.mark.parametrize("driver", DRIVERS.values(), ids=DRIVERS)


def record_training(driver, broker, batches):
    """Train on `batches` under `driver`'s probe, and return the result and the recording from `broker`."""
    label = f"contract {uuid.uuid4().hex}"
    result = driver.train(batches, address=broker.address, label=label)
    return result, open_store(broker.store).recording(label)


@cache
def record_finite_training(driver, broker):
    """Return `record_training` of BATCHES, which the tests that only read it share."""
    return record_training(driver, broker, BATCHES)


@cache
def train_without_probe(driver):
    """Return the result of `driver` for BATCHES without a probe."""
    return driver.train(BATCHES)


def assert_unchanged(driver, result):
    """Assert that `result` equals, bit for bit, that of `driver` without a probe."""
    expected = train_without_probe(driver)
    assert result.losses == expected.losses
    np.testing.assert_array_equal(result.final_weight, expected.final_weight, strict=True)


def assert_values_close(values, expected_values):
    """Assert that `values` equal `expected_values` to within float32 rounding."""
    np.testing.assert_allclose(np.asarray(values), expected_values, rtol=1e-5)


def get_sqrt_tensor(driver, recording):
    """Return the name of the program's one `sqrt` output in `recording`."""
    (node,) = find_nodes(recording, op=driver.sqrt_op)
    return f"{node.name}:0"


@for_each_driver
def test_recording_leaves_results_unchanged(driver, values_broker):
    result, recording = record_finite_training(driver, values_broker)
    assert_unchanged(driver, result)
    assert_finished(recording)
    assert [run.complete for run in recording.runs] == [True] * program.STEP_COUNT
    assert explain(recording).verdict == "clean"


@for_each_driver
def test_stored_values_equal_framework_and_reference_values(driver, values_broker):
    result, recording = record_finite_training(driver, values_broker)
    assert_values_close(
        recording[get_sqrt_tensor(driver, recording)], [step.outputs for step in REFERENCE_STEPS]
    )
    for run, loss in zip(recording.runs, result.losses, strict=True):
        values = [recording[tensor][run.run] for tensor in run.kind.fetches]
        assert loss in [value.item() for value in values if value.size == 1]


@for_each_driver
def test_each_tensor_has_one_entry_after_its_inputs(driver, values_broker):
    _, recording = record_finite_training(driver, values_broker)
    for run in recording.runs:
        nodes = recording.graph.get_run_nodes(run.kind.graphs)
        producers = {tensor: node for tensor, node, _ in iter_watchable_tensors(nodes.values())}
        tensors = list_run_tensors(recording, run.run)
        assert sorted(tensors) == sorted(producers)
        for index, tensor in enumerate(tensors):
            inputs = producers[tensor].inputs if producers[tensor].role != "feed" else ()
            assert {name.rpartition(":")[0] for name in inputs} <= nodes.keys()
            assert set(inputs).isdisjoint(tensors[index:]), f"{tensor} precedes its input"


@for_each_driver
def test_names_are_stable_across_runs_and_recordings(driver, values_broker, health_broker):
    _, recording = record_finite_training(driver, values_broker)
    _, other_recording = record_finite_training(driver, health_broker)
    expected = sorted(list_run_tensors(recording, 0))
    for run in range(program.STEP_COUNT):
        assert sorted(list_run_tensors(recording, run)) == expected
        assert sorted(list_run_tensors(other_recording, run)) == expected


@for_each_driver
def test_forward_and_backward_ops_have_the_source_line(driver, values_broker):
    _, recording = record_finite_training(driver, values_broker)
    (node,) = find_nodes(recording, op=driver.sqrt_op)
    backward_nodes = find_nodes(recording, forward=node.name)
    frame = recording.graph.line(node)
    assert ".sqrt(" in recording.sources[frame.file][frame.line - 1]
    assert {get_source_line(recording, name) for name in backward_nodes} == {get_source_line(recording, node)}


@for_each_driver
def test_weight_has_gradient_and_update_nodes(driver, values_broker):
    result, recording = record_finite_training(driver, values_broker)
    (gradient,) = find_nodes(recording, role="gradient")
    updates = find_nodes(recording, role="update", weight=gradient.weight)
    weight_nodes = find_nodes(recording, role="weight", weight=gradient.weight)
    weight_tensors = [
        tensor for tensor, _, dtype in iter_watchable_tensors(weight_nodes) if dtype != "resource"
    ]
    assert weight_tensors and updates
    assert {node.variable_kind for node in (*weight_nodes, *updates)} == {"parameter"}
    for tensor in weight_tensors:
        assert_values_close(recording[tensor], [step.weight for step in REFERENCE_STEPS])
    assert_values_close(recording[f"{gradient.name}:0"], [step.gradient for step in REFERENCE_STEPS])
    assert_values_close(result.final_weight, REFERENCE_STEPS[-1].updated_weight)
    for tensor, _, _ in iter_watchable_tensors(updates):  # a session's update op has no output
        assert_values_close(recording[tensor], [step.updated_weight for step in REFERENCE_STEPS])
        np.testing.assert_array_equal(recording[tensor][-1], result.final_weight)


@for_each_driver
def test_reported_scalars_are_stored_by_run(driver, values_broker):
    result, recording = record_finite_training(driver, values_broker)
    series = {
        name: dict(zip(item.runs, item.values, strict=True)) for name, item in recording.reports.items()
    }
    assert series == ({"loss": dict(enumerate(result.losses))} if driver.has_report_api else {})


@for_each_driver
def test_health_mode_stores_health_without_values(driver, health_broker):
    result, recording = record_finite_training(driver, health_broker)
    assert_unchanged(driver, result)
    assert not any(recording[tensor].kept.any() for tensor in recording.tensors)
    timeline = recording[get_sqrt_tensor(driver, recording)]
    for field in ("nan", "positive", "min", "max", "mean"):
        expected = [getattr(compute_health(step.outputs), field) for step in REFERENCE_STEPS]
        assert_values_close(timeline.health[field], expected)
    with pytest.raises(ValueNotKept):
        timeline[0]


@for_each_driver
def test_breakpoint_and_condition_stop_at_the_tensor(driver, pausing_broker):
    stops = []

    def handle_stops(debugger, stop):
        debugger.break_at(op=driver.sqrt_op)
        stop.resume()
        stop = debugger.wait(TIMEOUT_SECONDS)
        stops.append((stop.reason, stop.run, stop.tensor, stop.value))
        debugger.clear()
        debugger.break_on("nan")
        stop.resume()
        stop = debugger.wait(TIMEOUT_SECONDS)
        stops.append((stop.reason, stop.run, stop.tensor, stop.value))

    with run_debugger_thread(pausing_broker, handle_stops):
        result, recording = record_training(driver, pausing_broker, program.build_nan_batches())
    tensor = get_sqrt_tensor(driver, recording)
    assert [stop[:3] for stop in stops] == [("breakpoint", 0, tensor), ("condition", LAST_RUN, tensor)]
    assert_values_close(stops[0][3], REFERENCE_STEPS[0].outputs)
    assert np.isnan(stops[1][3]).any(axis=1).tolist() == [True, False, False, False]
    assert result.losses[:LAST_RUN] == train_without_probe(driver).losses[:LAST_RUN]


@for_each_driver
def test_nan_is_explained_from_health_with_its_inputs(driver, health_broker):
    _, recording = record_training(driver, health_broker, program.build_nan_batches())
    explanation = explain(recording)
    finding = explanation.findings[0]
    assert (explanation.verdict, finding.op, finding.run) == ("harm", driver.sqrt_op, LAST_RUN)
    assert ".sqrt(" in finding.source
    assert finding.elements[0].inputs[0] < 0


@for_each_driver
def test_op_error_propagates_and_is_stored(driver, health_broker):
    label = f"contract {uuid.uuid4().hex}"
    with pytest.raises(driver.error_type):
        driver.train(program.build_failing_batches(), address=health_broker.address, label=label)
    recording = open_store(health_broker.store).recording(label)
    (exception,) = recording.exceptions
    assert recording.status == "failed" and [run.complete for run in recording.runs] == [True, True, False]
    assert (exception.type, exception.run) == (driver.error_type.__name__, LAST_RUN)
    assert exception.op == driver.gather_op
    assert [operand.shape for operand in exception.inputs[:2]] == [(4, 3), (4,)]
    assert get_source_line(recording, exception.node).startswith("rows =")


@for_each_driver
def test_program_runs_unchanged_without_a_broker(driver, monkeypatch, capsys):
    monkeypatch.setattr(connection, "_CONNECT_TIMEOUT_SECONDS", 0.1)
    with socket.socket() as reserved:  # bound without listening, so that connections are refused
        reserved.bind(("127.0.0.1", 0))
        result = driver.train(BATCHES, address=f"127.0.0.1:{reserved.getsockname()[1]}", label="no broker")
    assert_unchanged(driver, result)
    assert capsys.readouterr().err.count("no broker") == 1


@for_each_driver
def test_fault_in_the_probe_ends_only_the_recording(driver, values_broker, monkeypatch):
    for method in ("observe", "observe_many"):
        monkeypatch.setattr(Recorder, method, lambda *arguments: 1 / 0)
    result, recording = record_training(driver, values_broker, BATCHES)
    assert_unchanged(driver, result)
    assert "ZeroDivisionError" in get_notices(recording)["probe-failed"]
    assert explain(recording).verdict == "inconclusive"


@for_each_driver
def test_no_probe_code_runs_after_the_recording_ends(driver, values_broker):
    record_finite_training(driver, values_broker)
    gc.collect()  # a closed probe's finalizers are probe code too
    called_files = set()
    sys.setprofile(lambda frame, event, argument: called_files.add(frame.f_code.co_filename))
    try:
        result = driver.train(BATCHES)
    finally:
        sys.setprofile(None)
    assert_unchanged(driver, result)
    assert not list(filter(is_probe_file, called_files))
