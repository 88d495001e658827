"""Owns the writers of the open recordings."""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Container, Iterator

from tfdbg_broker.errors import UserError
from tfdbg_broker.proto.bus import Segment
from tfdbg_broker.proto.control import Committed
from tfdbg_broker.proto.events import Notice, Position, RecordingClosed, RecordingOpened
from tfdbg_broker.store import Store, open_store
from tfdbg_broker.store.errors import InvalidEvent, StoreAccessError
from tfdbg_broker.store.format import schema
from tfdbg_broker.store.writer.recording_writer import RecordingWriter
from tfdbg_broker.store.writer.store_setup import find_unclosed_recordings

log = logging.getLogger(__name__)


class WriterPool:
    """One `RecordingWriter` for each open recording of the store at `path`.

    After an OSError from any method, call `discard_uncommitted` and apply the uncommitted segments again. Any
    other error concerns one recording, which is then listed in `write_errors` while the others continue.
    """

    def __init__(self, path: str, disk_budget: int | None) -> None:
        self._path = path
        self._disk_budget = disk_budget
        self._writers: dict[str, RecordingWriter] = {}
        self._uncommitted: dict[str, Position] = {}
        self._closing: set[str] = set()
        self.write_errors: dict[str, str] = {}  # by recording, why nothing can be appended to it

    @property
    def buffered_bytes(self) -> int:
        """The size of the data that is applied and not committed."""
        return sum(self._writers[recording].buffered_bytes for recording in self._uncommitted)

    @property
    def open_recordings(self) -> Container[str]:
        """The ids of the recordings that have a writer."""
        return self._writers

    def check_writable(self) -> None:
        """Raise an OSError unless a file can be written in the store."""
        self._open_store()
        with tempfile.TemporaryFile(dir=os.path.join(self._path, schema.RECORDINGS), buffering=0) as file:
            file.write(b"\0")

    def open_writers(self, recordings: list[str]) -> None:
        """Open a writer for each of `recordings` that has none.

        Readers identify a live recording by its writer's lock, so a restarted history acquires the locks
        again.
        """
        for recording in recordings:
            self._get_writer(recording)

    def apply_segment(self, segment: Segment) -> None:
        """Apply the events of `segment` to its recording, unless that has them already."""
        writer = self._get_writer(segment.recording)
        if writer is None:
            return
        position = self._uncommitted.get(segment.recording) or writer.position
        if position.epoch == segment.epoch and position.sequence >= segment.sequence:
            if (
                writer.closed is not None
            ):  # a failure may have occurred between the last commit and finalization
                self._uncommitted[segment.recording] = position
                self._closing.add(segment.recording)
            return
        self._uncommitted[segment.recording] = Position(
            segment.epoch, segment.sequence, max(segment.batch, position.batch)
        )
        with self._disable_on_error(segment.recording):
            if writer.is_new and not (segment.events and isinstance(segment.events[0], RecordingOpened)):
                # Appending would create empty runs in place of those before this segment.
                raise UserError(f"recording {segment.recording} is no longer in the store {self._path}")
            if segment.first_row not in (None, writer.row_count):
                # A stop names its entry by row, so appending would show another entry's value at each stop.
                raise UserError(
                    f"recording {segment.recording} has row_count={writer.row_count}, but its next entry "
                    f"was assigned first_row={segment.first_row}"
                )
            for event in segment.events:
                try:
                    writer.apply(event)
                except InvalidEvent as error:
                    writer.apply(Notice("skipped", f"Invalid input was skipped. Most recent error: {error}"))
                if isinstance(event, RecordingClosed):
                    self._closing.add(segment.recording)
                elif isinstance(event, RecordingOpened):
                    self._closing.discard(segment.recording)

    def add_notices(self, recording: str, notices: list[Notice]) -> None:
        """Append `notices` to `recording`, for the next commit. A closed recording stays closed."""
        if (writer := self._get_writer(recording)) is not None:
            with self._disable_on_error(recording):
                for notice in notices:
                    writer.apply(notice)
                self._uncommitted.setdefault(recording, writer.position)
                if writer.closed is not None:
                    self._closing.add(recording)

    def commit(self) -> list[Committed]:
        """Commit each changed recording, close those that have ended, and return their new sizes."""
        commits = []
        for recording, position in list(self._uncommitted.items()):
            with self._disable_on_error(recording):
                writer = self._writers[recording]
                writer.commit(position)
                del self._uncommitted[recording]
                commits.append(Committed(recording, writer.row_count, writer.run_count))
                if recording in self._closing:
                    self._close_writer(recording)
        return commits

    def interrupt_recordings(self, publish_commit: Callable[[Committed], object]) -> None:
        """Close every recording that ingest left open, and pass each commit to `publish_commit`."""
        for commit in self.commit():
            publish_commit(commit)
        for recording, writer in list(self._writers.items()):
            with self._disable_on_error(recording):
                if not writer.is_new:
                    publish_commit(_commit_interruption(writer))
                self._close_writer(recording)
        self.interrupt_orphans(publish_commit)

    def interrupt_orphans(self, publish_commit: Callable[[Committed], object]) -> None:
        """Close each open recording that has no writer, and pass each commit to `publish_commit`.

        Plain Zarr can then read all of it. An OSError is raised only after all have been tried.
        """
        try:
            orphans = find_unclosed_recordings(self._path)
        except UserError as error:
            raise OSError(str(error)) from None
        first_error: OSError | None = None
        for recording in orphans:
            try:
                # Another writer's lock means that an import is writing it.
                with contextlib.suppress(UserError), RecordingWriter(self._path, recording) as writer:
                    publish_commit(_commit_interruption(writer))
            except OSError as error:
                first_error = first_error or error
        if first_error is not None:
            raise first_error

    def discard_uncommitted(self) -> None:
        """Close all writers without committing."""
        for recording in list(self._writers):
            with contextlib.suppress(OSError):
                self._close_writer(recording)

    def _open_store(self) -> Store:
        """Reopen the store, since its path may have a new target. Raise an OSError if it is missing."""
        try:
            return open_store(self._path)
        except UserError as error:
            raise OSError(str(error)) from None

    def _get_writer(self, recording: str) -> RecordingWriter | None:
        """Return the writer of `recording`, opening it if necessary, or None after a write error."""
        if recording not in self._writers and recording not in self.write_errors:
            with self._disable_on_error(recording):
                self._open_store()
                self._writers[recording] = RecordingWriter(self._path, recording, self._disk_budget)
        return self._writers.get(recording)

    def _close_writer(self, recording: str) -> None:
        self._uncommitted.pop(recording, None)
        self._closing.discard(recording)
        if writer := self._writers.pop(recording, None):
            writer.close()

    @contextlib.contextmanager
    def _disable_on_error(self, recording: str) -> Iterator[None]:
        """Stop writing `recording` after an error that would recur with every resend, and raise any other."""
        try:
            yield
        except OSError:
            raise
        except (StoreAccessError, MemoryError) as error:
            raise OSError(str(error) or "out of memory") from None
        except Exception as error:
            self._open_store()  # in a store that was moved, every recording looks deleted or damaged
            if not isinstance(error, UserError):
                log.exception("could not write recording %s", recording)
            cause = str(error) if isinstance(error, UserError) else repr(error)
            self.write_errors[recording] = (
                f"A program's data is not stored until you restart the program: {cause}."
            )
            self._close_writer(recording)


def _commit_interruption(writer: RecordingWriter) -> Committed:
    """Close and finalize the recording of `writer`. One that was closed already keeps its outcome."""
    writer.apply(writer.closed or RecordingClosed("interrupted", time.time()))
    writer.commit(writer.position)
    return Committed(writer.id, writer.row_count, writer.run_count)
