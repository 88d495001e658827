"""Sends events and check requests to history, and retains each until history has confirmed it."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from tfdbg_broker.bus.channel import HEARTBEAT_SECONDS, Channel, IncomingMessage, encode
from tfdbg_broker.common import limits
from tfdbg_broker.common.shared_memory import SharedMemoryArena, get_arena_offset
from tfdbg_broker.proto.bus import (
    BufferRef,
    CommitAck,
    EndOfStream,
    FromHistory,
    IngestHeartbeat,
    ResendRequest,
    ResumeRequest,
    ResumeResponse,
    RunCheckRequest,
    RunCheckResponse,
    Segment,
)
from tfdbg_broker.proto.control import Counters
from tfdbg_broker.proto.events import Entry, EntryBatch, Event, ResumableRecording

MAX_UNACKED_BYTES = 96 * limits.MIB  # clients are blocked while this much is not stored
_MAX_UNACKED_SEGMENTS = 2000
_SEGMENT_BYTES = 4 * limits.MIB
_OUT_OF_BAND_BYTES = 64 * limits.KIB  # the data of an entry this large is not encoded in its segment
_ENTRY_OVERHEAD_BYTES = 512  # an entry's size in history's memory, without its data
_BATCHING_DELAY_SECONDS = 0.05
_STALL_TIMEOUT_SECONDS = 20.0  # shorter than the probe's own timeout, so that ingest normally decides


@dataclass(slots=True)
class _OpenSegment:
    """The events of one recording that have no sequence number yet."""

    events: list[Event] = field(default_factory=list)
    entries: list[Entry] | None = None  # of the last event, if that is an EntryBatch
    first_row: int | None = None
    buffer_refs: list[BufferRef] = field(default_factory=list)
    buffers: list[memoryview] = field(default_factory=list)
    byte_count: int = 0
    batch_number: int = 0
    stored_callbacks: list[Callable[[], None]] = field(default_factory=list)


@dataclass(slots=True)
class _UnackedSegment:
    """A segment that was sent and may have to be resent."""

    sequence: int
    frames: list[bytes | memoryview]
    buffers: list[memoryview]  # these references prevent the reuse of their arena blocks
    byte_count: int
    stored_callbacks: list[Callable[[], None]]


class HistoryClient:
    """Ingest's side of the data path, over `channel`. The data of large entries is passed in `arena`."""

    def __init__(self, channel: Channel[FromHistory], arena: SharedMemoryArena) -> None:
        self.arena = arena
        self.backlog_bytes = 0
        self.disk_warning: str | None = None
        self.stalled = False
        self.write_errors: dict[str, str] = {}
        self.on_disk_state_change: Callable[[], None] = lambda: None
        self._epoch = secrets.token_hex(8)
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._resumable: asyncio.Future[list[ResumableRecording]] = self._loop.create_future()
        self._ack_received = asyncio.Event()
        self._open_segments: dict[str, _OpenSegment] = {}
        self._unacked: deque[_UnackedSegment] = deque()
        self._sent_sequence = self._acked_sequence = self._resend_count = 0
        self._check_ids = itertools.count(1)
        self._pending_checks: dict[int, tuple[RunCheckRequest, Callable[[tuple[str, ...]], None]]] = {}
        self._flush_timer: asyncio.TimerHandle | None = None
        self._deferred_flushes: list[bool] | None = None  # inside `group_batch`: whether each is urgent
        self._event_count = self._entry_count = self._data_bytes = 0
        self._full_since: float | None = None
        self._disk_warning_since: float | None = None
        self._channel.set_handler(self._handle_message)

    async def request_resumable(self, pids: list[int]) -> list[ResumableRecording]:
        """Wait for history, and return the recordings that the live processes `pids` may continue.

        History stops using any earlier ingest's shared memory before it responds.
        """
        while not self._resumable.done():
            is_sent = self._channel.send(ResumeRequest(self._epoch, pids))
            await asyncio.wait([self._resumable], timeout=2 if is_sent else 0.01)
        return self._resumable.result()

    def add_event(self, recording: str, event: Event) -> None:
        """Append `event` to the open segment of `recording`."""
        segment = self._get_open_segment(recording)
        segment.events.append(event)
        segment.entries = None
        self._event_count += 1

    def add_entry(self, recording: str, entry: Entry, row: int) -> None:
        """Append `entry`, which is to be stored at `row`, to the open segment of `recording`."""
        segment = self._open_segments.get(recording) or self._get_open_segment(recording)
        if segment.entries is None:
            segment.entries = []
            segment.events.append(EntryBatch(segment.entries))
            if segment.first_row is None:
                segment.first_row = row
        size = 0 if entry.data is None else entry.data.nbytes
        if size >= _OUT_OF_BAND_BYTES and entry.data is not None:
            buffer = self.arena.copy_into_arena(entry.data)
            segment.buffer_refs.append(
                BufferRef(len(segment.events) - 1, len(segment.entries), size, get_arena_offset(buffer))
            )
            segment.buffers.append(buffer)
            entry = replace(entry, data=None)
        segment.entries.append(entry)
        segment.byte_count += size + _ENTRY_OVERHEAD_BYTES
        self._entry_count += 1
        self._data_bytes += size
        if segment.byte_count >= _SEGMENT_BYTES:
            self.flush_segment(recording)

    @contextlib.contextmanager
    def group_batch(self, recording: str, number: int, on_stored: Callable[[], None]) -> Iterator[None]:
        """Keep what the block adds to `recording` in one segment, so that it is stored atomically.

        `number` is the probe's batch number, and `on_stored` is called once the batch is stored.
        """
        deferred_flushes: list[bool] = []
        self._deferred_flushes = deferred_flushes
        try:
            yield
        finally:
            self._deferred_flushes = None
            segment = self._get_open_segment(recording)
            segment.batch_number = number
            segment.stored_callbacks.append(on_stored)
            if deferred_flushes:
                self.flush_segment(recording, urgent=any(deferred_flushes))

    def call_when_stored(self, recording: str, callback: Callable[[], None]) -> None:
        """Request a commit, and call `callback` once all that was added to `recording` can be read."""
        self._get_open_segment(recording).stored_callbacks.append(callback)
        self.flush_segment(recording, urgent=True)

    def request_checks(
        self, recording: str, run: int, checks: tuple[str, ...], callback: Callable[[tuple[str, ...]], None]
    ) -> None:
        """Have history run `checks` on `run` of `recording`, and call `callback` with those that trigger.

        Each heartbeat repeats the request until its response arrives. Do not call it in `group_batch`.
        """
        self._get_open_segment(recording)  # even an empty urgent segment commits the earlier ones
        self.flush_segment(recording, urgent=True)
        request_id = next(self._check_ids)
        request = RunCheckRequest(self._epoch, request_id, self._sent_sequence, recording, run, checks)
        self._pending_checks[request_id] = request, callback
        self._channel.send(request)

    def flush_segment(self, recording: str, *, urgent: bool = False) -> None:
        """Send the open segment of `recording`, if any. History commits an `urgent` one immediately."""
        if self._deferred_flushes is not None:
            self._deferred_flushes.append(urgent)
            return
        segment = self._open_segments.pop(recording, None)
        if segment is None:
            return
        self._sent_sequence = sequence = self._sent_sequence + 1
        header = encode(
            Segment(
                self._epoch,
                sequence,
                recording,
                segment.batch_number,
                segment.events,
                segment.buffer_refs,
                urgent,
                segment.first_row,
            )
        )
        frames: list[bytes | memoryview] = [header]
        frames += (
            buffer
            for reference, buffer in zip(segment.buffer_refs, segment.buffers, strict=True)
            if reference.offset is None
        )
        byte_count = max(segment.byte_count, len(header))
        self._unacked.append(
            _UnackedSegment(sequence, frames, segment.buffers, byte_count, segment.stored_callbacks)
        )
        self.backlog_bytes += byte_count
        if self._full_since is None and self.is_full:
            self._full_since = time.monotonic()
        self._channel.send_frames(frames)

    def flush_all_segments(self, *, urgent: bool = False) -> None:
        """Send every open segment. History commits `urgent` ones immediately."""
        if self._flush_timer is not None:
            self._flush_timer.cancel()
            self._flush_timer = None
        for recording in list(self._open_segments):
            self.flush_segment(recording, urgent=urgent)

    @property
    def is_full(self) -> bool:
        """Whether the unacknowledged segments have reached a limit, so that clients have to wait."""
        return self.backlog_bytes >= MAX_UNACKED_BYTES or len(self._unacked) >= _MAX_UNACKED_SEGMENTS

    def has_stall_timed_out(self, *, health_only: bool) -> bool:
        """Return whether the store has blocked clients for the stall timeout without interruption.

        With `health_only`, a disk that is nearly full blocks no client.
        """
        start_times = (self._full_since, None if health_only else self._disk_warning_since)
        latest_start = time.monotonic() - _STALL_TIMEOUT_SECONDS
        return any(start is not None and start <= latest_start for start in start_times)

    async def wait_for_capacity(self, unless: Callable[[], bool]) -> None:
        """Wait until `is_full` is false or `unless` returns true."""
        while self.is_full and not unless():
            self._ack_received.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ack_received.wait(), HEARTBEAT_SECONDS)

    def get_counters(self) -> Counters:
        """Return the totals of events, entries and bytes, and the current backlog."""
        event_count = self._event_count + self._entry_count
        return Counters(event_count, self._entry_count, self._data_bytes, self.backlog_bytes)

    def send_heartbeat(self, live: list[str]) -> None:
        """Send a heartbeat that lists the ids of the `live` recordings."""
        checks = [request for request, _ in self._pending_checks.values()]
        self._channel.send(
            IngestHeartbeat(
                self._epoch, self._resend_count, self._acked_sequence, self._sent_sequence, live, checks
            )
        )

    async def close(self, idle_timeout_seconds: float) -> int:
        """Flush all segments, and return the number of bytes that history did not acknowledge.

        Stop waiting after `idle_timeout_seconds` without an acknowledgement.
        """
        self.flush_all_segments(urgent=True)
        deadline = time.monotonic() + idle_timeout_seconds
        while self._unacked and time.monotonic() < deadline:
            self._ack_received.clear()
            self.send_heartbeat([])
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ack_received.wait(), HEARTBEAT_SECONDS)
                deadline = time.monotonic() + idle_timeout_seconds
        self._channel.send(EndOfStream())
        self._channel.close(linger=0.2)
        return self.backlog_bytes

    def _get_open_segment(self, recording: str) -> _OpenSegment:
        """Return the open segment of `recording`, creating it and scheduling its flush if there is none."""
        if recording not in self._open_segments:
            self._open_segments[recording] = _OpenSegment()
            if self._flush_timer is None:
                self._flush_timer = self._loop.call_later(_BATCHING_DELAY_SECONDS, self.flush_all_segments)
        return self._open_segments[recording]

    def _handle_message(self, incoming: IncomingMessage[FromHistory]) -> None:
        match message := incoming.message:
            case CommitAck():
                self._handle_ack(message)
            case RunCheckResponse() if message.id in self._pending_checks:
                _, callback = self._pending_checks.pop(message.id)
                callback(message.triggered)
            case ResumeResponse() if not self._resumable.done():
                self._resumable.set_result(message.recordings)
            case ResendRequest() if message.attempt == self._resend_count:
                self._resend_count += 1
                for segment in self._unacked:
                    self._channel.send_frames(segment.frames)

    def _handle_ack(self, ack: CommitAck) -> None:
        self.write_errors = ack.write_errors
        if (ack.disk, ack.stalled) != (self.disk_warning, self.stalled):
            self.disk_warning, self.stalled = ack.disk, ack.stalled
            self._disk_warning_since = (self._disk_warning_since or time.monotonic()) if ack.disk else None
            self.on_disk_state_change()
        while self._unacked and self._unacked[0].sequence <= ack.sequence:
            segment = self._unacked.popleft()
            self._acked_sequence = segment.sequence
            self.backlog_bytes -= segment.byte_count
            if not self.is_full:
                self._full_since = None
            self._ack_received.set()
            for callback in segment.stored_callbacks:
                callback()
