"""Decides which runs, tensors and entries of two recordings correspond."""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from tfdbg_broker.analysis.dataflow.run_dataflow import get_preferred_watches
from tfdbg_broker.analysis.diff.node_features import strip_numbering
from tfdbg_broker.common.tensors import Array, get_node_name
from tfdbg_broker.proto.events import RunKind
from tfdbg_broker.store import Recording


def match_watches(recording: Recording, other: Recording, nodes: dict[str, str], tensors: list[str]) -> Array:
    """Return, for each watch of `recording`, the id of its counterpart in `other`, or -1.

    `nodes` are the paired nodes. Only the watches of `tensors` get a counterpart.
    """
    counterparts = np.full(len(recording.watches), -1, np.int64)
    for tensor in tensors:
        name = get_node_name(tensor)
        other_tensor = nodes[name] + tensor[len(name) :] if name in nodes else None
        if other_tensor is None or not other.get_watches(other_tensor):
            continue
        left = sorted(
            get_preferred_watches(recording, tensor), key=lambda watch: recording.watches[watch].device
        )
        right = sorted(
            get_preferred_watches(other, other_tensor), key=lambda watch: other.watches[watch].device
        )
        counterparts[left[: len(right)]] = right[: len(left)]
    return counterparts


def _categorize_runs(recording: Recording, category_ids: dict[Hashable, int]) -> list[int]:
    """Return a category for the phase and results of each run of `recording`.

    New categories are added to `category_ids`.
    """

    def get_category(kind: RunKind) -> int:
        key = (
            kind.phase,
            frozenset(map(strip_numbering, kind.fetches)),
            frozenset(map(strip_numbering, kind.targets)),
        )
        return category_ids.setdefault(key, len(category_ids))

    categories = [get_category(kind) for kind in recording.runs.kinds]
    return [categories[kind] for kind in recording.runs.kind.tolist()]


def _infer_incomplete_categories(
    recordings: tuple[Recording, Recording], categories: tuple[list[int], list[int]]
) -> None:
    """Assign the complete runs' category to the incomplete runs in `categories`, if there is only one.

    `categories` has a list for each of `recordings`. A probe learns a run's phase and results at its end, so
    an incomplete run has a category of its own.
    """
    complete_categories = {
        category
        for recording, run_categories in zip(recordings, categories, strict=True)
        for category in np.array(run_categories, np.int64)[recording.runs.complete].tolist()
    }
    if len(complete_categories) == 1:
        for run_categories in categories:
            run_categories[:] = [*complete_categories] * len(run_categories)


def match_runs(recording: Recording, other: Recording) -> Array:
    """Pair the runs of `recording` and `other` in order, omitting those that only one of them has."""
    category_ids: dict[Hashable, int] = {}
    left, right = _categorize_runs(recording, category_ids), _categorize_runs(other, category_ids)
    _infer_incomplete_categories((recording, other), (left, right))
    remaining, other_remaining = Counter(left), Counter(right)
    shared = remaining.keys() & other_remaining.keys()
    pairs, run, other_run = [], 0, 0
    while run < len(left) and other_run < len(right):
        category, other_category = left[run], right[other_run]
        if category == other_category or not (category in shared or other_category in shared):
            pairs.append((run, other_run))
            increments = 1, 1
        else:
            # Skip the run whose category has the larger surplus.
            surplus = remaining[category] / (other_remaining[category] + 1e-9)
            other_surplus = other_remaining[other_category] / (remaining[other_category] + 1e-9)
            increments = (1, 0) if surplus >= other_surplus else (0, 1)
        remaining[category] -= increments[0]
        other_remaining[other_category] -= increments[1]
        run, other_run = run + increments[0], other_run + increments[1]
    return np.array(pairs, np.int64).reshape(-1, 2)


class RunRows:
    """Looks up the rows of many runs at once."""

    def __init__(self, recording: Recording) -> None:
        runs = recording.index["run"]
        self._order = np.argsort(runs, kind="stable") if (runs[1:] < runs[:-1]).any() else None
        self.counts = np.bincount(runs, minlength=recording.run_count)
        self._starts = np.cumsum(self.counts) - self.counts

    def get_rows(self, runs: Array) -> tuple[Array, Array]:
        """Return the rows of `runs`, and for each row the index of its run in `runs`."""
        counts = self.counts[runs]
        indices = np.repeat(np.arange(len(runs)), counts)
        offsets = np.arange(counts.sum()) + (self._starts[runs] - (np.cumsum(counts) - counts))[indices]
        return offsets if self._order is None else self._order[offsets], indices


def find_resent_entries(recording: Recording, rows: Array, keys: Array) -> Array:
    """Return a mask of the `rows` that repeat the previous row with their key in `keys`, to add its value.

    `rows` are in `recording`. A probe resends an input of the op that produced a run's first non-finite
    value.
    """
    order = np.argsort(keys, kind="stable")
    has_value = recording.index.take("storage", rows)[order] >= 0
    repeat_indices = np.flatnonzero((np.diff(keys[order]) == 0) & has_value[1:] & ~has_value[:-1])
    earlier, later = order[repeat_indices], order[repeat_indices + 1]
    is_resent = np.zeros(len(rows), bool)
    if repeat_indices.size:
        healths = [recording.index.read_health(rows[indices]) for indices in (earlier, later)]
        is_resent[later] = np.isclose(healths[0], healths[1], rtol=1e-9, atol=0, equal_nan=True).all(axis=1)
    return is_resent


def pair_by_key(keys: Array, other_keys: Array) -> tuple[Array, Array]:
    """Return the indices that pair the n-th occurrence of a key in `keys` with its n-th in `other_keys`."""
    if np.array_equal(keys, other_keys):
        return np.arange(len(keys)), np.arange(len(keys))
    order, other_order = np.argsort(keys, kind="stable"), np.argsort(other_keys, kind="stable")
    left, right = keys[order], other_keys[other_order]
    offsets = right.searchsorted(left) + np.arange(len(left)) - left.searchsorted(left)
    is_paired = offsets < right.searchsorted(left, "right")
    counterparts = np.full(len(keys), -1)
    counterparts[order[is_paired]] = other_order[offsets[is_paired]]
    paired_indices = np.flatnonzero(counterparts >= 0)
    return paired_indices, counterparts[paired_indices]
