"""Buffers and writes the appends to one array."""

from collections.abc import Collection

from tfdbg_broker.store.format import schema, zarr_metadata
from tfdbg_broker.store.format.schema import ArraySpec, Span
from tfdbg_broker.store.io.file_writer import Data, FileWriter


class Appender:
    """Appends to the array `spec`, which already has `length` bytes.

    Files grow only by real data, so a lost write leaves a short file, which readers detect, and never zeros.
    """

    __slots__ = ("length", "pending", "spec", "written")

    def __init__(self, spec: ArraySpec, length: int = 0) -> None:
        self.spec = spec
        self.length = self.written = length
        self.pending: list[Data] = []

    def append(self, data: Data, size: int) -> None:
        """Buffer `data`, of `size` bytes, until the next `flush`."""
        self.pending.append(data)
        self.length += size

    def flush(self, files: FileWriter, evicted_chunks: Collection[int] = ()) -> None:
        """Start writing the buffered data through `files`, except what falls in `evicted_chunks`."""
        if not self.pending:
            return
        spec, buffers = self.spec, self.pending
        chunk, offset = divmod(self.written, spec.chunk_bytes)
        size, self.written, self.pending = self.length - self.written, self.length, []
        if offset + size <= spec.chunk_bytes and not evicted_chunks:
            files.write(spec.get_chunk_key(chunk), offset, buffers, size)
            return
        for chunk_buffers, group_size in _split_by_chunk(buffers, offset, spec.chunk_bytes):
            if chunk not in evicted_chunks:
                files.write(spec.get_chunk_key(chunk), offset, chunk_buffers, group_size)
            chunk, offset = chunk + 1, 0

    def repeat_chunk(self, files: FileWriter) -> None:
        """Append the last chunk, which must be full, again as a hard link in `files` that uses no space."""
        self.flush(files)
        chunk = self.length // self.spec.chunk_bytes
        files.link_chunk(self.spec.get_chunk_key(chunk - 1), self.spec.get_chunk_key(chunk))
        self.length = self.written = self.length + self.spec.chunk_bytes

    def start_next_chunk(self) -> None:
        """Continue at the next chunk boundary, because the last chunk was evicted or lost."""
        self.length = self.written = self.spec.count_chunks(self.length) * self.spec.chunk_bytes

    def create_array(self, files: FileWriter, attributes: dict[str, object] | None = None) -> None:
        """Create the array with `attributes` through `files`.

        Plain Zarr sees no rows until it is finalized, because it cannot read a growing chunk.
        """
        files.create_node(
            self.spec.path, zarr_metadata.encode_unfinished_metadata(self.spec, attributes or {})
        )

    def drop_uncommitted(self, files: FileWriter) -> dict[str, int]:
        """Delete the files past the array's end, and return the sizes of the others by key.

        Such a file cannot simply be overwritten, because it may be a hard link to a committed chunk.
        """
        spec, sizes = self.spec, files.get_file_sizes(self.spec.path)
        chunk_count = spec.count_chunks(self.length)
        for key in list(sizes):
            number = key.rpartition("/")[2].removeprefix("c.").partition(".")[0]
            if not key.endswith(f"/{schema.METADATA}") and not (
                number.isdecimal() and int(number) < chunk_count
            ):
                files.remove_file(key)
                del sizes[key]
        return sizes

    def get_chunk_ranges(self) -> tuple[Span, ...]:
        """Return the chunk ranges of the array if no chunk is missing."""
        return ((0, self.spec.count_chunks(self.length)),)

    def find_ranges_on_disk(self, files: FileWriter) -> tuple[Span, ...]:
        """Return the ranges of the chunks that are complete on disk, by the sizes that `files` reports."""
        if self.length > self.spec.chunk_bytes:
            return self.find_complete_ranges(files.get_file_sizes(self.spec.path))
        return ((0, 1),) if 0 < self.length <= files.get_size(self.spec.get_chunk_key(0)) else ()

    def find_complete_ranges(self, sizes: dict[str, int]) -> tuple[Span, ...]:
        """Return the ranges of the chunks that are complete, given the file `sizes` by key."""
        spec, spans = self.spec, list[Span]()
        for chunk in range(spec.count_chunks(self.length)):
            if sizes.get(spec.get_chunk_key(chunk), -1) >= spec.get_chunk_size(chunk, self.length):
                start = spans.pop()[0] if spans and spans[-1][1] == chunk else chunk
                spans.append((start, chunk + 1))
        return tuple(spans)


def _split_by_chunk(buffers: list[Data], offset: int, chunk_bytes: int) -> list[tuple[list[Data], int]]:
    """Split `buffers` into each chunk's buffers and their size.

    They start at `offset` in a chunk, and each chunk holds `chunk_bytes`.
    """
    groups: list[tuple[list[Data], int]] = []
    chunk_buffers: list[Data] = []
    start = offset
    for buffer in buffers:
        remainder = memoryview(buffer).cast("B")
        while remainder:
            chunk_buffers.append(remainder[: chunk_bytes - offset])
            remainder, offset = remainder[len(chunk_buffers[-1]) :], offset + len(chunk_buffers[-1])
            if offset == chunk_bytes:
                groups.append((chunk_buffers, offset - start))
                chunk_buffers, start, offset = [], 0, 0
    return [*groups, (chunk_buffers, offset - start)] if chunk_buffers else groups
