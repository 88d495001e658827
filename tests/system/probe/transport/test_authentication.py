"""A probe sends nothing to a loopback listener of another user that does not prove the token."""

import os
import socket
import sys
import tempfile
from pathlib import Path

import grpc
import msgspec
import pytest

from tests.support import wire
from tests.support.array_program import ArrayProgram
from tests.support.broker import Broker
from tests.support.daemon import Daemon
from tfdbg_broker.probe.core.transport.socket_owners import read_socket_tables, scan_user_processes
from tfdbg_broker.proto import probe
from tfdbg_broker.store import open_store

TOKEN = "5f0c2b7e9a414d3c8e6b1a2d7c9f0e34"
WITH_TOKEN = {"TFDBG_BROKER_PROBE_TOKEN": TOKEN}
OTHER_UID, THIRD_UID = 61234, 61235


def build_user_prefix(uid):
    """Build the command prefix that runs as `uid`, with read access to a checkout in a private directory."""
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "only root can start a process as another user"
        )
    capabilities = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
    return "setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *capabilities


@pytest.fixture(scope="module")
def other_broker():
    """Start a broker of another user, which has the token and records every value."""
    prefix = build_user_prefix(OTHER_UID)
    with tempfile.TemporaryDirectory() as directory:
        os.chown(directory, OTHER_UID, OTHER_UID)
        environment = os.environ | WITH_TOKEN | {"HOME": directory, "TMPDIR": directory}
        with Broker(directory, "--record", prefix=prefix, env=environment) as broker:
            yield broker


def list_labels(broker):
    return [recording.opened.label for recording in open_store(broker.store).recordings]


def start_forwarder(broker, prefix=()):
    script = Path(__file__).with_name("tcp_forwarder.py")
    return Daemon([*prefix, sys.executable, script, broker.debugger_port])


@pytest.mark.parametrize("variables", [{}, {"TFDBG_BROKER_PROBE_TOKEN": "wrong"}], ids=["none", "wrong"])
def test_another_users_broker_is_rejected_without_its_token(other_broker, variables):
    with ArrayProgram(other_broker.address, "rejected", **variables) as program:
        program.execute_runs(2)
        program.wait_for_exit()
    (line,) = program.stderr.text.splitlines()
    assert f"belongs to another user (uid {OTHER_UID})" in line
    assert "rejected" not in list_labels(other_broker)


def test_another_users_broker_is_accepted_when_it_proves_the_token(other_broker):
    with ArrayProgram(other_broker.address, "with token", **WITH_TOKEN) as program:
        program.execute_runs(2)
        program.wait_for_exit()
    assert "with token" in list_labels(other_broker)


@pytest.mark.parametrize(
    ("tunnel_uid", "is_accepted"),
    [(THIRD_UID, True), (0, True), (OTHER_UID, False)],
    ids=["own tunnel", "root's proxy, as in Compose", "another user's relay"],
)
def test_a_tunnel_is_trusted_by_its_owner_and_never_carries_the_token(other_broker, tunnel_uid, is_accepted):
    label = f"through-{tunnel_uid}.py"
    with start_forwarder(other_broker, build_user_prefix(tunnel_uid)) as tunnel:
        address = f"localhost:{tunnel.read_labeled_value('Port:')}"
        with ArrayProgram(address, label, build_user_prefix(THIRD_UID), **WITH_TOKEN) as program:
            program.execute_runs(2)
            program.wait_for_exit()
    assert "Challenge" in tunnel.output.text
    assert TOKEN not in tunnel.output.text
    assert (label in tunnel.output.text, label in list_labels(other_broker)) == (is_accepted, is_accepted)
    assert ("it forwards to a broker" in program.stderr.text) != is_accepted


def test_every_reconnection_is_checked_and_does_not_pause_a_running_program(other_broker, tmp_path):
    own_broker = Broker(tmp_path)
    with own_broker, ArrayProgram(own_broker.address, "reconnecting") as program:
        program.start_runs(2)
        program.stderr.wait_for("paused before the first run")
        assert "To continue, press Continue" in program.stderr.text
        own_broker.connect().wait(60).resume()
        program.wait_for_runs()
        own_broker.stop()

        prefix, port = build_user_prefix(OTHER_UID), own_broker.debugger_port
        directory = other_broker.store.parent / "second"
        with Broker(
            other_broker.store.parent, store=directory, prefix=prefix, debugger_port=port
        ) as replacement:
            program.stderr.wait_for("belongs to another user")
            program.execute_runs(2)
        assert list_labels(replacement) == []

        own_broker.start()
        program.stderr.wait_for("connected to the broker")
        program.execute_runs(2)
        program.wait_for_exit()
    assert program.stderr.text.count("paused") == 1


@pytest.mark.parametrize("list_connections", [read_socket_tables, scan_user_processes])
def test_both_owner_checks_distinguish_users(other_broker, list_connections):
    """`scan_user_processes` is the check of macOS and Windows."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
        listener.accept()[0],
    ):
        (connection,) = list_connections(listener.getsockname()[1])
        assert (connection.local_address, connection.is_trusted) == (client.getsockname(), True)
    with socket.create_connection(("127.0.0.1", other_broker.debugger_port)):
        assert [connection.is_trusted for connection in list_connections(other_broker.debugger_port)] == [
            False
        ]


def test_a_probe_of_another_version_is_refused_with_both_versions(other_broker):
    handshake = msgspec.msgpack.encode(
        {"type": "Hello", "version": 1, "opened": {"label": "old"}, "token": ""}
    )
    with wire.open_channel(other_broker.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        next(channel.stream_stream(f"/{probe.SERVICE}/{probe.METHOD}")(iter([handshake]), timeout=60))
    assert f"version 1 and the broker uses version {probe.VERSION}" in refusal.value.details()
