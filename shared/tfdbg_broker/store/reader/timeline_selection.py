"""Resolves a time slice and an element slice against a timeline, for the terminal and the page."""

from functools import cached_property

import numpy as np

from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.common.slicing import Index, format_slice
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.errors import UserError
from tfdbg_broker.store.reader.timeline import Timeline


class TimelineSelection:
    """One or more entries of a timeline, and the index to apply to the value of each."""

    def __init__(
        self, timeline: Timeline, time: int | slice, index: Index, cursor_row: int | None = None
    ) -> None:
        """Select `index` of the entries `time` of `timeline`. Raise UserError if `time` selects none.

        Negative times count back from the last entry at or before `cursor_row`, or else from the end.
        """
        self.timeline, self.time, self.index = timeline, time, index
        self.is_range = isinstance(time, slice)
        self.times = self._resolve_times(cursor_row)

    @cached_property
    def rows(self) -> Array:
        """The row of each selected entry."""
        return np.asarray(self.timeline.rows[self.times])

    @cached_property
    def runs(self) -> Array:
        """The run of each selected entry."""
        return np.asarray(self.timeline.runs[self.times])

    @cached_property
    def form_ids(self) -> Array:
        """The index in `Recording.forms` of each selected entry."""
        return np.asarray(self.timeline.forms[self.times])

    def _resolve_times(self, cursor_row: int | None) -> Array:
        time, entry_count = self.time, len(self.timeline)
        cursor_count = entry_count
        if cursor_row is not None:
            cursor_count = int(np.searchsorted(self.timeline.rows, cursor_row, "right"))
        extent = f"{self.timeline.tensor} has {format_count(entry_count, 'entry', 'entries')}"
        if cursor_count < entry_count:
            extent += f", {cursor_count:,} of them up to the cursor"
        if isinstance(time, int):
            if not -cursor_count <= time < entry_count:
                raise UserError(f"there is no entry {time}: {extent}")
            return np.array([time + cursor_count if time < 0 else time])
        times = range(cursor_count if min(time.start or 0, time.stop or 0) < 0 else entry_count)[time]
        if not times:
            raise UserError(f"the time slice {format_slice((time,))} selects nothing: {extent}")
        return np.arange(times[0], times[-1] + np.sign(times.step), times.step)
