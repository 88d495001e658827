"""Index queries, compared with a linear search over the entries."""

import numpy as np
import pytest

from tests.unit.store.model import CLOSED, OPENED, build_entry, build_run_events, write_batches
from tfdbg_broker.health.conditions import NONFINITE
from tfdbg_broker.store.reader import queries

WATCH_COUNT, RUN_COUNT, UNOBSERVED_RUN = 5, 30, 12


@pytest.fixture
def recording(path, small_chunks):
    """Write a recording of several index chunks, with late entries, NaN, and entries without health."""
    random, batches = np.random.default_rng(0), []
    for run in range(RUN_COUNT):
        fields = {"data": None} if run == UNOBSERVED_RUN else {}
        entries = [build_entry("integer:0", run, run, **fields)]
        for watch in range(1, WATCH_COUNT if run > 8 else 3):
            entry_run = run - 3 if watch == 1 and run % 7 == 6 else run
            value = np.nan if random.random() < 0.2 else 1.0
            entries.append(build_entry(f"t{watch}:0", entry_run, value, **fields))
        batches.append(build_run_events(run, entries))
    return write_batches(path, [[OPENED], *batches, [CLOSED]], commit_interval=100)


def filter_entries(recording, watches=None, nonfinite=False, start=0, stop=None):
    return [
        entry
        for entry in recording.entries(range(recording.rows)[start:stop])
        if (watches is None or entry.watch.id in watches)
        and (not nonfinite or (entry.health is not None and entry.health.nan > 0))
    ]


@pytest.mark.parametrize("watches", [None, [], [1, 4, 99]])
@pytest.mark.parametrize("nonfinite", [False, True])
def test_selection_matches_linear_search(recording, watches, nonfinite):
    for start, stop in ((0, None), (37, 101)):
        bounds = {"watches": watches, "start": start, "stop": stop}
        entries = filter_entries(recording, nonfinite=nonfinite, **bounds)
        for by_run in (False, True):
            columns = queries.select_entries(
                recording, ("row", "watch", "uncounted"), nonfinite=nonfinite, by_run=by_run, **bounds
            )
            assert list(zip(*columns, strict=True)) == [
                (entry.row, entry.watch.id, entry.health is None and entry.dtype == "float64")
                for entry in sorted(entries, key=lambda entry: entry.run if by_run else 0)
            ]
        rows, condition = [entry.row for entry in entries] or [None], NONFINITE if nonfinite else None
        assert queries.find_row(recording, condition=condition, **bounds) == rows[0]
        assert queries.find_row(recording, condition=condition, backwards=True, **bounds) == rows[-1]


@pytest.mark.parametrize("nonfinite", [False, True])
def test_first_rows_match_linear_search(recording, nonfinite):
    first_rows = {entry.watch.id: entry.row for entry in filter_entries(recording, None, nonfinite)[::-1]}
    expected = [first_rows.get(watch, -1) for watch in range(WATCH_COUNT)]
    assert queries.find_first_rows(recording, nonfinite=nonfinite).tolist() == expected


def test_entries_without_health_are_unobserved_and_unmeasured(recording):
    assert np.flatnonzero(~queries.find_observed_runs(recording)).tolist() == [UNOBSERVED_RUN]
    assert np.flatnonzero(queries.find_observed_runs(recording, start=recording.rows - 1)).tolist() == [29]
    assert queries.count_unmeasured(recording).tolist() == [0, 1, 1, 1, 1]
