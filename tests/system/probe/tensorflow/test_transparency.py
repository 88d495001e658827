"""Ordinary programs behave under a probe as they do without one."""

import copy
import pickle
import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.clients import ClientProgram
from tests.support.recordings import get_last_recording, get_notices
from tests.support.tensorflow_programs import build_perceptron, fit, make_data, record_with_probe
from tfdbg_broker.probe.keras import DebugCallback
from tfdbg_broker.probe.tensorflow import DebugSession, attach
from tfdbg_broker.store import open_store


def test_traced_ops_with_several_outputs_return_lists(broker):
    @tf.function
    def run_step(x):
        results = [tf.split(x, 2), tf.unstack(x), tf.identity_n([x, x]), tf.shape_n([x, x])]
        for parts in results:
            parts[0] = parts[0] * 2
        return [parts + [1] for parts in results]  # noqa: RUF005

    record_with_probe(
        broker, lambda probe: run_step.get_concrete_function(tf.TensorSpec([2]))(tf.ones(2)), exact=True
    )
    with attach(broker.address):
        results = tf.function(run_step.python_function)(tf.ones(2))
    assert [type(parts) for parts in results] == [list] * 4


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function], ids=["traced", "eager"])
def test_keras_xla_kernels_stay_compiled(broker, wrap):
    def run_program(probe):
        convolution = keras.layers.Conv1D(2, 2, groups=2)
        convolution.build((1, 300, 2))

        @wrap
        def run_step(x):
            with tf.GradientTape() as tape:
                loss = keras.ops.mean(tf.cast(convolution(x), tf.float16))
            return loss, tape.gradient(loss, convolution.kernel)

        return run_step(tf.constant(make_data(1, 300, 2)))

    recording, _ = record_with_probe(broker, run_program, exact=True)
    assert get_notices(recording) == {}
    assert any(node.opaque for node in recording.graph.nodes.values())


def test_model_saves_and_exports_inside_attach(broker, tmp_path):
    model, x = build_perceptron(), make_data(2, 4)
    expected = model(x)
    module = tf.Module()
    module.scale = tf.Variable(3.0)
    module.apply = tf.function(lambda x: x * module.scale, input_signature=[tf.TensorSpec([])])
    with attach(broker.address):
        tf.saved_model.save(module, str(tmp_path / "module"))
        model.export(str(tmp_path / "model"))
        loaded = tf.saved_model.load(str(tmp_path / "module"))
        assert loaded.apply(2.0) == 6
    exported = tf.saved_model.load(str(tmp_path / "model"))
    np.testing.assert_allclose(exported.serve(x), expected, rtol=1e-6)
    recording = get_last_recording(broker)
    assert (recording.status, get_notices(recording).get("probe-failed")) == ("finished", None)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))],  # noqa: S301
    ids=["deepcopy", "pickle"],
)
def test_copied_callback_creates_separate_recording(broker, duplicate):
    model, callback = build_perceptron(), DebugCallback(broker.address)
    fit(model, [callback], steps=1)
    second = duplicate(callback)
    fit(model, [callback], steps=1)
    fit(model, [second], steps=3)
    callback.close()
    second.close()
    recordings = open_store(broker.store).recordings[-2:]
    assert [len(recording.runs) for recording in recordings] == [2, 3]


def test_callback_with_tls_can_be_copied():
    assert copy.deepcopy(DebugCallback("localhost:1", tls=True))._endpoint.credentials is not None


def test_evaluate_after_interrupted_fit_is_not_validation(broker):
    def raise_interrupt(batch, logs):
        raise KeyboardInterrupt

    model, callback = build_perceptron(), DebugCallback(broker.address)
    with pytest.raises(KeyboardInterrupt):
        fit(model, [callback, keras.callbacks.LambdaCallback(on_train_batch_end=raise_interrupt)])
    loss = model.evaluate(make_data(4, 4), make_data(4, 1), verbose=0, callbacks=[callback])
    reports = get_last_recording(broker).reports
    callback.close()
    assert list(reports) == ["loss"]
    assert reports["loss"].values[-1] == pytest.approx(loss)


@pytest.mark.parametrize("name", ["d" * 150, "a %41?#b"], ids=["long", "reserved-characters"])
def test_session_supports_any_temporary_directory(broker, monkeypatch, name):
    with tempfile.TemporaryDirectory(suffix=name) as directory, tf.Graph().as_default():
        monkeypatch.setattr(tempfile, "tempdir", directory)
        with DebugSession(address=broker.address) as session:
            assert session.run(tf.negative(tf.constant(2.0), name="result")) == -2
    assert get_last_recording(broker)["result"][:].tolist() == [-2]


def test_seeded_op_uses_generator_of_its_device(broker, tmp_path):
    source = """
        import sys
        import tensorflow as tf
        from tfdbg_broker.probe.tensorflow import attach

        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

        def draw_on_each_device():
            tf.random.set_seed(0)
            draw = tf.function(lambda: tf.random.normal([2], seed=1))
            results = []
            for device in ("CPU:0", "CPU:1", "CPU:1", "CPU:0"):
                with tf.device(device):
                    result = draw()
                results.append((result.device, result.numpy().tolist()))
            return results

        expected = draw_on_each_device()
        with attach(sys.argv[1]):
            actual = draw_on_each_device()
        assert actual == expected, (actual, expected)
    """
    with ClientProgram(tmp_path, source, broker.address) as client:
        client.finish()
    assert get_notices(get_last_recording(broker)) == {}
