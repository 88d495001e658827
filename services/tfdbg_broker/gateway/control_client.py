"""The gateway's connection to the control service."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from typing import Self

from msgspec.structs import replace

from tfdbg_broker.bus.channel import HEARTBEAT_SECONDS, HEARTBEAT_TIMEOUT_SECONDS, Channel, IncomingMessage
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.gateway.control_api import Subscriber
from tfdbg_broker.proto.bus import (
    CommandRequest,
    CommandResponse,
    FromControl,
    GatewayHeartbeat,
    ServiceHeartbeat,
)
from tfdbg_broker.proto.control import BrokerState, Command, Committed, Reply

_COMMAND_TIMEOUT_SECONDS = 10.0  # long enough for a service to restart


class ControlServiceClient:
    """The `ControlBackend` of a live broker. Entering it connects, and waits for the first state."""

    def __init__(self, settings: Settings) -> None:
        self.state = BrokerState(down=("control",))
        self._settings = settings
        self._subscribers: list[Subscriber] = []
        self._pending_replies: dict[str, asyncio.Future[Reply]] = {}
        self._control_epoch = ""
        self._last_receive_time = time.monotonic()

    async def __aenter__(self) -> Self:
        self._channel: Channel[FromControl] = Channel(
            self._settings.control_endpoint, self._settings.curve, FromControl, listen=False
        )
        self._channel.set_handler(self._handle_message)
        self._heartbeat_task = asyncio.create_task(self._send_heartbeats())
        first_state = asyncio.Event()
        unsubscribe = self.subscribe(lambda message: first_state.set())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(first_state.wait(), HEARTBEAT_TIMEOUT_SECONDS)
        unsubscribe()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._heartbeat_task.cancel()
        self._channel.close()

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        """Call `subscriber` with each new state and commit hint. Return a function that unsubscribes."""
        self._subscribers.append(subscriber)
        return lambda: self._subscribers.remove(subscriber)

    async def send_command(self, command: Command) -> Reply:
        """Execute `command` and return its reply. After an acceptance, `state` already shows the effect."""
        request = CommandRequest(secrets.token_hex(8), command)
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._pending_replies[request.id] = future
        deadline = time.monotonic() + _COMMAND_TIMEOUT_SECONDS
        sent_epoch = None
        try:
            while not future.done() and time.monotonic() < deadline:
                # A restart of control loses the request. Ingest deduplicates requests by id.
                if sent_epoch != self._control_epoch and self._channel.send(request):
                    sent_epoch = self._control_epoch
                await asyncio.wait([future], timeout=HEARTBEAT_SECONDS)
        finally:
            del self._pending_replies[request.id]
        if future.done():
            return future.result()
        return Reply(
            "unavailable", f"the broker did not respond in {_COMMAND_TIMEOUT_SECONDS:.0f} s; see its terminal"
        )

    async def _send_heartbeats(self) -> None:
        while True:
            is_down = "control" in self.state.down
            self._channel.send(GatewayHeartbeat(-1 if is_down else self.state.version))
            if not is_down and time.monotonic() - self._last_receive_time > HEARTBEAT_TIMEOUT_SECONDS:
                self._publish_message(replace(self.state, down=(*self.state.down, "control")))
            await asyncio.sleep(0.02 if is_down else HEARTBEAT_SECONDS)

    def _handle_message(self, incoming: IncomingMessage[FromControl]) -> None:
        self._last_receive_time = time.monotonic()
        match message := incoming.message:
            case BrokerState() | Committed():
                self._publish_message(message)
            case ServiceHeartbeat():
                self._control_epoch = message.epoch
            case CommandResponse() if (future := self._pending_replies.get(message.id)) and not future.done():
                future.set_result(message.reply)

    def _publish_message(self, message: BrokerState | Committed) -> None:
        if isinstance(message, BrokerState):
            self.state = message
        for subscriber in list(self._subscribers):
            subscriber(message)
