"""Applies ingest's segments in order, commits them in groups, and acknowledges what is stored."""

import errno
import logging
import math
import os
import threading
import time
from collections.abc import Callable

from tfdbg_broker import health
from tfdbg_broker.bus.channel import IncomingMessage
from tfdbg_broker.common import limits
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.common.shared_memory import SharedMemoryArena
from tfdbg_broker.history.check_runner import CheckRunner
from tfdbg_broker.history.commit_scheduler import CommitScheduler
from tfdbg_broker.history.disk_monitor import DiskMonitor
from tfdbg_broker.history.resume import load_resumable_recordings
from tfdbg_broker.history.writer_pool import WriterPool
from tfdbg_broker.proto.bus import (
    CommitAck,
    FromHistory,
    IngestHeartbeat,
    ResendRequest,
    ResumeRequest,
    ResumeResponse,
    RunCheckRequest,
    RunCheckResponse,
    Segment,
    ToHistory,
)
from tfdbg_broker.proto.control import Committed
from tfdbg_broker.proto.events import EntryBatch

_COMMIT_BYTES = 32 * limits.MIB  # a third of ingest's limit on unacknowledged data, so that it need not wait
_COMMIT_SEGMENTS = 500
_RETRY_SECONDS = 1.0
_ORPHAN_RETRY_SECONDS = 10.0  # each attempt reads every manifest in the store

log = logging.getLogger(__name__)


class SegmentReceiver:
    """History's side of the data path. It sends messages only through `send_to_ingest` and `publish_commit`.

    `clock` returns the monotonic time in seconds.
    """

    def __init__(
        self,
        settings: Settings,
        check_runner: CheckRunner,
        send_to_ingest: Callable[[FromHistory, bytes | None], object],
        publish_commit: Callable[[Committed], object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.ingest_disconnected = True
        self.writer_pool = WriterPool(settings.store, settings.disk_budget)
        self._path = settings.store
        self._check_runner = check_runner
        self._send_to_ingest = send_to_ingest
        self._publish_commit = publish_commit
        self._clock = clock
        self._arena = SharedMemoryArena(settings.arena_fd)
        self._disk_monitor = DiskMonitor(settings.store)
        self._scheduler = CommitScheduler()
        self._peer: bytes | None = None
        self._epoch: str | None = None
        self._applied_sequence = self._stored_sequence = 0
        # By request id, until a heartbeat shows that ingest has received them.
        self._check_responses: dict[int, RunCheckResponse] = {}
        self._write_failure: str | None = None
        self._retry_time = 0.0
        self._orphan_retry_time = math.inf  # when to close the recordings that an earlier ingest left open
        self._sent_disk_warning: str | None = None
        self._kernel_loader: threading.Thread | None = None

    def get_seconds_to_commit(self) -> float:
        """Return the time until the next commit is due, or infinity if nothing is uncommitted."""
        return self._scheduler.deadline - self._clock()

    def receive(self, incoming: IncomingMessage[ToHistory]) -> None:
        """Handle the message `incoming` from ingest."""
        try:
            match message := incoming.message:
                case Segment():
                    self._handle_segment(message, incoming.frames)
                case RunCheckRequest():
                    self._handle_check_request(message)
                case IngestHeartbeat():
                    self._handle_heartbeat(message, incoming.peer)
                case ResumeRequest():
                    self._handle_resume_request(message, incoming.peer)
                case _:
                    self.ingest_disconnected = True
        except OSError as error:
            self._handle_write_failure(error)

    def run_due_tasks(self) -> None:
        """Commit if a commit is due, start the checks that can run, and respond for the completed ones."""
        try:
            if self.get_seconds_to_commit() <= 0:
                self._commit_segments()
        except OSError as error:
            self._handle_write_failure(error)
        self._respond_to_completed_checks()

    def close(self) -> None:
        """Commit what was applied, and close every open recording as interrupted."""
        try:
            self.writer_pool.interrupt_recordings(self._publish_commit)
        except OSError as error:
            cause = error.strerror or error
            log.error("could not write the end of the recordings to %s: %s", self._path, cause)
        self.writer_pool.discard_uncommitted()

    def _handle_resume_request(self, request: ResumeRequest, peer: bytes | None) -> None:
        if request.epoch != self._epoch:
            # This also ends all use of the previous ingest's shared memory, which the new one overwrites.
            try:
                self.writer_pool.interrupt_recordings(self._publish_commit)
            except OSError as error:
                self._orphan_retry_time = 0.0
                self._handle_write_failure(error)
            self._epoch, self._applied_sequence, self._stored_sequence = request.epoch, 0, 0
            self._scheduler.cancel()
            self._check_runner.discard_requests()
            self._check_responses = {}
        self._peer, self.ingest_disconnected = peer, False
        if not self._applied_sequence:
            recordings = load_resumable_recordings(self._path, set(request.pids))
            self._send_to_ingest(ResumeResponse(recordings), peer)

    def _handle_heartbeat(self, heartbeat: IngestHeartbeat, peer: bytes | None) -> None:
        if self._epoch is None:
            self._epoch, self.ingest_disconnected = heartbeat.epoch, False
            self._applied_sequence = self._stored_sequence = heartbeat.acknowledged
        if heartbeat.epoch != self._epoch:
            return
        self._peer = peer
        self._send_ack()
        responses, pending = self._check_responses, heartbeat.pending_checks
        self._check_responses = {check.id: responses[check.id] for check in pending if check.id in responses}
        for request in pending:
            self._handle_check_request(request)
        if self._clock() >= self._retry_time:
            if self._applied_sequence < heartbeat.sent:
                self._send_to_ingest(ResendRequest(heartbeat.attempt), peer)
            if self._write_failure is not None and self._stored_sequence >= heartbeat.sent:
                self.writer_pool.check_writable()  # no segment is outstanding, so no commit would test it
                self.writer_pool.open_writers(heartbeat.live)
                self._clear_write_failure()
                self._send_ack()
            self.writer_pool.open_writers(heartbeat.live)
            if self._write_failure is None and self._clock() >= self._orphan_retry_time:
                self._close_orphans()

    def _close_orphans(self) -> None:
        """Close the recordings that a failed write left open. A further failure stalls no client."""
        try:
            self.writer_pool.interrupt_orphans(self._publish_commit)
            self._orphan_retry_time = math.inf
        except OSError:
            self._orphan_retry_time = self._clock() + _ORPHAN_RETRY_SECONDS

    def _handle_segment(self, segment: Segment, frames: list[memoryview]) -> None:
        # After a gap, all later segments are dropped, and the next heartbeat causes a resend request.
        if segment.epoch != self._epoch or segment.sequence != self._applied_sequence + 1:
            return
        if self._kernel_loader is None:
            self._kernel_loader = threading.Thread(target=health.load_kernels, name="warm-up", daemon=True)
            self._kernel_loader.start()
        remaining_frames = iter(frames)
        for buffer in segment.buffers:
            batch = segment.events[buffer.event_index]
            assert isinstance(batch, EntryBatch)
            batch.entries[buffer.entry_index].data = (
                next(remaining_frames)
                if buffer.offset is None
                else self._arena.get_view(buffer.offset, buffer.size)
            )
        self.writer_pool.apply_segment(segment)
        self._applied_sequence = segment.sequence
        self._scheduler.record_arrival(self._clock())
        buffered_bytes = self.writer_pool.buffered_bytes
        uncommitted_count = self._applied_sequence - self._stored_sequence
        if segment.urgent or buffered_bytes >= _COMMIT_BYTES or uncommitted_count >= _COMMIT_SEGMENTS:
            self._commit_segments()
        elif self._disk_monitor.get_warning(buffered_bytes) != self._sent_disk_warning:
            self._send_ack()

    def _handle_check_request(self, request: RunCheckRequest) -> None:
        if request.epoch != self._epoch:
            return
        if request.id in self._check_responses:
            self._send_to_ingest(self._check_responses[request.id], self._peer)
        elif request.recording in self.writer_pool.write_errors:  # the run is not stored, as the ack reports
            self._send_to_ingest(RunCheckResponse(request.id, ()), self._peer)
        else:
            self._check_runner.submit_request(request)

    def _respond_to_completed_checks(self) -> None:
        """Send the response of each completed check, after committing the notices of those that failed."""
        for outcome in self._check_runner.poll_checks(self._stored_sequence, self._clock()):
            request = outcome.request
            try:
                if outcome.notices:
                    self.writer_pool.add_notices(request.recording, outcome.notices)
                    self._commit_segments()
            except OSError as error:
                self._handle_write_failure(error)
                continue  # ingest's next heartbeat repeats the request
            response = self._check_responses[request.id] = RunCheckResponse(request.id, outcome.triggered)
            self._send_to_ingest(response, self._peer)
        self._check_runner.retain_snapshots(self.writer_pool.open_recordings)

    def _commit_segments(self) -> None:
        start_time = self._clock()
        commits = self.writer_pool.commit()
        self._scheduler.record_commit(self._clock() - start_time)
        if self._applied_sequence > self._stored_sequence:
            self._clear_write_failure()
        self._stored_sequence = self._applied_sequence
        self._send_ack()
        for commit in commits:
            self._publish_commit(commit)

    def _handle_write_failure(self, error: OSError) -> None:
        """Roll back to the last commit, and report `error` to ingest, which resends what was discarded."""
        self.writer_pool.discard_uncommitted()
        self._applied_sequence = self._stored_sequence
        self._scheduler.cancel()
        self._retry_time = self._clock() + _RETRY_SECONDS
        failure = _describe_write_failure(self._path, error)
        if self._write_failure is None:
            log.warning("%s", failure)
        self._write_failure = failure
        self._send_ack()

    def _clear_write_failure(self) -> None:
        if self._write_failure is not None:
            log.warning("The store %s can be written again.", self._path)
        self._write_failure = None

    def _send_ack(self) -> None:
        pool = self.writer_pool
        warning = self._write_failure or self._disk_monitor.get_warning(pool.buffered_bytes)
        self._sent_disk_warning = warning
        if self._peer is not None:
            ack = CommitAck(
                self._stored_sequence, warning, self._write_failure is not None, pool.write_errors
            )
            self._send_to_ingest(ack, self._peer)


def _describe_write_failure(path: str, error: OSError) -> str:
    """Return the warning that users see while `error` prevents writes to the store at `path`."""
    cause, advice = error.strerror or str(error), "Recording resumes when the store can be written again."
    if not os.path.isdir(path):
        cause, advice = "the store was moved or deleted", "Restore it at that path, or restart the broker."
    elif error.errno in (errno.ENOSPC, errno.EDQUOT):
        advice = "Recording resumes when there is space: `tfdbg-broker rm` frees some."
    return (
        f"Writing to {path} failed ({cause}). {advice} Until then, programs that record values or have "
        "breakpoints wait, and others continue unrecorded after at most 30 s."
    )
