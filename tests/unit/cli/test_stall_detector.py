"""Which process states count toward the heartbeat timeout."""

import os

import psutil
import pytest

from tfdbg_broker.cli.process.watchdog import ProcessActivity, StallDetector
from tfdbg_broker.common.heartbeat import HeartbeatSender


def count_seconds_until_stall(detector, state, cpu_share=0.0, bytes_per_second=0):
    """Return when `detector` reports a process that stays in `state`, or None if not within 1,000 s."""
    for second in range(1000):
        states = frozenset({state, psutil.STATUS_SLEEPING})
        if detector.add_sample(ProcessActivity(states, second * cpu_share, second * bytes_per_second), 1.0):
            return second
    return None


@pytest.mark.parametrize(
    ("state", "cpu_share", "bytes_per_second", "expected"),
    [
        pytest.param(psutil.STATUS_STOPPED, 0, 0, 20, id="stopped"),
        pytest.param(psutil.STATUS_SLEEPING, 0, 0, 60, id="deadlock"),
        pytest.param(psutil.STATUS_RUNNING, 1, 0, 60, id="infinite loop"),
        pytest.param(psutil.STATUS_RUNNING, 4, 0, 60, id="several threads"),
        pytest.param(psutil.STATUS_RUNNING, 0.125, 0, 480, id="loaded machine"),
        pytest.param(psutil.STATUS_RUNNING, 1, 4096, None, id="long commit"),
        pytest.param(psutil.STATUS_DISK_SLEEP, 0, 0, None, id="slow storage"),
        pytest.param(psutil.STATUS_TRACING_STOP, 0, 0, None, id="debugger"),
    ],
)
def test_stall_timeout_depends_on_the_process_state(state, cpu_share, bytes_per_second, expected):
    assert count_seconds_until_stall(StallDetector(20), state, cpu_share, bytes_per_second) == expected


def test_each_restart_doubles_the_active_timeout():
    assert count_seconds_until_stall(StallDetector(20, previous_stalls=2), psutil.STATUS_RUNNING, 1) == 240


def test_heartbeat_neither_blocks_nor_raises_on_a_full_or_closed_pipe():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    capacity = os.write(writer, bytes(1 << 24))
    HeartbeatSender(writer).send_if_due()
    assert os.read(reader, 1 << 24) == bytes(capacity)
    HeartbeatSender(writer).send_if_due()
    assert os.read(reader, 2) == b"."
    os.close(reader)
    HeartbeatSender(writer).send_if_due()
    os.close(writer)
