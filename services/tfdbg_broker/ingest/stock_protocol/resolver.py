"""Identifies stock clients across their streams, from the peer process and the run metadata."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from tfdbg_broker.common import limits
from tfdbg_broker.ingest.clients.registry import ClientRegistry
from tfdbg_broker.ingest.clients.session import ClientSession
from tfdbg_broker.ingest.peer_process import Peer, get_program_name, is_alive
from tfdbg_broker.ingest.stock_protocol.client_state import StockClientState
from tfdbg_broker.proto.events import Notice, RecordingOpened, ResumableRecording, SourceFile, Stacks
from tfdbg_broker.stock.events import RunMetadata

_MAX_STATES_PER_PEER = 64

UNKNOWN_PROCESS = Notice(
    "unknown-process",
    "This program runs on another host or as another user, so the broker identifies it only by its traffic, "
    "and two copies that run at once could be confused. Give them one debugger port each (--debugger-port).",
)
SHARED_MASTER = Notice(
    "shared-master",
    "Several programs use one TensorFlow server at once, and its tensors do not identify their program. "
    "Give the programs one debugger port each (repeat --debugger-port).",
)


@dataclass
class _PendingCode:
    """Stacks and source, which a stock client sends before its stream opens."""

    peer: Peer
    events: dict[str, Stacks | SourceFile] = field(default_factory=dict)


class StockClientResolver:
    """The state of each stock client. Sessions are in `registry`."""

    def __init__(self, registry: ClientRegistry) -> None:
        self._registry = registry
        # By peer identity, most recent last.
        self._states: defaultdict[str, list[StockClientState]] = defaultdict(list)
        self._pending_code: dict[str, _PendingCode] = {}

    def restore_client(self, client: ClientSession, resumable: ResumableRecording) -> None:
        """Restore the stock client whose session is `client` from `resumable`."""
        state = StockClientState(client)
        state.restore(resumable)
        for identity in resumable.opened.identity.split("\n"):
            self._states[identity].append(state)

    def add_code(self, peer: Peer, events: list[Stacks] | list[SourceFile]) -> None:
        """Buffer the stacks or source files `events` from `peer` until its stream opens."""
        code = self._pending_code.pop(peer.identity, None) or _PendingCode(peer)
        code.events.update((event.path if isinstance(event, SourceFile) else "", event) for event in events)
        self._pending_code[peer.identity] = code
        if len(self._pending_code) > limits.CLIENT_CONNECTIONS:
            del self._pending_code[next(iter(self._pending_code))]

    def resolve_run(self, peer: Peer, run: RunMetadata, *, has_graphs: bool) -> StockClientState:
        """Return the state of the stock client that starts `run` from `peer`.

        `has_graphs` is whether graphs preceded the run's metadata on its stream.
        """
        in_cluster = run.executor_step_index == 0 and not has_graphs
        # A cluster's runs come from its master, and stacks from the script that drives it.
        driver = self._find_driver(peer) if in_cluster else None
        if driver:
            candidates = self._states.get(driver.identity)
            state = candidates[-1] if candidates else self._create_state(driver, run)
            self._join_cluster(state, peer)
        else:
            continued_state = self._find_continued_state(peer, run, has_graphs, in_cluster)
            state = continued_state or self._create_state(peer, run)
        self._register_connection(state, driver or peer)
        if peer.process and sum(not other.client.outcome for other in self._states[peer.identity]) > 1:
            state.client.add_notice(SHARED_MASTER)
        return state

    def resolve_task(self, peer: Peer) -> StockClientState:
        """Return the state of the stock client whose cluster has just sent a graph to its task `peer`."""
        awaiting_graphs = [state for group in self._states.values() for state in group if state.awaits_graphs]
        awaiting_graphs = [state for state in awaiting_graphs if state.client.outcome is None]
        if not awaiting_graphs:
            return self.resolve_unidentified_stream(peer)
        state = max(awaiting_graphs, key=lambda state: state.run_started_at)
        self._join_cluster(state, peer)
        return state

    def resolve_unidentified_stream(self, peer: Peer) -> StockClientState:
        """Return the state of the stock client at `peer`, for a stream without run metadata."""
        candidates = self._states.get(peer.identity)
        state = candidates[-1] if candidates else self._create_state(peer, RunMetadata())
        self._register_connection(state, peer)
        return state

    def remove_client(self, client: ClientSession) -> None:
        """Remove the state of `client`, whose process has exited."""
        for identity in client.opened.identity.split("\n"):
            remaining = [state for state in self._states.pop(identity, ()) if state.client is not client]
            if remaining:
                self._states[identity] = remaining

    def evict_pending_code(self) -> None:
        """Discard the buffered stacks and source files of processes that have exited."""
        for identity, code in list(self._pending_code.items()):
            if code.peer.process and not is_alive(code.peer.process):
                del self._pending_code[identity]

    def _find_driver(self, peer: Peer) -> Peer | None:
        """Return the script that drives the cluster master `peer`, if that is another process."""
        if peer.identity in self._pending_code:
            return None
        senders = (code.peer for code in reversed(self._pending_code.values()))
        return next((sender for sender in senders if sender.port == peer.port), None)

    def _find_continued_state(
        self, peer: Peer, run: RunMetadata, has_graphs: bool, in_cluster: bool
    ) -> StockClientState | None:
        """Return the state that `run` from `peer` most likely continues, or None for a new program.

        `has_graphs` means that the run came with graphs, and `in_cluster` that it is distributed. Without a
        known process, either restricts the match to idle states with an earlier run index.
        """
        candidates = self._states.get(peer.identity, [])[::-1]
        if peer.process and candidates:
            latest = next((state for state in candidates if state.expects_run(run)), candidates[0])
            # A server outlives its scripts. For a script that sends no stacks, this is the only evidence.
            is_another_script = in_cluster and not latest.has_code and run.session_run_index == 0
            if (
                is_another_script
                and len(latest.client.owner_processes) == 1
                and latest.client.outcome is None
            ):
                latest.client.close("finished")
            return None if is_another_script else latest

        def compute_distance(state: StockClientState) -> tuple[bool, float]:
            gap = float("inf") if state.last_index is None else run.session_run_index - state.last_index
            return not state.expects_run(run), gap

        idle = [state for state in candidates if all(stream.is_task for stream in state.client.streams)]
        preceding = [state for state in idle if compute_distance(state)[1] > 0]
        if has_graphs or in_cluster:
            return min(
                (state for state in preceding if state.last_index is not None),
                key=compute_distance,
                default=None,
            )
        return min(preceding or idle or candidates, key=compute_distance, default=None)

    def _create_state(self, peer: Peer, run: RunMetadata) -> StockClientState:
        process = peer.process
        label = get_program_name(process) if process else f"program on {peer.host}"
        processes = (process,) if process else ()
        client = self._registry.create_session(
            RecordingOpened(label, "stock", time.time(), peer.host, peer.identity, processes)
        )
        client.owner_processes = list(processes)
        state = StockClientState(client)
        state.may_have_stale_gates = run.session_run_index != 1
        group = self._states[peer.identity]
        group[:] = [*group[-_MAX_STATES_PER_PEER:], state]
        return state

    def _join_cluster(self, state: StockClientState, peer: Peer) -> None:
        """Add the cluster process `peer` to the recording of `state`."""
        client, group = state.client, self._states[peer.identity]
        if state not in group:
            group.append(state)
            self._registry.register_connection(client)
            identity = f"{client.opened.identity}\n{peer.identity}"
            processes = (*client.opened.processes, peer.process) if peer.process else client.opened.processes
            client.open(replace(client.opened, identity=identity, processes=processes))

    def _register_connection(self, state: StockClientState, sender: Peer) -> None:
        self._registry.register_connection(state.client)
        if sender.process is None:
            state.client.add_notice(UNKNOWN_PROCESS)
        if code := self._pending_code.pop(sender.identity, None):
            state.add_code(code.events.values())
