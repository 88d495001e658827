"""Looks up rows and entry counts by watch, and caches the results as a recording grows."""

import bisect
import threading

import numpy as np

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.store.reader.tables import EntryIndex

_SCANS_PER_SORT = 16  # sorting the index by watch costs about as much as this many scans
_SCAN_OVERHEAD_ROWS = 20_000
_NO_ROWS = np.empty(0, np.int64)


class WatchRows:
    """Finds the rows of a watch: by a scan for the first few watches, and by sorting the index for many."""

    def __init__(self) -> None:
        self._cached_rows: dict[int, tuple[int, Array]] = {}  # the scanned length and the rows, by watch
        self._sorted_length, self._order, self._starts = 0, _NO_ROWS, _NO_ROWS
        self._scan_cost = 0
        self._lock = threading.Lock()

    def get_rows(self, index: EntryIndex, watch: int) -> Array:
        """Return the rows of `watch` in `index`, as a read-only ascending array."""
        with self._lock:
            if self._scan_cost > _SCANS_PER_SORT * len(index) and len(index) > self._sorted_length:
                self._sort_by_watch(index)
            length, rows = self._cached_rows.get(watch) or self._get_sorted_rows(watch)
            if length >= len(index):
                return rows[: np.searchsorted(rows, len(index))]
            new_rows = [_find_watch_rows(index, watch, *block) for block in index.iter_blocks(length)]
            rows = np.concatenate([rows, *new_rows])
            rows.flags.writeable = False
            self._cached_rows[watch] = (len(index), rows)
            self._scan_cost += len(index) - length + _SCAN_OVERHEAD_ROWS
            return rows

    def get_last_row(self, index: EntryIndex, watch: int) -> int | None:
        """Return the last row of `watch` in `index`, or None, without finding its other rows."""
        if watch in self._cached_rows or self._sorted_length:
            rows = self.get_rows(index, watch)
            return int(rows[-1]) if len(rows) else None
        for block in index.iter_blocks(backwards=True):
            if len(rows := _find_watch_rows(index, watch, *block)):
                return int(rows[-1])
        return None

    def _get_sorted_rows(self, watch: int) -> tuple[int, Array]:
        if watch + 1 >= len(self._starts):
            return self._sorted_length, _NO_ROWS
        return self._sorted_length, self._order[self._starts[watch] : self._starts[watch + 1]]

    def _sort_by_watch(self, index: EntryIndex) -> None:
        watches = index.read("watch", 0, len(index))
        counts = np.bincount(watches)
        # NumPy sorts 16-bit keys in linear time.
        self._order = np.argsort(
            watches.astype(np.uint16) if len(counts) <= 1 << 16 else watches, kind="stable"
        )
        self._order.flags.writeable = False
        self._starts = np.concatenate([[0], counts.cumsum()])
        self._sorted_length, self._cached_rows, self._scan_cost = len(index), {}, 0


def _find_watch_rows(index: EntryIndex, watch: int, start: int, stop: int) -> Array:
    return np.flatnonzero(index.view_window(start, stop)["watch"] == watch) + start


class WatchCounts:
    """Counts the entries of each watch up to any row, starting from the nearest stored checkpoint."""

    def __init__(self) -> None:
        self._checkpoints: list[tuple[int, Array, Array]] = [(0, _NO_ROWS, _NO_ROWS)]
        self._lock = threading.Lock()

    def count_before(self, index: EntryIndex, stop: int, watch_count: int) -> tuple[Array, Array]:
        """Return the entry count and the last row, or -1, of `watch_count` watches before row `stop`.

        The rows after the nearest checkpoint are read from `index`.
        """
        step = max(1 << 16, 16 * watch_count)  # checkpoints take at most a byte for each row
        with self._lock:
            nearest = bisect.bisect_right(self._checkpoints, stop, key=lambda checkpoint: checkpoint[0]) - 1
            row, checkpoint_counts, checkpoint_last_rows = self._checkpoints[nearest]
            counts, last_rows = np.zeros(watch_count, np.int64), np.full(watch_count, -1)
            counts[: len(checkpoint_counts)], last_rows[: len(checkpoint_last_rows)] = (
                checkpoint_counts[:watch_count],
                checkpoint_last_rows[:watch_count],
            )
            while row < stop:
                watches = index.read("watch", row, min(row + step, stop)).astype(np.intp)
                counts += np.bincount(watches, minlength=watch_count)
                np.maximum.at(last_rows, watches, np.arange(row, row + len(watches)))
                row += len(watches)
                if row >= self._checkpoints[-1][0] + step:
                    self._checkpoints.append((row, counts.copy(), last_rows.copy()))
        return counts, last_rows
