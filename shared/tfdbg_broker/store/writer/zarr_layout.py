"""Arranges the value arrays for plain Zarr when a recording ends, and reverts that when it resumes.

A stacked array that is its watch's whole timeline keeps its path. Any other moves into the watch's parts
group, as item array per chunk range, so that no array has a gap or can be mistaken for a timeline.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress

from tfdbg_broker.common import tensors
from tfdbg_broker.store.format import schema, zarr_metadata
from tfdbg_broker.store.format.schema import FLAT, STACKED, CatalogRecord, PiecesRecord, Span
from tfdbg_broker.store.io.file_writer import FileWriter
from tfdbg_broker.store.reader.snapshot import RecordingSnapshot
from tfdbg_broker.store.writer.appender import Appender
from tfdbg_broker.store.writer.finalize import FinalArray, finalize_array
from tfdbg_broker.store.writer.value_writer import ValueWriter, WatchStorage


class ZarrLayoutWriter:
    """Moves the chunks of the arrays of `values` between the append layout and the plain Zarr layout."""

    def __init__(self, recording: RecordingSnapshot, values: ValueWriter, files: FileWriter) -> None:
        self._values = values
        self._files = files
        self._pieces = dict(recording.catalog.pieces)
        self._may_be_finalized = recording.manifest.closed is not None  # fully, or partly before a crash

    def reopen(self, append_record: Callable[[CatalogRecord], None]) -> None:
        """Undo finalization, and delete any data that a crash left past the last commit.

        `append_record` adds a catalog record for each array whose pieces are merged.
        """
        files = self._files
        files.create_node(schema.WATCHES, zarr_metadata.encode_group_metadata({}))
        paths_in_use = set()
        for storage, kind, appender in self._values.iter_appenders():
            path = appender.spec.path
            if self._may_be_finalized or not files.has_directory(path):
                storage.create_array(files, kind, appender)
            if (chunk_ranges := self._pieces.pop(path, None)) is not None:
                self._merge_pieces(appender, chunk_ranges)
                append_record(PiecesRecord(storage.watch.id, kind, None))
            self._values.resume_array(
                storage, appender, appender.find_complete_ranges(appender.drop_uncommitted(files))
            )
            paths_in_use.add(path)
            if kind == FLAT:
                paths_in_use.add(parts_path := schema.get_parts_path(storage.watch.id))
                files.remove_directories(parts_path, keep=paths_in_use)
        files.remove_directories(schema.WATCHES, keep=paths_in_use)

    def plan_moves(self, append_record: Callable[[CatalogRecord], None]) -> None:
        """Pass `append_record` a record for each array that will move. Commit them before `finalize`."""
        for storage, kind, appender in self._values.iter_appenders():
            chunk_ranges = appender.find_ranges_on_disk(self._files)
            if chunk_ranges != appender.get_chunk_ranges() or (
                kind == STACKED and not self._is_timeline(storage, appender)
            ):
                self._pieces[appender.spec.path] = chunk_ranges
                append_record(PiecesRecord(storage.watch.id, kind, chunk_ranges))

    def finalize(self) -> None:
        """Perform the planned moves, and write the full shape of every value array."""
        # Timelines come first, because they matter most if this is interrupted.
        arrays = sorted(self._values.iter_appenders(), key=lambda item: item[2].spec.path in self._pieces)
        for storage, kind, appender in arrays:
            if (chunk_ranges := self._pieces.get(appender.spec.path)) is not None:
                storage.create_parts_group(self._files)
                self._split_into_pieces(appender, chunk_ranges)
            for array in self._iter_final_arrays(storage, kind, appender):
                finalize_array(self._files, array)

    def iter_arrays(self) -> Iterator[FinalArray]:
        """Yield every value array in the plain Zarr layout."""
        for storage, kind, appender in self._values.iter_appenders():
            yield from self._iter_final_arrays(storage, kind, appender)

    def _iter_final_arrays(
        self, storage: WatchStorage, kind: int, appender: Appender
    ) -> Iterator[FinalArray]:
        spec, length = appender.spec, appender.length
        attributes: dict[str, object] = (
            {} if kind == FLAT else {"dtype": self._values.forms[storage.form].dtype}
        )
        if spec.path not in self._pieces:
            yield FinalArray(spec, length, {} if kind == FLAT else attributes | storage.attributes)
        for first, stop in self._pieces.get(spec.path, ()):
            start, end = first * spec.chunk_bytes, min(stop * spec.chunk_bytes, length)
            yield FinalArray(spec.get_piece_spec(first), end - start, attributes | {"first_byte": start})

    def _is_timeline(self, storage: WatchStorage, stacked: Appender) -> bool:
        """Return whether `stacked` holds the whole history of `storage`, as `open_store` reads it."""
        return (
            stacked.length == storage.entry_count * stacked.spec.row_bytes
            and storage.appenders[FLAT] is None
            and self._values.forms[storage.form].dtype in tensors.NUMPY_DTYPES
        )

    def _split_into_pieces(self, appender: Appender, chunk_ranges: tuple[Span, ...]) -> None:
        files, spec = self._files, appender.spec
        if chunk_ranges == appender.get_chunk_ranges():
            files.move_path(spec.path, spec.get_piece_spec(0).path)
            return
        for first, stop in chunk_ranges:
            piece = spec.get_piece_spec(first)
            Appender(piece).create_array(files)
            for chunk in range(first, stop):
                files.move_path(spec.get_chunk_key(chunk), piece.get_chunk_key(chunk - first))
        if len(files.get_file_sizes(spec.path)) > 1:  # a truncated chunk may still hold some values
            appender.create_array(files)
        else:
            shutil.rmtree(files.get_path(spec.path), ignore_errors=True)

    def _merge_pieces(self, appender: Appender, chunk_ranges: tuple[Span, ...]) -> None:
        files, spec = self._files, appender.spec
        for first, stop in chunk_ranges:
            piece = spec.get_piece_spec(first)
            if files.has_directory(piece.path):
                Appender(piece).create_array(files)
                for chunk in range(first, min(stop, spec.count_chunks(appender.length))):
                    with suppress(FileNotFoundError):
                        files.move_path(piece.get_chunk_key(chunk - first), spec.get_chunk_key(chunk))
