"""The state that all snapshots of one recording share: its chunk reader, and everything decoded so far."""

import threading
from collections.abc import Callable
from typing import Literal, NamedTuple

from tfdbg_broker.graph import Graph
from tfdbg_broker.proto.events import GraphPart, Outcome, ProgramException, SourceFile, Stacks
from tfdbg_broker.store.format import schema, zarr_metadata
from tfdbg_broker.store.format.schema import Manifest
from tfdbg_broker.store.io.chunk_reader import ChunkReader
from tfdbg_broker.store.io.local_storage import StorageBackend, read_metadata
from tfdbg_broker.store.reader.catalog import Catalog, RecordLog
from tfdbg_broker.store.reader.tables import Column
from tfdbg_broker.store.reader.watch_index import WatchCounts, WatchRows

RecordingStatus = Outcome | Literal["live"]

_MAX_UNVERIFIED_ROWS = 1 << 26


class CommitState(NamedTuple):
    """One commit of a recording, and the recording's status when that commit was read."""

    manifest: Manifest
    status: RecordingStatus
    may_be_live: bool  # the recording is not closed, and its lock cannot be tested


class RecordingCache:
    """Reads the logs and tables of one recording incrementally, for any number of snapshots."""

    def __init__(self, backend: StorageBackend, recording_id: str) -> None:
        self.chunks = ChunkReader(backend, recording_id)
        self.watch_rows = WatchRows()
        self.watch_counts = WatchCounts()
        self._lock = threading.Lock()
        self._commit: CommitState | None = None
        self._metadata = b""  # the encoded manifest of `_commit`
        self._catalog = Catalog(self.chunks)
        self._graphs: RecordLog[schema.GraphRecord] = RecordLog(self.chunks, "graphs", schema.GraphRecord)
        self._sources: RecordLog[SourceFile] = RecordLog(self.chunks, "sources", SourceFile)
        self._exceptions: RecordLog[ProgramException] = RecordLog(
            self.chunks, "exceptions", ProgramException, strict=False
        )
        self._graph = (0, Graph())  # the length of the graph log, and the graph built from it
        self._columns: dict[str, dict[str, Column]] = {}

    def load_latest_commit(self) -> CommitState | None:
        """Return the latest commit, or None if the recording was deleted or has no commit yet.

        The result is the same object for as long as the manifest and the status are unchanged.
        """
        chunks, backend = self.chunks, self.chunks.backend
        with self._lock:
            # A writer commits before it unlocks, so this order never mistakes a normal end for a crash.
            was_locked = backend.is_locked(chunks.directory)
            metadata = read_metadata(backend, schema.get_manifest_key(chunks.recording_id))
            if metadata is None:
                if backend.list_directories(chunks.directory) and not backend.is_locked(chunks.directory):
                    raise chunks.build_damage_error(f"its {schema.METADATA} is missing")
                return None
            previous = self._commit
            if previous is not None and metadata == self._metadata:
                manifest = previous.manifest
            else:
                manifest = zarr_metadata.parse_manifest(metadata, f"recording {chunks.recording_id}")
                chunks.invalidate_cache(manifest.compacted)
                self._verify_lengths(manifest)
            status: RecordingStatus = manifest.closed.outcome if manifest.closed else "interrupted"
            if not manifest.sealed and (was_locked or backend.is_locked(chunks.directory)):
                status = "live"
            elif manifest.closed is None and manifest.opened.client != "import" and backend.is_locked(""):
                status = "live"  # its broker is restarting the writer
            if previous is None or previous.manifest is not manifest or previous.status != status:
                may_be_live = was_locked is None and manifest.closed is None and status != "live"
                self._commit, self._metadata = CommitState(manifest, status, may_be_live), metadata
            return self._commit

    def load_catalog(self, manifest: Manifest) -> Catalog:
        """Return the shared catalog, read at least as far as `manifest` covers."""
        catalog = self._catalog.advance_to(manifest.get_length("catalog"))
        if len(catalog.watches) < manifest.watches:
            raise self.chunks.build_damage_error(
                f"its catalog has {len(catalog.watches):,} watches; expected {manifest.watches:,}"
            )
        return catalog

    def load_graph_records(self, manifest: Manifest) -> list[schema.GraphRecord]:
        """Return the records of the graph log that `manifest` covers."""
        return self._graphs.read_records(manifest.get_length("graphs"))

    def load_graph(self, manifest: Manifest) -> Graph:
        """Return the merged graph as of `manifest`. Only the newest graph is cached."""
        cached_length, graph = self._graph
        length = manifest.get_length("graphs")
        if cached_length != length:
            records = self.load_graph_records(manifest)
            parts = [record for record in records if isinstance(record, GraphPart)]
            graph = Graph(parts, [record for record in records if isinstance(record, Stacks)])
            if cached_length < length:
                self._graph = (length, graph)
        return graph

    def load_source_files(self, manifest: Manifest) -> dict[str, SourceFile]:
        """Return the last version of each source file as of `manifest`, by path."""
        return {file.path: file for file in self._sources.read_records(manifest.get_length("sources"))}

    def load_exceptions(self, manifest: Manifest) -> list[ProgramException]:
        """Return the exceptions that `manifest` covers, in order."""
        return self._exceptions.read_records(manifest.get_length("exceptions"))

    def get_columns(self, table: str, manifest: Manifest) -> dict[str, Column]:
        """Return the shared columns of `table` by name. `manifest` supplies their chunk size."""
        if table not in self._columns:
            self._columns[table] = {
                name: Column(
                    self.chunks,
                    schema.build_column_spec(table, name, manifest.table_chunk_rows),
                    self._get_id_limit_function(name),
                )
                for name in schema.TABLES[table]
            }
        return self._columns[table]

    def _verify_lengths(self, manifest: Manifest) -> None:
        """Read the last row of each very long table in `manifest`, to verify its length.

        Readers allocate arrays of these lengths.
        """
        for table in schema.TABLES:
            if (length := manifest.get_length(table)) > _MAX_UNVERIFIED_ROWS:
                next(iter(self.get_columns(table, manifest).values())).read_view(length - 1, length)

    def _get_id_limit_function(self, column: str) -> Callable[[], int] | None:
        """Return a function that counts the objects that `column` refers to, or None if it holds no ids."""

        def get_manifest() -> Manifest:
            assert self._commit is not None
            return self._commit.manifest

        return {
            "run": lambda: get_manifest().get_length("runs"),
            "watch": lambda: len(self.load_catalog(get_manifest()).watches),
            "form": lambda: len(self.load_catalog(get_manifest()).forms),
            "kind": lambda: len(self.load_catalog(get_manifest()).kinds),
            "series": lambda: len(self.load_catalog(get_manifest()).series),
        }.get(column)
