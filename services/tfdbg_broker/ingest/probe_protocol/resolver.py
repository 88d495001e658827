"""Identifies probes across their connections."""

from msgspec.structs import replace

from tfdbg_broker.common import limits
from tfdbg_broker.ingest.clients.registry import ClientRegistry
from tfdbg_broker.ingest.clients.session import ClientSession
from tfdbg_broker.ingest.peer_process import Peer, is_alive
from tfdbg_broker.ingest.probe_protocol.stream import ProbeClientState
from tfdbg_broker.proto.events import RecordingOpened, ResumableRecording

_FINAL_OUTCOMES = ("finished", "failed")  # only the probe itself reports these
# A probe that closed its recording reconnects only to resend its last batch, within seconds.
_CLOSED_PROBE_LIMIT = 32
_DISCONNECTED_PROBE_LIMIT = limits.CLIENT_CONNECTIONS  # those whose process may still be running


class ProbeResolver:
    """The state of each probe, by the random identity in its handshake. Sessions are in `registry`."""

    def __init__(self, registry: ClientRegistry) -> None:
        self._registry = registry
        self._states: dict[str, ProbeClientState] = {}

    def restore_client(self, client: ClientSession, resumable: ResumableRecording) -> None:
        """Restore the probe whose session is `client` from `resumable`."""
        if resumable.outcome in _FINAL_OUTCOMES:
            client.outcome = resumable.outcome
        for part in resumable.graphs:
            client.register_graph(part)
        stored_batch = resumable.position.batch
        self._states[resumable.opened.identity] = ProbeClientState(client, stored_batch, stored_batch)

    def resolve_probe(self, peer: Peer, opened: RecordingOpened) -> ProbeClientState:
        """Return the state of the probe that `opened` identifies, which has connected from `peer`."""
        if opened.identity not in self._states:
            processes = (peer.process,) if peer.process else ()
            self._states[opened.identity] = ProbeClientState(
                self._registry.create_session(replace(opened, processes=processes))
            )
        probe = self._states[opened.identity]
        probe.client.owner_processes = [peer.process] if peer.process else []
        # A probe whose closing batch was received reconnects only for the acknowledgement.
        if probe.client.outcome not in _FINAL_OUTCOMES:
            self._registry.register_connection(probe.client)
        return probe

    def evict_ended_probes(self) -> None:
        """Remove the probes that cannot reconnect, and the oldest of those that might."""
        closed: list[ClientSession] = []
        disconnected: list[ClientSession] = []
        for client in [probe.client for probe in self._states.values()]:
            if client.outcome is not None and not client.streams:
                has_closed = client.outcome in _FINAL_OUTCOMES or not all(
                    map(is_alive, client.owner_processes)
                )
                (closed if has_closed else disconnected).append(client)
        # The latest keeps its tensor names, against which patterns are checked while no client is live.
        for client in closed[:-1]:
            if client.tensors:
                client.release_graph_state()
        for client in closed[:-_CLOSED_PROBE_LIMIT] + disconnected[:-_DISCONNECTED_PROBE_LIMIT]:
            del self._states[client.opened.identity]
