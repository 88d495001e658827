"""The values that a card draws: a `TimelineSelection`, read as one array."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from tfdbg_broker.common import limits, slicing
from tfdbg_broker.common.numpy_export import to_portable_array
from tfdbg_broker.common.tensors import TEXT_DTYPES, Array, Shape
from tfdbg_broker.errors import UserError
from tfdbg_broker.gateway.views.downsample import get_block_bounds
from tfdbg_broker.gateway.views.lookups import get_entry
from tfdbg_broker.gateway.views.schemas import Axis
from tfdbg_broker.store import Recording
from tfdbg_broker.store.reader.timeline_selection import TimelineSelection

_CHUNK_ELEMENTS = 1 << 20
_MAX_ELEMENTS = limits.RESPONSE_BYTES // 4


def to_real_array(values: Array) -> Array:
    """Cast `values` to a real dtype that NumPy compares quickly. Complex numbers become magnitudes."""
    values = to_portable_array(values)
    if values.dtype.kind == "c":
        return np.where(np.isnan(values), np.nan, np.abs(values))
    return values.astype(np.float32) if values.dtype in (np.float16, np.bool_) else values


class CursorSelection(TimelineSelection):
    """Entries of the watch at `cursor_row`. Negative times count back from that row."""

    def __init__(
        self, recording: Recording, cursor_row: int, time: int | slice, index: slicing.Index
    ) -> None:
        timeline = recording.get_watch_timeline(get_entry(recording, cursor_row).watch.id)
        super().__init__(timeline, time, index, cursor_row)
        self.recording = recording

    def build_time_axis(self, step: int) -> Axis:
        """Describe the selected entries as an axis with `step` entries per block."""
        count = len(self.runs)
        starts = np.arange(0, count, step)
        # A click on a block goes to its first non-finite entry, if it has one.
        is_nonfinite = self.recording.index.take("bad", self.rows)
        first_nonfinite = np.minimum.reduceat(np.where(is_nonfinite, np.arange(count), count), starts)
        rows = self.rows[np.where(first_nonfinite < count, first_nonfinite, starts)]
        if np.diff(self.runs).all():
            return Axis("run", step, *get_block_bounds(self.runs, step), rows)
        return Axis("entry", step, *get_block_bounds(self.times, step), rows)


class ValueSelection(CursorSelection):
    """The sliced values. A time range adds a leading axis, and each other axis fits the largest entry."""

    def __init__(
        self, recording: Recording, cursor_row: int, time: int | slice, index: slicing.Index
    ) -> None:
        super().__init__(recording, cursor_row, time, index)
        self.last_entry = recording.entry(int(self.rows[-1]))
        self.kept_mask = recording.index.get_kept_mask(self.rows)
        forms = np.unique(self.form_ids[self.kept_mask] if self.kept_mask.any() else self.form_ids[-1:])
        full_shapes = {form: recording.forms[form].shape for form in forms.tolist()}
        if len({len(shape) for shape in full_shapes.values()}) > 1:
            raise UserError("the selected entries differ in rank and cannot be stacked: select fewer entries")
        self.shapes = {
            form: slicing.compute_sliced_shape(shape, index) for form, shape in full_shapes.items()
        }
        self.dtype = recording.forms[int(forms[-1])].dtype
        max_shape = tuple(map(max, zip(*full_shapes.values(), strict=True)))
        # For each axis of the tensor, the integer that the slice fixes it to, if any.
        self.fixed_indexes: list[int | None] = []
        # For each axis of the sliced value, its axis in the tensor and the indexes along it.
        self.axis_labels: list[tuple[int | Literal["new"], range]] = []
        for item in slicing.expand_index(max_shape, index):
            if item is None:
                self.axis_labels.append(("new", range(1)))
                continue
            axis = len(self.fixed_indexes)
            self.fixed_indexes.append(item if isinstance(item, int) else None)
            if isinstance(item, slice):
                self.axis_labels.append((axis, range(max_shape[axis])[item]))
        value_shape = tuple(len(labels) for _, labels in self.axis_labels)
        self.shape: Shape = (len(self.rows),) * self.is_range + value_shape

    def build_axes(self, steps: list[int]) -> list[Axis]:
        """Describe each axis of `shape`, downsampled by the block size in `steps`."""
        axes = [
            Axis(source, step, *get_block_bounds(labels, step))
            for (source, labels), step in zip(self.axis_labels, steps[self.is_range :], strict=True)
        ]
        return [self.build_time_axis(steps[0]), *axes] if self.is_range else axes

    def get_entry_shape(self, position: int) -> Shape | None:
        """Return the sliced shape of the selected entry at `position`, or None if it has no value."""
        return self.shapes[int(self.form_ids[position])] if self.kept_mask[position] else None

    def read(self, position: int, inner_index: tuple[int | slice, ...] = ()) -> Array:
        """Read `inner_index` of the sliced value of the selected entry at `position`."""
        shape = self.recording.forms[self.form_ids[position]].shape
        index = slicing.compose_indices(shape, self.index, inner_index)
        return self.recording.value(int(self.rows[position]), index)

    def iter_chunks(self) -> Iterator[tuple[Array, Array]]:
        """Yield all kept data in chunks, as the positions on the first axis and the values there."""
        if math.prod(self.shape) > _MAX_ELEMENTS:
            raise UserError(
                f"{math.prod(self.shape):,} elements exceed a card's limit of {_MAX_ELEMENTS:,}: "
                "select a slice, fewer entries such as -100:, or the view of health over time"
            )
        if not self.is_range:
            value = np.atleast_1d(self.recording.view(self.last_entry.row)[(*self.index,)])
            length = max(_CHUNK_ELEMENTS // max(value[0].size, 1), 1)
            for start in range(0, len(value), length):
                yield np.arange(start, min(start + length, len(value))), value[start : start + length]
            return
        for form, shape in self.shapes.items():
            form_positions = np.flatnonzero(self.kept_mask & (self.form_ids == form))
            length = max(_CHUNK_ELEMENTS // max(math.prod(shape), 1), 1)
            for positions in np.split(form_positions, range(length, len(form_positions), length)):
                yield positions, self.recording.values(self.rows[positions], self.index)


class DifferenceSelection(ValueSelection):
    """One entry minus an entry of another recording. Equal non-finite values give zero."""

    def __init__(self, recording: Recording, cursor_row: int, subtrahend: ValueSelection) -> None:
        super().__init__(recording, cursor_row, subtrahend.time, subtrahend.index)
        self._subtrahend = subtrahend
        if self.is_range or self.last_entry.shape != subtrahend.last_entry.shape or self.dtype in TEXT_DTYPES:
            raise UserError("subtraction requires two numeric entries of the same shape")
        self.dtype = "float64"

    def read(self, position: int, inner_index: tuple[int | slice, ...] = ()) -> Array:
        """Read `inner_index` of both entries at `position`, and return the difference."""
        left, right = super().read(position, inner_index), self._subtrahend.read(position, inner_index)
        return _subtract_arrays(left, right)

    def iter_chunks(self) -> Iterator[tuple[Array, Array]]:
        """Yield the difference in chunks, as the positions on the first axis and the values there."""
        chunk_pairs = zip(super().iter_chunks(), self._subtrahend.iter_chunks(), strict=True)
        for (positions, left), (_, right) in chunk_pairs:
            yield positions, _subtract_arrays(left, right)


def _subtract_arrays(left: Array, right: Array) -> Array:
    left, right = to_portable_array(left), to_portable_array(right)
    difference = np.subtract(left, right, dtype=np.result_type(left, right, np.float64))
    is_equal = (left == right) | (np.isnan(left) & np.isnan(right))
    return to_real_array(np.where(is_equal, 0, difference))
