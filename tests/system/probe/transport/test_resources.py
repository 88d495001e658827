"""What a probe's connection costs the program."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.broker import Broker
from tests.support.clients import ROOT
from tfdbg_broker.store import open_store

VALUE_BYTES = 128 << 20
PRELUDE = """
import os, sys
from tests.support.array_program import record_run
from tfdbg_broker.probe.core import Recorder, Endpoint
recorder = Recorder(Endpoint.parse(sys.argv[1]), "torch", sys.argv[2])
record_run(recorder)
recorder.drain()
"""
FORKING = """
for _ in range(3):
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    record_run(recorder)
print("GRPC_VERBOSITY" in os.environ)
"""
LARGE_VALUES = f"""
import psutil
baseline = psutil.Process().memory_info().rss
for _ in range(3):
    record_run(recorder, {VALUE_BYTES // 4})
recorder.close()
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
print(int(status["VmHWM"].split()[0]) * 1024 - baseline)
"""


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("resources"), "--record") as started:
        yield started


def run_program(source, broker, label):
    command = [
        sys.executable,
        "-W",
        "ignore::DeprecationWarning",
        "-c",
        PRELUDE + source,
        broker.address,
        label,
    ]
    environment = {name: value for name, value in os.environ.items() if name != "GRPC_VERBOSITY"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result, open_store(broker.store).recording(label)


def test_forking_logs_nothing_and_leaves_the_environment_unchanged(broker):
    result, recording = run_program(FORKING, broker, "forking")
    assert [line for line in result.stderr.splitlines() if "tfdbg-broker: waiting" not in line] == []
    assert (result.stdout, len(recording["x:0"])) == ("False\n", 4)


def test_sending_a_large_value_does_not_copy_it(broker):
    result, recording = run_program(LARGE_VALUES, broker, "large")
    assert int(result.stdout) < 1.5 * VALUE_BYTES  # the value itself is counted
    np.testing.assert_array_equal(recording["x:0"][3], np.full(VALUE_BYTES // 4, 3, np.float32))
