"""Restores client sessions when ingest starts, and closes those whose client has ended."""

import time

from tfdbg_broker.ingest.clients.registry import ClientRegistry
from tfdbg_broker.ingest.clients.session import ClientSession
from tfdbg_broker.ingest.peer_process import is_alive
from tfdbg_broker.ingest.probe_protocol.resolver import ProbeResolver
from tfdbg_broker.ingest.stock_protocol.resolver import StockClientResolver
from tfdbg_broker.proto.control import ClientState
from tfdbg_broker.proto.events import ResumableRecording

# Without a process to monitor, only a timeout detects the end. A later message reopens the recording.
_STOCK_IDLE_TIMEOUT_SECONDS = 60.0
_PROBE_IDLE_TIMEOUT_SECONDS = 3.0


class SessionResolver:
    """The resolvers of both protocols, which map connections to the sessions in `registry`."""

    def __init__(self, registry: ClientRegistry) -> None:
        self.probes = ProbeResolver(registry)
        self.stock_clients = StockClientResolver(registry)
        self._registry = registry

    def restore_sessions(
        self, recordings: list[ResumableRecording], previous_states: tuple[ClientState, ...]
    ) -> None:
        """Create a session for each of `recordings`. `previous_states` are control's last client states."""
        states = {state.recording: state for state in previous_states}
        for resumable in recordings:
            client = self._registry.restore_session(resumable, states.get(resumable.recording))
            client.owner_processes = list(resumable.opened.processes[:1])
            resolver = self.stock_clients if resumable.opened.client == "stock" else self.probes
            resolver.restore_client(client, resumable)

    def close_ended_sessions(self) -> None:
        """Close the recordings of the clients that have ended, and free their state."""
        for client in self._registry.live:
            if self._has_ended(client):
                client.close("finished" if client.opened.client == "stock" else "gone")
        self.probes.evict_ended_probes()
        self.stock_clients.evict_pending_code()

    def _has_ended(self, client: ClientSession) -> bool:
        if any(not stream.is_task for stream in client.streams):
            return False
        is_stock = client.opened.client == "stock"
        idle_seconds = time.monotonic() - client.last_activity
        if not is_stock and idle_seconds > _PROBE_IDLE_TIMEOUT_SECONDS:
            return True
        if not client.owner_processes:
            return client.last_run_incomplete or idle_seconds > _STOCK_IDLE_TIMEOUT_SECONDS
        if all(map(is_alive, client.owner_processes)):
            return False
        self.stock_clients.remove_client(client)
        return True
