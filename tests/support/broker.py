"""A real `tfdbg-broker up`, on free ports."""

import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from tfdbg_broker.remote import connect
from tfdbg_broker.store import open_store

COMMAND = str(Path(sys.executable).with_name("tfdbg-broker"))
TIMEOUT_SECONDS = 120


def wait_until(condition, description, timeout=TIMEOUT_SECONDS):
    """Poll `condition` until it is truthy, and return its result. Use it only where no event exists."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.01)
    return result


class ProcessOutput:
    """Collects the output of a process on a background thread."""

    def __init__(self, stream):
        self.text = ""
        self._ended = False
        self._changed = threading.Condition()
        threading.Thread(target=self._read_lines, args=(stream,), daemon=True).start()

    def wait_for(self, text, count=1, timeout=TIMEOUT_SECONDS):
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self.text.count(text) >= count, timeout)
        assert self.text.count(text) >= count, f"{text!r} was not printed:\n{self.text[-4000:]}"

    def wait_for_end(self, timeout=TIMEOUT_SECONDS):
        with self._changed:
            assert self._changed.wait_for(lambda: self._ended, timeout), (
                f"the process did not exit:\n{self.text[-4000:]}"
            )

    def _read_lines(self, stream):
        with stream:
            for line in stream:
                with self._changed:
                    self.text += line
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()


class Broker:
    """A restartable broker process. `prefix` precedes its command, as for a network namespace."""

    def __init__(self, directory, *options, store=None, debugger_port=0, command="up", prefix=(), env=None):
        self.store = Path(store or Path(directory, "store"))
        self.debugger_port = debugger_port
        self.port = 0
        self._command = [*prefix, COMMAND, command, "--store", str(self.store), *map(str, options)]
        self._env = env
        self._debuggers = []

    def start(self):
        ports = ["--port", str(self.port), "--debugger-port", str(self.debugger_port)]
        self.process = subprocess.Popen(
            [*self._command, *ports],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=self._env,
        )
        self._output = ProcessOutput(self.process.stdout)
        self._output.wait_for("Store:")
        self.url = re.search(r"Page: +(\S+)", self.output)[1]
        self.addresses = re.search(r"Debugger: +(.+)", self.output)[1].split(", ")
        extra_port_count = self._command.count("--debugger-port")
        self.address = self.addresses[extra_port_count]
        self.debugger_port = int(self.address.rpartition(":")[2])
        self.port = int(re.search(r":(\d+)/", self.url)[1])
        return self

    __enter__ = start

    def __exit__(self, kind, error, traceback):
        self.stop()
        if error:
            print(f"--- the broker's output ---\n{self.output}")
        else:
            assert "Traceback" not in self.output, self.output

    @property
    def output(self):
        return self._output.text

    @property
    def pids(self):
        """The current process id of each service."""
        pids = {}
        for child in psutil.Process(self.process.pid).children():
            try:
                command_line = child.cmdline()
            except psutil.Error:
                continue
            if "tfdbg_broker.cli.process.worker" in command_line:
                pids[command_line[-1]] = child.pid
        return pids

    def connect(self):
        self._debuggers.append(connect(self.url, timeout=TIMEOUT_SECONDS))
        return self._debuggers[-1]

    def wait_for_output(self, text, count=1, timeout=TIMEOUT_SECONDS):
        self._output.wait_for(text, count, timeout)

    def wait_for_recordings(self, count=1):
        """Wait until there are `count` recordings and none is live, and return them all."""
        store = open_store(self.store)

        def get_ended_recordings():
            recordings = store.recordings
            return (
                len(recordings) >= count
                and all(recording.status != "live" for recording in recordings)
                and recordings
            )

        return wait_until(get_ended_recordings, f"{count} recordings to end")

    def stop(self):
        """Send SIGINT, and return the exit code."""
        while self._debuggers:
            self._debuggers.pop().close()
        self.process.send_signal(signal.SIGINT)
        self.process.wait(TIMEOUT_SECONDS)
        self._output.wait_for_end()
        return self.process.returncode
