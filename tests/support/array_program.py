"""A program with a probe but no framework, which starts quickly: `array_program.py ADDRESS LABEL`.

Each input line is a run count. Run N observes the tensor `x:0`, filled with N. The line `disk` blocks
until the probe has learned that the store cannot be written.
"""

import os
import subprocess
import sys
import time

import numpy as np

from tfdbg_broker.probe.core import Endpoint, Recorder
from tfdbg_broker.proto.events import Node


def record_run(recorder, element_count=4):
    """Record one run on `recorder`, with a tensor of `element_count` elements."""
    recorder.begin_run()
    op = recorder.add_op(Node("x", "Fill", outputs=("float32",)), None)
    recorder.observe(op.slots[0], np.full(element_count, recorder.run, np.float32))
    recorder.end_run()


class ArrayProgram:
    """The program as a child process. `prefix` goes before its command, and `variables` are added."""

    def __init__(self, address, label="program", prefix=(), **variables):
        from tests.support.broker import ProcessOutput  # the child does not need it

        self.process = subprocess.Popen(
            [*prefix, sys.executable, __file__, address, label],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | variables,
        )
        self.stdout, self.stderr = ProcessOutput(self.process.stdout), ProcessOutput(self.process.stderr)
        self.run_count = 0

    def __enter__(self):
        return self

    def __exit__(self, error_type, error, traceback):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        if error:
            print(f"--- the program's stderr ---\n{self.stderr.text}")

    def start_runs(self, run_count):
        """Request `run_count` more runs, without waiting for them."""
        self.run_count += run_count
        print(run_count, file=self.process.stdin, flush=True)

    def wait_for_disk_interrupt(self):
        """Wait until the probe has received the broker's request to pause for the disk."""
        print("disk", file=self.process.stdin, flush=True)
        self.stdout.wait_for("received the disk interrupt")

    def wait_for_runs(self):
        """Wait until all requested runs are complete."""
        self.stdout.wait_for(f"completed {self.run_count} runs")

    def execute_runs(self, run_count):
        """Request `run_count` more runs, and wait for them."""
        self.start_runs(run_count)
        self.wait_for_runs()

    def wait_for_exit(self):
        """Close the program's input, and assert that it exits successfully."""
        self.process.stdin.close()
        self.stderr.wait_for_end()
        assert self.process.wait() == 0, self.stderr.text


def main(address, label):
    """Record to `address` under `label` the runs that standard input requests."""
    recorder = Recorder(Endpoint.parse(address), "torch", label)
    for line in sys.stdin:
        if line.strip() == "disk":
            while recorder.plan.config.interrupt != "disk":  # the probe has no event for a new plan
                time.sleep(0.01)
            print("received the disk interrupt", flush=True)
            continue
        for _ in range(int(line)):
            record_run(recorder)
        print(f"completed {recorder.run + 1} runs", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
