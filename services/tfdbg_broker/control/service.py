"""The main loop of control."""

import logging
import signal
import time

from tfdbg_broker.bus.channel import Channel
from tfdbg_broker.common.heartbeat import HeartbeatSender
from tfdbg_broker.common.settings import ReadyCallback, Settings
from tfdbg_broker.control.policy_file import PolicyFile
from tfdbg_broker.control.router import ControlRouter
from tfdbg_broker.control.status_log import StatusLogger
from tfdbg_broker.proto.bus import ToControl

_TICK_SECONDS = 0.05

log = logging.getLogger(__name__)


def serve(settings: Settings, ready: ReadyCallback) -> None:
    """Run control with `settings` until SIGTERM. Call `ready` once it accepts messages."""
    policy_file = PolicyFile(settings.policy_file, settings.policy)
    policy = policy_file.load()
    channel: Channel[ToControl] = Channel(settings.control_endpoint, settings.curve, ToControl, listen=True)
    router, status_logger = ControlRouter(policy, channel.send, policy_file.save), StatusLogger()
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    ready(())
    next_tick_time = 0.0
    heartbeat = HeartbeatSender(settings.heartbeat_fd)
    while not signals:
        heartbeat.send_if_due()
        for incoming in channel.receive(_TICK_SECONDS):
            router.receive(incoming.message, incoming.peer or b"")
        if time.monotonic() >= next_tick_time:
            next_tick_time = time.monotonic() + _TICK_SECONDS
            router.check_heartbeats()
            for line in status_logger.describe_changes(router.state):
                log.info("%s", line)
    for line in status_logger.describe_changes(router.state, is_final=True):
        log.info("%s", line)
    channel.close()
