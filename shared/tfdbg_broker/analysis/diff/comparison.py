"""Compares paired entries: by their values where both were kept, and otherwise by their health."""

import math
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfdbg_broker.analysis.dataflow.run_dataflow import SUMMARY_DEBUG_OPS
from tfdbg_broker.common import limits
from tfdbg_broker.common.tensors import TEXT_DTYPES, Array, Shape
from tfdbg_broker.health import FIELDS, NON_FINITE_COLUMNS, NOT_OBSERVED, STATISTIC_COLUMNS, UNCOUNTED
from tfdbg_broker.store import Recording

# How a pair can be compared.
NOT_COMPARED, BY_SHAPE, BY_HEALTH, BY_VALUE = range(4)

_CHUNK_ELEMENTS = limits.MIB  # elements read at a time, for a tensor of any size
_ROUNDING_MARGIN = 0.999
_MEAN_COLUMN, _STD_COLUMN = map(FIELDS.index, ("mean", "std"))
# The text of a handle holds names and addresses that differ between processes.
_HANDLE_DTYPES = TEXT_DTYPES - {"string"}

Key = tuple[int | slice, ...]


@dataclass(frozen=True)
class Tolerance:
    """The relative and absolute tolerance. With `atol` None, it follows each tensor's magnitude."""

    rtol: float
    atol: float | None

    def compute_absolute_tolerance(self, magnitude: Array) -> Array:
        """Return the absolute tolerance for tensors with each largest `magnitude`.

        The rounding error of an element near zero is proportional to the tensor's other elements.
        """
        if self.atol is not None:
            return np.full_like(magnitude, self.atol)
        return np.asarray(self.rtol / 10 * np.minimum(magnitude, 1.0))


class ValueDifference(NamedTuple):
    """The difference between two values of one shape."""

    mismatch_count: int = 0  # elements beyond the tolerance
    error: float = 0.0  # the largest difference, beyond the tolerance if any is
    element_index: tuple[int, ...] = ()


def _get_summary_watch_mask(recording: Recording) -> Array:
    return np.array([watch.debug_op in SUMMARY_DEBUG_OPS for watch in recording.watches], bool)


def _iter_chunk_keys(shape: Shape) -> Iterator[Key]:
    if math.prod(shape) <= _CHUNK_ELEMENTS:
        yield ()
        return
    step = _CHUNK_ELEMENTS // math.prod(shape[1:])
    for start in range(0, shape[0], step or 1):
        if step:
            yield (slice(start, start + step),)
        else:
            yield from ((start, *inner_key) for inner_key in _iter_chunk_keys(shape[1:]))


def _has_same_bytes(left: Array, right: Array) -> bool:
    if left.dtype != right.dtype or left.dtype == object:
        return False
    width = "u8" if left.nbytes % 8 == 0 else "u1"
    return bool((left.reshape(-1).view(width) == right.reshape(-1).view(width)).all())


def _is_certainly_close(left: Array, right: Array, rtol: float, atol: Array) -> bool:
    """Return True only if `left` and `right` are within `rtol` and `atol`, without widening to float64.

    A margin covers the rounding of this test. False means that `_compute_errors` must decide.
    """
    if not left.dtype == right.dtype == np.float32:
        return False
    with np.errstate(all="ignore"):
        left, right = left.reshape(len(atol), -1), right.reshape(len(atol), -1)
        errors, allowed = left - right, np.abs(left)
        allowed *= np.float32(rtol * _ROUNDING_MARGIN)
        allowed += (atol[:, None] * _ROUNDING_MARGIN).astype(np.float32)
        return bool((np.abs(errors, out=errors) < allowed).all())


def _compute_errors(left: Array, right: Array, rtol: float, atol: Array) -> tuple[Array, Array]:
    """Return each element's error between `left` and `right`, and whether it exceeds the tolerance.

    `rtol` is relative to the larger magnitude, and `atol` has one number per entry.
    """
    kinds = left.dtype.kind + right.dtype.kind
    if "O" in kinds:
        unequal = np.asarray(left != right)
        return np.where(unequal, np.inf, 0.0), unequal
    with np.errstate(all="ignore"):
        wide_dtype = np.complex128 if "c" in kinds else np.float64
        wide_left, wide_right = left.astype(wide_dtype), right.astype(wide_dtype)
        errors = np.abs(wide_left - wide_right)
        if set(kinds) <= set("biu"):
            return errors, np.asarray(left != right)
        if not np.isfinite(errors).all():
            is_equal = (wide_left == wide_right) | (np.isnan(wide_left) & np.isnan(wide_right))
            errors = np.where(is_equal, 0.0, np.where(np.isnan(errors), np.inf, errors))
        magnitudes = np.maximum(np.abs(wide_left), np.abs(wide_right))
        allowed = atol.reshape(-1, *[1] * (left.ndim - 1)) + rtol * magnitudes
        return errors, (errors > allowed) | np.isinf(errors)


class EntryPairs:
    """Corresponding rows of the `left` and `right` recordings, with the method that can compare each pair."""

    def __init__(
        self, recordings: tuple[Recording, Recording], rows: Array, other_rows: Array, tolerance: Tolerance
    ) -> None:
        self.rows, self.other_rows = rows, other_rows
        self.left, self.right = recordings
        self._tolerance = tolerance
        self._left_columns = self.left.index.select_rows(rows)
        self._right_columns = self.right.index.select_rows(other_rows)
        self.watches = self._left_columns["watch"]
        self.methods = self._select_methods()

    def _select_methods(self) -> Array:
        left, right = self._left_columns, self._right_columns
        form_count = len(self.right.forms)
        pairs, form_indices = np.unique(
            left["form"].astype(np.int64) * form_count + right["form"], return_inverse=True
        )
        forms = [
            (self.left.forms[pair // form_count], self.right.forms[pair % form_count])
            for pair in pairs.tolist()
        ]
        has_other_shape = np.array([form.shape != other.shape for form, other in forms], bool)[form_indices]
        is_handle = np.array(
            [not _HANDLE_DTYPES.isdisjoint((form.dtype, other.dtype)) for form, other in forms], bool
        )[form_indices]
        is_kept = self.left.index.get_kept_mask(self.rows) & self.right.index.get_kept_mask(self.other_rows)
        for recording, columns in ((self.left, left), (self.right, right)):
            has_full_value = ~_get_summary_watch_mask(recording)[columns["watch"]]
            is_kept, has_other_shape = is_kept & has_full_value, has_other_shape & has_full_value
        methods = np.where(is_kept, BY_VALUE, NOT_COMPARED)
        if not is_kept.all():
            methods[~is_kept & (left["nan"] != NOT_OBSERVED) & (right["nan"] != NOT_OBSERVED)] = BY_HEALTH
        methods[has_other_shape] = BY_SHAPE
        methods[is_handle | ~(left["initialized"] & right["initialized"])] = NOT_COMPARED
        return methods

    def find_evicted(self) -> Array:
        """Return a mask of the pairs that were compared by health only because a value was evicted."""
        if not (self.left.evicted or self.right.evicted):
            return np.zeros(len(self.rows), bool)
        return np.asarray(
            (self.methods == BY_HEALTH)
            & (self._left_columns["storage"] >= 0)
            & (self._right_columns["storage"] >= 0)
        )

    def find_unmeasured(self) -> tuple[Array, Array]:
        """Return masks of the pairs of numbers, and of strings, that lack both values and statistics.

        Handles, and tensors that are uninitialized in both recordings, have nothing to compare.
        """
        if (self.methods == BY_VALUE).all():
            return np.zeros(len(self.rows), bool), np.zeros(len(self.rows), bool)
        left, right = self._left_columns, self._right_columns
        is_unmeasured = (self.methods == NOT_COMPARED) & (left["initialized"] | right["initialized"])
        is_text = np.zeros(len(self.rows), bool)
        for columns in (left, right):
            # Some debug modes count non-finite elements and nothing else.
            no_mean = np.flatnonzero((self.methods == BY_HEALTH) & np.isnan(columns["mean"]))
            if no_mean.size:
                finite_counts = sum(columns[name][no_mean] for name in ("negative", "zero", "positive"))
                is_unmeasured[no_mean] |= finite_counts != 0
        for recording, columns in ((self.left, left), (self.right, right)):
            dtypes = [form.dtype for form in recording.forms]
            is_unmeasured &= ~np.isin(dtypes, list(_HANDLE_DTYPES))[columns["form"]]
            is_text |= np.isin(dtypes, ["string"])[columns["form"]]
        return is_unmeasured & ~is_text, is_unmeasured & is_text

    def compute_magnitudes(self, indices: Array) -> Array:
        """Return the largest finite magnitude in either entry of each pair at `indices`."""
        tables = (
            self.left.index.select_rows(self.rows[indices]),
            self.right.index.select_rows(self.other_rows[indices]),
        )
        extremes = [np.abs(table[name]) for table in tables for name in ("min", "max")]
        return np.asarray(np.fmax.reduce([np.zeros(len(indices)), *extremes]))

    def find_differences(self, executor: Executor) -> Array:
        """Return the indices of the pairs that differ beyond the tolerance. `executor` reads the values."""
        differs = self.methods == BY_SHAPE
        by_health = np.flatnonzero(self.methods == BY_HEALTH)
        differs[by_health] = self.compare_health(by_health)[1].any(axis=1)
        for indices in executor.map(self._find_batch_differences, self._iter_batches()):
            differs[indices] = True
        return np.flatnonzero(differs)

    def _iter_batches(self) -> Iterator[tuple[Array, Key]]:
        """Yield the pair indices and key of reads of bounded size, each from one array of each recording."""
        indices = np.flatnonzero(self.methods == BY_VALUE)
        keys = np.stack(
            [self._right_columns["form"][indices], self._left_columns["form"][indices], self.watches[indices]]
        )
        order = np.lexsort(keys)
        boundaries = np.flatnonzero(np.diff(keys[:, order]).any(axis=0)) + 1
        for group in np.split(indices[order], boundaries) if indices.size else ():
            shape = self.left.forms[self._left_columns["form"][group[0]]].shape
            step = max(_CHUNK_ELEMENTS // max(math.prod(shape), 1), 1)
            for start in range(0, len(group), step):
                for key in _iter_chunk_keys(shape):
                    yield group[start : start + step], key

    def _read_values(self, indices: Array, key: Key) -> tuple[Array, Array]:
        if len(indices) == 1 and not key:
            row, other_row = int(self.rows[indices[0]]), int(self.other_rows[indices[0]])
            return self.left.view(row)[None], self.right.view(other_row)[None]
        return self.left.values(self.rows[indices], key), self.right.values(self.other_rows[indices], key)

    def _find_batch_differences(self, batch: tuple[Array, Key]) -> Array:
        indices, key = batch
        left, right = self._read_values(indices, key)
        if not left.size or _has_same_bytes(left, right):
            return indices[:0]
        rtol, atol = (
            self._tolerance.rtol,
            self._tolerance.compute_absolute_tolerance(self.compute_magnitudes(indices)),
        )
        if _is_certainly_close(left, right, rtol, atol):
            return indices[:0]
        is_mismatch = _compute_errors(left, right, rtol, atol)[1]
        return np.asarray(indices[is_mismatch.reshape(len(indices), -1).any(axis=1)])

    def compare_values(self, pair_index: int) -> ValueDifference:
        """Compare all elements of the pair at `pair_index`."""
        indices, difference = np.array([pair_index]), ValueDifference()
        atol = self._tolerance.compute_absolute_tolerance(self.compute_magnitudes(indices))
        for key in _iter_chunk_keys(self.left.forms[self._left_columns["form"][pair_index]].shape):
            left, right = self._read_values(indices, key)
            if not left.size or _has_same_bytes(left, right):
                continue
            errors, is_mismatch = (
                array[0] for array in _compute_errors(left, right, self._tolerance.rtol, atol)
            )
            count = int(np.count_nonzero(is_mismatch))
            error_index = np.unravel_index(
                np.argmax(np.where(is_mismatch, errors, -1) if count else errors), errors.shape
            )
            if (bool(count), errors[error_index]) > (bool(difference.mismatch_count), difference.error):
                index = list(map(int, error_index))
                if key and isinstance(key[-1], slice):
                    index[0] += key[-1].start
                difference = ValueDifference(
                    difference.mismatch_count,
                    float(errors[error_index]),
                    (*(item for item in key if isinstance(item, int)), *index),
                )
            difference = difference._replace(mismatch_count=difference.mismatch_count + count)
        return difference

    def compare_health(self, indices: Array) -> tuple[Array, Array]:
        """Return the error of each health field of the pairs at `indices`, and whether it is too large."""
        left = self.left.index.read_health(self.rows[indices])
        right = self.right.index.read_health(self.other_rows[indices])
        errors, allowed = np.zeros_like(left), np.zeros_like(left)
        # Counts of signs and zeros are excluded, since rounding alone changes them.
        counts, other_counts = left[:, NON_FINITE_COLUMNS], right[:, NON_FINITE_COLUMNS]
        unequal = (counts != other_counts) & (counts >= 0) & (other_counts >= 0)
        for uncounted, other in ((counts, other_counts), (other_counts, counts)):
            unequal[:, 0] |= (uncounted[:, 0] == UNCOUNTED) & (other == 0).all(axis=1)
        errors[:, NON_FINITE_COLUMNS] = np.where(unequal, np.inf, 0)
        with np.errstate(all="ignore"):
            errors[:, STATISTIC_COLUMNS] = np.nan_to_num(
                np.abs(left[:, STATISTIC_COLUMNS] - right[:, STATISTIC_COLUMNS]), posinf=np.inf
            )
            magnitudes = np.maximum(np.abs(left), np.abs(right))
            magnitudes[:, _MEAN_COLUMN] = magnitudes[:, _STD_COLUMN] = np.hypot(
                magnitudes[:, _MEAN_COLUMN], magnitudes[:, _STD_COLUMN]
            )
            atol = self._tolerance.compute_absolute_tolerance(self.compute_magnitudes(indices))
            allowed[:, STATISTIC_COLUMNS] = (
                atol[:, None] + self._tolerance.rtol * magnitudes[:, STATISTIC_COLUMNS]
            )
        return errors, errors > allowed

    def compute_error(self, pair_index: int) -> float:
        """Return the largest error of the pair at `pair_index`, or infinity if its shapes differ."""
        if self.methods[pair_index] == BY_VALUE:
            return self.compare_values(pair_index).error
        if self.methods[pair_index] == BY_HEALTH:
            return float(self.compare_health(np.array([pair_index]))[0].max())
        return math.inf
