"""Stops, steps and conditions, with TensorFlow's own wrapper."""

import random
import threading

import numpy as np
import pytest

from tfdbg_broker.errors import UserError
from tfdbg_broker.store import open_store

# Run r is fed r. The op that consumes `logged` leaves a line in a file, so a test can tell if it has run.
CHAIN = """
    x = tf.placeholder(tf.float32, [], "x")
    with tf.name_scope("layer"):
        spread = tf.multiply(x, [1.0, 2.0, 3.0], name="spread")
        decreasing = tf.subtract(12.0, spread, name="decreasing")
    logged = tf.log(decreasing, name="logged")

    def consume(value):
        with open(sys.argv[0] + ".consumed", "a") as file:
            file.write("once\\n")
        return value

    loss = tf.reduce_sum(tf.py_func(consume, [logged], tf.float32, name="consumer"), name="loss")
    session = Wrapper(tf.Session(config=build_config()), ADDRESS)
    open(sys.argv[0] + ".consumed", "w").close()
    for step in range(int(sys.argv[2])):
        print_line("result", run_session(session, loss, {x: step}))
"""


def count_consumer_runs(program):
    return program.path.with_name("train.py.consumed").read_text().count("once")


def locate_stop(stop):
    return stop.reason, stop.run, stop.tensor


def test_run_control_from_first_stop_to_end(up, launch):
    broker = up()
    program, debugger = launch(broker, CHAIN, 8), broker.connect()

    stop = debugger.wait(60)
    assert (locate_stop(stop), stop.value) == (("start", 0, None), None)
    assert {"x:0", "layer/spread:0", "logged:0", "loss:0"} <= set(debugger.tensors)
    assert not [name for name in debugger.tensors if name.startswith("_")]

    debugger.watch(scope="layer")
    debugger.clear("/[xy]:")
    debugger.break_at(op="Log")
    assert debugger.breakpoints == ["logged:0"]
    visited = []
    for _ in range(4):
        stop.step()
        visited.append(locate_stop(stop := debugger.wait(60)))
    names = ["layer/spread:0", "layer/decreasing:0", "logged:0"]
    assert visited == [*(("step", 0, name) for name in names), ("step", 1, names[0])]

    stop.resume()
    stop = debugger.wait(60)
    assert (locate_stop(stop), stop.caveat, count_consumer_runs(program)) == (
        ("breakpoint", 1, "logged:0"),
        None,
        1,
    )
    np.testing.assert_allclose(stop.value, np.log([11, 10, 9]), rtol=1e-6)
    assert open_store(broker.store).recordings[0]["layer/decreasing:0"][:].tolist() == [[12] * 3, [11, 10, 9]]

    stop.resume(runs=2, breakpoints=False)
    later = debugger.wait(60)
    assert locate_stop(later) == ("runs", 3, None)
    with pytest.raises(UserError, match="is no longer active"):
        stop.resume()
    assert debugger.wait(60).id == later.id

    debugger.clear()
    later.resume(to="loss")
    stop = debugger.wait(60)
    assert locate_stop(stop) == ("breakpoint", 3, "loss:0")
    stop.resume(until="nan")
    assert locate_stop(debugger.wait(60)) == ("condition", 5, "logged:0")
    assert count_consumer_runs(program) == 5

    debugger.detach()
    assert program.finish().count("result") == 8
    [recording] = broker.wait_for_recordings()
    assert (recording.status, recording.run_count) == ("finished", 8)


def test_step_without_watches_stops_at_next_tensor(up, launch):
    broker = up()
    launch(broker, CHAIN, 2)
    debugger = broker.connect()
    all_tensors, visited = None, []
    while (stop := debugger.wait(60)).run == 0:
        all_tensors = all_tensors or debugger.tensors
        visited.append(stop.tensor)
        stop.step()
    assert sorted(visited[1:]) == sorted(all_tensors)


# Where each condition is first met. In run r, `spread` is r * (1, 2, 3), and `decreasing` is 12 less that.
FIRST_MET = {
    "max<11.5 in decreasing:0": (1, "layer/decreasing:0"),
    "range<0.5 in spread:0": (0, "layer/spread:0"),
    "std<0.1 in decreasing:0": (0, "layer/decreasing:0"),
    "min>1.5 in spread:0": (2, "layer/spread:0"),
    "std>2 in spread:0": (3, "layer/spread:0"),
    "inf": (4, "logged:0"),
    "nan": (5, "logged:0"),
    "bad in ^loss": (4, "loss:0"),
    "min<-3 in decreasing:0": (6, "layer/decreasing:0"),
    "mean<-1 in decreasing:0": (7, "layer/decreasing:0"),
    "max>21": (8, "layer/spread:0"),
    "mean>17 in spread:0": (9, "layer/spread:0"),
    "range>18 in spread:0": (10, "layer/spread:0"),
}


def test_simultaneous_conditions_stop_exactly(up, launch):
    broker = up(*(word for condition in FIRST_MET for word in ("--break-on", condition)))
    program, debugger = launch(broker, CHAIN, 12), broker.connect()
    met = {}
    while len(met) < len(FIRST_MET):
        stop = debugger.wait(60)
        assert stop.reason == "condition"
        assert count_consumer_runs(program) == stop.run + (stop.tensor == "loss:0")
        assert program.output.count("result") <= stop.run
        met[stop.condition] = stop.run, stop.tensor
        debugger.clear_condition(stop.condition)
        stop.resume()
    assert met == FIRST_MET
    program.finish()


ENDLESS = """
    x = tf.placeholder(tf.float32, [], "x")
    total = tf.add(tf.square(x, name="squared"), 1.0, name="total")
    session = Wrapper(tf.Session(config=build_config()), ADDRESS)
    for step in range(10**9):
        assert run_session(session, total, {x: step % 1000}) == (step % 1000) ** 2 + 1
        print_line("ran")
"""


def test_running_client_accepts_pause_breakpoint_and_detach(up, launch):
    broker = up("--record", "squared")
    program, debugger = launch(broker, ENDLESS), broker.connect()
    program.wait_for_output("ran", 3)

    debugger.pause()
    stop = debugger.wait(60)
    assert stop.reason == "pause"
    stop.resume()
    debugger.break_at("^total:0")
    stop = debugger.wait(60)
    assert (stop.reason, stop.tensor, stop.value) == ("breakpoint", "total:0", (stop.run % 1000) ** 2 + 1)

    debugger.detach()
    program.wait_for_output("ran", stop.run + 20)
    debugger.pause()
    assert debugger.wait(60).run >= stop.run + 20
    assert len(open_store(broker.store).recordings[0]["total:0"]) == 1


def test_policy_change_during_streamed_run_is_pending_until_next_run(up, launch):
    broker = up("--record", "first")
    source = """
        first = tf.add(tf.placeholder_with_default(1.0, []), 1.0, name="first")
        held = tf.py_func(lambda value: (print_line("inside"), input(), value)[2], [first], tf.float32)
        last = tf.square(held, name="last")
        session = Wrapper(tf.Session(config=build_config()), ADDRESS)
        for _ in range(2):
            run_session(session, last)
    """
    program, debugger = launch(broker, source), broker.connect()
    program.wait_for_output("inside")
    debugger.break_at("^last")
    assert debugger.clients[0].pending
    program.send_line("\n")
    assert locate_stop(debugger.wait(60)) == ("breakpoint", 1, "last:0")
    assert not debugger.clients[0].pending


def test_events_follow_each_run_graph_and_value(up, launch):
    broker = up("--record", "^layer/spread:0")
    launch(broker, CHAIN, 3).finish()
    [recording] = broker.wait_for_recordings()
    events = list(broker.connect().events(recording=recording.id, timeout=60))
    assert [event.kind for event in events] == ["graph", *["run", "value"] * 3]
    assert events[-1].value.tolist() == [2, 4, 6]


WIDE = """
    x = tf.placeholder(tf.float32, [], "x")
    ends = [tf.negative(tf.add(x, float(lane), name="a%d" % lane), name="b%d" % lane) for lane in range(8)]
    total = tf.add_n(ends, name="total")
    session = Wrapper(tf.Session(config=build_config(threads=8)), ADDRESS)
    for step in range(501):
        assert run_session(session, total, {x: step}) == -(8 * step + 28)
"""
TOGGLED = [f"{kind}{lane}:0" for kind in "ab" for lane in range(2, 8)]
FIXED = {"a0:0", "b1:0"}


def test_500_runs_on_8_threads_miss_no_stop_while_watches_toggle(up, launch):
    """A thread toggles watches at random times. The test toggles others at stops, and predicts them."""
    broker = up()
    program, debugger = launch(broker, WIDE), broker.connect()
    rng, finished = random.Random(3), threading.Event()

    def toggle_watches():
        other, thread_rng = broker.connect(), random.Random(4)
        while not finished.is_set():
            change = thread_rng.choice([other.watch, other.break_at, *[other.clear] * 4])
            change(tensor=thread_rng.choice(TOGGLED[6:]))
            finished.wait(thread_rng.random() / 20)

    stop = debugger.wait(60)
    debugger.break_at(tensor=FIXED)
    toggle_thread = threading.Thread(target=toggle_watches)
    toggle_thread.start()
    breakpoints, expected_stops, stopped, caveat_count = set(), set(), [], 0
    try:
        while stop.run < 500:
            run = stop.run
            name = rng.choice(TOGGLED[:6])
            if name in breakpoints:
                debugger.clear(tensor=name)
                breakpoints.remove(name)
                expected_stops.discard((run, name))
            elif rng.random() < 0.1:
                debugger.break_at(tensor=name)
                breakpoints.add(name)
            stop.resume()
            stop = debugger.wait(60)
            if stop.run > run:
                expected_stops |= {(stop.run, name) for name in FIXED | breakpoints}
            stopped.append((stop.run, stop.tensor))
            caveat_count += stop.caveat is not None and "inter_op_parallelism_threads=1" in stop.caveat
            lane = int(stop.tensor[1])
            assert stop.value == (stop.run + lane) * (1 if stop.tensor[0] == "a" else -1)
    finally:
        finished.set()
        toggle_thread.join()
    debugger.detach()
    program.finish()
    assert len(stopped) == len(set(stopped))
    assert {key for key in expected_stops if key[0] < 500} <= set(stopped)
    assert {(run, name) for run in range(500) for name in FIXED} <= set(stopped)
    assert caveat_count


def test_stop_at_loop_frame_op_has_caveat(up, launch):
    broker = up()
    source = """
        tf.disable_control_flow_v2()
        count = tf.while_loop(lambda i: i < 3, lambda i: i + 1, [tf.placeholder_with_default(0, [])])
        assert run_session(Wrapper(tf.Session(config=build_config()), ADDRESS), count) == 3
    """
    program, debugger = launch(broker, source), broker.connect()
    stop = debugger.wait(60)
    debugger.break_at(op="NextIteration")
    for expected in (1, 2, 3):
        stop.resume()
        stop = debugger.wait(60)
        assert stop.value == expected
        assert "NextIteration" in stop.caveat
    stop.resume()
    program.finish()
