"""Reads values, or slices of them, at the offsets that the index stores."""

from typing import NamedTuple

import numpy as np

from tfdbg_broker.common import limits, tensors
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.store.format.schema import ArraySpec, Form, Span
from tfdbg_broker.store.io.chunk_reader import ChunkReader, find_equal_ranges
from tfdbg_broker.store.reader.indexing import (
    Key,
    StridedWindow,
    build_window,
    compute_indexed_shape,
    is_basic,
)

_MAX_SPAN_BYTES = 16 * limits.MIB  # the largest byte range that is copied to extract a slice


class ValueLocation(NamedTuple):
    """The byte offsets of values of one form in one array."""

    spec: ArraySpec
    form: Form
    offsets: Array
    sizes: Array | None  # for strings; None when `form` determines the size

    def get_size(self, position: int) -> int:
        """Return the size in bytes of the value at `position`."""
        return self.form.nbytes if self.sizes is None else int(self.sizes[position])

    def select_values(self, positions: Array | slice) -> "ValueLocation":
        """Return the location of the values at `positions`."""
        sizes = None if self.sizes is None else self.sizes[positions]
        return ValueLocation(self.spec, self.form, self.offsets[positions], sizes)


def check_location(chunks: ChunkReader, location: ValueLocation) -> None:
    """Raise the `DamagedStore` of `chunks` if `location` has an offset or a size that no writer produces."""
    min_size, sizes = location.form.nbytes, location.sizes
    is_valid = min_size <= limits.TENSOR_BYTES and (location.offsets >> 60 == 0).all()
    if not is_valid or (
        sizes is not None and not ((sizes >= min_size) & (sizes <= limits.TENSOR_BYTES)).all()
    ):
        raise chunks.build_damage_error(f"its index has an invalid offset or size in {location.spec.path}")


def read_values(chunks: ChunkReader, location: ValueLocation, key: Key) -> Array:
    """Return `value[key]` for each value of `location` in `chunks`, stacked along a new first axis."""
    check_location(chunks, location)
    dtype, shape = tensors.get_numpy_dtype(location.form.dtype), location.form.shape
    if location.form.dtype in tensors.TEXT_DTYPES or not is_basic(key):
        result = np.empty((len(location.offsets), *compute_indexed_shape(shape, key)), dtype)
        for position in range(len(result)):
            result[position, ...] = view_value(chunks, location, position)[key]
        return result
    window = build_window(dtype, shape, key)
    if not key and len(location.offsets) == 1:
        start = int(location.offsets[0])
        return chunks.read(location.spec, start, start + window.nbytes).view(dtype).reshape(1, *shape)
    result = np.empty((len(location.offsets), *window.shape), dtype)
    if window.nbytes:
        _gather_window(chunks, location.spec, location.offsets, window, result)
    return result


def view_value(chunks: ChunkReader, location: ValueLocation, position: int) -> Array:
    """Return the whole value at `position` in `location` from `chunks`. Do not keep it: it may map a file."""
    offset = int(location.offsets[position])
    data = chunks.read_view(location.spec, offset, offset + location.get_size(position)).data
    try:
        tensors.validate_tensor(location.form.dtype, location.form.shape, data)
    except tensors.InvalidTensor as error:
        raise chunks.build_damage_error(f"in {location.spec.path}, {error}") from None
    return tensors.decode(location.form.dtype, location.form.shape, data)


def _gather_window(
    chunks: ChunkReader, spec: ArraySpec, offsets: Array, window: StridedWindow, result: Array
) -> None:
    """Copy `window` of the value at each of `offsets` in the array `spec` from `chunks` into `result`."""
    low, high = window.get_bounds()
    if high - low > _MAX_SPAN_BYTES:
        for result_key, half in window.split_in_half():
            _gather_window(chunks, spec, offsets, half, result[(slice(None), *result_key)])
        return
    starts = offsets + low
    chunk_numbers = starts // spec.chunk_bytes

    def copy_entries(span: Span) -> None:
        span_starts = starts[span[0] : span[1]]
        base, last = int(span_starts.min()), int(span_starts.max())
        data = chunks.read_view(spec, base, last + high - low)
        # A view with one row for every byte at which a value could start turns the read into one gather.
        shape, strides = (last - base + 1, *window.shape), (1, *window.strides)
        rows: Array = np.ndarray(shape, window.dtype, data, window.first_byte - low, strides)
        result[span[0] : span[1]] = rows if base == last else rows[span_starts - base]

    # A value that extends into the next chunk is read separately, so that the others need no copy.
    crosses_chunks = (starts + (high - low - 1)) // spec.chunk_bytes != chunk_numbers
    chunks.backend.run_for_each(copy_entries, find_equal_ranges(2 * chunk_numbers + crosses_chunks))
