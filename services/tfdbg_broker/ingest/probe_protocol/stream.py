"""The protocol state of one connection of a probe. It does no I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from msgspec.structs import replace

from tfdbg_broker.common import limits, tensors
from tfdbg_broker.errors import UserError
from tfdbg_broker.ingest.clients.session import ClientSession
from tfdbg_broker.ingest.clients.stop_controller import BlockedOp
from tfdbg_broker.ingest.history_client import HistoryClient
from tfdbg_broker.proto import events
from tfdbg_broker.proto.control import ClientConfig
from tfdbg_broker.proto.probe import (
    Batch,
    BatchAck,
    CloseReceived,
    HandshakeReply,
    Paused,
    PauseRelease,
    PauseRequest,
    ToProbe,
)

_MAX_MAPPED_RUNS = 1024

_validate_metadata = lru_cache(maxsize=4096)(tensors.validate_tensor)


@dataclass
class ProbeClientState:
    """The state of a probe that persists across its connections."""

    client: ClientSession
    received_batch: int = 0  # the highest batch number received
    stored_batch: int = 0  # the highest batch number stored
    # Maps the probe's recent run numbers to the recording's.
    run_numbers: dict[int, int] = field(default_factory=dict)
    run_offset: int = 0  # the probe's run number minus the recording's


class ProbeStream:
    """One connection of `probe`, which replaces any earlier one.

    It sends messages to the probe through `send`, and ends the connection by calling `disconnect`.
    """

    has_pending_change = False  # a probe applies every change immediately
    is_task = False

    def __init__(
        self,
        probe: ProbeClientState,
        history: HistoryClient,
        send: Callable[[ToProbe], None],
        disconnect: Callable[[], object],
    ) -> None:
        self._disconnect = disconnect
        self._probe = probe
        self._client = client = probe.client
        self._history = history
        self._send = send
        self._paused_batch: int | None = None  # the batch that awaits its release
        self._reported_stop_id: str | None = None
        self._last_entry: tuple[events.Entry, int] | None = None
        self._sent_config = self._build_config()
        # After a network failure, the previous connection may still appear to be open.
        for stream in list(client.streams):
            if isinstance(stream, ProbeStream):
                stream.close()
                stream._disconnect()
        client.streams.append(self)
        send(HandshakeReply(self._sent_config, probe.stored_batch, is_resumed=probe.received_batch > 0))

    @property
    def is_active(self) -> bool:
        """Whether the stream is neither closed nor replaced."""
        return self in self._client.streams

    @property
    def can_stop_after_run(self) -> bool:
        """Whether the probe is waiting at a pause request."""
        return self._paused_batch is not None

    def receive_batches(self, batches: list[Batch]) -> None:
        """Store `batches` atomically, ignoring those received before.

        The probe has abandoned every pause request except that of the last batch.
        """
        probe, client, batch = self._probe, self._client, batches[-1]
        if self._paused_batch is not None:
            self._paused_batch = None
            client.stop_controller.remove_source(self)
            client.propagate_state()
        if batch.number > probe.received_batch:
            new_events = [
                event
                for candidate in batches
                if candidate.number > probe.received_batch
                for event in candidate.events
            ]
            probe.received_batch = batch.number
            with self._history.group_batch(
                client.recording, batch.number, lambda: self._handle_stored(batch.number)
            ):
                for event in new_events:
                    try:
                        self._apply_event(event)
                    except UserError as error:
                        client.record_skip(error)
            if batch.pause_request:
                self._paused_batch = batch.number
                self._handle_pause_request(batch.pause_request)
        self.send_pending()

    def send_pending(self) -> None:
        """Send a changed configuration, a new stop, and the release of the pause request if it is due."""
        stop_controller = self._client.stop_controller
        config = self._build_config()
        if config is not self._sent_config and config != self._sent_config:
            self._sent_config = config
            self._send(config)
        if (
            self._paused_batch is not None
            and stop_controller.stop
            and stop_controller.stop.id != self._reported_stop_id
        ):
            self._reported_stop_id = stop_controller.stop.id
            self._send(Paused(self._paused_batch, stop_controller.stop))
        if self._paused_batch is not None and not self._client.must_block_stream(self):
            self._send(PauseRelease(self._paused_batch))
            self._paused_batch = None

    def release_client(self) -> None:
        """Disconnect. The probe continues, and retains its unstored batches for the next broker."""
        self._disconnect()

    def close(self) -> None:
        """Remove the stream from its session."""
        if self.is_active:
            self._client.remove_stream(self)

    def report_unread_batches(self) -> None:
        """Record a gap for a probe that timed out and exited while backpressure blocked its stream."""
        # A lossless probe has no timeout, and one that reconnects sends its batches again.
        self._client.may_lack_runs = not self._client.stop_controller.plan.is_lossless

    def _build_config(self) -> ClientConfig:
        """Return the client's configuration, with the target run in the probe's numbering."""
        config = self._client.stop_controller.plan.config
        if config.goal.run is None:
            return config
        return replace(config, goal=replace(config.goal, run=config.goal.run + self._probe.run_offset))

    def _handle_stored(self, number: int) -> None:
        self._probe.stored_batch = number
        for stream in self._client.streams:
            if isinstance(stream, ProbeStream):
                stream._send(BatchAck(number))

    def _apply_event(self, event: events.Event) -> None:
        client = self._client
        match event:
            case events.EntryBatch():
                self._add_entries(event.entries)
            case events.RunStarted():
                if event.run > 0:
                    client.stop_controller.cancel_start_pause()
                self._map_run(event.run, client.start_run(event.kind, event.time))
            case events.RunEnded():
                client.end_run(
                    self._resolve_run(event.run),
                    complete=event.complete,
                    kind=event.kind,
                    timestamp=event.time,
                )
            case events.Report():
                client.emit_event(replace(event, run=self._resolve_run(event.run)))
            case events.ProgramException():
                client.emit_event(
                    event if event.run is None else replace(event, run=self._resolve_run(event.run))
                )
            case events.GraphPart():
                if len(event.nodes) > limits.GRAPH_NODES:
                    raise UserError(f"a graph has more nodes than the limit of {limits.GRAPH_NODES:,}")
                client.register_graph(event)
                client.emit_event(event)
            case events.Stacks():
                frames, stacks = range(len(event.frames)), range(len(event.stacks))
                used_frames = (frame for stack in event.stacks for frame in stack)
                if any(frame not in frames for frame in used_frames) or any(
                    index not in stacks for index in event.nodes.values()
                ):
                    raise UserError("a stack refers to a frame that was not sent")
                client.emit_event(event)
            case events.RecordingOpened():
                client.open(replace(client.opened, label=event.label))
            case events.RecordingClosed():
                client.may_lack_runs = False  # the probe has reported what it dropped
                client.close(event.outcome)
                self._send(CloseReceived())
            case _:
                client.emit_event(event)

    def _add_entries(self, entries: list[events.Entry]) -> None:
        client, run_numbers = self._client, self._probe.run_numbers
        for entry in entries:
            self._last_entry = None
            try:
                if entry.data is None:
                    _validate_metadata(entry.dtype, entry.shape, None)
                else:
                    tensors.validate_tensor(entry.dtype, entry.shape, entry.data)
                if client.outcome is not None:
                    raise UserError(f"the entry arrived after recording {client.recording} was closed")
                if len(entry.tensor) > limits.NAME_CHARS:
                    raise UserError(
                        f"the name has {len(entry.tensor):,} characters (limit {limits.NAME_CHARS:,})"
                    )
            except UserError as error:
                client.record_skip(f"{entry.tensor[:120]}: {error}")
                continue
            entry.run = run_numbers[entry.run] if entry.run in run_numbers else self._resolve_run(entry.run)
            self._last_entry = entry, client.add_entry(entry)

    def _resolve_run(self, run: int) -> int:
        """Return the recording's number for the probe's `run`.

        If its start was not received and no run is mapped yet, it was in progress when ingest restarted.
        """
        client = self._client
        if run not in self._probe.run_numbers:
            if self._probe.run_numbers or not client.run_count:
                self._map_run(run, client.start_run(events.RunKind()))
            else:
                client.rejoin_run()
                self._map_run(run, client.run_count - 1)
        return self._probe.run_numbers[run]

    def _map_run(self, probe_run: int, recording_run: int) -> None:
        run_numbers = self._probe.run_numbers
        run_numbers[probe_run], self._probe.run_offset = recording_run, probe_run - recording_run
        if len(run_numbers) > _MAX_MAPPED_RUNS:
            del run_numbers[next(iter(run_numbers))]

    def _handle_pause_request(self, request: PauseRequest) -> None:
        client, run = self._client, self._resolve_run(request.run)
        if request.at == "start":
            client.block_op(BlockedOp(self, "start", run))
        elif request.at == "tensor" and self._last_entry:
            entry, row = self._last_entry
            client.block_op(
                BlockedOp(self, "tensor", run, entry.tensor, request.op, entry.device, row, entry.health)
            )
        elif request.at == "end":
            client.request_run_check(self, run)
