"""Evaluates NumPy indices against a shape alone, so that only the selected bytes need to be read."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from tfdbg_broker.common.tensors import Array, Shape
from tfdbg_broker.store.errors import BadIndex

Key = tuple[Any, ...]


class StridedWindow(NamedTuple):
    """A strided view of one value. `strides` and `first_byte`, the first element's offset, are in bytes."""

    dtype: np.dtype[Any]
    shape: Shape
    strides: tuple[int, ...]
    first_byte: int

    @property
    def nbytes(self) -> int:
        """The size of the selected elements in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def get_bounds(self) -> tuple[int, int]:
        """Return the smallest byte range of the value that contains the window."""
        extents = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low = self.first_byte + sum(extent for extent in extents if extent < 0)
        return low, self.first_byte + sum(extent for extent in extents if extent > 0) + self.dtype.itemsize

    def split_in_half(self) -> list[tuple[Key, "StridedWindow"]]:
        """Return two windows that partition this one, each with its index in the result."""
        axis = next(axis for axis, size in enumerate(self.shape) if size > 1)
        middle = self.shape[axis] // 2
        return [
            (
                (slice(None),) * axis + (slice(start, stop),),
                self._replace(
                    shape=(*self.shape[:axis], stop - start, *self.shape[axis + 1 :]),
                    first_byte=self.first_byte + start * self.strides[axis],
                ),
            )
            for start, stop in ((0, middle), (middle, self.shape[axis]))
        ]


def normalize_key(key: Any) -> Key:
    """Return `key` as a tuple, with integers of any type as `int` and sequences as arrays."""
    return tuple(map(_normalize_item, key if isinstance(key, tuple) else (key,)))


def _normalize_item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    array = np.asarray(item)
    if type(item) is int and array.dtype != np.int64:
        raise BadIndex(f"index {str(item)[:40]} is out of range")
    if array.dtype.kind not in "iub" and array.size:
        raise BadIndex(f"{str(item)[:40]!r} is not an index: use integers, ranges, ..., None or arrays")
    if array.ndim == 0 and array.dtype != bool:
        return operator.index(item)
    return array if array.dtype == bool else array.astype(np.intp)


def is_basic(key: Key) -> bool:
    """Return whether the normalized `key` uses basic indexing only, with no index array or mask."""
    return not any(isinstance(item, np.ndarray) for item in key)


def count_indexed_axes(key: Key) -> int:
    """Return the number of axes that the normalized `key` consumes."""
    masks = [item for item in key if isinstance(item, np.ndarray) and item.dtype == bool]
    return sum(item is not None and item is not ... for item in key) + sum(mask.ndim - 1 for mask in masks)


def compute_indexed_shape(shape: Shape, key: Key) -> Shape:
    """Return the shape of `array[key]` for an array of `shape`, or raise `BadIndex`."""
    if not key:
        return shape
    try:
        # With zero-size elements, NumPy validates any index against any shape without allocating memory.
        return tuple(np.shape(np.broadcast_to(np.empty((), "V0"), shape)[key]))
    except (IndexError, ValueError, TypeError) as error:
        raise BadIndex(f"the index does not fit shape {list(shape)}: {error}") from None


def build_window(dtype: np.dtype[Any], shape: Shape, key: Key) -> StridedWindow:
    """Return the window that the basic index `key` selects in a value of `dtype` and `shape`."""
    strides = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if not key:
        return StridedWindow(dtype, shape, tuple(strides), 0)
    result = compute_indexed_shape(shape, key)
    axes = iter(zip(shape, strides, strict=True))
    result_strides, first_byte = [], 0
    for item in key if ... in key else (*key, ...):
        if item is None:
            result_strides.append(0)
        elif item is ...:
            result_strides += [next(axes)[1] for _ in range(len(shape) - count_indexed_axes(key))]
        else:
            size, stride = next(axes)
            selected = range(size)[item]
            if isinstance(selected, range):
                result_strides.append(selected.step * stride if len(selected) > 1 else 0)
                first_byte += selected.start * stride
            else:
                first_byte += selected * stride
    return StridedWindow(dtype, result, tuple(result_strides), first_byte)


def resolve_time_index(length: int, item: Any) -> Array:
    """Return the positions that `item` selects on a time axis of `length`, in the shape of the result."""
    if isinstance(item, slice):
        compute_indexed_shape((length,), (item,))
        return np.arange(*item.indices(length))
    requested = np.asarray(item)
    if requested.dtype == bool:
        if requested.shape != (length,):
            raise BadIndex(
                f"a mask of shape {list(requested.shape)} does not fit a timeline of {length:,} entries"
            )
        return np.flatnonzero(requested)
    out_of_range = requested[(requested < -length) | (requested >= length)]
    if out_of_range.size:
        raise BadIndex(f"there is no entry {out_of_range[0]}: the timeline has {length:,}")
    return np.asarray(requested % max(length, 1))
