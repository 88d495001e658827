"""The compiled health kernel. Importing this module loads Numba, so it is imported on first use.

Most arrays take one pass, which sums values and squares in float64. A block with a non-finite value is first
reduced to its finite elements, and an array whose sums cancel or overflow gets a centred pass.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tfdbg_broker.common.tensors import Array

BLOCK_ELEMENTS = 2048  # fits the first-level cache, and keeps rounding errors from accumulating
# The ratio of variance to mean square below which the one-pass formula loses digits.
CANCELLATION_THRESHOLD = 1e-4
UNDERFLOW_THRESHOLD = 1e-280  # a mean square below this may have lost digits
_REORDER_FLAGS = {"reassoc", "contract", "nsz"}  # lets sums vectorize, and preserves NaN and infinity


def _compile_inner[Function: Callable[..., Any]](flags: set[str]) -> Callable[[Function], Function]:
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False, "error_model": "numpy"}
    return cast(Callable[[Function], Function], numba.njit(fastmath=flags, **options))


def _declare_extremum(name: str) -> Any:
    """Return LLVM's minimum or maximum `name`, which vectorizes. Its result for a NaN is undefined."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = arguments[0].type
        function = builder.module.declare_intrinsic(name, [kind], ir.FunctionType(kind, [kind, kind]))
        return builder.call(function, arguments, fastmath=("nnan", "nsz"))

    return intrinsic(lambda context, first, second: (first(first, first), generate_code))


_select_min, _select_max = _declare_extremum("llvm.minnum"), _declare_extremum("llvm.maxnum")


# Each loop has one element width and few accumulators, so that LLVM uses its widest vectors.
@_compile_inner(_REORDER_FLAGS)
def _sum_block(block: Array) -> tuple[float, float]:
    total = squares = 0.0
    for index in range(block.size):
        value = np.float64(block[index])
        total += value
        squares += value * value
    return total, squares


@_compile_inner(_REORDER_FLAGS)
def _scan_signs_and_range(block: Array) -> tuple[Any, Any, Any, Any]:
    negative = positive = np.int32(0)
    minimum = maximum = block[0]
    for index in range(block.size):
        value = block[index]
        negative = np.int32(negative + (value < 0))
        positive = np.int32(positive + (value > 0))
        minimum, maximum = _select_min(minimum, value), _select_max(maximum, value)
    return negative, positive, minimum, maximum


@_compile_inner(_REORDER_FLAGS)
def _count_non_finite(block: Array) -> tuple[Any, Any, Any]:
    nan = neg_inf = pos_inf = np.int32(0)
    for index in range(block.size):
        value = block[index]
        nan = np.int32(nan + (value != value))
        neg_inf = np.int32(neg_inf + (value == -np.inf))
        pos_inf = np.int32(pos_inf + (value == np.inf))
    return nan, neg_inf, pos_inf


@_compile_inner(_REORDER_FLAGS)
def _copy_finite(block: Array, scratch: Array) -> int:
    finite_count = 0
    for index in range(block.size):
        scratch[finite_count] = block[index]
        finite_count += abs(block[index]) < np.inf
    return finite_count


# Kept apart from the loop below so that the subtraction is not reordered with its sums.
@_compile_inner({"nsz"})
def _compute_deviation(value: Any, scale: float, centre: float) -> Any:
    return np.float64(value) * scale - centre if abs(value) < np.inf else 0.0


@_compile_inner(_REORDER_FLAGS)
def _sum_centred(values: Array, scale: float, centre: float) -> tuple[float, float]:
    total = squares = 0.0
    for start in range(0, values.size, BLOCK_ELEMENTS):
        block = values[start : start + BLOCK_ELEMENTS]
        block_total = block_squares = 0.0
        for index in range(block.size):
            deviation = _compute_deviation(block[index], scale, centre)
            block_total += deviation
            block_squares += deviation * deviation
        total += block_total
        squares += block_squares
    return total, squares


def _measure_segments(values: Array, ends: Array, table: Array) -> None:
    """Fill row i of `table` with the health of the segment of `values` that ends at `ends[i]`."""
    segment_start = 0
    scratch = np.empty(BLOCK_ELEMENTS, values.dtype)
    for row in range(ends.size):
        segment = values[segment_start : ends[row]]
        segment_start = ends[row]
        nan = neg_inf = negative = positive = pos_inf = 0
        minimum, maximum, total, squares = np.inf, -np.inf, 0.0, 0.0
        for start in range(0, segment.size, BLOCK_ELEMENTS):
            block = segment[start : start + BLOCK_ELEMENTS]
            sums = _sum_block(block)
            if not sums[1] < np.inf:
                counts = _count_non_finite(block)
                nan, neg_inf, pos_inf = nan + counts[0], neg_inf + counts[1], pos_inf + counts[2]
                if counts[0] + counts[1] + counts[2] == block.size:
                    continue
                block = scratch[: _copy_finite(block, scratch)]
                sums = _sum_block(block)
            scan = _scan_signs_and_range(block)
            negative, positive = negative + scan[0], positive + scan[1]
            minimum, maximum = _select_min(minimum, scan[2]), _select_max(maximum, scan[3])
            total, squares = total + sums[0], squares + sums[1]

        count = segment.size - nan - neg_inf - pos_inf
        if count == 0:
            minimum = maximum = mean = std = np.nan
        elif minimum == maximum:
            mean, std = minimum, 0.0
        else:
            mean, mean_square = total / count, squares / count
            variance = mean_square - mean * mean
            if (
                mean_square > UNDERFLOW_THRESHOLD
                and variance > CANCELLATION_THRESHOLD * mean_square
                and variance < np.inf
            ):
                std = math.sqrt(variance)
            else:
                exponent = math.frexp(maximum if maximum > -minimum else minimum)[1]
                scale = math.ldexp(1.0, -exponent if exponent > -1000 else 1000)
                if not abs(total) < np.inf:
                    mean = _sum_centred(segment, scale, 0.0)[0] / count / scale
                total, squares = _sum_centred(segment, scale, mean * scale)
                variance = squares / count - (total / count) * (total / count)
                std = math.sqrt(variance) / scale if variance > 0 else 0.0
                mean = minimum if mean < minimum else maximum if mean > maximum else mean
        table[row, 0] = nan
        table[row, 1] = neg_inf
        table[row, 2] = negative
        table[row, 3] = count - negative - positive
        table[row, 4] = positive
        table[row, 5] = pos_inf
        table[row, 6] = minimum
        table[row, 7] = maximum
        table[row, 8] = mean
        table[row, 9] = std


def compile_kernel(dtype: np.dtype[Any]) -> Callable[[Array, Array, Array], None]:
    """Return `_measure_segments` for `dtype`, float32 or float64. It is compiled once per machine."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    values = types.Array(numba.from_dtype(dtype), 1, "C", readonly=True)
    signature = types.void(values, types.int64[::1], types.float64[:, ::1])
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        kernel = numba.njit(cache=True, **options)(_measure_segments)
        _compile_with_cache(kernel, signature)
    except Exception:  # the cache directory is missing, read-only or full
        kernel = numba.njit(**options)(_measure_segments)
        kernel.compile(signature)
    kernel.disable_compile()
    return cast(Callable[[Array, Array, Array], None], kernel)


def _compile_with_cache(kernel: Any, signature: Any) -> None:
    """Load `signature` into the dispatcher `kernel`, and rebuild Numba's cache if it is corrupt."""
    # Deserializing a corrupt file can raise any exception.
    with contextlib.suppress(Exception):
        kernel.compile(signature)
    # Two processes that fill the cache at once can also leave one signature's code under another's key.
    if signature.args not in kernel.signatures:
        kernel.recompile()  # the public method that empties the cache index
        kernel.compile(signature)
