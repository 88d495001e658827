"""Each of TensorFlow's entry points that sends tensors to a debugger."""

import re

import numpy as np
import pytest

from tests.support.clients import start_session_program

MODEL = """
    x = tf.placeholder(tf.float32, [2], "x")
    y = tf.square(x, name="y")
    tf.train.get_or_create_global_step()
    def select_watches(fetches, feeds):
        return framework.WatchOptions(debug_ops=["DebugIdentity"])
    def run_with_hook(hook):
        session = tf.train.MonitoredTrainingSession(hooks=[hook], config=build_config())
        return lambda value: session.run(y, {x: value})
    def run_with_wrapper(kind):
        session = kind(tf.Session(config=build_config()), ADDRESS)
        return lambda value: run_session(session, y, {x: value})
    square = %s
    for step in range(3):
        assert square([step, -2]).tolist() == [step * step, 4]
"""
ENTRY_POINTS = {
    "TensorBoardDebugWrapperSession": "run_with_wrapper(Wrapper)",
    "GrpcDebugWrapperSession": "run_with_wrapper(grpc_wrapper.GrpcDebugWrapperSession)",
    "TensorBoardDebugHook": "run_with_hook(hooks.TensorBoardDebugHook(ADDRESS))",
    "GrpcDebugHook": "run_with_hook(hooks.GrpcDebugHook(ADDRESS, watch_fn=select_watches))",
    "make_callable": "Wrapper(tf.Session(config=build_config()), ADDRESS).make_callable(y, [x])",
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_entry_point_pauses_and_is_recorded(up, launch, entry_point):
    broker = up()
    program, debugger = launch(broker, MODEL % ENTRY_POINTS[entry_point]), broker.connect()
    stop = debugger.wait(60)
    assert stop.reason == "start"
    debugger.watch("^x:0")
    debugger.break_at("^y:0")
    for run in range(3):
        stop.resume()
        stop = debugger.wait(60)
        assert (stop.run, stop.tensor, stop.value.tolist()) == (run, "y:0", [run * run, 4])
    stop.resume()
    program.finish()
    [recording] = broker.wait_for_recordings()
    assert recording["x:0"][:].tolist() == [[0, -2], [1, -2], [2, -2]]
    assert recording.run(2).kind.fetches == ("y:0",)


def test_legacy_keras_is_recorded(up, tmp_path, python):
    broker = up("--record", "head/(BiasAdd|MatMul):0")
    source = """
        keras = tf.keras
        keras.backend.set_session(Wrapper(tf.Session(config=build_config()), ADDRESS))
        model = keras.Sequential([keras.layers.Dense(2, input_shape=(3,), name="head")])
        model.compile("sgd", "mse")
        model.fit(np.ones((8, 3)), np.ones((8, 2)), batch_size=4, verbose=0)
        np.save("predicted.npy", model.predict(np.ones((4, 3))))
    """
    legacy = {"TF_USE_LEGACY_KERAS": "1"}
    with start_session_program(tmp_path, source, broker.address, python=python, env=legacy) as program:
        program.finish()
    timeline = broker.wait_for_recordings()[0]["head/BiasAdd:0"]
    assert len(timeline) == 3
    np.testing.assert_array_equal(timeline[-1], np.load(tmp_path / "predicted.npy"))


def test_each_debug_op_is_recorded(up, launch):
    broker = up("--record")
    source = """
        x = tf.placeholder(tf.float32, [2, 3], "x")
        y = tf.negative(x, name="y")
        ops = ["DebugIdentity", "DebugNanCount", "DebugNumericSummary"]
        watch = lambda fetches, feeds: framework.WatchOptions(ops, "^y$")
        session = grpc_wrapper.GrpcDebugWrapperSession(tf.Session(config=build_config()), ADDRESS, watch)
        run_session(session, y, {x: [[np.nan, np.inf, 1], [0, -2, -5]]})
    """
    launch(broker, source).finish()
    [recording] = broker.wait_for_recordings()
    assert recording["y:0"][0, 1].tolist() == [0, 2, 5]
    assert recording.timeline("y:0", debug_op="DebugNanCount").health["nan"].tolist() == [1]
    summary = recording.timeline("y:0", debug_op="DebugNumericSummary").entry(0)
    assert (summary.dtype, summary.shape, summary.state) == ("float32", (2, 3), "not_kept")
    assert summary.health == pytest.approx((1, 1, 1, 1, 2, 0, -1, 5, 1.5, np.std([-1, 0, 2, 5])))


def test_several_sessions_and_fetch_sets_are_one_recording(up, launch):
    broker = up("--record")
    source = """
        def build_model(name, factor):
            with tf.Graph().as_default():
                x = tf.placeholder(tf.float32, [], "x")
                scaled = tf.multiply(x, factor, name=name)
                session = Wrapper(tf.Session(config=build_config()), ADDRESS)
                return session, x, scaled, tf.negative(scaled, name="n")
        models = [build_model("double", 2.0), build_model("triple", 3.0)]
        for step in range(3):
            for session, x, scaled, negated in models:
                run_session(session, scaled, {x: step})
                run_session(session, negated, {x: step})
    """
    launch(broker, source).finish()
    [recording] = broker.wait_for_recordings()
    assert recording.run_count == 12
    assert recording["double:0"][:].tolist() == [0, 0, 2, 2, 4, 4]
    assert recording["triple:0"].runs.tolist() == [2, 3, 6, 7, 10, 11]
    assert recording["n:0"][:].tolist() == [0, 0, -2, -3, -4, -6]


def test_devices_are_joined_across_send_and_receive(up, launch):
    broker = up("--record")
    source = """
        x = tf.placeholder(tf.float32, [], "x")
        with tf.device("/cpu:1"):
            far = tf.square(x, name="far")
        with tf.device("/cpu:0"):
            near = tf.negative(far, name="near")
        session = Wrapper(tf.Session(config=build_config(device_count={"CPU": 2})), ADDRESS)
        assert run_session(session, near, {x: 3}) == -9
    """
    launch(broker, source).finish()
    [recording] = broker.wait_for_recordings()
    assert sorted(recording.tensors) == ["far:0", "near:0", "x:0"]
    assert (recording["far:0"].device[-5:], recording["near:0"].device[-5:]) == ("CPU:1", "CPU:0")
    assert {name: node.inputs for name, node in recording.graph.nodes.items()} == {
        "x": (),
        "far": ("x:0",),
        "near": ("far:0",),
    }


@pytest.mark.parametrize("control_flow", ["disable_control_flow_v2", "enable_control_flow_v2"])
def test_loop_adds_entry_per_iteration_and_untaken_branch_adds_none(up, launch, control_flow):
    broker = up("--record")
    source = f"""
        tf.{control_flow}()
        iterations = tf.placeholder(tf.int32, [], "iterations")
        body = lambda i, power: (i + 1, tf.multiply(power, 2.0, name="doubled"))
        power = tf.while_loop(lambda i, power: i < iterations, body, (0, 1.0))[1]
        out = tf.cond(power > 5, lambda: tf.negative(power, name="big"), lambda: tf.sqrt(power, name="small"))
        session = Wrapper(tf.Session(config=build_config()), ADDRESS)
        assert [run_session(session, out, {{iterations: count}}) for count in (2, 3)] == [2, -8]
    """
    launch(broker, source).finish()
    [recording] = broker.wait_for_recordings()

    def read_entries(node):
        [name] = [name for name in recording.tensors if re.search(rf"/{node}(_0)?:0$", name)]
        return list(zip(recording[name].runs.tolist(), recording[name][:].tolist(), strict=True))

    assert read_entries("doubled") == [(0, 2), (0, 4), (1, 2), (1, 4), (1, 8)]
    assert (read_entries("small"), read_entries("big")) == ([(0, 2)], [(1, -8)])


def test_unmatched_pattern_warns_with_similar_names(up, launch):
    broker = up("--record", "sqaured")
    launch(
        broker,
        "run_session(Wrapper(tf.Session(config=build_config()), ADDRESS), tf.square(2.0, name='squared'))",
    ).finish()
    broker.wait_for_output("'sqaured' matches no tensor so far. Did you mean squared:0")
