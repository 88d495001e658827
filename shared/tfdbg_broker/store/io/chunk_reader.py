"""Reads byte ranges of a recording's arrays. A missing or truncated chunk is an error, never zeros."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from tfdbg_broker.common import limits
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.store.errors import DamagedStore
from tfdbg_broker.store.format.schema import MAX_COMPRESSED_CHUNK_BYTES, RECORDINGS, ArraySpec, Span
from tfdbg_broker.store.io.local_storage import StorageBackend

_CACHE_BYTES = 96 * limits.MIB
# A remote chunk up to this size is fetched whole, because a second request would cost more than the rest.
_MAX_WHOLE_FETCH_BYTES = 2 * limits.MIB


def compress_chunk(data: Array) -> bytes:
    """Return `data` as one zstd frame with a checksum."""
    from numcodecs import zstd  # slow to import, and only compressed recordings need it

    return bytes(zstd.compress(data, 1, True))


def decompress_chunk(data: Array, max_size: int) -> Array:
    """Decompress the zstd frame `data`, which must declare a size of at most `max_size` bytes.

    Raise RuntimeError or ValueError if it is invalid.
    """
    from numcodecs import zstd

    # numcodecs does not expose the size that a frame declares (RFC 8878, 3.1.1.1), and would allocate any.
    flags = int.from_bytes(data[4:5].tobytes())
    width, start = 1 << (flags >> 6), 5 if flags & 0x20 else 6
    size = int.from_bytes(data[start : start + width].tobytes(), "little") + (256 if width == 2 else 0)
    if not 0 < size <= max_size or flags & 3 or not flags & 0xE0:
        raise ValueError(f"invalid zstd frame header: flags={flags:#x}, size={size}, max_size={max_size}")
    chunk = np.empty(size, np.uint8)
    zstd.decompress(data, chunk)
    return chunk


class _ChunkCache:
    """A least-recently-used cache of downloaded and decompressed chunks."""

    def __init__(self) -> None:
        self._chunks: OrderedDict[Any, Array] = OrderedDict()
        self._total_bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Any) -> Array | None:
        with self._lock:
            if key in self._chunks:
                self._chunks.move_to_end(key)
            return self._chunks.get(key)

    def put(self, key: Any, chunk: Array) -> None:
        chunk.flags.writeable = False
        with self._lock:
            if self._chunks.setdefault(key, chunk) is chunk:
                self._total_bytes += chunk.nbytes
            while self._total_bytes > _CACHE_BYTES and len(self._chunks) > 1:
                self._total_bytes -= self._chunks.popitem(last=False)[1].nbytes


_cache = _ChunkCache()


class ChunkReader:
    """Reads the arrays of one recording, whether their chunks are raw, compressed or moved into pieces."""

    def __init__(self, backend: StorageBackend, recording_id: str) -> None:
        self.backend = backend
        self.recording_id = recording_id
        self.pieces: dict[str, tuple[Span, ...]] = {}  # chunk ranges, by array path
        self.directory = f"{RECORDINGS}/{recording_id}"
        self._was_compressed: dict[str, bool] = {}  # of the last chunk read, by array path
        self.invalidate_cache()

    def invalidate_cache(self, compacted: bool = False) -> None:
        """Stop using cached chunks, which a commit may have extended. `compacted` is from that commit."""
        self._generation, self.compacted = object(), compacted

    def build_damage_error(self, cause: str) -> DamagedStore:
        """Return an error that names the recording and `cause`."""
        return DamagedStore(f"recording {self.recording_id} is damaged: {cause}")

    def allocate_array(self, count: int, dtype: Any) -> Array:
        """Return an uninitialized array of `count` elements of `dtype`, treating a failure as damage."""
        try:
            return np.empty(count, dtype)
        except (MemoryError, ValueError):
            raise self.build_damage_error(
                f"it declares an array of {count:,} elements, which cannot be allocated"
            ) from None

    def read_view(self, spec: ArraySpec, start: int, stop: int) -> Array:
        """Return bytes `start` to `stop` of `spec`. Do not keep them: they may be a read-only mapping."""
        chunk, offset = divmod(start, spec.chunk_bytes)
        if start < stop and offset + stop - start <= spec.chunk_bytes:
            return self._read_chunk_range(spec, chunk, offset, offset + stop - start, True)
        return self.read(spec, start, stop)

    def read(self, spec: ArraySpec, start: int, stop: int) -> Array:
        """Return bytes `start` to `stop` of `spec`, in memory that the caller owns."""
        chunk, offset = divmod(start, spec.chunk_bytes)
        if start < stop and offset + stop - start <= spec.chunk_bytes:
            data = self._read_chunk_range(spec, chunk, offset, offset + stop - start, False)
            return data if data.flags.writeable else data.copy()
        data = self.allocate_array(stop - start, np.uint8)
        self.read_into(spec, start, data)
        return data

    def read_into(self, spec: ArraySpec, start: int, target: Array) -> None:
        """Fill the byte array `target` from `spec`, beginning at the offset `start`."""

        def copy_span(span: Span) -> None:
            target[span[0] - start : span[1] - start] = self.read_view(spec, *span)

        stop = start + len(target)
        if len(target) > 100 * spec.chunk_bytes:
            self.read_view(spec, stop - 1, stop)  # fails early if the length is corrupt
        self.backend.run_for_each(copy_span, split_range(start, stop, spec.chunk_bytes))

    def _read_chunk_range(self, spec: ArraySpec, chunk: int, start: int, stop: int, mapped: bool) -> Array:
        for location, local_chunk, compressed in self._iter_locations(spec, chunk):
            key = location.get_chunk_key(local_chunk, compressed)
            if compressed or not (self.backend.is_local or spec.chunk_bytes > _MAX_WHOLE_FETCH_BYTES):
                chunk_data = self._load_chunk(key, spec.chunk_bytes, compressed)
                data = None if chunk_data is None else chunk_data[start:stop]
            else:
                data = self.backend.read(f"{self.directory}/{key}", start, stop, mapped)
            if data is not None:
                if len(data) < stop - start:
                    raise self.build_damage_error(f"its file {key} is truncated")
                self._was_compressed[spec.path] = compressed
                return data
        raise self.build_damage_error(f"its file {spec.get_chunk_key(chunk)} is missing")

    def _iter_locations(self, spec: ArraySpec, chunk: int) -> Iterator[tuple[ArraySpec, int, bool]]:
        """Yield each array, chunk number and compression state under which `chunk` of `spec` may be stored.

        The most likely comes first. All follow in the order in which a writer moves a chunk, so that a
        concurrent move cannot hide it.
        """
        locations = [(spec, chunk)]
        for first, stop in self.pieces.get(spec.path, ()):
            if first <= chunk < stop:
                locations.append((spec.get_piece_spec(first), chunk - first))
        yield *locations[-1], self._was_compressed.get(spec.path, self.compacted)
        if len(locations) > 1 and not self.backend.is_local:
            locations.reverse()  # nothing moves in an object store, and each miss costs a request
        for location in locations:
            yield *location, False
            yield *location, True

    def _load_chunk(self, key: str, size: int, compressed: bool) -> Array | None:
        """Return the whole chunk `key`, of at most `size` bytes, through the cache. None means absent.

        With `compressed`, the file is decompressed before it is cached.
        """
        cache_key = (self._generation, key)
        data = _cache.get(cache_key)
        if data is not None or size > MAX_COMPRESSED_CHUNK_BYTES:
            return data
        data = self.backend.read(f"{self.directory}/{key}", 0, 2 * size + limits.KIB if compressed else size)
        if data is None:
            return None
        if compressed:
            try:
                data = decompress_chunk(data, size)
            except (RuntimeError, ValueError, MemoryError):
                raise self.build_damage_error(f"its file {key} is truncated or corrupt") from None
        _cache.put(cache_key, data)
        return data


def split_range(start: int, stop: int, size: int) -> Iterator[Span]:
    """Split the range from `start` to `stop` at the multiples of `size`."""
    while start < stop:
        end = min(start - start % size + size, stop)
        yield start, end
        start = end


def find_equal_ranges(labels: Array) -> list[Span]:
    """Return the maximal ranges of consecutive equal elements in `labels`."""
    edges = [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist(), len(labels)]
    return list(pairwise(edges)) if len(labels) else []
