"""Indexes the non-finite entries of a recording by run, so that only a few runs need to be traced."""

from collections.abc import Collection, Iterator

import numpy as np

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.store import Recording
from tfdbg_broker.store.reader.queries import select_entries


class NonFiniteIndex:
    """The run and the watch of each non-finite entry of a recording, sorted by run."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._runs, self._watches, nan_counts = select_entries(
            recording, ("run", "watch", "nan"), nonfinite=True, by_run=True
        )
        self._has_nan = nan_counts > 0

    def __len__(self) -> int:
        return len(self._runs)

    def iter_distinct_runs(self, failed_runs: Collection[int] = ()) -> Iterator[tuple[int, set[int]]]:
        """Yield each run that differs from all earlier ones, with its non-finite watches.

        Runs differ in their kind, in which watches have a NaN or only infinities, in being complete, or in
        being one of `failed_runs`.
        """
        if not len(self):
            return
        starts = np.flatnonzero(np.diff(self._runs, prepend=-1))
        runs, table = self._runs[starts], self._recording.runs
        codes = np.random.default_rng(0).integers(
            2**63, size=2 * self._recording.watch_count, dtype=np.uint64
        )
        signatures = np.add.reduceat(codes[2 * self._watches + self._has_nan], starts)
        signatures += (2 * table.kind[runs] + table.complete[runs]).astype(np.uint64)
        signatures += np.isin(runs, list(failed_runs)).astype(np.uint64) << np.uint64(62)
        stops = np.append(starts[1:], len(self))
        for index in np.sort(np.unique(signatures, return_index=True)[1]).tolist():
            yield int(runs[index]), set(self._watches[starts[index] : stops[index]].tolist())

    def find_runs(self, watches: list[int]) -> Array:
        """Return the runs in which any of `watches` is non-finite."""
        runs = self._runs[np.isin(self._watches, watches, kind="sort")]
        return runs[np.diff(runs, prepend=-1) > 0]
