"""Converts events to rows, records and values, which become visible when the manifest is replaced."""

import math
import time
from array import array
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from tfdbg_broker.common import tensors
from tfdbg_broker.errors import UserError
from tfdbg_broker.health import FIELDS
from tfdbg_broker.health.conditions import NONFINITE
from tfdbg_broker.proto import events
from tfdbg_broker.proto.events import Entry, Notice, RunKind
from tfdbg_broker.store.errors import InvalidEvent
from tfdbg_broker.store.format import schema
from tfdbg_broker.store.format.exception_log import encode_exception
from tfdbg_broker.store.format.schema import FLAT, NOT_KEPT, OVER_BUDGET, Form, Manifest, Watch
from tfdbg_broker.store.io.file_writer import FileWriter
from tfdbg_broker.store.reader import queries
from tfdbg_broker.store.reader.snapshot import RecordingSnapshot
from tfdbg_broker.store.writer.appender import Appender
from tfdbg_broker.store.writer.eviction import EvictionPolicy
from tfdbg_broker.store.writer.health_buffer import HealthBuffer
from tfdbg_broker.store.writer.table_writer import TableWriter
from tfdbg_broker.store.writer.value_writer import DEDICATED_CHUNK_BYTES, ValueWriter, WatchStorage
from tfdbg_broker.store.writer.zarr_layout import ZarrLayoutWriter

_ROW_FIELDS = ("watch", "run", "form", "initialized", "inferred", "storage", "offset", "size")
_ENTRY_OVERHEAD_BYTES = 400  # the memory that an uncommitted entry occupies, without its value
_MAX_SKIPPED_RUNS = 1_000_000
_OVER_BUDGET_NOTICE = Notice(
    "over-budget",
    "Health and the graph alone fill the disk budget, so no values are kept and the recording may exceed "
    "it. Raise --disk-budget, or watch fewer tensors.",
)
_TOO_LARGE_NOTICE = Notice(
    "too-large", "Some values were too large for the disk budget, so only their health was kept."
)


class Transaction:
    """Buffers the events that follow the last commit of `recording`, and writes them at each commit."""

    def __init__(self, recording: RecordingSnapshot, files: FileWriter, disk_budget: int | None) -> None:
        self.row_count = recording.rows
        self.buffered_bytes = 0
        self.first_rows = array("q", recording.runs.first_row.tobytes())
        self._lag = recording.manifest.lag
        self._files = files
        self._tables = TableWriter(recording, files)
        self._eviction = (
            None if disk_budget is None else EvictionPolicy(disk_budget, recording.evicted, self.first_rows)
        )
        self._values = ValueWriter(recording, files, self._append_catalog_record, self._eviction)
        self._layout = ZarrLayoutWriter(recording, self._values, files)
        self._watch_storages = {
            msgspec.structs.astuple(storage.watch)[1:]: storage for storage in self._values.watch_storages
        }
        self._forms = {
            (form.dtype, form.shape): _build_form_entry(form_id, form)
            for form_id, form in enumerate(recording.forms)
        }
        self._kinds = {kind: kind_id for kind_id, kind in enumerate(recording.catalog.kinds)}
        self._series = {
            (series.scope, series.name): series_id
            for series_id, series in enumerate(recording.catalog.series)
        }
        self._run_kinds = array("i", recording.runs.kind.tobytes())
        self._logged_digests: dict[str, bytes] = {}
        self._is_over_budget = _OVER_BUDGET_NOTICE.code in recording.catalog.notices
        self._notices: dict[str, Notice] = {}
        self._row_fields: list[int] = []  # _ROW_FIELDS of each row since the last commit
        self._health = HealthBuffer()
        self._small_tables: dict[str, list[tuple[Any, ...]]] = {"runs": [], "run_updates": [], "reports": []}
        self._tables.reopen()
        self._layout.reopen(self._append_catalog_record)
        if self._eviction is not None:
            self._restore_eviction_state(self._eviction, recording)

    def apply_event(self, event: events.Event) -> None:
        """Buffer `event`. Raise `InvalidEvent` if it, or some of its entries, had to be skipped."""
        if isinstance(event, events.EntryBatch):
            self._add_entries(event.entries)
        elif isinstance(event, events.RunStarted):
            if 0 <= event.run < len(self.first_rows):  # its entries arrived first
                self._update_run(event.run, math.nan, event.kind, False)
            self._ensure_run(event.run, event.time, event.kind)
        elif isinstance(event, events.RunEnded):
            self._ensure_run(event.run, event.time)
            self._update_run(event.run, event.time, event.kind, event.complete)
        elif isinstance(event, events.Report):
            self._ensure_run(event.run)
            for name, value in event.values.items():
                series = self._intern_key(
                    self._series, (event.scope, name), lambda key: schema.SeriesName(*key)
                )
                self._small_tables["reports"].append((series, event.run, value))
        elif isinstance(event, events.Notice):
            previous = self._notices.get(event.code)
            self._notices[event.code] = replace(
                event, count=event.count + (previous.count if previous else 0)
            )
        elif isinstance(event, events.ProgramException):
            if event.run is not None:
                self._ensure_run(event.run)
            self._tables.append_record("exceptions", encode_exception(event))
        elif isinstance(event, events.SourceFile):
            self._log_if_changed("sources", f"source {event.path}", event)
        elif isinstance(event, events.Stacks):
            self._log_if_changed("graphs", "stacks", event)
        elif isinstance(event, events.GraphPart):
            self._tables.append_record("graphs", event)
            if self._eviction is not None:
                self._eviction.expected_watches = max(self._eviction.expected_watches, len(event.nodes))

    def flush(self, manifest: Manifest, commit: Callable[[Manifest], None]) -> Manifest:
        """Write all buffered data, and return the manifest that covers it.

        `manifest` is the last commit. `commit` publishes an eviction before its chunks are deleted.
        """
        self._append_buffered_rows()
        evicted_chunks = (
            {} if self._eviction is None else self._evict_values(self._eviction, manifest, commit)
        )
        for notice in self._notices.values():
            self._append_catalog_record(notice)
        self._notices, self.buffered_bytes = {}, 0
        self._values.flush(evicted_chunks)
        self._tables.flush()
        self._files.wait_for_writes()
        return replace(
            manifest,
            lengths=self._tables.get_lengths(),
            watches=len(self._watch_storages),
            value_bytes=max(self._values.value_bytes, 0),
            lag=self._lag,
            evicted=manifest.evicted if self._eviction is None else self._eviction.evicted,
        )

    def compress_committed_tables(self) -> None:
        """Compress the table chunks that the last commit filled, under a disk budget."""
        self._tables.compress_full_chunks()

    def finalize(self, manifest: Manifest, commit: Callable[[Manifest], None]) -> Manifest:
        """Make every array readable by plain Zarr, and return the finalized manifest.

        `manifest` must cover all events, and none may follow. `commit` publishes the planned chunk moves.
        """
        self._layout.plan_moves(self._append_catalog_record)
        self._tables.flush()
        self._files.wait_for_writes()
        manifest = replace(manifest, lengths=self._tables.get_lengths())
        commit(manifest)  # readers must know the new paths before any chunk moves
        self._layout.finalize()
        self._tables.finalize()
        return replace(manifest, sealed=True)

    def _append_catalog_record(self, record: schema.CatalogRecord) -> None:
        self._tables.append_record("catalog", record)

    def _intern_key(
        self, ids: dict[Any, int], key: Any, build_record: Callable[[Any], schema.CatalogRecord]
    ) -> int:
        """Return the id of `key` in `ids`. A new key adds `build_record(key)` to the catalog."""
        if key not in ids:
            ids[key] = len(ids)
            self._append_catalog_record(build_record(key))
        return ids[key]

    def _log_if_changed(self, log: str, subject: str, event: msgspec.Struct) -> None:
        digest = xxh3_128_digest(msgspec.msgpack.encode(event))
        if self._logged_digests.get(subject) != digest:
            self._logged_digests[subject] = digest
            self._tables.append_record(log, event)

    def _ensure_run(self, run: int, started: float | None = None, kind: RunKind | None = None) -> None:
        """Start every run up to `run` that has not started. Only `run` itself gets `kind`."""
        if not 0 <= run < len(self.first_rows) + _MAX_SKIPPED_RUNS:
            raise InvalidEvent(f"run {run} is out of range after {len(self.first_rows)} runs")
        for new_run in range(len(self.first_rows), run + 1):
            kind_id = self._intern_key(
                self._kinds, kind if kind and new_run == run else RunKind(), schema.KindRecord
            )
            self._small_tables["runs"].append(
                (time.time() if started is None else started, kind_id, self.row_count)
            )
            self.first_rows.append(self.row_count)
            self._run_kinds.append(kind_id)

    def _update_run(self, run: int, ended: float, kind: RunKind | None, complete: bool) -> None:
        if kind is not None:
            self._run_kinds[run] = self._intern_key(self._kinds, kind, schema.KindRecord)
        self._small_tables["run_updates"].append((run, ended, self._run_kinds[run], complete))

    def _add_entries(self, entries: list[Entry]) -> None:
        """Buffer `entries`. Every tensor passes through this loop, so it minimizes calls and allocations."""
        forms, watch_storages, row_fields = self._forms, self._watch_storages, self._row_fields
        write_value = self._values.write_value
        provided, dtypes, buffers = self._health.provided, self._health.dtypes, self._health.buffers
        max_value_bytes = 2**62 if self._eviction is None else self._eviction.max_value_bytes
        row, run, first_run, total_bytes = self.row_count, None, len(self.first_rows), 0
        last_error: UserError | None = None
        for entry in entries:
            data = entry.data if entry.initialized else None
            storage, offset, size = NOT_KEPT, 0, 0
            try:
                form, expected_size = forms.get((entry.dtype, entry.shape)) or self._add_form(entry)
                if data is not None and (size := data.nbytes) != expected_size:
                    tensors.validate_tensor(entry.dtype, entry.shape, data)
                if entry.run != run:
                    self.row_count = row
                    self._ensure_run(entry.run)
                    run, first_run = entry.run, min(first_run, entry.run)
            except (tensors.InvalidTensor, InvalidEvent) as error:
                last_error = error
                continue
            watch_key = (entry.tensor, entry.device, entry.debug_op)
            watch_storage = watch_storages.get(watch_key) or self._add_watch(entry)
            watch_storage.entry_count += 1
            if entry.health is not None or data is None:
                provided.append((row, entry.health))
            else:
                dtypes.append(entry.dtype)
                buffers.append(data)
            if data is not None:
                total_bytes += size
                if size > max_value_bytes:
                    storage, size = OVER_BUDGET, 0
                    self.apply_event(_TOO_LARGE_NOTICE)
                else:
                    storage, offset = write_value(watch_storage, form, data, size, row) if size else (FLAT, 0)
            row_fields += (
                watch_storage.watch.id,
                run,
                form,
                entry.initialized,
                entry.inferred,
                storage,
                offset,
                size,
            )
            row += 1
        self.row_count = row
        self.buffered_bytes += total_bytes + _ENTRY_OVERHEAD_BYTES * len(entries)
        if first_run + 1 < len(self.first_rows):
            self._lag = max(self._lag, row - self.first_rows[first_run + 1])
        if total_bytes >= DEDICATED_CHUNK_BYTES:  # while the values are in the CPU cache and being written
            self._health.compute_pending()
        if last_error is not None:
            raise InvalidEvent(str(last_error))

    def _add_watch(self, entry: Entry) -> WatchStorage:
        watch_storage = WatchStorage(
            Watch(len(self._watch_storages), entry.tensor, entry.device, entry.debug_op)
        )
        self._watch_storages[entry.tensor, entry.device, entry.debug_op] = watch_storage
        self._values.watch_storages.append(watch_storage)
        self._append_catalog_record(watch_storage.watch)
        return watch_storage

    def _add_form(self, entry: Entry) -> tuple[int, int]:
        tensors.validate_tensor(entry.dtype, entry.shape, None)
        form = Form(entry.dtype, tuple(map(int, entry.shape)))
        self._forms[form.dtype, form.shape] = form_entry = _build_form_entry(len(self._forms), form)
        self._values.forms.append(form)
        self._append_catalog_record(form)
        return form_entry

    def _append_buffered_rows(self) -> None:
        if self._row_fields:
            row_fields = np.frombuffer(array("q", self._row_fields), np.int64).reshape(-1, len(_ROW_FIELDS))
            columns = dict(zip(_ROW_FIELDS, row_fields.T, strict=True))
            columns |= zip(FIELDS, self._health.take_table(self.row_count - len(row_fields)).T, strict=True)
            columns["bad"] = NONFINITE.compute_mask(columns)
            self._tables.append_rows("index", [columns[name] for name in schema.TABLES["index"]])
            if self._eviction is not None:
                nonfinite = np.flatnonzero(columns["bad"])
                rows = nonfinite + self.row_count - len(row_fields)
                self._eviction.pin_nonfinite_runs(
                    rows, columns["watch"][nonfinite], columns["run"][nonfinite]
                )
            self._row_fields = []
        for table, buffered in self._small_tables.items():
            if buffered:
                self._tables.append_rows(table, list(zip(*buffered, strict=True)))
                buffered.clear()

    def _evict_values(
        self, policy: EvictionPolicy, manifest: Manifest, commit: Callable[[Manifest], None]
    ) -> dict[Appender, set[int]]:
        """Delete the chunks that `policy` evicts, after committing the eviction and before new writes.

        `commit` is called with `manifest`, updated with the evicted rows. Return the evicted chunks by
        appender.
        """
        evicted_chunks = policy.evict_values(self.row_count, self._tables.estimate_disk_usage())
        if policy.capacity <= 0 and not self._is_over_budget:
            self._is_over_budget = True
            self.apply_event(_OVER_BUDGET_NOTICE)
        if evicted_chunks:
            rows = manifest.get_length("index")
            commit(
                replace(
                    manifest,
                    evicted=tuple((start, min(stop, rows)) for start, stop in policy.evicted if start < rows),
                )
            )
        for appender, chunks in evicted_chunks.items():
            for chunk in chunks:
                self._files.remove_file(appender.spec.get_chunk_key(chunk))
        return evicted_chunks

    def _restore_eviction_state(self, policy: EvictionPolicy, recording: RecordingSnapshot) -> None:
        """Register the existing values and non-finite entries of `recording` with `policy`."""
        for block in queries.iter_entries(recording, ("row", "watch", "run"), nonfinite=True):
            policy.pin_nonfinite_runs(*block)
        for block in queries.iter_entries(recording, ("row", "watch", "storage", "offset", "size")):
            rows, *_, sizes = block
            kept = np.flatnonzero(recording.index.get_kept_mask(rows) & (sizes > 0))
            columns = (column[kept].tolist() for column in block)
            for row, watch, storage, offset, size in zip(*columns, strict=True):
                if appender := self._values.watch_storages[watch].appenders[storage & 1]:
                    policy.register_existing_value(appender, offset, offset + size, row)


def _build_form_entry(form_id: int, form: Form) -> tuple[int, int]:
    """Return `form_id` and the size of a value of `form`, which is -1 for strings because it varies."""
    return form_id, -1 if form.dtype in tensors.TEXT_DTYPES else form.nbytes
