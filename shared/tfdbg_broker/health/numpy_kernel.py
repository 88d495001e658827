"""The health kernel in plain NumPy, for a process in which Numba cannot compile."""

import math
from collections.abc import Iterator

import numpy as np

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.health.aggregate import COUNT_FIELDS

_BLOCK_SIZE = 1 << 16  # elements; it bounds the temporary arrays


def measure_segments(values: Array, ends: Array, table: Array) -> None:
    """Fill row i of `table` with the health of the segment of `values` that ends at `ends[i]`."""
    start = 0
    with np.errstate(all="ignore"):
        for row, end in enumerate(ends.tolist()):
            table[row] = _measure_segment(values[start:end])
            start = end


def _iterate_finite_blocks(values: Array) -> Iterator[Array]:
    for start in range(0, values.size, _BLOCK_SIZE):
        block = values[start : start + _BLOCK_SIZE]
        yield block[np.isfinite(block)].astype(np.float64, copy=False)


def _measure_segment(values: Array) -> tuple[float, ...]:
    counts = np.zeros(len(COUNT_FIELDS), np.int64)
    for start in range(0, values.size, _BLOCK_SIZE):
        block = values[start : start + _BLOCK_SIZE]
        masks = np.isnan(block), block == -np.inf, block < 0, block == 0, block > 0, block == np.inf
        counts += [np.count_nonzero(mask) for mask in masks]
    nan, neg_inf, negative, zero, positive, pos_inf = counts.tolist()
    statistics = _compute_statistics(values, values.size - nan - neg_inf - pos_inf)
    return nan, neg_inf, negative - neg_inf, zero, positive - pos_inf, pos_inf, *statistics


def _compute_statistics(values: Array, finite_count: int) -> tuple[float, float, float, float]:
    """Return the minimum, maximum, mean and standard deviation of the `finite_count` finite `values`."""
    if finite_count == 0:
        return math.nan, math.nan, math.nan, math.nan
    minimum, maximum = math.inf, -math.inf
    for block in _iterate_finite_blocks(values):
        minimum, maximum = block.min(initial=minimum), block.max(initial=maximum)
    if minimum == maximum:
        return minimum, maximum, minimum, 0.0
    # Scaling by a power of two is exact, and keeps the sums from overflowing or underflowing.
    scale = math.ldexp(1.0, min(-math.frexp(max(maximum, -minimum))[1], 1000))
    mean = math.fsum((block * scale).sum() for block in _iterate_finite_blocks(values)) / finite_count
    total = squares = 0.0
    for block in _iterate_finite_blocks(values):
        deviations = block * scale - mean
        total += deviations.sum()
        squares += np.square(deviations).sum()
    variance = max(squares / finite_count - (total / finite_count) ** 2, 0.0)
    return minimum, maximum, min(max(mean / scale, minimum), maximum), math.sqrt(variance) / scale
