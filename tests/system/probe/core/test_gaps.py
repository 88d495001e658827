"""Runs and values that a recording lacks are stated in it."""

import socket

import numpy as np

from tests.support.broker import Broker, wait_until
from tests.support.numpy_probe import NumpyProbe
from tfdbg_broker.probe.core import entry_buffer
from tfdbg_broker.store import open_store


def run_steps(probe, step_count):
    for _ in range(step_count):
        with probe.run():
            probe.observe_array("ones", np.ones(3))


def get_notices_by_code(recording):
    return {notice.code: notice for notice in recording.notices}


def test_late_and_replacement_brokers_receive_missed_runs_and_notices(tmp_path, monkeypatch):
    monkeypatch.setattr(entry_buffer, "_MAX_VALUE_BYTES", 1024)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    first = Broker(tmp_path / "first", "--record", debugger_port=port)
    second = Broker(tmp_path / "second", "--health", debugger_port=port)
    with NumpyProbe(port) as probe:
        probe.recorder.add_notice("other-thread", "A module ran on another thread.")
        run_steps(probe, 21)
        with first:
            wait_until(lambda: probe.recorder.active, "the first broker")
            run_steps(probe, 2)
            with probe.run():
                probe.observe_array("huge", np.ones(129))
            probe.recorder.drain()
        recording = open_store(first.store).recordings[-1]
        notices = get_notices_by_code(recording)
        assert (recording.run_count, notices["runs-missed"].count, notices["other-thread"].count) == (
            3,
            21,
            1,
        )
        assert "21 runs" in notices["runs-missed"].text and "0 to 20" in notices["runs-missed"].text
        assert "huge:0" in notices["value-too-large"].text
        assert recording.entry(recording.rows - 1).health.positive == 129

        # No run follows, so the gap is at the end of the program.
        run_steps(probe, 4)
        with second:
            store = open_store(second.store)
            wait_until(lambda: store.recordings and store.recordings[-1].notices, "the resent notices")
            probe.recorder.close()
            (recording,) = second.wait_for_recordings()
    counts = {code: notice.count for code, notice in get_notices_by_code(recording).items()}
    assert (recording.run_count, counts) == (0, {"runs-missed": 28, "other-thread": 1, "value-too-large": 1})


def test_runs_dropped_at_the_end_are_counted_once(broker, monkeypatch):
    with NumpyProbe(broker.address) as probe:
        run_steps(probe, 2)
        with monkeypatch.context() as patch:
            patch.setattr(probe.recorder._connection, "send", lambda *arguments: False)
            for _ in range(3):
                run_steps(probe, 1)
                probe.report(loss=1.0)
    recording = open_store(broker.store).recordings[-1]
    notice = get_notices_by_code(recording)["runs-missed"]
    assert (recording.run_count, notice.count) == (2, 3) and "2 to 4" in notice.text
