"""Options from flags, environment variables and files."""

import os
import re
import subprocess

import httpx
import psutil
import pytest
import torch

from tests.support.broker import COMMAND, TIMEOUT_SECONDS, Broker
from tests.support.daemon import Daemon
from tfdbg_broker.cli.main import parse_arguments
from tfdbg_broker.cli.options.environment import apply_environment
from tfdbg_broker.errors import UserError
from tfdbg_broker.probe.torch import attach

COMMANDS = [["up"], ["demo"], ["serve", "gateway"], ["replay"]]


def parse_with_environment(argv):
    arguments = parse_arguments(argv)
    apply_environment(arguments)
    return arguments


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_flag_overrides_variable_which_overrides_default(command, monkeypatch, tmp_path):
    assert parse_with_environment(command).host == "127.0.0.1"
    (tmp_path / "port").write_text("\ufeff7000\r\n")
    monkeypatch.setenv("TFDBG_BROKER_HOST", "0.0.0.0")
    monkeypatch.setenv("TFDBG_BROKER_PORT_FILE", str(tmp_path / "port"))
    monkeypatch.setenv("TFDBG_BROKER_ALLOW_HOST", "a; b;")
    monkeypatch.setenv("TFDBG_BROKER_TOKEN", "")
    arguments = parse_with_environment(command)
    assert (arguments.host, arguments.port, arguments.allowed_hosts, arguments.token) == (
        "0.0.0.0",
        7000,
        ["a", "b"],
        None,
    )
    arguments = parse_with_environment(
        [*command, "--host", "127.0.0.1", "--port", "6006", "--allow-host", "c"]
    )
    assert (arguments.host, arguments.port, arguments.allowed_hosts) == ("127.0.0.1", 6006, ["c"])


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_every_option_in_the_help_reads_its_variable(command, monkeypatch, tmp_path, capsys):
    with pytest.raises(SystemExit):
        parse_arguments([command[0], "--help"])
    names = set(re.findall(r"^  --([a-z-]+)", capsys.readouterr().out, re.MULTILINE)) - {"session"}
    assert {"host", "token"} <= names
    (tmp_path / "empty").write_text(" \n")
    for name in names:
        variable = f"TFDBG_BROKER_{name.upper().replace('-', '_')}_FILE"
        with monkeypatch.context() as patch, pytest.raises(UserError, match=f"{variable}: .* is empty"):
            patch.setenv(variable, str(tmp_path / "empty"))
            parse_with_environment(command)


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({"PROBE_TOKEN_FILE": "missing"}, [], "PROBE_TOKEN_FILE: cannot read 'missing'"),
        ({"PROBE_TOKEN_FILE": "binary"}, [], "is not UTF-8 text"),
        ({"PROBE_TOKEN_FILE": "binary", "PROBE_TOKEN": "x"}, [], "unset one of them"),
        ({"DEBUGGER_PORT": "6064;http"}, [], "TFDBG_BROKER_DEBUGGER_PORT: 'http' is not a port"),
        ({"HEARTBEAT_TIMEOUT": "nan"}, [], "is not a timeout"),
        ({}, ["--probe-token", " "], "--probe-token: the value is empty"),
        ({}, ["--host", ""], "--host: the value is empty"),
    ],
)
def test_invalid_value_raises_user_error(variables, options, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "binary").write_bytes(b"\xff\xfe")
    for name, value in variables.items():
        monkeypatch.setenv(f"TFDBG_BROKER_{name}", value)
    with pytest.raises(UserError, match=message):
        parse_with_environment(["up", *options])


def test_up_requires_the_probe_token_from_a_file(tmp_path):
    (tmp_path / "token").write_text("the-probe-token\n")
    environment = os.environ | {"TFDBG_BROKER_PROBE_TOKEN_FILE": str(tmp_path / "token")}
    with Broker(tmp_path, "--record", env=environment) as broker:
        with attach(broker.address) as probe, probe.run():
            torch.ones(1) + 1
        with attach(broker.address, token="the-probe-token", label="admitted") as probe, probe.run():
            torch.ones(1) + 1
        assert [recording.opened.label for recording in broker.wait_for_recordings()] == ["admitted"]


def test_serve_binds_the_flag_host_and_reads_its_token_from_a_pipe(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, b"the-page-token\n")
    os.close(writer)
    variables = {"TFDBG_BROKER_HOST": "127.0.0.2", "TFDBG_BROKER_TOKEN_FILE": f"/dev/fd/{reader}"}
    command = [COMMAND, "serve", "gateway", "--host", "127.0.0.1", "--port", 0, "--store", tmp_path / "store"]
    command += ["--control-endpoint", "ipc://control"]
    with Daemon(command, env=os.environ | variables, pass_fds=[reader], cwd=tmp_path) as gateway:
        os.close(reader)
        url = gateway.read_labeled_value("Page:")
        connections = psutil.Process(gateway.process.pid).net_connections()
        assert [connection.laddr.ip for connection in connections if connection.status == "LISTEN"] == [
            "127.0.0.1"
        ]
        with httpx.Client(trust_env=False, follow_redirects=True, timeout=TIMEOUT_SECONDS) as client:
            client.get(url.replace("YOUR_TOKEN", "the-page-token")).raise_for_status()
            client.get(url.partition("?")[0] + "api/views/recordings").raise_for_status()
        assert "the-page-token" not in gateway.output.text


def test_empty_token_file_stops_up_before_it_creates_the_store(tmp_path):
    (tmp_path / "token").touch()
    result = subprocess.run(
        [COMMAND, "up", "--port", "0", "--debugger-port", "0"],
        env=os.environ | {"TFDBG_BROKER_PROBE_TOKEN_FILE": "token"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "'token' is empty" in result.stderr
    assert not (tmp_path / "tfdbg-store").exists()
