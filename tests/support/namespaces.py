"""Private Linux namespaces, which need no root and end with the test process."""

import contextlib
import os
import shlex
import subprocess
from functools import cache

import pytest

AS_OWN_ROOT = ("unshare", "--user", "--map-root-user")
SYSTEM_PATH = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
NO_PROXY = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}


@cache
def _are_namespaces_allowed():
    try:
        return subprocess.run([*AS_OWN_ROOT, "--net", "--mount", "true"]).returncode == 0
    except FileNotFoundError:
        return False


def require_namespaces():
    if not _are_namespaces_allowed():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this machine does not allow user namespaces")


class Machine:
    """Network and mount namespaces, with only a loopback interface until they join a bridge."""

    def __init__(self, parent=None):
        owner = (*parent.prefix, "unshare") if parent else AS_OWN_ROOT
        # It lasts as long as `cat` does, which ends with this process at the latest.
        command = [*owner, "--net", "--mount", "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), "the namespaces could not be created"
        self.pid = self._holder.pid
        self.prefix = (
            "nsenter",
            f"--target={self.pid}",
            "--user",
            "--net",
            "--mount",
            "--preserve-credentials",
        )
        self.run_as_root("ip link set lo up")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._holder.communicate()

    def run_as_root(self, *commands):
        subprocess.run(
            [*self.prefix, "sh", "-ec", "\n".join(commands)], check=True, env=os.environ | SYSTEM_PATH
        )


class Network:
    """Machines on one bridge that resolve each other by name, and can reach nothing else."""

    def __init__(self, stack, directory, names):
        self._switch = stack.enter_context(Machine())
        self._switch.run_as_root("ip link add switch up type bridge")
        self.addresses = addresses = {name: f"192.0.2.{number}" for number, name in enumerate(names, 1)}
        hosts = directory / "hosts"
        hosts.write_text(
            "".join(f"{ip} {name}\n" for name, ip in {"localhost": "127.0.0.1", **addresses}.items())
        )
        self.machines = {name: stack.enter_context(Machine(self._switch)) for name in names}
        for name, machine in self.machines.items():
            self._switch.run_as_root(
                f"ip link add {name} up master switch type veth peer name eth0 netns {machine.pid}"
            )
            machine.run_as_root(
                f"ip address add {addresses[name]}/24 dev eth0",
                "ip link set eth0 up",
                f"mount --bind {shlex.quote(str(hosts))} /etc/hosts",
            )

    @contextlib.contextmanager
    def disconnect(self, name):
        """Drop the packets of the machine `name`, without closing its connections."""
        self._switch.run_as_root(f"ip link set {name} nomaster")
        try:
            yield
        finally:
            self._switch.run_as_root(f"ip link set {name} master switch")
