"""Startup and shutdown of `up`."""

import os
import signal
import socket
import stat
import subprocess

import psutil
import pytest

from tests.support import wire
from tests.support.broker import COMMAND, Broker, wait_until
from tfdbg_broker.remote import connect


def run_failing_up(directory, *options):
    """Run `up` with `options`, check that it exits with 2, and return its one line of stderr."""
    defaults = ["--store", directory / "store", "--port", 0]
    ports = [] if "--debugger-port" in options else ["--debugger-port", 0]
    command = map(str, [COMMAND, "up", *defaults, *ports, *options])
    result = subprocess.run(list(command), capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.stderr
    return result.stderr


def test_up_binds_loopback_creates_a_private_store_and_cleans_up(tmp_path):
    store = tmp_path / "my logs é"
    with Broker(tmp_path, "--logdir", store, "--debugger_port", 0) as broker:
        assert set(broker.pids) == {"ingest", "history", "control", "gateway"}
        services = [psutil.Process(pid) for pid in broker.pids.values()]
        sockets = [
            connection.laddr
            for service in services
            for connection in service.net_connections()
            if connection.status == "LISTEN"
        ]
        assert {address.ip.removeprefix("::ffff:") for address in sockets} <= {"127.0.0.1", "::1"}
        assert f'TensorBoardDebugWrapperSession(sess, "{broker.addresses[0]}")' in broker.output
        with connect(store, timeout=60) as debugger:
            assert debugger.url == broker.url
        assert stat.S_IMODE(store.stat().st_mode) == 0o700
        assert stat.S_IMODE((store / "connection.json").stat().st_mode) == 0o600
        assert (store / ".gitignore").read_text() == "*\n"
        assert "another broker is using the store" in run_failing_up(tmp_path, "--store", store)
    assert broker.process.returncode == 0
    assert not [service for service in services if service.is_running()]
    assert not (store / "connection.json").exists()
    for address in sockets:
        socket.create_server(("127.0.0.1", address.port)).close()


@pytest.mark.parametrize("option", ["--port", "--debugger-port"])
def test_port_in_use_is_reported(tmp_path, option):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        line = run_failing_up(tmp_path, option, port)
    assert f"port {port} is already in use" in line
    assert option in line


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--store", "/proc/store"], "cannot write to the store"),
        (["--store", __file__], "a file, not a directory"),
        (["--record", "(dense"], "not a regular expression"),
        (["--break-on", "nans"], "unknown condition"),
        (["--disk-budget", "20"], "give a unit"),
        (["--debugger-port", "70000"], "not a port"),
        (["--port", "70000"], "port"),
    ],
)
def test_invalid_option_prints_one_line(tmp_path, options, cause):
    assert cause in run_failing_up(tmp_path, *options)


def test_repeated_crashes_stop_the_broker_and_release_the_client(tmp_path):
    with Broker(tmp_path) as broker, wire.EventStream(broker.address) as stream:
        stream.send_and_read_reply(wire.build_graph_event("y"))
        stream.send(wire.build_run_event())
        broker.connect().wait(60)
        killed = set()

        def kill_gateway():
            if (pid := broker.pids.get("gateway")) and pid not in killed:
                killed.add(pid)
                os.kill(pid, signal.SIGKILL)
            return "keeps crashing" in broker.output or len(killed) > 5

        wait_until(kill_gateway, "the supervisor to stop restarting")
        stream.read_reply()
        stream.finish()
        assert broker.process.wait(60) == 1
        broker.wait_for_output("gateway keeps crashing, so the broker has stopped: it was ended by SIGKILL")
