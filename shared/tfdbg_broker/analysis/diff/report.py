"""Aligns two recordings, compares their entries in execution order, and assembles the `Comparison`."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tfdbg_broker.analysis.coverage import has_missed_runs
from tfdbg_broker.analysis.dataflow.run_dataflow import get_preferred_watches
from tfdbg_broker.analysis.diff import gaps as diff_gaps
from tfdbg_broker.analysis.diff.alignment import (
    RunRows,
    find_resent_entries,
    match_runs,
    match_watches,
    pair_by_key,
)
from tfdbg_broker.analysis.diff.comparison import BY_HEALTH, BY_VALUE, EntryPairs, Tolerance
from tfdbg_broker.analysis.diff.differences import build_run_differences
from tfdbg_broker.analysis.diff.graph_divergence import find_divergence
from tfdbg_broker.analysis.diff.growth import compute_growths
from tfdbg_broker.analysis.diff.node_features import NodeFeatures
from tfdbg_broker.analysis.diff.node_matcher import NodeMatcher, match_results
from tfdbg_broker.analysis.diff.results import Comparison, Difference, GraphDivergence, Unmatched
from tfdbg_broker.analysis.diff.scratch_outputs import find_scratch_tensors
from tfdbg_broker.common import limits
from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.common.patterns import get_natural_sort_key
from tfdbg_broker.common.tensors import Array, get_node_name
from tfdbg_broker.errors import UserError
from tfdbg_broker.store import Recording

RTOL = 1e-5
_INITIAL_BLOCK_ROWS = 1 << 12  # small, so that an early difference is found quickly
_MAX_BLOCK_ROWS = 1 << 18
_MAX_BLOCK_BYTES = limits.GIB
_READER_THREAD_COUNT = 4


def diff(recording: Recording, other: Recording, rtol: float = RTOL, atol: float | None = None) -> Comparison:
    """Compare `recording` with `other`, and return the verdict with the first difference or the gaps.

    Elements differ when they are further apart than `atol` + `rtol` times the larger of the two.
    Without `atol`, it is a tenth of `rtol`, and less for a tensor whose elements all lie below 1.
    """
    for name, bound in (("rtol", rtol), ("atol", atol or 0.0)):
        if not 0 <= bound < math.inf:
            raise UserError(f"{name} must be finite and non-negative, not {bound}")
    return _RecordingComparator(recording, other, Tolerance(rtol, atol)).compare_recordings()


class _RecordingComparator:
    """The alignment of two recordings, and the state of their comparison."""

    def __init__(self, left: Recording, right: Recording, tolerance: Tolerance) -> None:
        self._left, self._right, self._tolerance = left, right, tolerance
        self._recordings = left, right
        self._sides = NodeFeatures(left), NodeFeatures(right)
        self._is_same_framework = self._sides[0].semantics is self._sides[1].semantics
        self._run_pairs = match_runs(left, right)
        self._node_pairs: dict[str, str] = {}
        result_pairs: dict[str, str] = {}
        if self._is_same_framework:
            self._node_pairs = NodeMatcher(*self._sides).match_nodes()
            result_pairs = match_results(self._sides, self._node_pairs, self._run_pairs)
        self._scratch_tensors = find_scratch_tensors(left), find_scratch_tensors(right)
        tensors = [tensor for tensor in left.tensors if tensor not in self._scratch_tensors[0]]
        self._counterparts = match_watches(left, right, self._node_pairs | result_pairs, tensors)
        self._is_right_paired = np.zeros(len(right.watches), bool)
        self._is_right_paired[self._counterparts[self._counterparts >= 0]] = True
        self._run_rows = RunRows(left), RunRows(right)
        self._tally = diff_gaps.ComparisonTally()

    def compare_recordings(self) -> Comparison:
        differences, unpaired_counts = self._find_differences()
        unmatched = (
            self._find_unmatched(0, int(unpaired_counts[0])),
            self._find_unmatched(1, int(unpaired_counts[1])),
        )
        gaps = list(diff_gaps.list_coverage_gaps(self._recordings))
        divergence = None
        if not self._is_same_framework:
            gaps.insert(0, diff_gaps.describe_framework_gap(self._recordings))
        elif any(map(has_missed_runs, self._recordings)):
            # Two different steps differ in their values and may differ in their ops, so neither is evidence.
            gaps += map(diff_gaps.describe_shifted_difference, differences[:1])
            gaps += self._list_comparison_gaps(unmatched)
            differences = []
        else:
            divergence = find_divergence(
                self._sides, self._node_pairs, self._run_pairs, next(iter(differences), None)
            )
            gaps += [divergence.summary] if divergence else []
            gaps += self._list_comparison_gaps(unmatched)
        if not (differences or gaps or self._tally.by_values or self._tally.by_health):
            gaps.append("The recordings have no values or statistics in common.")
        first = differences[0] if differences else None
        tensor_pairs = (
            (watch.tensor, self._right.watches[counterpart].tensor)
            for watch, counterpart in zip(self._left.watches, self._counterparts.tolist(), strict=True)
            if counterpart >= 0
        )
        growths = []
        if first:
            growths = compute_growths(
                self._recordings, self._run_pairs, self._counterparts, self._tolerance, first
            )
        scratch_tensors = sorted(set().union(*self._scratch_tensors), key=get_natural_sort_key)
        return Comparison(
            recording=self._left.id,
            other_recording=self._right.id,
            verdict="different" if first else "inconclusive" if gaps else "same",
            summary=self._summarize_verdict(first, divergence, gaps),
            gaps=gaps,
            first=first,
            following=differences[1:],
            divergence=divergence,
            growth=growths,
            renamed={tensor: other for tensor, other in tensor_pairs if tensor != other},
            unmatched=unmatched[0],
            other_unmatched=unmatched[1],
            by_values=self._tally.by_values,
            by_health=self._tally.by_health,
            rtol=self._tolerance.rtol,
            atol=self._tolerance.atol,
            notes=list(diff_gaps.list_notes(self._tally, scratch_tensors)),
        )

    def _find_differences(self) -> tuple[list[Difference], Array]:
        """Return the differences of the first run that has any, and each side's count of unpaired entries."""
        differences: list[Difference] = []
        unpaired_counts = np.zeros(2, np.int64)
        with ThreadPoolExecutor(_READER_THREAD_COUNT) as executor:
            for run_pairs in self._iter_run_blocks():
                rows, other_rows, block_unpaired_counts = self._pair_rows(run_pairs)
                unpaired_counts += block_unpaired_counts
                if not differences and rows.size:
                    pairs = EntryPairs(self._recordings, rows, other_rows, self._tolerance)
                    indices = pairs.find_differences(executor)
                    self._count_pairs(pairs, slice(indices[0] + 1 if indices.size else None))
                    differences = build_run_differences(pairs, indices)
        return differences, unpaired_counts

    def _count_pairs(self, pairs: EntryPairs, compared: slice) -> None:
        """Add the `compared` range of `pairs` to the tally."""
        tally, methods = self._tally, pairs.methods[compared]
        tally.by_values += int(np.count_nonzero(methods == BY_VALUE))
        tally.by_health += int(np.count_nonzero(methods == BY_HEALTH))
        tally.evicted += int(np.count_nonzero(pairs.find_evicted()[compared]))
        for tensors, mask in zip(
            (tally.unmeasured_tensors, tally.text_tensors), pairs.find_unmeasured(), strict=True
        ):
            watches = np.unique(pairs.watches[compared][mask[compared]]).tolist()
            tensors.update(self._left.watches[watch].tensor for watch in watches)

    def _list_comparison_gaps(self, unmatched: tuple[Unmatched, Unmatched]) -> Iterator[str]:
        for index, paired_nodes in enumerate((self._node_pairs.keys(), set(self._node_pairs.values()))):
            runs = np.setdiff1d(np.arange(self._recordings[index].run_count), self._run_pairs[:, index])
            watched_only_here = [
                tensor for tensor in unmatched[index].tensors if get_node_name(tensor) in paired_nodes
            ]
            yield from diff_gaps.list_unmatched_gaps(
                index, unmatched[index], runs.tolist(), watched_only_here
            )
        yield from diff_gaps.list_tally_gaps(self._tally)
        if self._left.rows:
            yield from diff_gaps.list_unwatched_gaps(self._left)

    def _iter_run_blocks(self) -> Iterator[Array]:
        """Yield the pairs of runs in blocks of growing size, bounded in rows and in bytes."""
        row_ends = np.cumsum(self._run_rows[0].counts[self._run_pairs[:, 0]])
        row_bytes = self._left.value_bytes // max(self._left.rows, 1) + 1
        start, block_rows = 0, _INITIAL_BLOCK_ROWS
        while start < len(row_ends):
            row_limit = (row_ends[start - 1] if start else 0) + min(block_rows, _MAX_BLOCK_BYTES // row_bytes)
            stop = max(int(row_ends.searchsorted(row_limit, "right")), start + 1)
            yield self._run_pairs[start:stop]
            start, block_rows = stop, min(4 * block_rows, _MAX_BLOCK_ROWS)

    def _pair_rows(self, run_pairs: Array) -> tuple[Array, Array, Array]:
        """Return each side's paired rows in `run_pairs`, and each side's count of unpaired rows."""
        rows, run_indices = self._run_rows[0].get_rows(run_pairs[:, 0])
        other_rows, other_run_indices = self._run_rows[1].get_rows(run_pairs[:, 1])
        watches = self._counterparts[self._left.index.take("watch", rows)]
        other_watches = self._right.index.take("watch", other_rows)
        mask, other_mask = watches >= 0, self._is_right_paired[other_watches]
        watch_count = len(self._is_right_paired)
        rows, other_rows = rows[mask], other_rows[other_mask]
        keys = (run_indices * watch_count + watches)[mask]
        other_keys = (other_run_indices * watch_count + other_watches)[other_mask]
        indices, other_indices = pair_by_key(keys, other_keys)
        if len(indices) < max(len(keys), len(other_keys)):
            mask = ~find_resent_entries(self._left, rows, keys)
            other_mask = ~find_resent_entries(self._right, other_rows, other_keys)
            rows, other_rows = rows[mask], other_rows[other_mask]
            indices, other_indices = pair_by_key(keys[mask], other_keys[other_mask])
        return rows[indices], other_rows[other_indices], np.array([len(rows), len(other_rows)]) - len(indices)

    def _find_unmatched(self, index: int, entry_count: int) -> Unmatched:
        """Return what only the recording at `index` has, given its `entry_count` of unpaired entries."""
        recording = self._recordings[index]
        is_paired = self._is_right_paired if index else self._counterparts >= 0
        candidates = {recording.watches[watch].tensor for watch in np.flatnonzero(~is_paired).tolist()}
        tensors = [
            tensor
            for tensor in candidates - self._scratch_tensors[index]
            if not is_paired[get_preferred_watches(recording, tensor)].all()
        ]
        run_count = recording.run_count - len(self._run_pairs)
        return Unmatched(sorted(tensors, key=get_natural_sort_key), run_count, entry_count)

    def _summarize_verdict(
        self, first: Difference | None, divergence: GraphDivergence | None, gaps: list[str]
    ) -> str:
        if first:
            location = f"{first.tensor} in run {first.run}"
            if divergence and divergence.precedes_difference:
                return f"{divergence.summary} Downstream of that, the values first differ at {location}."
            return f"The recordings first differ at {location}."
        tally = self._tally
        pair_count = tally.by_values + tally.by_health
        if gaps:
            if any(map(has_missed_runs, self._recordings)):
                return "Inconclusive: runs are missing, so the recordings cannot be aligned."
            if not pair_count:
                return "Inconclusive: nothing could be compared."
            cause = f". {divergence.summary}" if divergence else ": the comparison is incomplete."
            return f"Inconclusive{cause} {format_count(pair_count, 'pair')} of entries compared equal."
        runs = format_count(len(self._run_pairs), "run")
        extent = f"{format_count(pair_count, 'pair')} of entries over {runs}"
        if not tally.by_health:
            return f"No difference in {extent}."
        if not tally.by_values:
            return f"No difference in health in {extent}. Values were not compared."
        return f"No difference in {extent}. Of those, {tally.by_health:,} were compared by health only."
