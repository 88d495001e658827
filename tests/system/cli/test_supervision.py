"""`up` restarts a service whose heartbeat stops, and no other."""

import os
import signal
import time

import psutil
import pytest

from tests.support import wire
from tests.support.broker import Broker, wait_until
from tfdbg_broker.store import open_store

# A signal handler runs on the main thread, so these block the service's loop while its other threads run.
FAULT_INJECTION = """
import signal, threading

def spin_forever(number, frame):
    while True:
        pass

signal.signal(signal.SIGUSR1, spin_forever)
signal.signal(signal.SIGUSR2, lambda number, frame: threading.Event().wait())
"""


@pytest.fixture
def broker(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULT_INJECTION)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with Broker(tmp_path, "--record", "--heartbeat-timeout", 1, env=environment) as running_broker:
        yield running_broker


def send_run(broker, value):
    with wire.EventStream(broker.address) as stream:
        stream.send_and_read_reply(wire.build_graph_event("y", gated=False))
        stream.send(wire.build_run_event(), wire.build_floats_event("y", value))
        stream.finish()


def wait_for_value(broker):
    store = open_store(broker.store)
    wait_until(lambda: any(len(recording.runs) and "y:0" in recording for recording in store.recordings), "y")
    return store.recordings[-1]["y:0"][-1].tolist()


def test_stopped_spinning_and_blocked_services_are_restarted(broker):
    pids = broker.pids
    os.kill(pids["history"], signal.SIGSTOP)
    os.kill(pids["gateway"], signal.SIGUSR1)
    os.kill(pids["control"], signal.SIGUSR2)
    send_run(broker, 7)
    broker.wait_for_output("restarting history: it was stopped by a signal")
    broker.wait_for_output("restarting gateway: it sent no heartbeat for 3 s")
    broker.wait_for_output("restarting control: it sent no heartbeat for 3 s")
    assert wait_for_value(broker) == [7]
    assert broker.pids["ingest"] == pids["ingest"]
    assert not any(psutil.pid_exists(pids[service]) for service in ("history", "gateway", "control"))


def test_suspending_the_whole_broker_restarts_nothing(broker):
    pids = broker.pids
    for pid in (broker.process.pid, *pids.values()):
        os.kill(pid, signal.SIGSTOP)
    time.sleep(3.5)  # the duration of the fault: longer than both timeouts
    for pid in (broker.process.pid, *pids.values()):
        os.kill(pid, signal.SIGCONT)
    # A real stall shows when the supervisor has examined every service again.
    os.kill(pids["control"], signal.SIGUSR2)
    broker.wait_for_output("restarting control")
    assert broker.output.count("restarting") == 1
    assert all(broker.pids[service] == pids[service] for service in ("ingest", "history", "gateway"))


def test_shutdown_kills_stopped_and_blocked_services(broker):
    pids = broker.pids
    os.kill(pids["history"], signal.SIGUSR2)
    os.kill(pids["ingest"], signal.SIGSTOP)
    assert broker.stop() == 0
    assert "killing history, so the last entries may not be stored: it sent no heartbeat" in broker.output
    assert not any(map(psutil.pid_exists, pids.values()))
