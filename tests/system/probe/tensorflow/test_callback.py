"""What DebugCallback records in fit, evaluate and predict."""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.cli_runner import run_command
from tests.support.recordings import find_nodes, get_last_recording, get_notices, get_source_line
from tests.support.tensorflow_programs import (
    build_perceptron,
    fit,
    make_data,
    record_with_callback,
    reset_keras,
)
from tfdbg_broker.probe.keras import DebugCallback

BOTH_MODES = pytest.mark.parametrize("eager", [False, True], ids=["traced", "eager"])


@BOTH_MODES
def test_fit_evaluate_and_predict_share_one_recording(broker, eager):
    def run_program(callbacks):
        model = build_perceptron(run_eagerly=eager, metrics=["mae"])
        history = fit(model, callbacks, validation_data=(make_data(4, 4), make_data(4, 1)))
        score = model.evaluate(make_data(4, 4), make_data(4, 1), verbose=0, callbacks=callbacks)
        return history, score, model.predict(make_data(4, 4), verbose=0, callbacks=callbacks)

    recording, (history, _, predicted) = record_with_callback(broker, run_program, exact=eager)
    assert [run.kind.phase for run in recording.runs] == ["train"] * 3 + ["evaluate"] * 2 + ["predict"]
    assert recording.reports["loss"].values[2] == pytest.approx(history["loss"][0])
    assert recording.reports["val_mae"].values.tolist() == pytest.approx(history["val_mae"])
    (result,) = recording.run(-1).kind.fetches
    np.testing.assert_array_equal(recording[result][-1], predicted)
    assert list(recording["net/hidden/Relu"].runs) == list(range(6))


def test_already_traced_model_is_observed_and_not_modified(broker):
    def run_program(callbacks):
        model = build_perceptron("adam")
        fit(model, [])
        function = model.train_function
        history = fit(model, callbacks)
        assert model.train_function is function
        return history, fit(model, []), model.get_weights()

    recording, _ = record_with_callback(broker, run_program)
    assert len(recording.runs) == 3
    assert len(recording["net/hidden/kernel/gradient"]) == 3
    (activation,) = find_nodes(recording, op="Relu")
    assert re.fullmatch(r"net(_1)?/hidden(_1)?/Relu", activation.name)  # older Keras numbers its scopes
    assert find_nodes(recording, op="ReluGrad")[0].forward == activation.name


@BOTH_MODES
def test_graph_export_has_scopes_reports_and_source_lines(broker, tmp_path, eager):
    callback = DebugCallback(broker.address)

    class GateLayer(keras.layers.Layer):
        def call(self, x):
            with callback.scope("squash"):
                gate_values = tf.sigmoid(x)
                callback.report(open=tf.reduce_mean(gate_values))
            return x * gate_values

    reset_keras()
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(1, name="out"), GateLayer(name="gate")], name="net"
    )
    model.compile("sgd", "mse", run_eagerly=eager)
    fit(model, [callback])
    callback.close()
    recording = get_last_recording(broker)

    (backward,) = find_nodes(recording, op="SigmoidGrad")
    assert backward.forward == "net/gate/squash/Sigmoid"
    assert get_source_line(recording, backward) == "gate_values = tf.sigmoid(x)"
    means = recording["net/gate/squash/Sigmoid"][:].mean(axis=(1, 2))
    np.testing.assert_allclose(recording.reports["net/gate/squash/open"].values, means, rtol=1e-6)

    assert run_command("export", broker.store, "--graph", "-o", tmp_path / "graph.json").code == 0
    scopes = {scope["name"]: scope for scope in json.loads((tmp_path / "graph.json").read_text())["scopes"]}
    assert scopes["net/gate/squash"]["reports"] == {"open": pytest.approx(means[-1])}
    assert all(scopes["net/out"]["statistics"].values())


def test_xla_is_disabled_with_notice(broker, capsys):
    recording, _ = record_with_callback(
        broker, lambda callbacks: fit(build_perceptron(jit_compile=True), callbacks)
    )
    assert len(recording["net/hidden/Relu"]) == 3
    assert get_notices(recording)["xla-off"] in capsys.readouterr().err


def test_steps_per_execution_adds_one_entry_per_step(broker):
    recording, _ = record_with_callback(
        broker, lambda callbacks: fit(build_perceptron(steps_per_execution=2), callbacks, steps=4)
    )
    # Keras 3.5 unrolls the steps, so that each has its own node.
    runs = [run for node in find_nodes(recording, op="Relu") for run in recording[node.name].runs]
    assert sorted(runs) == [0, 0, 1, 1]


@BOTH_MODES
def test_health_only_stores_inputs_and_output_of_non_finite_origin(health_broker, eager):
    class NoisyLogLayer(keras.layers.Layer):
        """Its input is random, so a second execution would produce different values."""

        def call(self, x):
            return tf.math.log(x + tf.random.uniform(tf.shape(x)))

    x = np.abs(make_data(12, 4))
    x[9, 2] = -5
    model = keras.Sequential(
        [keras.Input((4,)), NoisyLogLayer(name="noisy"), keras.layers.Dense(1)], name="net"
    )
    model.compile("sgd", "mse", run_eagerly=eager)
    callback = DebugCallback(health_broker.address)
    model.fit(x, make_data(12, 1), batch_size=4, shuffle=False, verbose=0, callbacks=[callback])
    callback.close()

    recording = get_last_recording(health_broker)
    (log,) = find_nodes(recording, op="Log")
    input_timeline, output = recording[log.inputs[0]], recording[log.name]
    assert output.health["nan"].tolist() == [0, 0, 1]
    assert input_timeline.kept.tolist() == output.kept.tolist() == [False, False, True]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(output[2], np.log(input_timeline[2]), rtol=1e-5, atol=1e-6)
    assert not recording.index.get_kept_mask(recording.get_run_rows(1)).any()


def test_failing_step_raises_original_error(broker):
    model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(3, 1)])
    model.compile("sgd", "mse")
    callback = DebugCallback(broker.address)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"7 is not in \[0, 3\)"):
        model.fit(np.array([[0], [7]]), make_data(2, 1, 1), batch_size=1, shuffle=False, callbacks=[callback])
    callback.close()
    assert [run.complete for run in get_last_recording(broker).runs] == [True, False]


@pytest.mark.parametrize(("epochs", "expected_codes"), [(1, []), (2, ["fit-aborted"])])
def test_fit_aborted_by_other_callback_adds_notice(broker, epochs, expected_codes):
    callback = DebugCallback(broker.address)
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: [0.1][epoch])
    with contextlib.suppress(IndexError):
        fit(build_perceptron(), [scheduler, callback], epochs=epochs)
    callback.close()
    assert list(get_notices(get_last_recording(broker))) == expected_codes


def test_other_backend_raises_user_error_without_tensorflow():
    source = """
        import sys

        sys.modules["tensorflow"] = None  # importing it now raises ModuleNotFoundError
        from tfdbg_broker.errors import UserError
        from tfdbg_broker.probe.keras import DebugCallback

        try:
            DebugCallback()
        except UserError as error:
            print(error)
    """
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, "KERAS_BACKEND": "torch"},
        capture_output=True,
        text=True,
    )
    assert "needs Keras on TensorFlow, not torch: set KERAS_BACKEND" in process.stdout, process.stderr
