"""A watch's history of values, indexed like a NumPy array."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tfdbg_broker.common import limits, tensors
from tfdbg_broker.common.tensors import Array, Shape
from tfdbg_broker.proto.events import Health
from tfdbg_broker.store.errors import BadIndex
from tfdbg_broker.store.format.schema import Form, Watch
from tfdbg_broker.store.io.chunk_reader import find_equal_ranges
from tfdbg_broker.store.reader import reprs
from tfdbg_broker.store.reader.dask_array import build_dask_array
from tfdbg_broker.store.reader.entry_reader import EntryInfo
from tfdbg_broker.store.reader.indexing import (
    Key,
    compute_indexed_shape,
    count_indexed_axes,
    is_basic,
    normalize_key,
    resolve_time_index,
)
from tfdbg_broker.store.reader.snapshot import RecordingSnapshot
from tfdbg_broker.store.reader.tables import Columns

_ITERATION_BATCH_BYTES = 64 * limits.KIB  # small values are read in batches of this size
_ALL_ENTRIES = slice(None)


class Timeline:
    """The entries of one watch, as an array whose first axis is time. Indexing reads only what it needs."""

    def __init__(self, recording: RecordingSnapshot, watch: Watch) -> None:
        self.recording = recording
        self.watch = watch
        self.tensor, self.device, self.debug_op = watch.tensor, watch.device, watch.debug_op

    @cached_property
    def rows(self) -> Array:
        """Each entry's row in the recording's index."""
        return self.recording.cache.watch_rows.get_rows(self.recording.index, self.watch.id)

    @property
    def runs(self) -> Array:
        """The run of each entry."""
        return self._columns["run"]

    @property
    def forms(self) -> Array:
        """Each entry's dtype and shape, as an index into the recording's `forms`."""
        return self._columns["form"]

    @cached_property
    def kept(self) -> Array:
        """Whether each entry's value can be read."""
        return self.recording.index.get_kept_mask(self.rows)

    @cached_property
    def health(self) -> Columns:
        """An array for each field. A count below 0 and a statistic that is NaN were not observed."""
        return Columns(Health._fields, lambda name: self._columns[name])

    @property
    def dtype(self) -> str:
        """The name of the latest entry's dtype."""
        return self._latest_form.dtype

    @property
    def shape(self) -> Shape | None:
        """The shape with time as the first axis, or None if the entries' shapes differ."""
        shapes = {self.recording.forms[form].shape for form in np.unique(self.forms).tolist()}
        return (len(self), *shapes.pop()) if len(shapes) == 1 else None

    def entry(self, position: int) -> EntryInfo:
        """Return the description of the entry at `position`, which counts from the end if negative."""
        return self.recording.entry(
            self._last_row if position == -1 else int(self.rows[resolve_time_index(len(self), position)])
        )

    def check_index(self, key: Any = ()) -> Shape:
        """Return the shape of `self[key]`, or raise its error, without reading a value.

        `key` may have an index array on the time axis only.
        """
        new_axis_count, time_index, value_key = self._split_key(normalize_key(key))
        positions = resolve_time_index(len(self), time_index)
        return (
            (1,) * new_axis_count
            + positions.shape
            + self._get_indexed_form(positions.ravel(), value_key).shape
        )

    def to_dask(self, entries: slice | Array = _ALL_ENTRIES) -> Any:
        """Return the history as a lazy Dask array, which any worker with access to the store can compute.

        `entries` selects on the time axis first, for example `kept` if some values are missing.
        """
        positions = resolve_time_index(len(self), normalize_key(entries)[0]).ravel()
        return build_dask_array(self.recording, self.rows, positions, self._get_indexed_form(positions, ()))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        for start, stop in find_equal_ranges(2 * self.forms + self.kept):
            step = max(1, _ITERATION_BATCH_BYTES // max(self.recording.forms[self.forms[start]].nbytes, 1))
            for first in range(start, stop, step):
                yield from self[first : min(first + step, stop)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(
                "copy=False is not supported: a timeline is on disk, so its array is always a copy"
            )
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> Any:
        key = normalize_key(key)
        new_axis_count, time_index, value_key = self._split_key(key)
        if not is_basic(key) and (
            new_axis_count or not is_basic(value_key) or count_indexed_axes((time_index,)) != 1
        ):
            return self._read_advanced(key, new_axis_count, time_index, value_key)
        if isinstance(time_index, int) and time_index == -1 and "rows" not in vars(self):
            result = self._read_latest(value_key)
        else:
            positions = resolve_time_index(len(self), time_index)
            result = self._read_positions(positions.ravel(), value_key)
            result = result.reshape(positions.shape + result.shape[1:])
        # As in NumPy, an index that leaves no axis gives a scalar, unless it has an ellipsis.
        return result[(None,) * new_axis_count + tuple(item for item in key if item is ...)]

    def _split_key(self, key: Key) -> tuple[int, Any, Key]:
        """Split `key` into the count of leading new axes, the time index and the index into each value."""
        if sum(item is ... for item in key) > 1:
            raise BadIndex("an index can have only one ellipsis (...)")
        new_axis_count = 0
        for position, item in enumerate(key):
            if item is None:
                new_axis_count += 1
            elif item is not ...:
                return new_axis_count, item, key[position + 1 :]
            elif count_indexed_axes(key) <= len(self._latest_form.shape):
                return new_axis_count, slice(None), key[position:]
        return new_axis_count, slice(None), ()

    def _read_latest(self, value_key: Key) -> Array:
        """Read `value_key` of the last entry without finding the other rows, unless an error names it."""
        try:
            return self.recording.values([self._last_row], value_key)[0, ...]
        except LookupError:
            return self._read_positions(np.array([len(self) - 1]), value_key)[0, ...]

    def _read_positions(self, positions: Array, value_key: Key) -> Array:
        if not len(positions):
            form = self._get_indexed_form(positions, value_key)
            return np.empty((0, *form.shape), tensors.get_numpy_dtype(form.dtype))
        return self.recording.read_entries(
            self.rows[positions], lambda entries: entries.read(value_key), positions
        )

    def _get_indexed_form(self, positions: Array, value_key: Key) -> Form:
        if not len(positions):
            return Form(self.dtype, compute_indexed_shape(self._latest_form.shape, value_key))
        return self.recording.read_entries(
            self.rows[positions], lambda entries: entries.check_readable(value_key), positions
        )

    def _read_advanced(self, key: Key, new_axis_count: int, time_index: Any, value_key: Key) -> Any:
        """Apply the advanced index `key` through NumPy, because index arrays broadcast and move axes.

        `key` consists of `new_axis_count` leading new axes, `time_index`, and `value_key` for each value.
        """
        leading_axes = (None,) * new_axis_count
        if count_indexed_axes((time_index,)) != 1:  # a mask over the first axis and further axes
            return _apply_index(self[:], key)
        positions = resolve_time_index(len(self), time_index)
        if not isinstance(time_index, slice):
            distinct, inverse = np.unique(positions, return_inverse=True)
            return _apply_index(
                self._read_positions(distinct, ()),
                (*leading_axes, inverse.reshape(positions.shape), *value_key),
            )
        full_key = (*leading_axes, slice(None), *value_key)
        if not len(positions):
            return _apply_index(self._read_positions(positions, ()), full_key)
        self._get_indexed_form(positions, value_key)
        shape = self.entry(positions[0]).shape
        time_axis = int(
            np.argmax(
                np.subtract(
                    compute_indexed_shape((2, *shape), full_key), compute_indexed_shape((1, *shape), full_key)
                )
            )
        )
        return np.concatenate(
            [self.recording.view(row)[None][full_key] for row in self.rows[positions]], time_axis
        )

    @cached_property
    def _columns(self) -> Columns:
        return self.recording.index.select_rows(self.rows)

    @cached_property
    def _last_row(self) -> int:
        row = self.recording.cache.watch_rows.get_last_row(self.recording.index, self.watch.id)
        if row is None:
            raise self.recording.cache.chunks.build_damage_error(f"its index has no entry of {self.tensor}")
        return row

    @cached_property
    def _latest_form(self) -> Form:
        return self.recording.forms[int(self.recording.index.take("form", [self._last_row])[0])]

    def __repr__(self) -> str:
        return reprs.render_text(reprs.describe_timeline(self.recording, self.rows))

    def _repr_html_(self) -> str:
        return reprs.render_html(reprs.describe_timeline(self.recording, self.rows, with_table=True))


def _apply_index(array: Array, key: Key) -> Any:
    """Return `array[key]`, raising `BadIndex` in place of NumPy's errors."""
    compute_indexed_shape(array.shape, key)
    return array[key]
