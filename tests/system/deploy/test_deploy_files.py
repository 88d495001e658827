import configparser
import os
import shlex
import subprocess

from tests.support.broker import COMMAND, TIMEOUT_SECONDS
from tests.support.clients import ROOT
from tests.support.daemon import Daemon
from tests.system.deploy.deployment import run_compose_config
from tfdbg_broker.remote import connect

UNIT = ROOT / "deploy/tfdbg-broker.service"


def test_compose_config_requires_secrets(tmp_path):
    config = run_compose_config(tmp_path, {})
    assert config.returncode != 0
    assert "openssl rand" in config.stderr


def test_systemd_unit_is_valid_and_its_command_runs(tmp_path):
    (tmp_path / ".local/bin").mkdir(parents=True)
    (tmp_path / ".local/bin/tfdbg-broker").symlink_to(COMMAND)
    home = os.environ | {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    result = subprocess.run(
        ["systemd-analyze", "--user", "verify", UNIT], env=home, capture_output=True, text=True
    )
    assert (result.returncode, UNIT.name in result.stderr) == (0, False), result.stderr

    unit = configparser.ConfigParser(interpolation=None)
    unit.read(UNIT)
    line = unit["Service"]["ExecStart"].replace("%h", str(tmp_path))
    with Daemon(shlex.split(line.replace("$OPTIONS", "--port 0 --debugger-port 0"))) as broker:
        url = broker.read_labeled_value("Page:")
        with connect(tmp_path / "tfdbg-store", timeout=TIMEOUT_SECONDS) as debugger:
            assert debugger.url == url
        assert broker.stop() == 0
