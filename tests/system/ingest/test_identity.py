"""Assigning connections to recordings, and the exit of a client or the broker."""

import signal

import psutil

from tests.support.broker import wait_until

COUNTING = """
    x = tf.placeholder(tf.float32, [], "x")
    y = tf.square(x, name="y")
    session = Wrapper(tf.Session(config=build_config()), ADDRESS)
    for step in range(int(sys.argv[3])):
        assert run_session(session, y, {x: int(sys.argv[2]) + step}) == (int(sys.argv[2]) + step) ** 2
        print_line("ran")
        if sys.argv[4:]:
            input()
"""


def read_feeds(recordings):
    return sorted(recording["x:0"][:].tolist() for recording in recordings)


def test_sequential_programs_are_separate_recordings(up, launch):
    broker = up("--record")
    for first in (100, 200):
        launch(broker, COUNTING, first, 2).finish()
    assert read_feeds(broker.wait_for_recordings(2)) == [[100, 101], [200, 201]]


def test_concurrent_copies_pause_independently(up, launch):
    broker = up()
    copies, debugger = [launch(broker, COUNTING, first, 30) for first in (100, 200)], broker.connect()
    first_stop, second_stop = wait_until(lambda: len(debugger.stops) == 2 and debugger.stops, "both to pause")
    debugger.watch()
    debugger.break_at("^y:0", recording=first_stop.recording)
    first_stop.resume()
    first_stop = debugger.wait(60, recording=first_stop.recording)
    second_stop.resume(runs=15)
    second_stop = debugger.wait(60, recording=second_stop.recording)
    assert [(stop.id, stop.run) for stop in sorted(debugger.stops, key=lambda stop: stop.run)] == [
        (first_stop.id, 0),
        (second_stop.id, 15),
    ]
    first_stop.resume(breakpoints=False)
    second_stop.resume()
    for copy in copies:
        copy.finish()
    assert read_feeds(broker.wait_for_recordings(2)) == [list(range(100, 130)), list(range(200, 230))]


def test_client_killed_while_paused_is_gone_and_its_stop_ends(up, launch):
    broker = up("--break-on", "max>3 in ^y")
    program, debugger = launch(broker, COUNTING, 0, 5), broker.connect()
    assert debugger.wait(60).run == 2
    program.kill()
    [recording] = broker.wait_for_recordings()
    wait_until(lambda: debugger.clients[0].status == "gone", "the client to be shown as gone")
    assert (debugger.stops, recording.status) == ([], "gone")
    assert recording["y:0"][:].tolist() == [0, 1, 4]
    assert recording.runs.complete.tolist() == [True, True, False]


def test_sigint_releases_paused_client_which_resumes_with_next_broker(up, launch):
    broker = up("--break-on", "max>0.5 in ^y")
    program = launch(broker, COUNTING, 0, 3, "wait")
    program.send_line()
    assert broker.connect().wait(60).run == 1
    services = [psutil.Process(pid) for pid in broker.pids.values()]

    assert broker.stop() == 0
    assert not [service for service in services if service.is_running()]
    assert "it will wait at its next run until a broker is back" in broker.output
    program.wait_for_output("ran", 2)
    assert broker.wait_for_recordings()[0]["y:0"][:].tolist() == [0, 1]

    program.send_line("\n")
    stop = broker.start().connect().wait(60)
    assert (stop.run, stop.value) == (2, 4)
    stop.resume()
    program.finish()
    [recording] = broker.wait_for_recordings()
    assert (recording.status, recording["y:0"][:].tolist()) == ("finished", [0, 1, 4])


def test_client_is_released_when_supervisor_is_killed(up, launch):
    broker = up()
    program = launch(broker, COUNTING, 5, 1)
    broker.connect().wait(60)
    services = [psutil.Process(pid) for pid in broker.pids.values()]
    broker.process.send_signal(signal.SIGKILL)
    program.finish()
    broker.stop()
    assert len(services) == 4
    wait_until(lambda: not any(map(_is_alive, services)), "the services to exit")


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
