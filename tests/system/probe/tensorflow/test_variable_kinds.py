"""Weight and update nodes state what their variable holds. The oracle is the variables' owners."""

from collections import Counter

import keras
import pytest
import tensorflow as tf
import tf_keras

from tests.support.recordings import find_nodes, get_last_recording
from tests.support.tensorflow_programs import make_data, reset_keras
from tfdbg_broker.probe.tensorflow import DebugSession, attach


def count_kinds(recording, ignored=()):
    """Count variables by kind, except those whose name starts with `ignored`: tf_keras's step counters."""
    weights = {node.name: node.variable_kind for node in find_nodes(recording, role="weight")}
    for node in find_nodes(recording, role="update"):
        assert node.variable_kind == weights[node.weight]
    return Counter(
        kind
        for name, kind in weights.items()
        if recording.graph.nodes[name].weight == name and not name.startswith(ignored)
    )


@pytest.mark.parametrize("mode", ["traced", "traced-before-attach", "eager"])
@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_variable_kind_matches_owner(broker, library, mode):
    class PeakMetric(library.metrics.Metric):
        def __init__(self):
            super().__init__(name="peak")
            self.peak = self.add_weight(name="peak", initializer="zeros")

        def update_state(self, labels, predictions, sample_weight=None):
            self.peak.assign(tf.maximum(self.peak, tf.reduce_max(predictions)))

        def result(self):
            return tf.convert_to_tensor(self.peak)

    reset_keras()
    layers = [library.Input((4,)), library.layers.Dense(2), library.layers.BatchNormalization()]
    model = library.Sequential(layers)
    model.compile(
        "adam", "mse", metrics=["mae", PeakMetric()], run_eagerly=mode == "eager", jit_compile=False
    )
    if mode == "traced-before-attach":
        model.train_on_batch(make_data(4, 4), make_data(4, 2))
    with attach(broker.address):
        model.train_on_batch(make_data(4, 4), make_data(4, 2))

    assert count_kinds(get_last_recording(broker), ignored="Variable") == {
        "parameter": len(model.trainable_weights),
        "buffer": len(model.layers[1].non_trainable_weights),
        "optimizer_state": 2 * len(model.trainable_weights) + 2,  # with the step count and the learning rate
        "metric": sum(len(metric.variables) for metric in model.metrics),
    }


def test_session_variables_have_kinds(broker):
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        weight, scale = v1.Variable(1.0, name="weight"), v1.Variable(2.0, trainable=False, name="scale")
        loss = tf.square(weight * scale)
        step, (_, update_mean) = v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss), v1.metrics.mean(loss)
        with DebugSession(address=broker.address) as session:
            session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
            session.run([step, update_mean])
    expected = {"parameter": 1, "buffer": 1, "optimizer_state": 1, "metric": 2}
    assert count_kinds(get_last_recording(broker)) == expected
