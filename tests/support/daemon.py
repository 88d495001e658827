"""A command that runs until it is stopped."""

import re
import subprocess

from tests.support.broker import TIMEOUT_SECONDS, ProcessOutput


class Daemon:
    def __init__(self, command, **options):
        self.command = list(map(str, command))
        self.process = subprocess.Popen(
            self.command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
        )
        self.output = ProcessOutput(self.process.stdout)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.stop()
        if error:
            print(f"--- the output of {' '.join(self.command)} ---\n{self.output.text[-6000:]}")
        else:
            assert "Traceback" not in self.output.text, self.output.text

    def read_labeled_value(self, label):
        """Wait for `label` in the output, and return the word after it."""
        self.output.wait_for(label)
        return re.search(rf"{re.escape(label)} +(\S+)", self.output.text)[1]

    def stop(self):
        """Send SIGTERM, as a container engine or systemd does, and return the exit code."""
        self.process.terminate()
        self.process.wait(TIMEOUT_SECONDS)
        self.output.wait_for_end()
        return self.process.returncode
