import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.broker import TIMEOUT_SECONDS, Broker
from tfdbg_broker.errors import UserError
from tfdbg_broker.remote import BrokerGone, StopIsOver, connect
from tfdbg_broker.store import open_store


def test_every_resume_mode_stops_at_the_expected_tensor(broker, paused):
    debugger, stop = paused

    def wait_for_next_stop():
        stop = debugger.wait(TIMEOUT_SECONDS)
        return stop, (stop.reason, stop.run, stop.tensor)

    assert (stop.reason, stop.run, stop.tensor, stop.value) == ("start", 0, None, None)
    assert {"x:0", "dense/double:0", "dense/wide:0", "log:0", "loss:0", "text:0"} <= set(debugger.tensors)
    assert (debugger.url, debugger.stops) == (broker.url, [stop])

    debugger.watch("^dense/(double|wide):")
    debugger.break_at(tensor="text")
    debugger.break_at("^later")
    assert debugger.watches == ["dense/double:0", "dense/wide:0", "text:0"]
    assert debugger.breakpoints == ["text:0", "^later"]
    debugger.clear("^later")
    stop.resume()
    first, (stop, location) = stop, wait_for_next_stop()
    assert (location, stop.value.tolist()) == (("breakpoint", 0, "text:0"), [b"4", b"1"])

    with pytest.raises(StopIsOver):
        first.step()
    for invalid_call, cause in (
        (lambda: debugger.watch("("), "missing"),
        (lambda: debugger.watch("a", op="Add"), "one criterion"),
        (lambda: debugger.watch("a", keep="all"), "keep"),
        (lambda: debugger.watch("a", recording="unknown-id"), "unknown-id"),
        (lambda: stop.resume(until="maximum>1"), "maximum"),
        (lambda: stop.resume(runs=0), "runs"),
    ):
        with pytest.raises(UserError, match=cause):
            invalid_call()
    assert debugger.wait(0) == stop

    debugger.clear(tensor="text")
    stop.resume(runs=np.int64(2))
    stop, location = wait_for_next_stop()
    assert (location, debugger.breakpoints) == (("runs", 2, None), [])
    stop.step()
    stop, location = wait_for_next_stop()
    assert (location, stop.value.tolist(), stop.health.max) == (("step", 2, "dense/double:0"), [4, 2], 4)
    assert open_store(broker.store).recordings[-1]["dense/double:0"][-1].tolist() == [4, 2]

    stop.resume(to="dense/wide:0")
    stop, location = wait_for_next_stop()
    assert location[1:] == (2, "dense/wide:0")
    np.testing.assert_array_equal(stop.value, np.tile(np.float32([4, 2]), 50_000), strict=True)

    debugger.break_at("^dense")
    stop.resume(until=" NaN ", breakpoints=False)
    stop, location = wait_for_next_stop()
    assert (location, stop.condition, stop.caveat) == (("condition", 5, "log:0"), "nan", None)

    debugger.clear()
    stop.resume()
    with pytest.raises(TimeoutError, match=r"is running \(run"):
        debugger.wait(0.05)
    debugger.pause()
    assert debugger.wait(TIMEOUT_SECONDS).reason == "pause"
    debugger.break_on("bad")
    assert debugger.conditions == ["bad"]
    debugger.detach()
    assert [(client.detached, client.stop) for client in debugger.clients] == [(True, None)]


def test_at_most_one_concurrent_resume_of_a_stop_succeeds(broker, paused):
    debugger, _ = paused
    debuggers = [debugger, debugger, broker.connect(), broker.connect()]

    def try_resume(stop):
        try:
            stop.resume(runs=1)
        except StopIsOver:
            return False
        return True

    with ThreadPoolExecutor(len(debuggers)) as threads:
        for run in range(20):
            assert debugger.wait(TIMEOUT_SECONDS).run == run
            stops = [viewer.wait(TIMEOUT_SECONDS) for viewer in debuggers]
            assert sum(threads.map(try_resume, stops)) <= 1
            assert debugger.wait(TIMEOUT_SECONDS).run == run + 1


def test_events_yield_each_graph_run_and_value_once_in_order(tmp_path, countdown):
    with Broker(tmp_path, "--record", "^dense/(double|wide):", "--health", "^loss") as broker:
        debugger = broker.connect()
        with pytest.raises(TimeoutError, match="nothing was stored"):
            next(debugger.events(timeout=0.05))
        live = debugger.events(timeout=TIMEOUT_SECONDS)
        with countdown(broker, 260) as program:
            graph = next(live)
            events = list(debugger.events(recording=graph.recording, timeout=TIMEOUT_SECONDS))
            program.finish()
        assert events[0] == graph
        assert (graph.kind, {"x", "loss"} <= {node.name for node in graph.nodes}) == ("graph", True)
        assert [(event.kind, event.run) for event in events[1:]] == [
            (kind, run) for run in range(260) for kind in ("run", "value", "value", "value")
        ]
        assert (events[1].feeds, len(events[1].fetches)) == (("x:0",), 3)
        values = {(event.run, event.tensor): event for event in events if event.kind == "value"}
        assert [values[run, "dense/double:0"].value[0] for run in range(260)] == list(range(8, -512, -2))
        assert values[7, "dense/wide:0"].value[-2:].tolist() == [-6, 2]
        loss = values[5, "loss:0"]
        assert (loss.kept, loss.health.nan) == (False, 1)
        with pytest.raises(UserError, match="health"):
            _ = loss.value
        assert list(debugger.events(recording=graph.recording, past=False)) == []


def test_connect_waits_for_the_broker_and_reports_its_shutdown(tmp_path):
    broker = Broker(tmp_path)
    with ThreadPoolExecutor(2) as threads:
        pending_debugger = threads.submit(connect, broker.store, timeout=TIMEOUT_SECONDS)
        with broker:
            debugger = pending_debugger.result()
            with pytest.raises(TimeoutError, match=f"no client has connected to {broker.address}"):
                debugger.wait(0)
            assert debugger.tensors == []
            with pytest.raises(UserError, match="token is not this broker's"):
                connect(f"{broker.url}0")
            events = threads.submit(list, debugger.events())
        assert events.result() == []
    with debugger, pytest.raises(BrokerGone, match="stopped"):
        debugger.wait(TIMEOUT_SECONDS)


def test_connect_reports_why_no_broker_was_found(tmp_path):
    with pytest.raises(TimeoutError, match="tfdbg-broker up --store"):
        connect(tmp_path, timeout=0)
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="directory"):
        connect(tmp_path / "file", timeout=0)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(TimeoutError, match=f"no broker responds at {address}"):
            connect(f" {address}/?token=t\n", timeout=0)
        for tokenless in (address, f"http://{address}"):
            with pytest.raises(UserError, match="no token"):
                connect(tokenless)
