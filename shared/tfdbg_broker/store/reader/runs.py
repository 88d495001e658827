"""A recording's runs: the `runs` table, overlaid with each run's last row in `run_updates`."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.proto.events import RunKind
from tfdbg_broker.store.errors import BadIndex
from tfdbg_broker.store.reader.tables import Table


class RunInfo(NamedTuple):
    """The description of one run. Times are in seconds since the epoch."""

    run: int
    started: float
    ended: float | None  # None while the run is open, or if its end was not recorded
    kind: RunKind
    complete: bool
    first_row: int


class Runs:
    """A sequence of `RunInfo`, whose fields are also available as arrays with one element per run."""

    def __init__(self, starts: Table, updates: Table, kinds: list[RunKind]) -> None:
        self._starts = starts
        self._updates = updates
        self.kinds = kinds

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[RunInfo]:
        columns = (self.started, self.ended, self.kind, self.complete, self.first_row)
        for run, row in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
            yield self._build_info(run, *row)

    def normalize_index(self, run: int) -> int:
        """Return the non-negative number of `run`, which counts from the end if negative."""
        if not -len(self) <= run < len(self):
            raise BadIndex(f"there is no run {run}: the recording has {len(self):,}")
        return int(run) % len(self)

    def __getitem__(self, run: int) -> RunInfo:
        run = self.normalize_index(run)
        ended, kind, complete = math.nan, self._starts["kind"][run], False
        if (update := self._last_update[run]) >= 0:
            ended, kind, complete = (self._updates[name][update] for name in ("ended", "kind", "complete"))
        return self._build_info(run, self.started[run], ended, kind, complete, self.first_row[run])

    def _build_info(
        self, run: int, started: float, ended: float, kind: int, complete: bool, row: int
    ) -> RunInfo:
        end = None if math.isnan(ended) else float(ended)
        return RunInfo(run, float(started), end, self.kinds[kind], bool(complete), int(row))

    def __repr__(self) -> str:
        return f"<{len(self):,} runs>"

    @property
    def started(self) -> Array:
        """The start time of each run."""
        return self._starts["started"]

    @property
    def first_row(self) -> Array:
        """The index row at which each run starts."""
        return self._starts["first_row"]

    @cached_property
    def ended(self) -> Array:
        """The end time of each run, or NaN."""
        return self._apply_updates("ended", np.full(len(self), np.nan))

    @cached_property
    def kind(self) -> Array:
        """The kind of each run, as an index into `kinds`."""
        return self._apply_updates("kind", self._starts["kind"].copy())

    @cached_property
    def complete(self) -> Array:
        """Whether each run ended normally."""
        return self._apply_updates("complete", np.zeros(len(self), bool))

    @cached_property
    def _last_update(self) -> Array:
        """The last row of `run_updates` for each run, or -1."""
        last = np.full(len(self), -1)
        np.maximum.at(last, self._updates["run"], np.arange(len(self._updates)))
        return last

    def _apply_updates(self, name: str, column: Array) -> Array:
        is_updated = self._last_update >= 0
        column[is_updated] = self._updates[name][self._last_update[is_updated]]
        return column
