"""Reads a recording's JSON-lines logs incrementally, and indexes its catalog log."""

import threading
from bisect import bisect_left
from typing import Any

import msgspec

from tfdbg_broker.common import limits, tensors
from tfdbg_broker.proto.events import Notice, RunKind
from tfdbg_broker.store.format import schema
from tfdbg_broker.store.format.schema import (
    ArraySpec,
    Form,
    KindRecord,
    PiecesRecord,
    SeriesName,
    StorageRecord,
    Watch,
)
from tfdbg_broker.store.io.chunk_reader import ChunkReader


class RecordLog[Record]:
    """The decoded records of the log `name`. Snapshots of different lengths share it."""

    def __init__(self, chunks: ChunkReader, name: str, record_type: Any, strict: bool = True) -> None:
        self._chunks = chunks
        self._name = name
        self._decoder = msgspec.json.Decoder(record_type, strict=strict)
        self._length = 0
        self._counts = {0: 0}  # the record count, by log length in bytes
        self._records: list[Record] = []
        self._lock = threading.Lock()

    def read_records(self, length: int, skip: int = 0) -> list[Record]:
        """Return the records in the first `length` bytes, omitting the first `skip`."""
        return self._records[skip : self.count_records(length)]

    def count_records(self, length: int) -> int:
        """Return the number of records in the first `length` bytes, decoding those not yet read."""
        with self._lock:
            decoded_length = self._length
            if length > decoded_length:
                self._records += self._decode_records(decoded_length, length)
                self._length, self._counts[length] = length, len(self._records)
            elif length not in self._counts:  # an older snapshot is read after a newer one
                checkpoint = max(end for end in self._counts if end < length)
                self._counts[length] = self._counts[checkpoint] + len(
                    self._decode_records(checkpoint, length)
                )
            return self._counts[length]

    def _decode_records(self, start: int, stop: int) -> list[Record]:
        data = self._chunks.read(schema.build_log_spec(self._name), start, stop)
        try:
            return self._decoder.decode_lines(data.data)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise self._chunks.build_damage_error(f"its {self._name} cannot be read ({error})") from None


class Catalog:
    """The watches, forms, run kinds and series that a recording's tables refer to by index.

    All snapshots share one, so its attributes are as of the newest. The `get_` methods that take a
    `length` return the state as of an older one.
    """

    def __init__(self, chunks: ChunkReader) -> None:
        self.watches: list[Watch] = []
        self.by_tensor: dict[str, list[Watch]] = {}
        self.forms: list[Form] = []
        self.storages: dict[tuple[int, int], StorageRecord] = {}
        self.kinds: list[RunKind] = []
        self.series: list[SeriesName] = []
        self.notices: dict[str, Notice] = {}
        self.pieces = chunks.pieces
        # The index in the log of each form and kind, and of each notice with the total up to it.
        self._form_indices: list[int] = []
        self._kind_indices: list[int] = []
        self._notice_totals: dict[str, list[tuple[int, Notice]]] = {}
        self._chunks = chunks
        self._log: RecordLog[schema.CatalogRecord] = RecordLog(chunks, "catalog", schema.CatalogRecord)
        self._specs: dict[tuple[int, int], ArraySpec] = {}
        self._record_count = self._length = 0
        self._lock = threading.Lock()

    def advance_to(self, length: int) -> "Catalog":
        """Add the records in the first `length` bytes of the log that are not yet read, and return `self`."""
        with self._lock:
            if length > self._length:
                for record in self._log.read_records(length, self._record_count):
                    self._add_record(record)
                    self._record_count += 1
                self._length = length
        return self

    def get_forms(self, length: int) -> list[Form]:
        """Return the forms in the first `length` bytes of the log."""
        return self.forms[: bisect_left(self._form_indices, self._log.count_records(length))]

    def get_kinds(self, length: int) -> list[RunKind]:
        """Return the run kinds in the first `length` bytes of the log."""
        return self.kinds[: bisect_left(self._kind_indices, self._log.count_records(length))]

    def get_notices(self, length: int) -> list[Notice]:
        """Return one notice for each code, with its count and text as of the first `length` bytes."""
        record_count = self._log.count_records(length)
        with self._lock:
            return [
                totals[count - 1][1]
                for totals in self._notice_totals.values()
                if (count := bisect_left(totals, record_count, key=lambda total: total[0]))
            ]

    def _add_record(self, record: schema.CatalogRecord) -> None:
        if isinstance(record, Watch):
            if record.id != len(self.watches):
                raise self._chunks.build_damage_error(
                    f"its catalog has watch {record.id} at index {len(self.watches)}"
                )
            self.watches.append(record)
            self.by_tensor.setdefault(record.tensor, []).append(record)
        elif isinstance(record, StorageRecord):
            if record.watch >= len(self.watches) or (record.form or 0) >= len(self.forms):
                raise self._chunks.build_damage_error(
                    f"its catalog refers to an undeclared watch {record.watch} or form {record.form}"
                )
            self.storages[record.watch, record.kind] = record
        elif isinstance(record, Form):
            try:
                tensors.validate_tensor(record.dtype, record.shape, None)
            except tensors.InvalidTensor as error:
                raise self._chunks.build_damage_error(f"its catalog has an invalid form: {error}") from None
            self.forms.append(record)
            self._form_indices.append(self._record_count)
        elif isinstance(record, PiecesRecord):
            path = schema.get_value_path(record.watch, record.storage)
            if record.chunks is None:
                self.pieces.pop(path, None)
            else:
                self.pieces[path] = record.chunks
        elif isinstance(record, KindRecord):
            self.kinds.append(record.kind)
            self._kind_indices.append(self._record_count)
        elif isinstance(record, SeriesName):
            self.series.append(record)
        else:
            previous = self.notices.get(record.code)
            count = record.count + (previous.count if previous else 0)
            self.notices[record.code] = Notice(record.code, record.text, count)
            self._notice_totals.setdefault(record.code, []).append(
                (self._record_count, self.notices[record.code])
            )

    def get_array_spec(self, watch: int, kind: int) -> ArraySpec:
        """Return the value array of `watch` that has the storage kind `kind`."""
        spec = self._specs.get((watch, kind))
        if spec is None:
            storage = self.storages.get((watch, kind))
            if storage is None:
                raise self._chunks.build_damage_error(f"its catalog has no storage record for watch {watch}")
            spec = schema.build_value_spec(storage, self.forms)
            if spec.chunk_bytes > limits.TENSOR_BYTES:
                raise self._chunks.build_damage_error(
                    f"watch {watch} declares chunks of {spec.chunk_bytes:,} bytes"
                )
            self._specs[watch, kind] = spec
        return spec
