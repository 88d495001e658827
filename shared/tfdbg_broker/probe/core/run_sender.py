"""Assembles a run's graph, entries, reports and diagnostics into batches, and waits at its pauses."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from tfdbg_broker.common import limits
from tfdbg_broker.probe.core.diagnostics import DiagnosticLog, format_list
from tfdbg_broker.probe.core.entry_buffer import EntryBuffer
from tfdbg_broker.probe.core.graph.builder import GraphBuilder
from tfdbg_broker.probe.core.transport.connection import BrokerConnection
from tfdbg_broker.proto import events as ev
from tfdbg_broker.proto.probe import PauseRequest

# Small enough for the allocator to reuse the memory, and for the broker to work concurrently.
_MAX_BATCH_BYTES = 2 * limits.MIB


class RunSender:
    """Tracks what the broker has received. Except for `cancel_pauses`, the caller serializes all calls."""

    def __init__(
        self,
        connection: BrokerConnection,
        graph: GraphBuilder,
        entries: EntryBuffer,
        diagnostics: DiagnosticLog,
    ) -> None:
        self.run = -1  # the latest that began
        self.is_recording = False  # no batch of that run has been dropped
        self.is_paused = False
        self.pause_count = 0
        self._connection = connection
        self._graph = graph
        self._entries = entries
        self._diagnostics = diagnostics
        self._reports: list[ev.Event] = []  # sent after the entries
        self._epoch = 0
        self._unsent_start_time: float | None = None  # of the current run, until its RunStarted is sent
        self._unended_run: int | None = None  # the broker has its RunStarted, but not its RunEnded
        self._last_sent_run: int | None = None  # the latest whose RunStarted the broker has
        self._pauses_cancelled = False  # for the rest of the run

    @property
    def has_unsent_events(self) -> bool:
        """Whether `send_run` has anything to send."""
        return (
            self._unsent_start_time is not None
            or self._epoch != self._connection.epoch
            or self._entries.has_unsent
            or bool(self._reports)
            or self._diagnostics.has_unsent
        )

    def begin_run(self) -> None:
        """Advance `run`, and count the run as missed if the connection accepts no batches."""
        accepting = self._connection.accepting  # read first: the epoch changes before this becomes true
        self._adopt_epoch()
        self.run += 1
        self._connection.run_count = self.run + 1
        self.is_recording, self._unsent_start_time, self._pauses_cancelled = accepting, time.time(), False
        if not accepting:
            self._drop_run()

    def add_report(self, report: ev.Report, send_now: bool) -> None:
        """Queue `report` for the run's next batch or, with `send_now`, send it at once."""
        self._reports.append(report)
        if send_now:
            self._send_batch(self._take_reports())

    def send_run(self, kind: ev.RunKind, pause_request: PauseRequest | None, complete: bool | None) -> None:
        """Send the unsent events of the current run, which is of `kind`, then wait at `pause_request`.

        Unless `complete` is None, the run ends here.
        """
        events: list[ev.Event] = []
        describe = self._graph.describe_partial_run if complete is None else self._graph.describe_complete_run
        kind = replace(kind, graphs=describe(events))
        if (start_time := self._unsent_start_time) is not None:
            if self._unended_run is not None and self._unended_run != self.run:
                events.append(ev.RunEnded(self._unended_run, start_time, complete=False))
            events.append(ev.RunStarted(self.run, start_time, kind))
        for entries in _split_entries(self._entries.take_entries(self.run)):
            if events and isinstance(events[-1], ev.EntryBatch):
                if not self._send_batch(events):
                    return
                events = []
            events.append(ev.EntryBatch(entries))
        events += self._take_reports()
        events += self._collect_diagnostics(self.run)
        if complete is not None:
            events.append(ev.RunEnded(self.run, time.time(), kind, complete))
        if self._pauses_cancelled:
            pause_request = None
        if self._send_batch(events, pause_request):
            self._diagnostics.mark_sent()
            if complete is not None:
                self._unended_run = None
            if pause_request:
                self._wait_for_release()

    def send_diagnostics(self) -> None:
        """Send the unsent diagnostics. While a run is being recorded, its next batch carries them instead."""
        if not self._connection.accepting:
            return
        self._adopt_epoch()
        if self._diagnostics.has_unsent:
            if self._connection.send(self._epoch, self._collect_diagnostics(self._last_sent_run)):
                self._diagnostics.mark_sent()
            else:
                self._graph.reset_sent_state()

    def send_closed(self, outcome: ev.Outcome) -> None:
        """Send the last batch, which ends the recording with `outcome`."""
        self._connection.wait_for_reconnection()
        self._adopt_epoch()
        closed = ev.RecordingClosed(outcome, time.time())
        self._connection.send(self._epoch, [*self._collect_diagnostics(self._last_sent_run), closed])

    def cancel_pauses(self) -> None:
        """End the current pause, and skip the remaining ones of this run. Any thread may call it."""
        self._pauses_cancelled = True
        self._connection.cancel_pause()

    def _wait_for_release(self) -> None:
        self.is_paused = True
        try:
            self._connection.wait_for_release()
        except BaseException:
            self._pauses_cancelled = True
            raise
        finally:
            self.is_paused = False
            self.pause_count += 1

    def _take_reports(self) -> list[ev.Event]:
        reports, self._reports = self._reports, []
        return reports

    def _collect_diagnostics(self, run: int | None) -> list[ev.Event]:
        """Return the unsent diagnostics for a recording whose latest run is `run`, with their source."""
        sources, diagnostics = self._graph.sources, self._diagnostics
        if not (diagnostics.has_unsent or sources.modified_paths or self._entries.oversized_tensors):
            return []
        files = sources.take_unsent(diagnostics.get_unsent_frames())
        if paths := sources.modified_paths:
            text = "A source file was modified after its import, so the lines shown may not be those that ran"
            diagnostics.add_notice("source-modified", f"{text}: {format_list(paths)}.", update=True)
        if tensors := self._entries.oversized_tensors:
            text = f"A value of {limits.TENSOR_BYTES // limits.GIB} GiB or more is not kept, only its health"
            diagnostics.add_notice("value-too-large", f"{text}: {format_list(tensors)}.", update=True)
        return [*files, *diagnostics.get_unsent(run)]

    def _adopt_epoch(self) -> None:
        """Reset the sent state if a broker has begun a new recording, which has none of the runs so far."""
        if self._epoch != (epoch := self._connection.epoch):
            self._epoch, self.is_recording = epoch, False
            self._unended_run = self._last_sent_run = None
            self._graph.reset_sent_state()
            self._diagnostics.restart_recording(run_count=self.run + 1)

    def _drop_run(self) -> None:
        """Stop recording the current run, and count it as a gap."""
        self.is_recording, self._reports = False, []
        self._diagnostics.add_missed_runs(range(self.run, self.run + 1))

    def _send_batch(self, events: list[ev.Event], pause_request: PauseRequest | None = None) -> bool:
        """Send `events` with `pause_request`, and return whether the connection accepted them."""
        is_sent = False
        try:
            is_sent = self._connection.send(self._epoch, events, pause_request)
        finally:
            if not is_sent:
                # Later batches of this run would depend on this one.
                self._drop_run()
                self._graph.reset_sent_state()
        if is_sent and self._unsent_start_time is not None:
            self._unsent_start_time, self._unended_run, self._last_sent_run = None, self.run, self.run
        return is_sent


def _split_entries(entries: list[ev.Entry]) -> Iterator[list[ev.Entry]]:
    """Yield consecutive slices of `entries`, each with one value or at most _MAX_BATCH_BYTES of values."""
    start = byte_count = 0
    for index, entry in enumerate(entries):
        if entry.data is not None:
            byte_count += entry.data.nbytes
            if byte_count > _MAX_BATCH_BYTES and index > start:
                yield entries[start:index]
                start, byte_count = index, entry.data.nbytes
    if entries:
        yield entries[start:]
