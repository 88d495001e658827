"""Exposes a timeline as a Dask array."""

import math
import uuid
from typing import Any

import numpy as np

from tfdbg_broker.common import limits, tensors
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.errors import UserError
from tfdbg_broker.store.errors import DamagedStore
from tfdbg_broker.store.format.schema import Form
from tfdbg_broker.store.io.chunk_reader import ChunkReader
from tfdbg_broker.store.reader.entry_reader import EntryReader
from tfdbg_broker.store.reader.indexing import compute_indexed_shape, normalize_key
from tfdbg_broker.store.reader.recording_cache import RecordingCache
from tfdbg_broker.store.reader.snapshot import RecordingSnapshot
from tfdbg_broker.store.reader.value_reader import ValueLocation, read_values

_BLOCK_BYTES = 64 * limits.MIB


class _DaskSource:
    """A serializable array-like that holds every value's offset, so that a worker reads only values."""

    def __init__(self, chunks: ChunkReader, location: ValueLocation) -> None:
        self._backend = chunks.backend
        self._recording_id = chunks.recording_id
        self._compacted = chunks.compacted
        self._pieces = chunks.pieces.get(location.spec.path, ())
        self._location = location
        self.dtype = tensors.get_numpy_dtype(location.form.dtype)
        self.shape = (len(location.offsets), *location.form.shape)
        self.ndim = len(self.shape)

    def __getitem__(self, key: Any) -> Array:
        key = normalize_key(key)
        time_index, value_key = key[0], key[1:]
        is_range = isinstance(time_index, slice)
        location = self._location.select_values(time_index if is_range else np.array([time_index]))
        if not len(location.offsets):
            return np.empty((0, *compute_indexed_shape(location.form.shape, value_key)), self.dtype)
        cache = RecordingCache(self._backend, self._recording_id)
        cache.chunks.pieces[location.spec.path] = self._pieces
        cache.chunks.invalidate_cache(self._compacted)
        try:
            values = read_values(cache.chunks, location, value_key)
        except DamagedStore:  # the recording may have been finalized since, which moves chunks
            if (commit := cache.load_latest_commit()) is None:
                raise
            cache.load_catalog(commit.manifest)
            values = read_values(cache.chunks, location, value_key)
        return values if is_range else values[0, ...]


def build_dask_array(recording: RecordingSnapshot, rows: Array, positions: Array, form: Form) -> Any:
    """Return a lazy array of the entries at `positions` in the timeline whose index rows are `rows`.

    All their values must be stored in `recording`, and have `form`.
    """
    try:
        import dask.array
    except ImportError:
        raise UserError("to_dask needs an extra: pip install 'tfdbg-broker[dask]'") from None

    shape = (len(positions), *form.shape)
    if not math.prod(shape):
        empty = np.empty(shape, tensors.get_numpy_dtype(form.dtype))
        return dask.array.from_array(empty, chunks=-1)  # type: ignore[no-untyped-call]
    [(_, location)] = recording.read_entries(rows[positions], EntryReader.locate_values, positions)
    source = _DaskSource(recording.cache.chunks, location)
    # Blocks are split along the leading axes only, so that each is one contiguous byte range.
    block_shape: list[int] = []
    value_bytes = form.nbytes if location.sizes is None else int(location.sizes.max())
    stride_bytes = value_bytes // math.prod(form.shape)
    for length in reversed(shape):
        block_shape.insert(0, max(1, min(length, _BLOCK_BYTES // stride_bytes)))
        stride_bytes *= length
    return dask.array.from_array(  # type: ignore[no-untyped-call]
        source,
        chunks=tuple(block_shape),
        name=f"timeline-{uuid.uuid4().hex}",
        asarray=False,
        fancy=False,
        meta=np.empty((0,) * len(shape), source.dtype),
    )
