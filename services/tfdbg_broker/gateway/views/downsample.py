"""Reduces an array to the minimum and maximum of each block, so that no spike or non-finite value is lost."""

import numpy as np

from tfdbg_broker.common.tensors import Array, Shape
from tfdbg_broker.gateway.views.schemas import HealthFlag
from tfdbg_broker.health import NOT_OBSERVED, UNCOUNTED

# Plain integers, because NumPy would promote a uint8 array that is combined with an enum member.
NAN, NEG_INF = HealthFlag.NAN.value, HealthFlag.NEG_INF.value
POS_INF, OBSERVED = HealthFlag.POS_INF.value, HealthFlag.OBSERVED.value

# One `reduce` call per block is faster than `reduceat` from this row length or this block size on.
_MIN_ROW_LENGTH_FOR_REDUCE = 16
_MIN_BLOCK_SIZE_FOR_REDUCE = 2000


def compute_health_flags(nan: Array, neg_inf: Array, pos_inf: Array) -> Array:
    """Convert the health columns `nan`, `neg_inf` and `pos_inf` to `HealthFlag` bits."""
    flags = ((nan > 0) | (nan == UNCOUNTED)) * NAN + (neg_inf > 0) * NEG_INF + (pos_inf > 0) * POS_INF
    return np.asarray(flags + (nan != NOT_OBSERVED) * OBSERVED, np.uint8)


def compute_block_size(size: int, max_blocks: int) -> int:
    """Return the smallest block size that divides `size` elements into at most `max_blocks` blocks."""
    return max(-(-size // max(max_blocks, 1)), 1)


def get_block_bounds(labels: range | Array, step: int) -> tuple[Array, Array]:
    """Return the first and the last of `labels` in each block of size `step`."""
    last = labels[step - 1 :: step]
    return np.array(labels[::step]), np.append(last, labels[-1]) if len(labels) % step else np.array(last)


def _reduce_blocks(ufunc: np.ufunc, values: Array, starts_by_axis: list[Array]) -> Array:
    """Reduce `values` with `ufunc` over the blocks that begin at `starts_by_axis`."""
    for axis, starts in enumerate(starts_by_axis):
        if len(starts) == values.shape[axis]:
            continue
        row_length = values[(0,) * (axis + 1)].size
        has_small_blocks = values.shape[axis] < _MIN_BLOCK_SIZE_FOR_REDUCE * len(starts)
        if row_length < _MIN_ROW_LENGTH_FOR_REDUCE and (row_length > 1 or has_small_blocks):
            values = ufunc.reduceat(values, starts, axis)
        else:
            blocks = np.split(values, starts[1:], axis)
            values = np.stack([ufunc.reduce(block, axis) for block in blocks], axis)
    return values


class BlockReducer:
    """Accumulates an array chunk by chunk. A block that no chunk overlaps lacks the `OBSERVED` flag."""

    def __init__(self, shape: Shape, steps: list[int]) -> None:
        self._steps = steps
        block_counts = [-(-size // step) for size, step in zip(shape, steps, strict=True)]
        self.low, self.high = np.full(block_counts, np.nan), np.full(block_counts, np.nan)
        self.flags = np.zeros(block_counts, np.uint8)

    def add_values(self, positions: Array, values: Array) -> None:
        """Merge `values`, which lies at the ascending `positions` on axis 0 and starts at 0 on the others."""
        if not values.size:
            return
        step = self._steps[0]
        first_starts = np.unique(
            np.searchsorted(positions, range(positions[0] // step * step, positions[-1] + 1, step))
        )
        inner_starts = [
            np.arange(0, size, step) for size, step in zip(values.shape[1:], self._steps[1:], strict=True)
        ]
        starts = [first_starts, *inner_starts]
        low, high = _reduce_blocks(np.minimum, values, starts), _reduce_blocks(np.maximum, values, starts)
        flags = np.full(low.shape, OBSERVED, np.uint8)
        if (has_nan := np.isnan(low)).any():
            flags[has_nan] |= NAN
            low, high = _reduce_blocks(np.fmin, values, starts), _reduce_blocks(np.fmax, values, starts)
        if np.isinf(low).any() or np.isinf(high).any():
            flags[low == -np.inf] |= NEG_INF
            flags[high == np.inf] |= POS_INF
            finite = np.where(np.isinf(values), np.nan, values)
            low, high = _reduce_blocks(np.fmin, finite, starts), _reduce_blocks(np.fmax, finite, starts)
        index: tuple[Array | slice, ...] = (
            positions[first_starts] // step,
            *(slice(len(axis_starts)) for axis_starts in inner_starts),
        )
        self.low[index] = np.fmin(self.low[index], low)
        self.high[index] = np.fmax(self.high[index], high)
        self.flags[index] |= flags
