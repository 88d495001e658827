"""Runs a TensorFlow program with and without a probe, and checks the invariants of every recording."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import keras
import numpy as np
import tensorflow as tf

from tests.support.broker import TIMEOUT_SECONDS
from tests.support.recordings import NoProbe, assert_finished, get_last_recording, list_run_tensors
from tfdbg_broker.probe.keras import DebugCallback
from tfdbg_broker.probe.tensorflow import attach

# Recomputing these ops from their recorded inputs checks edges, order and values together.
REFERENCE_OPS = {
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Neg": np.negative,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
    "Identity": lambda x: x,
    "Relu": lambda x: np.maximum(x, 0),
    "BiasAdd": np.add,
    "AssignAddVariableOp": np.add,
    "AssignSubVariableOp": np.subtract,
    "AssignVariableOp": lambda x: x,
}


class NullTensorFlowProbe(NoProbe):
    def scope(self, name):
        return tf.name_scope(name)


def make_data(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def reset_keras():
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)


def build_perceptron(optimizer="sgd", **options):
    layers = [keras.layers.Dense(8, "relu", name="hidden"), keras.layers.Dense(1, name="out")]
    model = keras.Sequential([keras.Input((4,)), *layers], name="net")
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, callbacks, steps=3, **options):
    x, y = make_data(4 * steps, 4), make_data(4 * steps, 1, seed=1)
    return model.fit(x, y, batch_size=4, shuffle=False, verbose=0, callbacks=callbacks, **options).history


def record_with_callback(broker, program, exact=False):
    """Run `program(callbacks)` without and with a callback. Return the recording and the second result."""
    reset_keras()
    expected = program([])
    reset_keras()
    callback = DebugCallback(broker.address)
    result = program([callback])
    callback.close()
    return _verify_recording(broker, result, expected, exact)


def record_with_probe(broker, program, exact=False):
    """Run `program(probe)` without and with a probe. Return the recording and the second result."""
    reset_keras()
    expected = program(NullTensorFlowProbe())
    reset_keras()
    with attach(broker.address) as probe:
        result = program(probe)
    return _verify_recording(broker, result, expected, exact)


def _verify_recording(broker, result, expected, exact):
    assert_same(result, expected, exact)
    recording = get_last_recording(broker)
    assert_complete(recording)
    return recording, result


def assert_same(result, expected, exact=False):
    for actual_value, expected_value in zip(tf.nest.flatten(result), tf.nest.flatten(expected), strict=True):
        actual_value, expected_value = np.asarray(actual_value), np.asarray(expected_value)
        if exact or actual_value.dtype.kind != "f":
            assert actual_value.tolist() == expected_value.tolist(), "debugging changed a result"
        else:
            np.testing.assert_allclose(actual_value, expected_value, rtol=2e-3, atol=1e-5)


def assert_complete(recording):
    """Assert that each entry of `recording` is in its run's graph, and is consistent with its inputs."""
    assert_finished(recording)
    for run in recording.runs:
        nodes, latest_rows = recording.graph.get_run_nodes(run.kind.graphs), {}
        rows = recording.get_run_rows(run.run)
        for row, tensor in zip(rows, list_run_tensors(recording, run.run), strict=True):
            node = nodes[tensor.rpartition(":")[0]]
            assert node.forward is None or node.forward in recording.graph.nodes
            for source in node.inputs:
                name, _, slot = source.rpartition(":")
                assert name in nodes, f"{tensor} reads {source}, which run {run.run} lacks"
                if node.op != "Merge" and nodes[name].outputs[int(slot)] and nodes[name].role != "weight":
                    assert source in latest_rows, f"{tensor} comes before its input {source} in run {run.run}"
            if run.run in (0, len(recording.runs) - 1) and all(
                source in latest_rows for source in node.inputs
            ):
                _assert_value(recording, node, row, [latest_rows[source] for source in node.inputs])
            latest_rows[tensor] = row


def _assert_value(recording, node, row, inputs):
    if node.op in REFERENCE_OPS and node.outputs == ("float32",) and recording.entry(row).state == "kept":
        with np.errstate(all="ignore"):
            expected = REFERENCE_OPS[node.op](*map(recording.value, inputs))
        np.testing.assert_allclose(recording.value(row), expected, rtol=1e-4, atol=1e-6, err_msg=node.name)


@contextmanager
def run_in_thread(program, debugger):
    """Run `program` on another thread, so that the test can resume its stops through `debugger`."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(program)
        try:
            yield future
        except BaseException:
            debugger.detach()
            raise
        future.result(TIMEOUT_SECONDS)
