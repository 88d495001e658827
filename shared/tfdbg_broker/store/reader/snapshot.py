"""Row-level access to one commit of a recording, on which timelines, queries and the writer are built."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.errors import UserError
from tfdbg_broker.graph import Graph
from tfdbg_broker.proto.events import GraphPart, Notice, ProgramException, Stacks
from tfdbg_broker.store.errors import BadIndex, DamagedStore
from tfdbg_broker.store.format.schema import Form, Watch
from tfdbg_broker.store.io.chunk_reader import find_equal_ranges
from tfdbg_broker.store.io.local_storage import StorageBackend
from tfdbg_broker.store.reader.catalog import Catalog
from tfdbg_broker.store.reader.entry_reader import EntryInfo, EntryReader
from tfdbg_broker.store.reader.indexing import normalize_key
from tfdbg_broker.store.reader.recording_cache import CommitState, RecordingCache
from tfdbg_broker.store.reader.runs import RunInfo, Runs
from tfdbg_broker.store.reader.tables import EntryIndex, Rows, Table

_LOCK_UNSUPPORTED_NOTICE = Notice(
    "lock-unsupported",
    "The writer's lock cannot be tested here (no flock support, or no permission), so this recording may "
    "still be live.",
)


class Series(NamedTuple):
    """The scalars that a probe reported under one name, with the run of each."""

    scope: str
    name: str
    runs: Array
    values: Array


class RecordingSnapshot:
    """An immutable view of a recording as of `commit`. `Recording` adds lookup by tensor name."""

    def __init__(self, cache: RecordingCache, commit: CommitState) -> None:
        manifest = commit.manifest
        self.cache = cache
        self.commit = commit
        self.manifest = manifest
        self.id = cache.chunks.recording_id
        self.status = commit.status
        self.opened = manifest.opened
        self.rank = manifest.opened.rank
        self.ended = manifest.closed.time if manifest.closed else None
        self.version = manifest.version
        self.graph_version = manifest.get_length("graphs")
        self.rows = manifest.get_length("index")
        self.run_count = manifest.get_length("runs")
        self.watch_count = manifest.watches
        self.value_bytes = manifest.value_bytes
        self.evicted = manifest.evicted
        self.compacted = manifest.compacted
        self.index = EntryIndex(cache.get_columns("index", manifest), self.rows, manifest.evicted)

    def has_writer(self) -> bool:
        """Return whether a process holds the recording's writer lock now."""
        return bool(self.cache.chunks.backend.is_locked(self.cache.chunks.directory))

    @property
    def catalog(self) -> Catalog:
        """The catalog that all snapshots share, which may be newer than this one."""
        return self.cache.load_catalog(self.manifest)

    @cached_property
    def watches(self) -> list[Watch]:
        """The watches, by id."""
        return self.catalog.watches[: self.watch_count]

    @cached_property
    def tensors(self) -> list[str]:
        """The tensor names, in the order of their first entries."""
        return list(dict.fromkeys([watch.tensor for watch in self.watches]))

    @cached_property
    def forms(self) -> list[Form]:
        """The distinct pairs of dtype and shape, which the index's `form` column refers to."""
        return self.catalog.get_forms(self.manifest.get_length("catalog"))

    @property
    def notices(self) -> list[Notice]:
        """One notice for each code, with its total count and latest text."""
        notices = self.catalog.get_notices(self.manifest.get_length("catalog"))
        return [replace(notice) for notice in notices + [_LOCK_UNSUPPORTED_NOTICE] * self.commit.may_be_live]

    @property
    def exceptions(self) -> list[ProgramException]:
        """The exceptions that ended a run or the program, in order, including those that it caught."""
        return self.cache.load_exceptions(self.manifest)

    @property
    def exception(self) -> ProgramException | None:
        """The exception that ended the recording. None unless `status` is `failed`."""
        exceptions = self.exceptions if self.status == "failed" else []
        return exceptions[-1] if exceptions else None

    @cached_property
    def graph(self) -> Graph:
        """The graph merged from `graph_parts` and `stacks`."""
        return self.cache.load_graph(self.manifest)

    @property
    def graph_parts(self) -> list[GraphPart]:
        """The graph updates, in the order in which the client sent them."""
        records = self.cache.load_graph_records(self.manifest)
        return [record for record in records if isinstance(record, GraphPart)]

    @property
    def stacks(self) -> list[Stacks]:
        """The call stack updates, in the order in which the client sent them."""
        records = self.cache.load_graph_records(self.manifest)
        return [record for record in records if isinstance(record, Stacks)]

    @cached_property
    def sources(self) -> dict[str, list[str]]:
        """The lines of each source file, by its path on the client."""
        return {path: file.lines for path, file in self.cache.load_source_files(self.manifest).items()}

    @cached_property
    def modified_sources(self) -> frozenset[str]:
        """The paths in `sources` that were edited after their import, so their text may not be what ran."""
        files = self.cache.load_source_files(self.manifest)
        return frozenset(path for path, file in files.items() if file.modified)

    @cached_property
    def reports(self) -> dict[str, Series]:
        """The reported series by `name`, or by `scope/name` if reported inside a scope."""
        table, reports = self._get_table("reports"), {}
        order = np.argsort(table["series"], kind="stable")
        for start, stop in find_equal_ranges(table["series"][order]):
            rows = order[start:stop]
            series = self.catalog.series[table["series"][rows[0]]]
            key = f"{series.scope}/{series.name}" if series.scope else series.name
            key += " (2)" * (key in reports)  # "a/b" at the top level collides with "b" in scope "a"
            reports[key] = Series(series.scope, series.name, table["run"][rows], table["value"][rows])
        return reports

    @cached_property
    def runs(self) -> Runs:
        """The runs, as a sequence of `RunInfo` and as columns."""
        kinds = self.catalog.get_kinds(self.manifest.get_length("catalog"))
        return Runs(self._get_table("runs"), self._get_table("run_updates"), kinds)

    def run(self, run: int) -> RunInfo:
        """Return the description of `run`, which counts from the end if negative."""
        return self.runs[run]

    def get_run_rows(self, run: int) -> Array:
        """Return the rows of `run` in execution order, including any that arrived during later runs."""
        run = self.runs.normalize_index(run)
        start, stop = [*self._get_table("runs").read("first_row", run, run + 2).tolist(), self.rows][:2]
        return np.flatnonzero(self.index.read("run", start, stop + self.manifest.lag) == run) + int(start)

    def get_watches(self, tensor: str) -> list[Watch]:
        """Return the watches whose tensor name is exactly `tensor`."""
        return [watch for watch in self.catalog.by_tensor.get(tensor, ()) if watch.id < self.watch_count]

    def entry(self, row: int) -> EntryInfo:
        """Return the description of the entry in `row`."""
        return self.entries([row])[0]

    def entries(self, rows: Rows) -> list[EntryInfo]:
        """Return the description of the entry in each of `rows`."""
        return self.read_entries(rows, EntryReader.describe_entries)

    def value(self, row: int, key: Any = ()) -> Array:
        """Return `value[key]` for the entry in `row`, reading only the bytes that `key` needs."""
        return self.values([row], key)[0, ...]

    def values(self, rows: Rows, key: Any = ()) -> Array:
        """Return `value[key]` for each of `rows`, stacked along a new first axis."""
        if not len(rows):
            raise BadIndex("rows is empty, so there are no values to stack")
        return self.read_entries(rows, lambda reader: reader.read(normalize_key(key)))

    def view(self, row: int) -> Array:
        """Return the value in `row` without a copy. Do not keep it: it may be a read-only file mapping."""
        return self.read_entries([row], EntryReader.read_view)

    def read_entries[Result](
        self, rows: Rows, read: Callable[[EntryReader], Result], positions: Array | None = None
    ) -> Result:
        """Call `read` with a reader of `rows`, and retry on a newer commit if a chunk is missing.

        `positions` are the indices of `rows` in one timeline, by which error messages then name them.
        """
        reader = EntryReader(
            self.cache.chunks, self.catalog, self.index, self.evicted, np.asarray(rows, np.int64), positions
        )
        try:
            return read(reader)
        except DamagedStore:
            # A later commit may have evicted or moved the chunk, which is not damage.
            commit = self.cache.load_latest_commit()
            if commit is None:
                raise self._build_deletion_error() from None
            if commit.manifest.version <= self.version:
                raise
        return RecordingSnapshot(self.cache, commit).read_entries(rows, read, positions)

    def count_entries_by_watch(self, stop: int | None = None) -> tuple[Array, Array]:
        """Return each watch's entry count, and its last row or -1, over the rows before `stop`."""
        stop = self.rows if stop is None else max(0, min(stop, self.rows))
        return self.cache.watch_counts.count_before(self.index, stop, self.watch_count)

    def _build_deletion_error(self) -> UserError:
        return UserError(f"recording {self.id} has been deleted")

    def _get_table(self, name: str) -> Table:
        return Table(self.cache.get_columns(name, self.manifest), self.manifest.get_length(name))


def load_snapshot(backend: StorageBackend, recording_id: str) -> RecordingSnapshot | None:
    """Load the latest commit of `recording_id` from `backend`, sharing no cache with other snapshots.

    Return None if the recording was deleted or has no commit yet.
    """
    cache = RecordingCache(backend, recording_id)
    commit = cache.load_latest_commit()
    return None if commit is None else RecordingSnapshot(cache, commit)
