"""A step that raises or blocks: the ops up to that point are stored, with the exception and its op."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.broker import TIMEOUT_SECONDS, wait_until
from tests.support.recordings import (
    find_nodes,
    get_last_recording,
    get_notices,
    get_source_line,
    list_run_tensors,
)
from tests.support.tensorflow_programs import build_perceptron, make_data, reset_keras
from tfdbg_broker.probe.keras import DebugCallback
from tfdbg_broker.probe.tensorflow import DebugSession, attach

BOTH_MODES = pytest.mark.parametrize(
    "wrap", [tf.function, lambda function: function], ids=["traced", "eager"]
)


def get_timeline(recording, op):
    (node,) = find_nodes(recording, op=op)
    return recording[node.name]


def count_entries(recording, op):
    return sum(len(recording[node.name]) for node in find_nodes(recording, op=op))


def fit_until_error(broker, model, x, y):
    callback = DebugCallback(broker.address)
    with pytest.raises(tf.errors.InvalidArgumentError):
        model.fit(x, y, batch_size=2, shuffle=False, verbose=0, callbacks=[callback])
    callback.close()
    return get_last_recording(broker)


@pytest.mark.parametrize(
    "options", [{}, {"run_eagerly": True}, {"steps_per_execution": 2}], ids=["traced", "eager", "loop"]
)
def test_check_numerics_failure_in_fit_stores_preceding_ops(health_broker, options):
    class CheckedLogLayer(keras.layers.Layer):
        def call(self, x):
            return tf.debugging.check_numerics(tf.math.log(x), "logarithm")

    reset_keras()
    model = keras.Sequential(
        [keras.Input((3,)), CheckedLogLayer(name="log"), keras.layers.Dense(1)], name="net"
    )
    model.compile("sgd", "mse", jit_compile=False, **options)
    # Four batches fill both executions. In Keras 3.5, the end of the data can otherwise mask the error.
    x = np.ones((8, 3), np.float32)
    x[5, 1] = -1
    recording = fit_until_error(health_broker, model, x, make_data(8, 1))

    exception = recording.exception
    assert (recording.status, exception.type) == ("failed", "InvalidArgumentError")
    assert (exception.op, exception.node) == ("CheckNumerics", "net/log/CheckNumerics")
    assert exception.run == len(recording.runs) - 1
    assert "check_numerics" in get_source_line(recording, exception.node)
    assert [(op_input.tensor, op_input.shape, op_input.health.nan) for op_input in exception.inputs] == [
        ("net/log/Log:0", (2, 3), 1)
    ]
    assert recording["net/log/Log"].health["nan"][-1] == 1
    assert (count_entries(recording, "Log"), count_entries(recording, "CheckNumerics")) == (3, 2)


@pytest.mark.parametrize("eager", [False, True], ids=["traced", "eager"])
def test_out_of_range_index_in_fit_stores_table_and_indices(broker, eager):
    reset_keras()
    model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(3, 1)])
    model.compile("sgd", "mse", run_eagerly=eager, jit_compile=False)
    recording = fit_until_error(broker, model, np.array([[0], [1], [2], [7]]), make_data(4, 1, 1))

    table, indices, *_ = recording.exception.inputs
    assert "Gather" in recording.exception.op
    assert table.shape == (3, 1)
    assert (indices.shape, indices.health.min, indices.health.max) == ((2, 1), 2, 7)
    assert recording[indices.tensor][-1].tolist() == [[2], [7]]


FAILING_OPS = {
    "Reshape": lambda x, index: tf.reshape(x, [index]),
    "ResourceGather": lambda x, index: tf.gather(TABLE, index),
    "ResourceScatterAdd": lambda x, index: TABLE.scatter_add(tf.IndexedSlices(x[:1] * 0, [index])),
    "FloorDiv": lambda x, index: index // (index - 9),
    "Cholesky": lambda x, index: tf.linalg.cholesky(tf.ones([2, index])),
    "GatherV2": lambda x, index: tf.cond(
        index > 0, lambda: tf.gather(x, index - 1 + index // 9), lambda: x[0]
    ),
}
TABLE = tf.Variable([1.0, 2.0, 3.0], name="table")


@BOTH_MODES
@pytest.mark.parametrize("op", FAILING_OPS)
def test_entries_before_failing_op_are_stored_once_and_next_run_is_complete(broker, wrap, op):
    run_step = wrap(lambda x, index: (hidden := tf.tanh(x), FAILING_OPS[op](hidden, index)))
    with attach(broker.address) as probe:
        for run, index in enumerate((2, 9, 2)):
            with contextlib.suppress(tf.errors.InvalidArgumentError), probe.run():
                run_step(tf.constant([1.0, run]), tf.constant(index))
    recording = get_last_recording(broker)

    assert (recording.status, get_notices(recording)) == ("finished", {})
    (exception,) = recording.exceptions
    assert (exception.run, recording.graph.nodes[exception.node].op) == (1, op)
    assert all(op_input.health for op_input in exception.inputs)
    assert any(9 in (op_input.health.max, *op_input.shape) for op_input in exception.inputs)
    np.testing.assert_allclose(
        get_timeline(recording, "Tanh")[:], np.tanh([[1, 0], [1, 1], [1, 2]]), rtol=1e-6
    )
    assert list_run_tensors(recording, 2) == list_run_tensors(recording, 0)


def test_traced_assertion_is_stored_with_preceding_reports(broker):
    @tf.function
    def run_step(x):
        probe.report(peak=tf.reduce_max(x))
        tf.debugging.assert_positive(tf.negative(x))

    with pytest.raises(tf.errors.InvalidArgumentError), attach(broker.address) as probe:
        run_step(tf.constant([1.0, 5.0]))
    recording = get_last_recording(broker)
    assert (recording.status, recording.exception.op) == ("failed", "Assert")
    assert "assert_positive" in get_source_line(recording, recording.exception.node)
    assert get_timeline(recording, "Neg")[:].tolist() == [[-1, -5]]
    assert recording.reports["peak"].values.tolist() == [5]


def test_end_of_iterator_is_not_a_failure(broker):
    iterator = iter(tf.data.Dataset.range(1))
    run_step = tf.function(lambda: next(iterator) + 1)
    with attach(broker.address) as probe, contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            with probe.run():
                run_step()
    recording = get_last_recording(broker)
    assert (recording.status, list(recording.exceptions)) == ("finished", [])


def test_session_stores_failing_op_and_inputs(broker):
    with tf.Graph().as_default():
        x = tf.compat.v1.placeholder(tf.float32, [None], "x")
        checked = tf.debugging.check_numerics(tf.math.log(x, name="log"), "logarithm", name="checked")
        with pytest.raises(tf.errors.InvalidArgumentError), DebugSession(address=broker.address) as session:
            session.run(checked, {x: [1, -1, -2]})
    recording = get_last_recording(broker)
    (exception,) = recording.exceptions
    assert (recording.status, exception.node, exception.run) == ("failed", "checked", 0)
    assert [(op_input.tensor, op_input.shape, op_input.health.nan) for op_input in exception.inputs] == [
        ("log:0", (3,), 2)
    ]
    assert recording["log"].health["nan"].tolist() == [2]


def test_entries_are_stored_once_while_a_traced_function_is_blocked(broker):
    released = threading.Event()

    @tf.function
    def run_step(x):
        x = tf.tanh(x)
        return tf.exp(
            tf.numpy_function(lambda value: released.wait(TIMEOUT_SECONDS) and value, [x], tf.float32)
        )

    def release_when_stored():
        try:
            return wait_until(lambda: "Tanh:0" in get_last_recording(broker).tensors, "the entry of Tanh")
        finally:
            released.set()

    with attach(broker.address, label="blocked") as probe, ThreadPoolExecutor(1) as pool:
        with probe.run():
            tf.negative(1.0)
        probe.recorder.drain()
        stored = pool.submit(release_when_stored)
        with probe.run():
            run_step(tf.constant(0.5))
        assert stored.result()
    recording = get_last_recording(broker)
    np.testing.assert_allclose(recording["Tanh"][:], [np.tanh(0.5)], rtol=1e-6)
    np.testing.assert_allclose(recording["Exp"][:], [np.exp(np.tanh(0.5))], rtol=1e-6)


@pytest.mark.parametrize("eager", [False, True], ids=["traced", "eager"])
def test_other_thread_adds_notice_for_training_but_not_inference(broker, eager):
    model = build_perceptron(run_eagerly=eager)
    x, y = make_data(4, 4), make_data(4, 1)
    model.train_on_batch(x, y)
    notices = []
    for work in (lambda: model.predict_on_batch(x), lambda: model.train_on_batch(x, y)):
        with attach(broker.address), ThreadPoolExecutor(1, "trainer") as pool:
            pool.submit(work).result()
        notices.append(get_notices(get_last_recording(broker)))
    assert notices[0] == {}
    assert "'trainer_0'" in notices[1]["other-thread"]


def test_py_function_gradient_adds_no_other_thread_notice(broker):
    @tf.function
    def run_step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.py_function(tf.square, [x], tf.float32)
        return tape.gradient(y, x)

    with attach(broker.address):
        assert run_step(tf.constant(3.0)) == 6
    assert "other-thread" not in get_notices(get_last_recording(broker))
