"""Ingest's side of the control path: receives policies and commands, and reports the clients' state."""

import asyncio
import contextlib

from msgspec.structs import replace

from tfdbg_broker.bus.channel import Channel, IncomingMessage
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.ingest.clients.registry import ClientRegistry
from tfdbg_broker.ingest.clients.selector_warnings import SelectorWarnings
from tfdbg_broker.ingest.history_client import HistoryClient
from tfdbg_broker.proto.bus import (
    ClientRestore,
    CommandRequest,
    CommandResponse,
    FromControl,
    IngestStatus,
    PolicyUpdate,
)
from tfdbg_broker.proto.control import ClientState, Reply

_COALESCE_SECONDS = 0.1
_INITIAL_RETRY_SECONDS = 0.02
_MAX_CACHED_REPLIES = 1000


class ControlClient:
    """The connection to control. It owns the client registry, whose events go to `history`."""

    def __init__(self, settings: Settings, history: HistoryClient) -> None:
        self.registry = ClientRegistry(history, self.schedule_report)
        self.addresses: tuple[str, ...] = ()
        self._history = history
        self._loop = asyncio.get_running_loop()
        self._channel: Channel[FromControl] = Channel(
            settings.control_endpoint, settings.curve, FromControl, listen=False
        )
        self._previous_states: tuple[ClientState, ...] | None = None
        self._initialized = asyncio.Event()  # the policy and the previous states have both arrived
        self._policy_id = ""
        self._selector_warnings = SelectorWarnings()
        self._replies: dict[str, Reply] = {}  # by request id, since a restart of control repeats requests
        self._report_handle: asyncio.Handle | None = None
        self._closed = False
        self._channel.set_handler(self._handle_message)

    async def wait_for_initial_state(self) -> tuple[ClientState, ...]:
        """Wait for the policy and the client states that control last received, and return those states."""
        while not self._initialized.is_set():
            self.send_status()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._initialized.wait(), _INITIAL_RETRY_SECONDS)
        return self._previous_states or ()

    def schedule_report(self, urgent: bool) -> None:
        """Schedule a status report: immediately if `urgent`, and otherwise coalesced with later changes."""
        if urgent:
            self._cancel_report()
            self._report_handle = self._loop.call_soon(self.send_status)
        elif self._report_handle is None:
            self._report_handle = self._loop.call_later(_COALESCE_SECONDS, self.send_status)

    def send_status(self) -> None:
        """Send the current status to control."""
        if not self._closed:
            self._channel.send(self._build_status())

    def close(self) -> None:
        """Send the final status, and close the channel."""
        self.send_status()
        self._closed = True
        self._channel.close(linger=0.05)

    def _build_status(self) -> IngestStatus:
        self._cancel_report()
        registry, clients = self.registry, self.registry.clients
        write_errors = [self._history.write_errors.get(client.recording) for client in registry.live]
        suspension_warnings = [
            f"{client.opened.label} continues unrecorded, because the store is stalled. Its recording counts "
            "the runs that are missed."
            for client in registry.live
            if client.is_suspended
        ]
        return IngestStatus(
            self._policy_id if self._initialized.is_set() else "",
            tuple(client.get_state() for client in clients),
            self.addresses,
            (
                *filter(None, write_errors),
                *dict.fromkeys(suspension_warnings),
                *self._selector_warnings.get_warnings(registry.policy, clients),
            ),
            self._history.disk_warning,
            replace(self._history.get_counters(), skipped=registry.skipped_count, stops=registry.stop_count),
        )

    def _cancel_report(self) -> None:
        if self._report_handle:
            self._report_handle.cancel()
            self._report_handle = None

    def _handle_message(self, incoming: IncomingMessage[FromControl]) -> None:
        match message := incoming.message:
            case PolicyUpdate() if message.id != self._policy_id:
                self._policy_id = message.id
                self.registry.set_policy(message.policy)
            case ClientRestore() if self._previous_states is None:
                self._previous_states = message.clients
            case CommandRequest():
                if message.id not in self._replies:
                    self._replies[message.id] = self.registry.execute_command(message.command)
                self._channel.send(
                    CommandResponse(message.id, self._replies[message.id], self._build_status())
                )
                if len(self._replies) > _MAX_CACHED_REPLIES:
                    del self._replies[next(iter(self._replies))]
        if self._policy_id and self._previous_states is not None:
            self._initialized.set()
