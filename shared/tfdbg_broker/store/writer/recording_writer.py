"""Writes and commits one recording. Each recording has a single writer, and readers need no lock."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from tfdbg_broker.errors import UserError
from tfdbg_broker.proto.events import Event, Position, RecordingClosed, RecordingOpened
from tfdbg_broker.store.errors import DamagedStore, InvalidEvent
from tfdbg_broker.store.format import schema
from tfdbg_broker.store.format.schema import Manifest
from tfdbg_broker.store.format.versions import FORMAT_VERSION
from tfdbg_broker.store.format.zarr_metadata import encode_group_metadata
from tfdbg_broker.store.io import locks
from tfdbg_broker.store.io.file_writer import FileWriter, replace_file
from tfdbg_broker.store.io.local_storage import LocalStorage
from tfdbg_broker.store.reader.snapshot import load_snapshot
from tfdbg_broker.store.reader.store import Location
from tfdbg_broker.store.writer import eviction, git_ignore
from tfdbg_broker.store.writer.transaction import Transaction


def write_manifest(files: FileWriter, manifest: Manifest) -> None:
    """Atomically replace the manifest of the recording that `files` writes, which commits `manifest`."""
    replace_file(files.get_path(schema.METADATA), encode_group_metadata(manifest))


class RecordingWriter:
    """Creates the recording `recording_id` in the store at `path`, or resumes it from its last commit.

    `disk_budget` limits its size in bytes. The writer remains usable after an `InvalidEvent`. After any
    other error the last commit is intact: close the writer, open another, and apply the events that follow
    its `position`.
    """

    def __init__(self, path: Location, recording_id: str, disk_budget: int | None = None) -> None:
        if not schema.RECORDING_ID.fullmatch(recording_id):
            raise UserError(f"{recording_id[:100]!r} is not a valid recording id")
        self.id = recording_id
        self._backend = LocalStorage(os.fspath(path))
        self._disk_budget = disk_budget
        self._transaction: Transaction | None = None
        self._failure: OSError | UserError | None = None
        key = f"{schema.RECORDINGS}/{recording_id}"
        Path(self._backend.get_path(key)).mkdir(0o700, exist_ok=True)
        self._files = FileWriter(self._backend.get_path(f"{key}/").rstrip("/"))
        with ExitStack() as stack:
            root = Path(self._files.directory).parent.parent
            stack.enter_context(
                locks.acquire_lock(root, recording_id, f"recording {recording_id} is being written")
            )
            self._manifest = manifest = self._load_or_create_manifest()
            if not manifest.version:
                git_ignore.ignore_recording(root, recording_id)
            self._opened, self._closed, self._format = manifest.opened, manifest.closed, manifest.format
            if manifest.version and not manifest.sealed:
                self._begin_transaction()  # so that damage is detected now
            self._lock = stack.pop_all()

    @property
    def position(self) -> Position:
        """The position of the last commit."""
        return self._manifest.position

    @property
    def closed(self) -> RecordingClosed | None:
        """The event that closed the recording, committed or not. None while it is open."""
        return self._closed

    @property
    def is_new(self) -> bool:
        """Whether the recording has no manifest yet."""
        return not self._manifest.version

    @property
    def row_count(self) -> int:
        """The number of index rows, including uncommitted ones."""
        transaction = self._transaction
        return self._manifest.get_length("index") if transaction is None else transaction.row_count

    @property
    def run_count(self) -> int:
        """The number of runs, including uncommitted ones."""
        transaction = self._transaction
        return self._manifest.get_length("runs") if transaction is None else len(transaction.first_rows)

    @property
    def buffered_bytes(self) -> int:
        """An estimate of the memory that the uncommitted entries occupy."""
        return 0 if self._transaction is None else self._transaction.buffered_bytes

    def apply(self, event: Event) -> None:
        """Add `event` to the next commit. Its entries' data must not change until `commit` or `close`."""
        with self._latch_failure():
            # Closing adds nothing that format 1 lacks, so `compact` keeps a recording's format.
            if not isinstance(event, RecordingClosed) or event.outcome == "failed":
                self._format = FORMAT_VERSION
            if isinstance(event, RecordingOpened):
                self._opened, self._closed = event, None
            elif isinstance(event, RecordingClosed):
                self._closed = event
            (self._transaction or self._begin_transaction()).apply_event(event)

    def commit(self, position: Position) -> None:
        """Publish all applied events atomically with `position`, then finalize the recording if closed."""
        with self._latch_failure():
            transaction, publish = self._transaction, self._publish_manifest
            if transaction is None and not self._manifest.sealed:
                transaction = self._begin_transaction()
            manifest = self._manifest if transaction is None else transaction.flush(self._manifest, publish)
            publish(replace(manifest, opened=self._opened, closed=self._closed, position=position))
            if transaction is not None:
                transaction.compress_committed_tables()
                if self._closed is not None:
                    publish(transaction.finalize(self._manifest, publish))
                    self._transaction = None

    def close(self) -> None:
        """Discard the uncommitted events and release the recording's lock."""
        self._failure = UserError(f"the writer of recording {self.id} is closed")
        self._files.cancel_writes()
        self._transaction = None
        self._lock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load_or_create_manifest(self) -> Manifest:
        snapshot, budget = load_snapshot(self._backend, self.id), self._disk_budget
        if snapshot is None:
            if self._backend.list_directories(f"{schema.RECORDINGS}/{self.id}"):
                raise UserError(f"recording {self.id} is damaged: its {schema.METADATA} is missing")
            chunk_rows = (
                schema.TABLE_CHUNK_ROWS if budget is None else eviction.choose_table_chunk_rows(budget)
            )
            return Manifest(
                RecordingOpened("", "", time.time()), chunk_rows, packed_tables=budget is not None
            )
        if snapshot.manifest.compacting:
            raise UserError(f"recording {self.id} has been compacted, so nothing can be added to it")
        return snapshot.manifest

    def _begin_transaction(self) -> Transaction:
        if self._manifest.sealed or not self._manifest.version:
            self._publish_manifest(replace(self._manifest, opened=self._opened, sealed=False))
        snapshot = load_snapshot(self._backend, self.id)
        if snapshot is None:
            raise UserError(f"recording {self.id} has been deleted")
        try:
            self._transaction = Transaction(snapshot, self._files, self._disk_budget)
        except DamagedStore:
            # Nothing can be appended, so the recording must not appear live.
            closed = self._manifest.closed or RecordingClosed("interrupted", time.time())
            self._publish_manifest(replace(self._manifest, closed=closed))
            raise
        return self._transaction

    def _publish_manifest(self, manifest: Manifest) -> None:
        manifest = replace(manifest, format=self._format, version=self._manifest.version + 1)
        write_manifest(self._files, manifest)
        self._manifest = manifest

    @contextmanager
    def _latch_failure(self) -> Iterator[None]:
        """Make a failure permanent, because a later commit could cover bytes that were never written."""
        if self._failure is not None:
            raise self._failure
        try:
            yield
        except InvalidEvent:
            raise
        except BaseException as error:
            cause = f"the writer of recording {self.id} failed ({error!r}), and must be opened again"
            self._failure = (
                OSError(error.errno, error.strerror) if isinstance(error, OSError) else UserError(cause)
            )
            raise
