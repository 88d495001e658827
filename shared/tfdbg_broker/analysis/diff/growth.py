"""Samples how the error of a tensor grows over the runs of two recordings."""

import math

import numpy as np

from tfdbg_broker.analysis.diff.comparison import BY_HEALTH, NOT_COMPARED, EntryPairs, Tolerance
from tfdbg_broker.analysis.diff.results import Difference, Growth
from tfdbg_broker.common import limits
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.store import Recording

_MIN_SAMPLED_RUNS, _MAX_SAMPLED_RUNS = 3, 40
_MAX_SAMPLED_BYTES = 256 * limits.MIB  # of one tensor's values, over all sampled runs
_MAX_RESULTS = 2
_MAX_ENTRIES_PER_RUN = 4  # the last ones, for a tensor that repeats inside a run


def compute_growths(
    recordings: tuple[Recording, Recording],
    run_pairs: Array,
    counterparts: Array,
    tolerance: Tolerance,
    first: Difference,
) -> list[Growth]:
    """Compute the growth for the tensor of the difference `first`, and then for the results of its run.

    `run_pairs` and `counterparts` are the matched runs and watches of `recordings`, whose entries are
    compared under `tolerance`.
    """
    recording, last_run = recordings[0], int(run_pairs[-1, 0])
    fetches = (*recording.run(first.run).kind.fetches, *recording.run(last_run).kind.fetches)
    results = [tensor for tensor in dict.fromkeys(fetches) if tensor in recording and tensor != first.tensor]
    watches = [recording.entry(first.row).watch.id]
    watches += [recording.get_watches(tensor)[0].id for tensor in results[:_MAX_RESULTS]]
    growths = (
        _compute_growth(recordings, run_pairs, (watch, int(counterparts[watch])), tolerance, first.run)
        for watch in watches
        if counterparts[watch] >= 0
    )
    return [growth for growth in growths if growth.runs]


def _compute_growth(
    recordings: tuple[Recording, Recording],
    run_pairs: Array,
    watches: tuple[int, int],
    tolerance: Tolerance,
    first_run: int,
) -> Growth:
    """Sample the error between `watches` at evenly spaced runs, at `first_run`, and just before it.

    `watches` has one watch of each of `recordings`. The runs are chosen from `run_pairs`, and their entries
    are compared under `tolerance`.
    """
    left, right = recordings[0].get_watch_timeline(watches[0]), recordings[1].get_watch_timeline(watches[1])
    run_pairs = run_pairs[np.isin(run_pairs[:, 0], left.runs) & np.isin(run_pairs[:, 1], right.runs)]
    entry_bytes = 4 * math.prod(left.entry(-1).shape) + 1
    sample_limit = max(min(_MAX_SAMPLED_RUNS, _MAX_SAMPLED_BYTES // entry_bytes), _MIN_SAMPLED_RUNS)
    first_index = int(run_pairs[:, 0].searchsorted(first_run))
    spaced = np.linspace(0, len(run_pairs) - 1, min(len(run_pairs), sample_limit)).round().astype(int)
    sampled = np.unique([*spaced, first_index - 1, first_index])
    runs, errors, by_health = [], [], False
    for run, other_run in run_pairs[sampled[(sampled >= 0) & (sampled < len(run_pairs))]].tolist():
        rows, other_rows = left.rows[left.runs == run], right.rows[right.runs == other_run]
        entry_count = min(len(rows), len(other_rows))
        last_entries = slice(max(entry_count - _MAX_ENTRIES_PER_RUN, 0), entry_count)
        pairs = EntryPairs(recordings, rows[last_entries], other_rows[last_entries], tolerance)
        if (indices := np.flatnonzero(pairs.methods != NOT_COMPARED)).size:
            runs.append(run)
            errors.append(max(map(pairs.compute_error, indices.tolist())))
            by_health |= bool((pairs.methods == BY_HEALTH).any())
    return Growth(left.tensor, runs, errors, by_health)
