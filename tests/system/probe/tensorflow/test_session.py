"""DebugSession as a replacement for TensorFlow's debug wrapper."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.support.recordings import get_last_recording, get_notices, get_source_line, list_run_tensors
from tests.support.tensorflow_programs import make_data, run_in_thread
from tfdbg_broker.errors import UserError
from tfdbg_broker.probe.tensorflow import DebugSession


class SessionModel:
    def __init__(self):
        self.graph = tf.Graph()
        with self.graph.as_default():
            self.x = tf.placeholder(tf.float32, [None, 4], "x")
            self.kernel = tf.Variable(make_data(4, 2), name="kernel")
            product = tf.matmul(self.x, self.kernel, name="product")
            self.hidden = tf.nn.relu(tf.nn.bias_add(product, tf.ones(2), name="biased"), name="hidden")
            self.loss = tf.reduce_mean(tf.square(tf.identity(self.hidden, "same")), name="loss")
            self.step = tf.train.GradientDescentOptimizer(0.1).minimize(self.loss)
            self.noise = tf.random.uniform([2], seed=7, name="noise")
            self.checked = tf.check_numerics(self.x, "non-finite input")

    def create_session(self, address=None):
        session = tf.Session(graph=self.graph)
        session.run(self.kernel.initializer)
        return DebugSession(session, address) if address else session

    def train(self, session, steps=3):
        return [
            session.run([self.loss, self.step], {self.x: make_data(3, 4, seed=index)})[0]
            for index in range(steps)
        ]


def test_session_records_returned_values(broker):
    model = SessionModel()
    with model.create_session(broker.address) as session:
        losses = model.train(session)
    np.testing.assert_allclose(losses, model.train(model.create_session()), rtol=1e-6)
    recording = get_last_recording(broker)
    assert recording.status == "finished"
    assert recording["loss:0"][:].tolist() == losses
    assert recording["x:0"][-1].tolist() == make_data(3, 4, seed=2).tolist()
    assert "tf.reduce_mean" in get_source_line(recording, "loss")
    assert recording.run(0).kind.fetches == ("loss:0",)


def test_default_session_preserves_every_node(broker):
    model = SessionModel()
    with model.graph.as_default(), DebugSession(address=broker.address):
        model.kernel.initializer.run()
        model.loss.eval({model.x: make_data(3, 4)})
    recording = get_last_recording(broker)
    assert {"product:0", "biased:0", "hidden:0", "same:0", "ones:0"} <= set(list_run_tensors(recording, 1))
    assert get_notices(recording) == {}


def test_op_errors_propagate_and_next_run_succeeds(broker):
    model = SessionModel()
    with model.create_session(broker.address) as session:
        with pytest.raises(tf.errors.InvalidArgumentError, match="non-finite input"):
            session.run(model.checked, {model.x: np.full((1, 4), np.nan)})
        with pytest.raises(tf.errors.InvalidArgumentError, match="must feed"):
            session.run(model.loss)
        loss = session.make_callable(model.loss, [model.x])(make_data(3, 4))
    recording = get_last_recording(broker)
    assert not recording.run(0).complete
    assert recording.run(-1).complete
    assert recording["loss:0"][-1] == loss


def test_concurrent_runs_are_serialized(broker):
    model = SessionModel()
    with model.create_session(broker.address) as session, ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda index: session.run(model.hidden, {model.x: np.full((1, 4), index)}), range(24))
        )
    recording = get_last_recording(broker)
    assert list(recording["hidden:0"].runs) == list(range(24))
    for fed, hidden in zip(recording["x:0"], recording["hidden:0"], strict=True):
        assert hidden.tolist() == results[int(fed[0, 0])].tolist()


def test_mutually_dependent_runs_do_not_deadlock(broker):
    with tf.Graph().as_default(), DebugSession(address=broker.address) as session:
        queue = tf.FIFOQueue(1, tf.int32)
        enqueue, dequeue = queue.enqueue(5), queue.dequeue()
        threading.Timer(0.1, session.run, [enqueue]).start()
        assert session.run(dequeue) == 5


def test_breakpoint_stops_before_downstream_ops(broker_and_debugger):
    broker, debugger = broker_and_debugger
    model = SessionModel()

    def run_program():
        with model.create_session(broker.address) as session:
            return model.train(session)

    with run_in_thread(run_program, debugger) as result:
        stop = debugger.wait(60)
        assert (stop.reason, stop.run) == ("start", 0)
        debugger.watch()
        debugger.break_at("^hidden:")
        for run in range(2):
            stop.resume()
            stop = debugger.wait(60)
            assert (stop.reason, stop.run, stop.tensor) == ("breakpoint", run, "hidden:0")
            assert stop.value.shape == (3, 2)
            assert "loss:0" not in list_run_tensors(get_last_recording(broker), run)
        stop.resume(breakpoints=False, runs=5)
    assert get_last_recording(broker)["loss:0"][:].tolist() == result.result()


def test_seeded_sequence_continues_across_watch_changes(broker_and_debugger):
    broker, debugger = broker_and_debugger
    model = SessionModel()

    def run_program(address=None):
        with model.create_session(address) as session:
            return [session.run(model.noise).tolist() for _ in range(6)]

    with run_in_thread(lambda: run_program(broker.address), debugger) as result:
        debugger.wait(60).resume(runs=2)
        stop = debugger.wait(60)
        debugger.watch("noise")
        stop.resume(runs=2)
        stop = debugger.wait(60)
        debugger.clear()
        stop.resume()
    assert result.result() == run_program()
    assert get_last_recording(broker)[model.noise.name][:].tolist() == result.result()[2:4]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((object(),), "wraps a tf.compat.v1.Session"), ((None, "http://a"), "not a debugger address")],
)
def test_invalid_argument_raises_user_error(arguments, cause):
    with pytest.raises(UserError, match=cause):
        DebugSession(*arguments)
