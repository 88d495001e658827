"""Chooses the values to evict, so that a recording stays within its disk budget.

Values are evicted by index row, in order of age, except in pinned windows around new non-finite values. A
chunk is deleted once every row that may refer to it is evicted. This module does no I/O.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.store.format.schema import TABLE_CHUNK_ROWS, Span
from tfdbg_broker.store.io.file_writer import BLOCK_BYTES, round_up_to_blocks
from tfdbg_broker.store.writer.appender import Appender

RUNS_BEFORE_NONFINITE = 10  # and half as many after
_MAX_PINS = 3
_USABLE_FRACTION = 0.98  # the rest is for files that are being replaced
_LOW_WATERMARK = 0.9  # evicting more than necessary lets many commits skip eviction
_MAX_ROW = 2**50


def choose_table_chunk_rows(budget: int) -> int:
    """Return a table chunk length at which the uncompressed last chunks are a small part of `budget`."""
    return min(TABLE_CHUNK_ROWS, 1 << max(10, (budget // 2000).bit_length() - 1))


class EvictionPolicy:
    """Tracks the value chunks of one recording, and evicts them to stay within `limit` bytes.

    `evicted` lists the rows evicted so far. `first_rows` has the first row of each run, and the caller
    keeps extending it.
    """

    def __init__(self, limit: int, evicted: tuple[Span, ...], first_rows: Sequence[int]) -> None:
        self.limit = limit
        self.evicted = evicted
        self.max_value_bytes = int(limit * _USABLE_FRACTION * _LOW_WATERMARK)
        self.array_count = 0
        self.expected_watches = 0
        self.capacity = limit  # bytes for values, as of the last `evict_values`
        self._first_rows = first_rows
        self._chunks: dict[tuple[Appender, int], list[int]] = {}  # the row range that uses each chunk
        self._stored_bytes = 0
        self._pins: list[tuple[int, int]] = []  # row and run
        self._nonfinite_watches: set[int] = set()

    def choose_chunk_bytes(self, watch_count: int, value_bytes: int) -> int:
        """Return the chunk size for values of `value_bytes` in a recording of `watch_count` watches.

        Each watch has a few partly evicted chunks, which together must be a small part of the budget.
        """
        watch_bytes = self.limit // (32 * max(watch_count, self.expected_watches, 32))
        return max(BLOCK_BYTES, watch_bytes, value_bytes // 8) // BLOCK_BYTES * BLOCK_BYTES

    def has_capacity_for_repeats(self, size: int) -> bool:
        """Return whether `size` bytes of repeated values can be written without risking an eviction."""
        return not self.evicted and self._stored_bytes + size < self.capacity // 2

    def register_value(self, appender: Appender, start: int, stop: int, row: int) -> None:
        """Record that bytes `start` to `stop` of `appender` hold the value of `row`."""
        size = appender.spec.chunk_bytes
        for chunk in range(start // size, (stop - 1) // size + 1):
            if rows := self._chunks.get((appender, chunk)):
                rows[1] = row
            else:
                self._chunks[appender, chunk] = [row, row]
                self._stored_bytes += _get_chunk_cost(appender)

    def share_first_value(self, appender: Appender | None, size: int, row: int) -> bool:
        """Let `row` share the first value of `appender`, of `size` bytes. Return False if it was evicted."""
        if appender is None or any(
            (appender, chunk) not in self._chunks for chunk in range(appender.spec.count_chunks(size))
        ):
            return False
        self.register_value(appender, 0, size, row)
        return True

    def register_existing_chunks(self, appender: Appender, chunk_ranges: Sequence[Span]) -> None:
        """Count the `chunk_ranges` of `appender` on disk. `register_existing_value` assigns their rows."""
        self.array_count += 1
        for chunk in (chunk for chunk_range in chunk_ranges for chunk in range(*chunk_range)):
            self._chunks[appender, chunk] = [-1, -1]
            self._stored_bytes += _get_chunk_cost(appender)

    def register_existing_value(self, appender: Appender, start: int, stop: int, row: int) -> None:
        """Record that bytes `start` to `stop` of `appender`, already on disk, hold the value of `row`."""
        size = appender.spec.chunk_bytes
        for chunk in range(start // size, (stop - 1) // size + 1):
            if rows := self._chunks.get((appender, chunk)):
                rows[:] = row if rows[0] < 0 else rows[0], row

    def pin_nonfinite_runs(self, rows: Array, watches: Array, runs: Array) -> None:
        """Pin runs, given the `rows`, `watches` and `runs` of new non-finite entries.

        The first non-finite value is pinned. It may be a harmless mask, so the latest runs in which
        another watch became non-finite are pinned too.
        """
        for position in np.sort(np.unique(watches, return_index=True)[1]).tolist():
            watch, run = int(watches[position]), int(runs[position])
            if watch not in self._nonfinite_watches:
                self._nonfinite_watches.add(watch)
                if not self._pins or run > self._pins[-1][1] + RUNS_BEFORE_NONFINITE // 2:
                    self._pins.append((int(rows[position]), run))
                    del self._pins[1 : -(_MAX_PINS - 1)]

    def evict_values(self, row_count: int, other_bytes: int) -> dict[Appender, set[int]]:
        """Extend `evicted` within the first `row_count` rows, and return the chunks to delete by array.

        `other_bytes` is the size of the data that cannot be evicted.
        """
        # Each array has directories and metadata, and so does each piece that finalization may create.
        overhead = self.array_count * BLOCK_BYTES * (4 + 2 * len(self._pins))
        self.capacity = int(self.limit * _USABLE_FRACTION) - other_bytes - overhead
        if self._stored_bytes <= max(self.capacity, 0):
            return {}
        keys = list(self._chunks)
        first_rows, last_rows = np.array(list(self._chunks.values())).T
        cost = np.array([_get_chunk_cost(appender) for appender, _ in keys])
        windows = next(
            (
                windows
                for windows, fraction in self._iter_pinned_windows()
                if cost[_compute_overlap_mask(first_rows, last_rows, windows)].sum()
                <= fraction * self.capacity
            ),
            [],
        )
        unpinned = np.flatnonzero(~_compute_overlap_mask(first_rows, last_rows, windows))
        unpinned = unpinned[np.argsort(last_rows[unpinned], kind="stable")]
        freed_bytes = cost[unpinned].cumsum()

        def find_cutoff_row(target_bytes: float) -> int:
            position = int(np.searchsorted(freed_bytes, self._stored_bytes - target_bytes))
            return int(last_rows[unpinned[position]]) + 1 if position < len(unpinned) else row_count

        # Whole runs are evicted, but from the latest run only as much as necessary.
        starts = np.asarray(self._first_rows)
        first_kept = int(np.searchsorted(starts, find_cutoff_row(self.capacity * _LOW_WATERMARK)))
        run_cutoff = int(starts[min(first_kept, len(starts) - 1)])
        kept = [*windows, (max(run_cutoff, find_cutoff_row(self.capacity)), _MAX_ROW)]
        self.evicted = _merge_spans([*self.evicted, *_invert_spans(_merge_spans(kept))])
        evicted_chunks: dict[Appender, set[int]] = {}
        is_needed = _compute_overlap_mask(first_rows, last_rows, _invert_spans(self.evicted))
        for position in np.flatnonzero(~is_needed).tolist():
            appender, chunk = keys[position]
            evicted_chunks.setdefault(appender, set()).add(chunk)
            del self._chunks[appender, chunk]
            self._stored_bytes -= _get_chunk_cost(appender)
        return evicted_chunks

    def _iter_pinned_windows(self) -> Iterator[tuple[list[Span], float]]:
        """Yield ever smaller row windows around the pins, with the allowed fraction of `capacity`."""
        for runs_before in range(RUNS_BEFORE_NONFINITE, -1, -1):
            windows = [
                (
                    self._get_run_start(run - runs_before),
                    max(row + 1, self._get_run_start(run + runs_before // 2 + 1)),
                )
                for row, run in self._pins
            ]
            yield windows, 0.5 if runs_before else 0.75
        for halvings in range(40):
            yield (
                [(row - (row - self._get_run_start(run) >> halvings), row + 1) for row, run in self._pins],
                0.5,
            )

    def _get_run_start(self, run: int) -> int:
        return self._first_rows[max(run, 0)] if run < len(self._first_rows) else _MAX_ROW


def _get_chunk_cost(appender: Appender) -> int:
    return round_up_to_blocks(appender.spec.chunk_bytes)


def _compute_overlap_mask(first_rows: Array, last_rows: Array, spans: Sequence[Span]) -> Array:
    """Return whether each inclusive range from `first_rows` to `last_rows` overlaps one of `spans`."""
    overlaps = np.zeros(len(first_rows), bool)
    for start, stop in spans:
        overlaps |= (first_rows < stop) & (last_rows >= start)
    return overlaps


def _merge_spans(spans: Sequence[Span]) -> tuple[Span, ...]:
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return tuple(merged)


def _invert_spans(spans: Sequence[Span]) -> list[Span]:
    """Return the complement of the sorted, disjoint `spans`."""
    edges = [0, *(edge for span in spans for edge in span), _MAX_ROW]
    return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]
