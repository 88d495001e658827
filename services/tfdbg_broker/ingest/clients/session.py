"""Ingest's state of one client: its recording's counters, its stop controller and its streams. No I/O."""

import time
from collections.abc import Callable
from typing import Literal, Protocol

from tfdbg_broker.graph import iter_watchable_tensors
from tfdbg_broker.ingest.clients.stop_controller import BlockedOp, StopController
from tfdbg_broker.policy.plan import CapturePlan
from tfdbg_broker.proto.control import ClientConfig, ClientState, Policy, StopInfo
from tfdbg_broker.proto.events import (
    Entry,
    Event,
    GraphPart,
    Notice,
    Outcome,
    Process,
    RecordingClosed,
    RecordingOpened,
    RunEnded,
    RunKind,
    RunStarted,
)

_MISSED_RUNS_CODE = "runs-missed"


class EventSink(Protocol):
    """The interface through which a session reaches the store."""

    stalled: bool  # the store currently accepts no writes

    def add_event(self, recording: str, event: Event) -> None:
        """Append `event` to `recording`."""

    def add_entry(self, recording: str, entry: Entry, row: int) -> None:
        """Append `entry` to `recording`, at `row`."""

    def flush_segment(self, recording: str) -> None:
        """Send what was added to `recording` without further delay."""

    def call_when_stored(self, recording: str, callback: Callable[[], None]) -> None:
        """Call `callback` once all that was added to `recording` can be read."""

    def request_checks(
        self, recording: str, run: int, checks: tuple[str, ...], callback: Callable[[tuple[str, ...]], None]
    ) -> None:
        """Run `checks` on `run` of `recording` once it is stored. Pass those that trigger to `callback`."""


class ClientStream(Protocol):
    """One open stream of a client, in either protocol."""

    is_task: bool  # it belongs to a cluster's task, so it has no runs of its own and never ends

    @property
    def has_pending_change(self) -> bool:
        """Whether a policy change cannot take effect yet."""

    @property
    def can_stop_after_run(self) -> bool:
        """Whether the client is still blocked, so that a check which triggers can become a stop."""

    def send_pending(self) -> None:
        """Send every message that the current state permits."""

    def release_client(self) -> None:
        """Prepare for the client to be detached, because the broker is stopping."""


class ClientSession:
    """One client and its `recording`, whose events go to `sink`.

    `on_change` is called after each change of the published state, with whether it must be reported at once.
    """

    def __init__(
        self,
        recording: str,
        opened: RecordingOpened,
        stop_controller: StopController,
        sink: EventSink,
        on_change: Callable[[bool], None],
    ) -> None:
        self.recording = recording
        self.opened = opened
        self.stop_controller = stop_controller
        self.sink = sink
        self.run_count = 0
        self.row_count = 0
        self.skipped_count = 0
        self.last_run_incomplete = False  # its latest run did not finish
        self.may_lack_runs = False  # a probe's stream ended with batches unread
        self._missed_run_count = 0  # not yet reported in a notice
        self.outcome: Outcome | None = "interrupted"  # None while the recording is open
        self.owner_processes: list[Process] = []  # the program has ended when one of these has
        self.streams: list[ClientStream] = []
        self.last_activity = time.monotonic()
        self.tensors: dict[str, tuple[str, bool]] = {}  # by name: the op type, and whether it is ungated
        self._on_change = on_change
        self._notice_codes: set[str] = set()
        self._open_runs: set[int] = set()
        self._streams_awaiting_checks: list[ClientStream] = []  # one item for each request
        self._awaited_stop_id: str | None = None
        self._readable_stop_id: str | None = None
        self._watched_count_cache: tuple[object, int] = (None, 0)

    def open(self, opened: RecordingOpened | None = None) -> None:
        """Open or reopen the recording, or replace its description with `opened`."""
        if self.outcome is not None or opened not in (None, self.opened):
            self.opened, self.outcome = opened or self.opened, None
            self.emit_event(self.opened)
            self._on_change(True)

    def close(self, outcome: Outcome) -> None:
        """End the open runs as incomplete, and close the recording with `outcome` if it is open."""
        if self.outcome is None:
            # A probe that finishes with a run open has dropped the end of that run, and reports the gap.
            has_dropped_run_end = self.opened.client != "stock" and bool(self._open_runs)
            for run in sorted(self._open_runs):
                self.end_run(run, complete=False)
            if self.opened.client != "stock" and outcome in ("gone", "interrupted"):
                self._missed_run_count += self.may_lack_runs or self.is_suspended
            self._report_missed_runs()
            self.outcome = (
                "gone"
                if outcome == "finished" and self.last_run_incomplete and not has_dropped_run_end
                else outcome
            )
            self.emit_event(RecordingClosed(self.outcome, time.time()))
            self.sink.call_when_stored(self.recording, lambda: self._on_change(True))

    @property
    def is_suspended(self) -> bool:
        """Whether the client's runs are discarded because the store is stalled."""
        return self.stop_controller.plan.config.suspended

    def count_missed_run(self) -> None:
        """Count a run that was discarded, wholly or in part, while the client was suspended."""
        self._missed_run_count += 1
        if _MISSED_RUNS_CODE not in self._notice_codes:
            self._notice_codes.add(_MISSED_RUNS_CODE)
            self._report_missed_runs()  # readers see the gap even if no further run is recorded

    def _report_missed_runs(self) -> None:
        if self._missed_run_count:
            text = "Runs that executed while the store was stalled were not recorded, or only in part."
            self.emit_event(Notice(_MISSED_RUNS_CODE, text, self._missed_run_count))
            self._missed_run_count = 0

    def emit_event(self, event: Event) -> None:
        """Append `event` to the recording, unless that is closed."""
        if self.outcome is None or isinstance(event, RecordingClosed):
            self.sink.add_event(self.recording, event)

    def add_entry(self, entry: Entry) -> int:
        """Append `entry` to the recording, and return its row."""
        row = self.row_count
        self.sink.add_entry(self.recording, entry, row)
        self.row_count = row + 1
        return row

    def register_graph(self, part: GraphPart) -> None:
        """Add the watchable tensors of `part` to `tensors`."""
        op_types = {node.name: node.op for node in part.nodes}
        if part.gates:
            for gate in part.gates:
                if gate.tensor is not None:
                    op = op_types.get(gate.tensor.rpartition(":")[0], "")
                    self.tensors[gate.tensor] = op, not gate.gated
        elif self.opened.client != "stock":
            for tensor, node, _ in iter_watchable_tensors(part.nodes):
                self.tensors[tensor] = node.op, False

    def start_run(self, kind: RunKind, timestamp: float | None = None) -> int:
        """Start a run of `kind` at `timestamp`, which defaults to now, and return its number."""
        self._report_missed_runs()
        run = self.run_count
        self.run_count += 1
        self._open_runs.add(run)
        self.emit_event(RunStarted(run, timestamp or time.time(), kind))
        self._on_change(False)
        return run

    def rejoin_run(self) -> None:
        """Mark the latest run as open: it started before this ingest did, and is still in progress."""
        self._open_runs.add(self.run_count - 1)

    def end_run(
        self, run: int, *, complete: bool, kind: RunKind | None = None, timestamp: float | None = None
    ) -> None:
        """End `run` if it is open, and emit `RunEnded` with `complete`, `kind` and `timestamp`.

        `timestamp` defaults to the current time.
        """
        if run in self._open_runs:
            self._open_runs.remove(run)
            self.last_run_incomplete = not complete
            self.emit_event(RunEnded(run, timestamp or time.time(), kind, complete))
            self.sink.flush_segment(self.recording)

    def remove_stream(self, stream: ClientStream) -> None:
        """Remove `stream`, which has ended, and any stop on it."""
        self.streams.remove(stream)
        self.last_activity = time.monotonic()
        self.stop_controller.remove_source(stream)
        self.propagate_state()

    def add_notice(self, notice: Notice) -> None:
        """Append `notice`, unless one with its code was added before."""
        if notice.code not in self._notice_codes:
            self._notice_codes.add(notice.code)
            self.emit_event(notice)

    def record_skip(self, error: object, count: int = 1) -> None:
        """Record that `count` inputs were skipped because of `error`."""
        self.skipped_count += count
        self.emit_event(
            Notice("skipped", f"Invalid input was skipped. Most recent error: {str(error)[:300]}", count)
        )

    def block_op(self, blocked_op: BlockedOp) -> None:
        """Report that the client is blocked at `blocked_op`, which may become a stop."""
        self.stop_controller.block_op(blocked_op)
        if self.stop_controller.stop:
            self.propagate_state()

    def request_run_check(self, stream: ClientStream, run: int) -> None:
        """Request the plan's run-level checks, if any, for `run`, which has just ended on `stream`.

        `stream` must keep its client blocked while `must_block_stream` is true. A check that triggers
        may become a stop.
        """

        def handle_result(triggered: tuple[str, ...]) -> None:
            self._streams_awaiting_checks.remove(stream)
            if stream in self.streams:
                if triggered and stream.can_stop_after_run:
                    self.block_op(BlockedOp(stream, "check", run, triggered_checks=triggered))
                stream.send_pending()

        if checks := self.stop_controller.plan.run_checks:
            self._streams_awaiting_checks.append(stream)
            self.sink.request_checks(self.recording, run, checks, handle_result)

    def must_block_stream(self, stream: ClientStream) -> bool:
        """Return whether the client is at a stop, or `stream` awaits a check that is still enabled."""
        controller = self.stop_controller
        return controller.stop is not None or (
            bool(controller.plan.run_checks) and stream in self._streams_awaiting_checks
        )

    def propagate_state(self) -> None:
        """Update the streams and the published state. Call it after any change to the stop controller."""
        stop = self.stop_controller.stop
        if stop and stop.id != self._awaited_stop_id:
            self._awaited_stop_id = stop.id
            self.sink.call_when_stored(self.recording, lambda: self._publish_stop(stop))
        for stream in list(self.streams):
            stream.send_pending()
        self._on_change(False)

    @property
    def stop(self) -> StopInfo | None:
        """The current stop, once its values can be read."""
        stop = self.stop_controller.stop
        is_readable = stop and (
            stop.id == self._readable_stop_id or (stop.reason == "disk" and self.sink.stalled)
        )
        return stop if is_readable else None

    def has_watches(self) -> bool:
        """Return whether the policy observes any tensor of this client."""
        return self._count_watched() > 0 if self.tensors else self.stop_controller.plan.has_watches

    def get_state(self) -> ClientState:
        """Return the state that is published for this client."""
        stop, is_live = self.stop, self.outcome is None
        ended_status: Literal["finished", "failed", "gone"]
        ended_status = self.outcome if self.outcome in ("finished", "failed") else "gone"
        return ClientState(
            self.recording,
            self.opened.label,
            self.opened.client,
            ("paused" if stop else "running") if is_live else ended_status,
            self.run_count - 1 if self.run_count else None,
            stop if is_live else None,
            self.stop_controller.target,
            self._count_watched() if is_live else 0,
            pending=is_live and any(stream.has_pending_change for stream in self.streams),
            pausing=is_live and self.stop_controller.pausing == "pause" and not stop,
            detached=self.stop_controller.detached,
        )

    def release_graph_state(self) -> None:
        """Free the per-tensor state of a probe whose recording has ended permanently."""
        self.tensors, self._watched_count_cache = {}, (None, 0)
        self.stop_controller.plan = CapturePlan(
            ClientConfig(self.recording, Policy(), detached=self.stop_controller.detached)
        )

    def _publish_stop(self, stop: StopInfo) -> None:
        self._readable_stop_id = stop.id
        self._on_change(True)

    def _count_watched(self) -> int:
        plan = self.stop_controller.plan
        cache_key = plan.resolver, len(self.tensors)
        if self._watched_count_cache[0] != cache_key:
            count = sum(plan.is_watched(name, op, ungated) for name, (op, ungated) in self.tensors.items())
            self._watched_count_cache = cache_key, count
        return self._watched_count_cache[1]
