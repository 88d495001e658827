"""The main loop of history. After SIGTERM, it first stores what a stopping ingest still sends."""

import gc
import signal
import sys
import time

from tfdbg_broker.bus.channel import HEARTBEAT_SECONDS, Channel
from tfdbg_broker.common.heartbeat import HeartbeatSender
from tfdbg_broker.common.settings import ReadyCallback, Settings
from tfdbg_broker.history.check_runner import CheckRunner
from tfdbg_broker.history.receiver import SegmentReceiver
from tfdbg_broker.proto.bus import FromControl, ServiceHeartbeat, ToHistory

_INGEST_STOP_TIMEOUT_SECONDS = 2.5  # an ingest that is not stopping resends its segments to the next history
_MAX_POLL_SECONDS = 0.05
# While a check computes, the main loop waits this long for the GIL after each system call of a commit.
_THREAD_SWITCH_SECONDS = 0.0002


def serve(settings: Settings, ready: ReadyCallback) -> None:
    """Run history with `settings` until SIGTERM. Call `ready` once it accepts messages."""
    ingest: Channel[ToHistory] = Channel(settings.history_endpoint, settings.curve, ToHistory, listen=True)
    control: Channel[FromControl] = Channel(
        settings.control_endpoint, settings.curve, FromControl, listen=False
    )
    check_runner = CheckRunner(settings.store)
    receiver = SegmentReceiver(settings, check_runner, ingest.send, control.send)
    signal_times: list[float] = []
    signal.signal(signal.SIGTERM, lambda number, frame: signal_times.append(time.monotonic()))
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    gc.freeze()
    ready(())

    def should_exit() -> bool:
        return bool(signal_times) and (
            receiver.ingest_disconnected or time.monotonic() > signal_times[0] + _INGEST_STOP_TIMEOUT_SECONDS
        )

    next_heartbeat_time = 0.0
    supervisor_heartbeat = HeartbeatSender(settings.heartbeat_fd)

    def run_periodic_tasks() -> None:
        nonlocal next_heartbeat_time
        supervisor_heartbeat.send_if_due()
        receiver.run_due_tasks()
        if time.monotonic() >= next_heartbeat_time and control.send(ServiceHeartbeat()):
            next_heartbeat_time = time.monotonic() + HEARTBEAT_SECONDS

    while not should_exit():
        timeout = max(min(receiver.get_seconds_to_commit(), _MAX_POLL_SECONDS), 0)
        for incoming in ingest.receive(timeout, check_runner.wakeup_fd):
            receiver.receive(incoming)
            run_periodic_tasks()
        run_periodic_tasks()
    check_runner.close()
    receiver.close()
    ingest.close()
    control.close()
