"""The injected faults, each with its assertions. All leave the clients running."""

import time
from functools import partial

import psutil

from tests.support.broker import TIMEOUT_SECONDS, wait_until
from tests.support.verification import MARK, find_recordings
from tests.system.faults.harness import is_running
from tfdbg_broker.ingest.history_client import MAX_UNACKED_BYTES
from tfdbg_broker.store import open_store

_IN_FLIGHT_BYTES = 32 << 20  # what clients may add to a full backlog: the message that each is sending


def kill_service(service, harness):
    harness.kill(service)
    if harness.rng.random() < 0.3:  # once more, while it starts or recovers
        time.sleep(harness.rng.uniform(0, 1.2))
        harness.kill(service)


def kill_service_while_paused(service, harness):
    stops, steps = harness.pause_at_breakpoint()
    breakpoints = harness.debugger.breakpoints
    harness.kill(service)
    harness.sleep_random_interval()
    harness.debugger.break_at("^absent$")  # a round trip through the gateway, control and ingest
    harness.debugger.clear("^absent$")
    restored_stops = harness.wait_for_stops("breakpoint")
    assert (restored_stops, [int(stop.value) for stop in restored_stops]) == (stops, steps)
    assert harness.debugger.breakpoints == breakpoints
    for stop in stops:
        stop.resume()
    next_stops = harness.wait_for_stops("breakpoint")
    assert [int(stop.value) for stop in next_stops] == [step + 1 for step in steps]
    harness.resume_without_breakpoint(next_stops)


def kill_ingest(harness):
    with harness.expect_ingest_outage(harness.lag_seconds):
        harness.kill("ingest")


def kill_ingest_while_paused(harness):
    """Kill ingest, which leaves the stock client with a blocking gate that the next ingest did not open."""
    stops, steps = harness.pause_at_breakpoint()
    with harness.expect_ingest_outage(lag_seconds=0):
        harness.kill("ingest")
        wait_until(lambda: not set(stops) & set(harness.debugger.stops), "the stops to end")
        next_stops = harness.wait_for_stops("breakpoint")
        assert all(int(stop.value) > step for stop, step in zip(next_stops, steps, strict=True))
        harness.resume_without_breakpoint(next_stops)


def kill_all_processes(harness):
    with harness.expect_ingest_outage(harness.lag_seconds) as killed_at:
        harness.kill_all_processes()
        _assert_interrupted(harness, killed_at)
        harness.restart_broker()


def kill_all_processes_while_paused(harness):
    _, steps = harness.pause_at_breakpoint()
    with harness.expect_ingest_outage(lag_seconds=0) as killed_at:
        harness.kill_all_processes()
        _assert_interrupted(harness, killed_at)
        assert [client.get_stored_step(harness.store) for client in harness.clients] == steps
        harness.restart_broker()


def _assert_interrupted(harness, killed_at):
    assert {recording.status for recording in open_store(harness.broker.store).recordings} == {"interrupted"}
    harness.verify_after_kill(killed_at)


def kill_supervisor(harness):
    services = [psutil.Process(pid) for pid in harness.broker.pids.values()]
    with harness.expect_ingest_outage(lag_seconds=0):
        harness.broker.process.kill()
        wait_until(lambda: not any(map(is_running, services)), "the services to exit")
        harness.restart_broker()


def interrupt_broker(harness):
    with harness.expect_ingest_outage(lag_seconds=0):
        assert harness.broker.stop() == 0
        harness.restart_broker()


def suspend_history(harness):
    history, ingest = harness.get_process("history"), harness.get_process("ingest")
    harness.set_pace("heavy")
    history.suspend()
    try:
        wait_until(
            lambda: harness.debugger.state.counters.backlog_bytes >= MAX_UNACKED_BYTES, "the backlog to fill"
        )
        memory = ingest.memory_info().rss
        wait_until(lambda: "history" in harness.debugger.state.down, "history to be shown as down")
        harness.sleep_random_interval()
        assert harness.debugger.state.counters.backlog_bytes <= MAX_UNACKED_BYTES + _IN_FLIGHT_BYTES
        assert ingest.memory_info().rss <= memory + 2 * _IN_FLIGHT_BYTES
    finally:
        harness.set_pace("light")
        history.resume()
    wait_until(lambda: not harness.debugger.state.down, "history to be shown as back")


def throttle_history(harness):
    history = harness.get_process("history")
    for _ in range(8):
        history.suspend()
        time.sleep(harness.rng.uniform(0, 0.3))
        history.resume()
        time.sleep(harness.rng.uniform(0, 0.02))


def fill_disk(harness, *, completely):
    harness.disk.fill(completely=completely)
    try:
        _assert_paused_for_disk(harness, "nearly full", "No space left")
    finally:
        harness.disk.free_space()


def fail_writes(harness):
    """Limit the file size of history, so that a write is truncated and then fails."""
    history = harness.get_process("history")
    limits = history.rlimit(psutil.RLIMIT_FSIZE)
    history.rlimit(psutil.RLIMIT_FSIZE, (harness.rng.choice([0, 100, 4096, 50_000]), limits[1]))
    try:
        _assert_paused_for_disk(harness, "File too large")
    finally:
        history.rlimit(psutil.RLIMIT_FSIZE, limits)


def _assert_paused_for_disk(harness, *causes):
    message = wait_until(lambda: harness.debugger.state.disk, "a message about the disk")
    assert any(cause in message for cause in causes), message
    harness.broker.wait_for_output(message)
    harness.wait_for_stops("disk")
    for client in harness.clients:
        (recording,) = find_recordings(harness.store, client.kind)
        assert recording.status == "live"
        assert client.get_stored_step(harness.store) >= 0
    harness.sleep_random_interval()


def crash_repeatedly(harness):
    service = harness.rng.choice(["history", "control", "gateway"])
    _, steps = harness.pause_at_breakpoint()
    with harness.expect_ingest_outage(lag_seconds=0):

        def kill_again():
            if pid := harness.broker.pids.get(service):
                psutil.Process(pid).kill()
            return harness.broker.process.poll() is not None

        wait_until(kill_again, "the broker to exit")
        harness.broker.wait_for_output(f"{service} keeps crashing")
        assert harness.broker.process.wait(TIMEOUT_SECONDS) == 1
        for client, step in zip(harness.clients, steps, strict=True):
            wait_until(lambda: client.steps[step].ended < time.monotonic(), "its release")  # noqa: B023
            assert client.steps[step].error is None
        harness.restart_broker()
    assert MARK not in harness.debugger.breakpoints


_RESTARTABLE_SERVICES = ("history", "control", "gateway")
FAULTS = {
    **{f"kill-{service}": partial(kill_service, service) for service in _RESTARTABLE_SERVICES},
    **{
        f"kill-{service}-while-paused": partial(kill_service_while_paused, service)
        for service in _RESTARTABLE_SERVICES
    },
    "kill-ingest": kill_ingest,
    "kill-ingest-while-paused": kill_ingest_while_paused,
    "kill-all": kill_all_processes,
    "kill-all-while-paused": kill_all_processes_while_paused,
    "kill-supervisor": kill_supervisor,
    "send-sigint": interrupt_broker,
    "suspend-history": suspend_history,
    "throttle-history": throttle_history,
    "nearly-fill-disk": partial(fill_disk, completely=False),
    "fill-disk": partial(fill_disk, completely=True),
    "fail-writes": fail_writes,
    "crash-repeatedly": crash_repeatedly,
}
