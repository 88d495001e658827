"""`up --disk-budget` with real TensorFlow, and `compact` and `rm` while that broker runs."""

import subprocess

import numpy as np
import pytest

from tests.support.broker import COMMAND, Broker
from tests.support.clients import start_session_program
from tests.unit.store.model import assert_bitwise_equal, read_watch_nodes, write_runs
from tfdbg_broker.store import ValueNotKept, open_store
from tfdbg_broker.store.maintenance import measure_disk_usage
from tfdbg_broker.store.writer.store_setup import create_store

BUDGET, RUNS, NONFINITE_RUN = 12_000_000, 300, 100
BASE = np.arange(1, 20_001, dtype=np.float32)
TRAIN = f"""
x = tf.placeholder(tf.float32, [None], name="x")
loss = tf.reduce_sum(tf.log(tf.multiply(x, 2, name="double")), name="loss")
session = Wrapper(tf.Session(config=build_config()), ADDRESS)
for step in range({RUNS}):
    shift = step if step < {NONFINITE_RUN} else -step
    run_session(session, loss, {{x: np.arange(1, 20001, dtype=np.float32) + shift}})
print_line("trained")
input()
"""


def run_subprocess(*arguments):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True)


def test_disk_budget_keeps_first_nonfinite_and_latest_runs(tmp_path):
    path = create_store(tmp_path / "store")
    write_runs(path, [{"old:0": BASE + run} for run in range(200)], recording="1-earlier")
    with Broker(tmp_path, "--record", "--disk-budget", "12MB") as broker:
        with start_session_program(tmp_path, TRAIN, broker.address) as program:
            program.wait_for_output("trained")
            assert_bitwise_equal(
                read_watch_nodes(path, "1-earlier")["old:0"][:, 0], np.arange(1, 201, dtype=np.float32)
            )
            assert "is live" in run_subprocess("rm", path, -1).stderr
            assert "skipped, because it is live" in run_subprocess("compact", path).stdout
            assert run_subprocess("rm", path, "1-earlier").returncode == 0
            program.send_line()
            program.finish()
        [recording] = broker.wait_for_recordings()
    assert BUDGET / 2 < measure_disk_usage(path) <= BUDGET
    shifts = [run if run < NONFINITE_RUN else -run for run in range(RUNS)]
    assert recording["double:0"].health["min"].tolist() == [2 * (1 + shift) for shift in shifts]
    assert run_subprocess("compact", path).returncode == 0
    timeline = open_store(path).recording()["double:0"]
    for run in (NONFINITE_RUN - 5, NONFINITE_RUN, NONFINITE_RUN + 2, RUNS - 5, RUNS - 1):
        assert_bitwise_equal(timeline[run], 2 * (BASE + shifts[run]))
    with pytest.raises(ValueNotKept, match="was evicted"):
        timeline[50]
    assert "evicted" in run_subprocess("show", path, "double", "--time", 200).stdout
