"""Computes the health of arrays. Every dtype is converted to float32 or float64 for one kernel."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tfdbg_broker.common.tensors import Array, get_numpy_dtype
from tfdbg_broker.health.aggregate import FIELDS, UNOBSERVED, combine_health, row_to_health
from tfdbg_broker.health.numpy_kernel import measure_segments
from tfdbg_broker.proto.events import Health

BATCHED_BYTES = 16 * 1024  # up to this size, copying an array next to others is cheaper than a call for it
CHUNK_ELEMENTS = 1 << 18  # elements converted at a time, so that a huge tensor needs no huge copy

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_TEXT_KINDS = "OSUT"

log = logging.getLogger(__name__)


@cache
def _load_kernel(dtype: np.dtype[Any]) -> Callable[[Array, Array, Array], None]:
    try:
        from tfdbg_broker.health import cpu_kernel

        return cpu_kernel.compile_kernel(dtype)
    except Exception as error:  # Numba is disabled, or does not work with this NumPy or on this machine
        _warn_once(f"{type(error).__name__}: {error}".splitlines()[0])
        return measure_segments


@cache
def _warn_once(cause: str) -> None:
    log.warning("health is computed with NumPy, which is slower, because Numba is unavailable (%s)", cause)


def load_kernels() -> None:
    """Load the kernels now, so that the first tensor does not wait for them."""
    _load_kernel(_FLOAT32)
    _load_kernel(_FLOAT64)


def _convert_to_float(values: Array) -> Array:
    if values.dtype is _FLOAT32:
        return values
    with np.errstate(all="ignore"):
        if values.dtype.kind != "c":
            is_narrow = values.itemsize <= 2 or values.dtype == _FLOAT32
            return values.astype(_FLOAT32 if is_narrow else _FLOAT64, copy=False)
        # Two finite parts make a finite element, even where their magnitude is too large for a float.
        magnitude = np.minimum(np.abs(values.astype(np.complex128)), np.finfo(np.float64).max)
    return np.where(np.isnan(values), np.nan, np.where(np.isinf(values), np.inf, magnitude))


def _measure_segments(flat: Array, ends: Array) -> Array:
    values = _convert_to_float(flat)
    table = np.empty((len(ends), len(FIELDS)))
    _load_kernel(values.dtype)(values, ends, table)
    return table


def _measure_array(array: Array) -> Array:
    flat = array.ravel("K")
    if flat.size <= CHUNK_ELEMENTS or flat.dtype in (_FLOAT32, _FLOAT64):
        return _measure_segments(flat, np.array([flat.size]))[0]  # type: ignore[no-any-return]
    chunk_rows = [
        _measure_array(flat[start : start + CHUNK_ELEMENTS]) for start in range(0, flat.size, CHUNK_ELEMENTS)
    ]
    return np.array(combine_health(chunk_rows))


def compute_health(array: Array | np.generic) -> Health | None:
    """Return the health of `array`, or None for text.

    A complex element is non-finite if either part is, and its statistics are those of its magnitude.
    """
    array = np.asarray(array)
    return None if array.dtype.kind in _TEXT_KINDS else row_to_health(_measure_array(array))


def compute_row_health(rows: Array) -> Array:
    """Return a health row for each row of the numeric 2-D array `rows`."""
    count, size = rows.shape
    if rows.size <= CHUNK_ELEMENTS or rows.dtype in (_FLOAT32, _FLOAT64):
        return _measure_segments(rows.ravel(), np.arange(1, count + 1) * size)
    if size > CHUNK_ELEMENTS:
        return np.array([_measure_array(row) for row in rows])
    step = CHUNK_ELEMENTS // size
    return np.concatenate([compute_row_health(rows[start : start + step]) for start in range(0, count, step)])


def _measure_groups(
    items: Sequence[Any],
    dtypes: Sequence[Any],
    get_dtype: Callable[[Any], np.dtype[Any]],
    flatten: Callable[[list[Any], np.dtype[Any]], Array],
) -> Array:
    """Return a health row for each of `items`, with one kernel call for the small ones of each dtype.

    `dtypes` has a key for each item, which `get_dtype` converts to a NumPy dtype. `flatten` concatenates
    items into a flat array of that dtype.
    """
    groups: defaultdict[Any, list[int]] = defaultdict(list)
    for index, key in enumerate(dtypes):
        groups[key].append(index)
    sizes = np.array([item.nbytes for item in items], np.int64)
    table = np.empty((len(items), len(FIELDS)))
    for key, members in groups.items():
        dtype, indices = get_dtype(key), np.array(members)
        if dtype.kind in _TEXT_KINDS:
            table[indices] = UNOBSERVED
            continue
        is_large = sizes[indices] > BATCHED_BYTES
        for index in indices[is_large].tolist():
            table[index] = _measure_array(flatten([items[index]], dtype))
        small_indices = indices[~is_large]
        if small_indices.size:
            flat = flatten([items[index] for index in small_indices.tolist()], dtype)
            table[small_indices] = _measure_segments(flat, sizes[small_indices].cumsum() // dtype.itemsize)
    return table


def _flatten_arrays(arrays: list[Array], dtype: np.dtype[Any]) -> Array:
    return arrays[0].ravel("K") if len(arrays) == 1 else np.concatenate(arrays, axis=None, dtype=dtype)


def _flatten_buffers(buffers: list[memoryview], dtype: np.dtype[Any]) -> Array:
    return np.frombuffer(buffers[0] if len(buffers) == 1 else b"".join(buffers), dtype)


def compute_health_table(arrays: Sequence[Array]) -> Array:
    """Return a health row for each of `arrays`, in the order of FIELDS. Text gets UNOBSERVED."""
    return _measure_groups(arrays, [array.dtype for array in arrays], np.dtype, _flatten_arrays)


def compute_encoded_health(dtypes: Sequence[str], buffers: Sequence[memoryview]) -> Array:
    """Return a health row for each of the encoded `buffers` of `dtypes`, without decoding each."""
    return _measure_groups(buffers, dtypes, get_numpy_dtype, _flatten_buffers)
