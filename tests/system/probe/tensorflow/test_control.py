"""TensorFlow's probes pause correctly, and do not affect the program when something fails."""

import signal
import socket
import threading

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import backprop, context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

from tests.support.broker import Broker, wait_until
from tests.support.debugger_thread import run_debugger_thread
from tests.support.recordings import get_last_recording
from tests.support.tensorflow_programs import assert_complete, assert_same, build_perceptron, fit, reset_keras
from tfdbg_broker.probe.keras import DebugCallback
from tfdbg_broker.probe.tensorflow import attach

BOTH_MODES = pytest.mark.parametrize("eager", [False, True], ids=["traced", "eager"])


def train_model(callbacks, **options):
    reset_keras()
    model = build_perceptron(**options)
    return fit(model, callbacks), model.get_weights()


def get_hook_state():
    return AtomicFunction.call_flat, backprop.GradientTape.gradient, list(context.context().op_callbacks)


@BOTH_MODES
def test_breakpoints_and_steps_stop_in_forward_and_backward_pass(pausing_broker, eager):
    def control_debugger(debugger, stop):
        debugger.break_at(op="Relu")
        stop.resume()
        stop = debugger.wait(60)
        assert (stop.reason, stop.run, stop.tensor) == ("breakpoint", 0, "net/hidden/Relu:0")
        assert (stop.value.shape, stop.caveat) == ((4, 8), None)
        debugger.clear()
        stop.resume(to="net/out/kernel/gradient:0")
        stop = debugger.wait(60)
        assert (stop.run, stop.value.shape) == (0, (8, 1))
        stop.step()
        stop = debugger.wait(60)
        assert (stop.reason, stop.run) == ("step", 0)
        stop.resume(runs=2)
        stop = debugger.wait(60)
        assert (stop.reason, stop.run) == ("runs", 2)

    callback = DebugCallback(pausing_broker.address)
    with run_debugger_thread(pausing_broker, control_debugger):
        result = train_model([callback], run_eagerly=eager)
    callback.close()
    assert_same(result, train_model([], run_eagerly=eager), exact=eager)


@BOTH_MODES
def test_condition_stops_before_value_is_consumed(pausing_broker, eager):
    latest = tf.Variable(0.0)

    def run_step(x):
        latest.assign(tf.math.log(x))

    def control_debugger(debugger, stop):
        stop.resume(until="bad")
        stop = debugger.wait(60)
        assert (stop.reason, stop.run, stop.tensor, stop.value) == ("condition", 2, "Log:0", -np.inf)
        assert latest.numpy() == pytest.approx(1)

    run_step = run_step if eager else tf.function(run_step)
    with run_debugger_thread(pausing_broker, control_debugger), attach(pausing_broker.address) as probe:
        for x in (1.0, np.e, 0.0, 1.0):
            with probe.run():
                run_step(tf.constant(x))


@BOTH_MODES
def test_sigint_interrupts_pause_and_removes_hooks(pausing_broker, eager):
    before, has_exited = get_hook_state(), threading.Event()

    def control_debugger(debugger, stop):
        stop.resume(to="net/hidden/Relu:0")
        assert debugger.wait(60).tensor == "net/hidden/Relu:0"
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert has_exited.wait(60)

    callback = DebugCallback(pausing_broker.address)
    with run_debugger_thread(pausing_broker, control_debugger):
        with pytest.raises(KeyboardInterrupt):
            train_model([callback], run_eagerly=eager)
        has_exited.set()
    assert get_hook_state() == before
    callback.close()


def test_program_error_propagates_and_removes_hooks(broker):
    before = get_hook_state()
    with pytest.raises(tf.errors.InvalidArgumentError, match="Incompatible shapes"), attach(broker.address):
        tf.ones(2) + tf.ones(3)
    assert get_hook_state() == before


def test_missing_broker_prints_one_line_and_training_continues(capsys):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        callback = DebugCallback(f"127.0.0.1:{port}")
        assert_same(train_model([callback]), train_model([]), exact=True)
        callback.close()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(f"tfdbg-broker up --debugger-port {port}")


def test_training_survives_broker_restart_and_graph_is_resent(tmp_path, capsys):
    model = build_perceptron()
    with Broker(tmp_path / "first", "--record") as first:
        callback = DebugCallback(first.address)
        fit(model, [callback])
    fit(model, [callback])
    with Broker(tmp_path / "second", "--record", debugger_port=first.debugger_port) as second:
        wait_until(lambda: "connected to" in capsys.readouterr().err, "the probe to connect again")
        history = fit(model, [callback])
        callback.close()
    recording = get_last_recording(second)
    assert_complete(recording)
    assert recording.reports["loss"].values[-1] == pytest.approx(history["loss"][0])
    assert recording.graph.line("net/hidden/Relu").function == "fit"
