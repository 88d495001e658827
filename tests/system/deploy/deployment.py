"""deploy/compose.yaml without a container engine: each service's own command, in a namespace of its own."""

import json
import secrets
import shutil
import subprocess
import sys
import textwrap

import yaml

from tests.support.broker import COMMAND, TIMEOUT_SECONDS
from tests.support.clients import ROOT
from tests.support.daemon import Daemon
from tests.support.namespaces import NO_PROXY, Network


def run_compose_config(directory, variables):
    """Run Compose's validator, which prints the file with `variables` substituted."""
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    (directory / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    command = [*program, "--env-file", directory / ".env", "--file", ROOT / "deploy/compose.yaml", "config"]
    return subprocess.run(command, capture_output=True, text=True)


class Deployment:
    """`service_variables` adds variables by service. Programs run on the machine called `trainer`."""

    def __init__(self, stack, directory, variables, service_variables):
        self.token = secrets.token_hex(32)
        secret_variables = {"TFDBG_BROKER_BUS_KEY": secrets.token_hex(32), "TFDBG_BROKER_TOKEN": self.token}
        config = run_compose_config(directory, secret_variables | variables)
        assert config.returncode == 0, config.stderr
        self.store = directory / "data/store"
        self.store.parent.mkdir()
        self.services = yaml.safe_load(config.stdout.replace(" /data/", f" {self.store.parent}/"))["services"]
        self.network = Network(stack, directory, [*self.services, "trainer"])
        self.trainer = self.network.machines["trainer"].prefix
        self.daemons = {}
        self._stack, self._service_variables = stack, service_variables
        for name in sorted(self.services, key=lambda name: bool(self.services[name].get("depends_on"))):
            self.daemons[name] = self.start(name)
        for name, daemon in self.daemons.items():
            daemon.output.wait_for(f"{name} is ready")

    def start(self, name, **variables):
        service = self.services[name]
        command = [*self.network.machines[name].prefix, COMMAND, *service["command"]]
        environment = NO_PROXY | service["environment"] | self._service_variables.get(name, {}) | variables
        return self._stack.enter_context(Daemon(command, env=environment))

    def is_healthy(self, name):
        kind, program, *arguments = self.services[name]["healthcheck"]["test"]
        assert (kind, program) == ("CMD", "python")
        command = [*self.network.machines[name].prefix, sys.executable, *arguments]
        return subprocess.run(command, env=NO_PROXY, capture_output=True).returncode == 0

    def evaluate(self, source):
        """Run `source` on the trainer with URL set to the page's, and return its JSON output and stderr."""
        url = f"http://{self.network.addresses['gateway']}:6006/?token={self.token}"
        prelude = f"import json\nURL = {url!r}\n"
        command = [
            *self.trainer,
            sys.executable,
            "-c",
            prelude + textwrap.dedent(source),
        ]
        result = subprocess.run(
            command, env=NO_PROXY, capture_output=True, text=True, timeout=2 * TIMEOUT_SECONDS
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout), result.stderr
