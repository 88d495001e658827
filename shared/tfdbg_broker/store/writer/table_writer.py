"""Writes a recording's tables and logs: everything but its values."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from tfdbg_broker.store.format import schema, zarr_metadata
from tfdbg_broker.store.io.file_writer import BLOCK_BYTES, FileWriter, replace_file, round_up_to_blocks
from tfdbg_broker.store.reader.snapshot import RecordingSnapshot
from tfdbg_broker.store.writer.appender import Appender
from tfdbg_broker.store.writer.finalize import (
    FinalArray,
    compress_array,
    finalize_array,
    write_compressed_chunk,
)


class TableWriter:
    """Appends to the tables and logs of `recording`. Constructing one changes no file."""

    def __init__(self, recording: RecordingSnapshot, files: FileWriter) -> None:
        manifest = recording.manifest
        self._chunks = recording.cache.chunks
        self._files = files
        self._compresses_chunks = manifest.packed_tables
        self._compressed_bytes = 0
        self._compressed_chunk_counts: dict[Appender, int] = {}
        self._encoder = msgspec.json.Encoder()
        self._logs = {
            name: Appender(schema.build_log_spec(name), manifest.get_length(name)) for name in schema.LOGS
        }
        self._tables: dict[str, list[Appender]] = {}
        for table, columns in schema.TABLES.items():
            specs = [schema.build_column_spec(table, column, manifest.table_chunk_rows) for column in columns]
            self._tables[table] = [
                Appender(spec, manifest.get_length(table) * spec.row_bytes) for spec in specs
            ]
        self._columns = [appender for appenders in self._tables.values() for appender in appenders]
        self._appenders = [*self._logs.values(), *self._columns]

    def append_record(self, name: str, record: object) -> None:
        """Buffer `record` as one JSON line of the log `name`."""
        line = self._encoder.encode(record) + b"\n"
        self._logs[name].append(line, len(line))

    def append_rows(self, table: str, columns: Sequence[Any]) -> None:
        """Buffer rows of `table`, given as `columns` in the order of `schema.TABLES`."""
        for appender, values in zip(self._tables[table], columns, strict=True):
            data = np.asarray(values).astype(appender.spec.dtype).tobytes()
            appender.append(data, len(data))

    def get_lengths(self) -> dict[str, int]:
        """Return the row count of each table and the byte count of each log, including buffered data."""
        tables = {name: first.length // first.spec.row_bytes for name, (first, *_) in self._tables.items()}
        return tables | {name: appender.length for name, appender in self._logs.items()}

    def estimate_disk_usage(self) -> int:
        """Return an upper bound, in bytes, on the tables and logs, including buffered data."""
        raw_bytes = sum(
            appender.length - self._compressed_chunk_counts.get(appender, 0) * appender.spec.chunk_bytes
            for appender in self._appenders
        )
        padding_bytes = sum(
            appender.spec.chunk_bytes
            for appender in self._logs.values()
            if appender.length > appender.spec.chunk_bytes
        )
        return (
            raw_bytes
            + padding_bytes
            + self._compressed_bytes
            + 3 * BLOCK_BYTES * (len(self._appenders) + len(self._tables))
        )

    def flush(self) -> None:
        """Start writing all buffered rows and records."""
        for appender in self._appenders:
            appender.flush(self._files)

    def compress_full_chunks(self) -> None:
        """Compress the full column chunks, under a disk budget.

        Call it only after a commit, because a compressed chunk cannot be appended to.
        """
        for appender in self._columns if self._compresses_chunks else ():
            spec, compressed_count = appender.spec, self._compressed_chunk_counts.get(appender, 0)
            for chunk in range(compressed_count, appender.length // spec.chunk_bytes):
                size = write_compressed_chunk(
                    self._chunks, self._files, FinalArray(spec, appender.length, {}), chunk
                )
                self._files.remove_file(spec.get_chunk_key(chunk))
                self._compressed_bytes += round_up_to_blocks(size)
                self._compressed_chunk_counts[appender] = chunk + 1

    def reopen(self) -> None:
        """Undo finalization, and delete any data that a crash left past the last commit."""
        for table in self._tables:
            self._files.create_node(table, zarr_metadata.encode_group_metadata({}))
        for appender in self._appenders:
            spec = appender.spec
            last_chunk, tail_bytes = divmod(appender.length, spec.chunk_bytes)
            # Reading the tail also verifies that it is complete, so that appending leaves no hole.
            tail = self._chunks.read(spec, appender.length - tail_bytes, appender.length)
            appender.create_array(self._files)
            sizes = appender.drop_uncommitted(self._files)
            if spec.get_chunk_key(last_chunk, compressed=True) in sizes:
                replace_file(self._files.get_path(spec.get_chunk_key(last_chunk)), tail.data)
                self._files.remove_file(spec.get_chunk_key(last_chunk, compressed=True))
            for chunk in range(last_chunk if self._compresses_chunks else 0):
                if spec.get_chunk_key(chunk) in sizes:
                    break
                self._compressed_bytes += round_up_to_blocks(
                    sizes.get(spec.get_chunk_key(chunk, compressed=True), 0)
                )
                self._compressed_chunk_counts[appender] = chunk + 1

    def iter_arrays(self) -> Iterator[FinalArray]:
        """Iterate over the arrays of all logs and columns, at their current lengths."""
        return (FinalArray(appender.spec, appender.length, {}) for appender in self._appenders)

    def finalize(self) -> None:
        """Finalize every array, compressing those that already have compressed chunks."""
        for appender, array in zip(self._appenders, self.iter_arrays(), strict=True):
            if appender in self._compressed_chunk_counts:
                compress_array(self._chunks, self._files, array)
            else:
                finalize_array(self._files, array)
