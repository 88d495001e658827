"""Assigns values to their watch's arrays, and stores an unchanged value only once."""

from collections.abc import Callable, Iterator

import numpy as np
from xxhash import xxh3_128_digest

from tfdbg_broker.common import limits, tensors
from tfdbg_broker.store.errors import DamagedStore
from tfdbg_broker.store.format import schema, zarr_metadata
from tfdbg_broker.store.format.schema import FLAT, STACKED, CatalogRecord, Span, StorageRecord, Watch
from tfdbg_broker.store.io.file_writer import DIRECT_BYTES, FileWriter
from tfdbg_broker.store.reader import queries
from tfdbg_broker.store.reader.snapshot import RecordingSnapshot
from tfdbg_broker.store.writer.appender import Appender
from tfdbg_broker.store.writer.eviction import EvictionPolicy

CHUNK_BYTES = 4 * limits.MIB
# A value of at least this size has its own chunk, which is written immediately and linked if it repeats.
DEDICATED_CHUNK_BYTES = 2 * DIRECT_BYTES
_SAMPLE_BYTES = 509  # a prime, so that the sample does not follow a column


class WatchStorage:
    """The value arrays of one watch, and the state that detects repeated values."""

    __slots__ = ("appenders", "constant", "digest", "entry_count", "form", "repeat_count", "sample", "watch")

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.entry_count = 0
        self.appenders: list[Appender | None] = [None, None]  # by storage kind
        self.form = -1  # the form id of the stacked values
        # While all values have been equal: their form id and digest, and the number of repetitions.
        self.constant: tuple[int, bytes] | None = None
        self.repeat_count = 0
        # Of the last large stacked value. The digest is computed only after two equal samples.
        self.sample = self.digest = b""

    @property
    def attributes(self) -> dict[str, object]:
        """The Zarr attributes that identify the watch."""
        return {"tensor": self.watch.tensor, "device": self.watch.device, "debug_op": self.watch.debug_op}

    def create_array(self, files: FileWriter, kind: int, appender: Appender) -> None:
        """Create the array of `appender` through `files`, and its parent group if `kind` is `FLAT`."""
        if kind == FLAT:
            self.create_parts_group(files)
        appender.create_array(files, self.attributes if kind == STACKED else {})

    def create_parts_group(self, files: FileWriter) -> None:
        """Create the group that holds the watch's flat array and pieces, through `files`."""
        files.create_node(
            schema.get_parts_path(self.watch.id), zarr_metadata.encode_group_metadata(self.attributes)
        )


class ValueWriter:
    """Appends values to `recording`. Constructing one changes no file.

    `append_record` adds a record to the catalog. `eviction` is None without a disk budget.
    """

    def __init__(
        self,
        recording: RecordingSnapshot,
        files: FileWriter,
        append_record: Callable[[CatalogRecord], None],
        eviction: EvictionPolicy | None = None,
    ) -> None:
        self.watch_storages = [WatchStorage(watch) for watch in recording.watches]
        self.forms = list(recording.forms)
        self.value_bytes = recording.value_bytes
        self._eviction = eviction
        self._unflushed: list[Appender] = []
        self._chunks = recording.cache.chunks
        self._files = files
        self._append_record = append_record
        self._load_storages(recording)

    def write_value(
        self, storage: WatchStorage, form: int, data: memoryview, size: int, row: int
    ) -> tuple[int, int]:
        """Store the value of `row` in `storage`, and return its storage kind and byte offset.

        `data` has `size` bytes and the form id `form`.
        """
        kind, eviction = STACKED if form == storage.form else FLAT, self._eviction
        appender = storage.appenders[kind]
        if storage.constant is not None:
            if (form, xxh3_128_digest(data)) != storage.constant:
                self._end_constant(storage, kind, row)
            elif eviction is None or eviction.share_first_value(appender, size, row):
                storage.repeat_count += 1
                return kind, 0
            else:
                storage.constant = None
        if appender is None:
            kind, appender = self._add_storage(storage, form, data)
        offset = appender.length
        # A large value is written immediately, except under a disk budget, where eviction comes first.
        if size >= DEDICATED_CHUNK_BYTES and eviction is None:
            if kind == STACKED and self._is_repeated(storage, data):
                appender.repeat_chunk(self._files)
                return kind, offset
            appender.append(data, size)
            appender.flush(self._files)
        else:
            if not appender.pending:
                self._unflushed.append(appender)
            appender.pending.append(data)
            appender.length = offset + size
            if eviction is not None:
                eviction.register_value(appender, offset, offset + size, row)
        self.value_bytes += size
        return kind, offset

    def flush(self, evicted_chunks: dict[Appender, set[int]]) -> None:
        """Start writing the buffered values, except those in `evicted_chunks`."""
        for appender in self._unflushed:
            appender.flush(self._files, evicted_chunks.get(appender, ()))
        self._unflushed = []
        for appender, chunks in evicted_chunks.items():
            self.value_bytes -= sum(appender.spec.get_chunk_size(chunk, appender.length) for chunk in chunks)
            if appender.length // appender.spec.chunk_bytes in chunks:
                appender.start_next_chunk()

    def iter_appenders(self) -> Iterator[tuple[WatchStorage, int, Appender]]:
        """Yield the watch storage, storage kind and appender of each value array."""
        for storage in self.watch_storages:
            for kind, appender in enumerate(storage.appenders):
                if appender is not None:
                    yield storage, kind, appender

    def resume_array(self, storage: WatchStorage, appender: Appender, chunk_ranges: tuple[Span, ...]) -> None:
        """Prepare `appender` to continue an existing array, whose `chunk_ranges` are complete on disk.

        The digest of a constant value in `storage` is restored, or the constant is cleared if it is
        unreadable.
        """
        if not chunk_ranges or chunk_ranges[-1][1] < appender.spec.count_chunks(appender.length):
            appender.start_next_chunk()
            storage.constant = None
        if storage.constant is not None:
            try:
                value = self._chunks.read_view(appender.spec, 0, appender.length)
                storage.constant = (storage.constant[0], xxh3_128_digest(value.data))
            except DamagedStore:
                storage.constant = None
        if self._eviction is not None:
            self._eviction.register_existing_chunks(appender, chunk_ranges)

    def _is_repeated(self, storage: WatchStorage, data: memoryview) -> bool:
        """Return whether the large value `data` is known to equal the previous value of `storage`."""
        previous_digest = storage.digest
        sample = np.frombuffer(data, np.uint8)[:: data.nbytes // _SAMPLE_BYTES | 1].tobytes()
        storage.digest = xxh3_128_digest(data) if sample == storage.sample else b""
        storage.sample = sample
        return bool(previous_digest) and previous_digest == storage.digest

    def _add_storage(self, storage: WatchStorage, form_id: int, data: memoryview) -> tuple[int, Appender]:
        form, is_first, chunk_bytes = self.forms[form_id], storage.appenders == [None, None], CHUNK_BYTES
        if self._eviction is not None:
            chunk_bytes = min(
                CHUNK_BYTES, self._eviction.choose_chunk_bytes(len(self.watch_storages), data.nbytes)
            )
            self._eviction.array_count += 1
        if is_first and form.dtype not in tensors.TEXT_DTYPES:
            rows = 1 if data.nbytes >= DEDICATED_CHUNK_BYTES else max(1, chunk_bytes // data.nbytes)
            kind, record, storage.form = STACKED, StorageRecord(storage.watch.id, form_id, rows), form_id
        else:
            kind, record = FLAT, StorageRecord(storage.watch.id, None, chunk_bytes)
        storage.appenders[kind] = appender = Appender(schema.build_value_spec(record, self.forms))
        self._append_record(record)
        if is_first:
            storage.constant = (form_id, xxh3_128_digest(data))
        storage.create_array(self._files, kind, appender)
        return kind, appender

    def _end_constant(self, storage: WatchStorage, kind: int, row: int) -> None:
        """End the constant value of `storage`, which first changes at `row` to a value of storage `kind`.

        If that kind is `STACKED`, write the preceding repetitions, so that entry i is row i of the array.
        """
        appender, repeat_count, storage.constant = storage.appenders[STACKED], storage.repeat_count, None
        if kind != STACKED or appender is None or not repeat_count:
            return
        spec, eviction = appender.spec, self._eviction
        size = spec.row_bytes
        if eviction is not None:
            if not (
                eviction.has_capacity_for_repeats(repeat_count * size)
                and eviction.share_first_value(appender, size, row)
            ):
                return
            eviction.register_value(appender, size, size + repeat_count * size, row)
        value = b""
        while repeat_count:
            count = min(repeat_count, spec.chunk_rows - appender.length // size % spec.chunk_rows)
            if count == spec.chunk_rows and eviction is None:
                appender.repeat_chunk(self._files)
            else:
                value = value or self._read_first_value(appender)
                appender.append(value * count, size * count)
                self.value_bytes += size * count
            repeat_count -= count
        self._unflushed.append(appender)

    def _read_first_value(self, appender: Appender) -> bytes:
        if not appender.written:
            return bytes(appender.pending[0])
        self._files.wait_for_writes()
        return self._files.read(appender.spec.get_chunk_key(0), appender.spec.row_bytes)

    def _load_storages(self, recording: RecordingSnapshot) -> None:
        """Restore each watch's array lengths, entry count and constant state from `recording`."""
        watch_count = len(self.watch_storages)
        entry_counts, stored_counts, last_forms, max_offsets = np.zeros((4, watch_count), np.int64)
        lengths = np.zeros(2 * watch_count, np.int64)  # by watch and storage kind
        for block in queries.iter_entries(recording, ("watch", "form", "storage", "offset", "size")):
            watches, forms, kinds, offsets, sizes = block
            entry_counts += np.bincount(watches, minlength=watch_count)
            stored = np.flatnonzero((kinds >= 0) & (sizes > 0))
            watches, forms, kinds, offsets, sizes = (column[stored] for column in block)
            stored_counts += np.bincount(watches, minlength=watch_count)
            last_forms[watches] = forms
            np.maximum.at(max_offsets, watches, offsets)
            np.maximum.at(lengths, 2 * watches + (kinds & 1), offsets + sizes)
        catalog = recording.catalog
        for (watch_id, kind), record in catalog.storages.items():
            storage = self.watch_storages[watch_id]
            storage.appenders[kind] = Appender(
                catalog.get_array_spec(watch_id, kind), int(lengths[2 * watch_id + kind])
            )
            storage.form = storage.form if record.form is None else record.form
        for watch_id, storage in enumerate(self.watch_storages):
            storage.entry_count = int(entry_counts[watch_id])
            if not max_offsets[watch_id] and storage.appenders.count(None) == 1:
                storage.constant = (int(last_forms[watch_id]), b"")
                storage.repeat_count = int(stored_counts[watch_id]) - 1
