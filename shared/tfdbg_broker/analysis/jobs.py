"""Finds the recordings of one job, and explains them together."""

import math
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tfdbg_broker.analysis.explain import explain
from tfdbg_broker.analysis.explain.fault_groups import compute_fault_key
from tfdbg_broker.analysis.explain.results import CoveredRecording, Explanation, Finding
from tfdbg_broker.analysis.explain.summaries import decide_verdict, summarize_verdict
from tfdbg_broker.analysis.phrases import format_names
from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.errors import UserError
from tfdbg_broker.store import Recording, Store

# Processes that start within this time were launched together, even if one attaches after another ends.
_LAUNCH_SECONDS = 10.0
# A process start time counts from the boot time, which Linux gives in whole seconds.
_START_ERROR_SECONDS = 1.5
_LISTED_RANK_COUNT = 3


class _Interval(NamedTuple):
    start: float
    end: float

    def has_overlap(self, other: "_Interval") -> bool:
        return self.start < other.end and other.start < self.end


def find_job(store: Store, recording: Recording | None = None) -> list[Recording]:
    """Find the recordings in `store` of the job that `recording` belongs to, by default the last one.

    They ran at the same time and share a launcher, a parent process or a distributed group. Recordings that
    state none of those, as a stock client's do, need only have run at the same time.
    """
    job = [recording or store.recording()]
    candidates = [candidate for candidate in store.recordings if candidate != job[0]]
    for member in job:
        joined = [candidate for candidate in candidates if _is_same_job(member, candidate)]
        job += joined
        candidates = [candidate for candidate in candidates if candidate not in joined]
    return sorted(job, key=lambda member: (member.rank is None, member.rank or 0, member.id))


def explain_job(job: Store | Sequence[Recording]) -> Explanation:
    """Explain the recordings in `job` with one finding for each fault. A store means its last job."""
    recordings = find_job(job) if isinstance(job, Store) else list(job)
    if not recordings:
        raise UserError("job is empty: pass a store, or at least one recording")
    gaps = _list_unreadable(job, recordings) if isinstance(job, Store) else []
    gaps += _list_missing_ranks(recordings)
    explanations = [explain(recording) for recording in recordings]
    if len(explanations) == 1:
        return _add_job_gaps(recordings[0], explanations[0], gaps) if gaps else explanations[0]
    covered = [member for explanation in explanations for member in explanation.recordings]
    names = name_recordings(covered)
    gaps += _prefix_recording_names(
        {explanation.recording: explanation.gaps for explanation in explanations}, names
    )
    notes = _prefix_recording_names(
        {explanation.recording: explanation.notes for explanation in explanations}, names
    )
    findings, receivers = _combine_findings(recordings, explanations)
    if receivers:
        notes.append(
            f"{format_names([names[receiver] for receiver in receivers])} only received the non-finite value."
        )
    exceptions = [exception for explanation in explanations for exception in explanation.exceptions]
    sources = [finding.recording for finding in findings if finding.harmful is not False]
    sources += [exception.recording for exception in exceptions] + [max(names)]
    return Explanation(
        recording=sources[0],
        verdict=decide_verdict(findings, gaps),
        summary=summarize_verdict(recordings, findings, gaps, exceptions, names),
        findings=findings,
        gaps=gaps,
        exceptions=exceptions,
        recordings=covered,
        notes=notes,
    )


def _add_job_gaps(recording: Recording, explanation: Explanation, job_gaps: list[str]) -> Explanation:
    """Return the `explanation` of `recording`, the only one of its job, with `job_gaps` added."""
    findings, gaps = explanation.findings, job_gaps + explanation.gaps
    summary = summarize_verdict([recording], findings, gaps, explanation.exceptions, {})
    return replace(explanation, verdict=decide_verdict(findings, gaps), summary=summary, gaps=gaps)


def name_recordings(recordings: Sequence[CoveredRecording]) -> dict[str, str]:
    """Return a distinct name for each of `recordings` by id: its label, with the id where labels repeat."""
    labels = [recording.label for recording in recordings]
    return {
        recording.id: label if labels.count(label) == 1 else f"{label} ({recording.id})"
        for recording, label in zip(recordings, labels, strict=True)
    }


def _is_same_job(first: Recording, second: Recording) -> bool:
    keys, other_keys = first.opened.job_keys, second.opened.job_keys
    if (keys or other_keys) and set(keys).isdisjoint(other_keys):
        return False
    processes, other_processes = first.opened.processes, second.opened.processes
    is_same_process = not set(processes).isdisjoint(other_processes)
    intervals = [_get_open_interval(first), _get_open_interval(second)]
    if processes and other_processes and not is_same_process:
        starts = processes[0].started, other_processes[0].started
        if abs(starts[0] - starts[1]) <= _LAUNCH_SECONDS:
            intervals = [
                _Interval(min(start + _START_ERROR_SECONDS, interval.start), interval.end)
                for start, interval in zip(starts, intervals, strict=True)
            ]
    if not intervals[0].has_overlap(intervals[1]):
        return False
    if keys and not is_same_process and "live" not in (first.status, second.status):
        return True
    # A recording stays open after its last run: in a notebook, or until the broker sees a stock client exit.
    ends = _get_activity_end(first), _get_activity_end(second)
    return _Interval(intervals[0].start, ends[0]).has_overlap(_Interval(intervals[1].start, ends[1]))


def _get_open_interval(recording: Recording) -> _Interval:
    if recording.status == "live":
        return _Interval(recording.opened.started, math.inf)
    return _Interval(recording.opened.started, recording.ended or _get_activity_end(recording))


def _get_activity_end(recording: Recording) -> float:
    runs = recording.runs
    if recording.status == "live" and (not len(runs) or np.isnan(runs.ended[-1])):
        return math.inf
    return float(np.nanmax([recording.opened.started, *runs.started[-1:], *runs.ended[-1:]]))


def _list_unreadable(store: Store, recordings: list[Recording]) -> list[str]:
    """List the damaged recordings in `store` that started after the first of the job's `recordings`.

    Ids sort by time.
    """
    first_id = min(recording.id for recording in recordings)
    return [
        f"Recording {name} may belong to this job, but cannot be read: {cause}"
        for name, cause in store.unreadable.items()
        if name > first_id
    ]


def _list_missing_ranks(recordings: list[Recording]) -> list[str]:
    """List the gap for the ranks that `recordings` lack, below the world size or else the highest rank."""
    ranks = {recording.rank for recording in recordings if recording.rank is not None}
    rank_limit = max([*ranks, *(recording.opened.world_size or 0 for recording in recordings)])
    # The limit comes from a client, so only the ranks that are shown are enumerated.
    missing_count = rank_limit - sum(0 <= rank < rank_limit for rank in ranks)
    missing = (str(rank) for rank in range(rank_limit) if rank not in ranks)
    if not missing_count:
        return []
    items = list(islice(missing, _LISTED_RANK_COUNT))
    if missing_count > len(items):
        items.append(f"{missing_count - len(items):,} more")
    names = format_names(items, len(items))
    return [f"The job has no recording of {format_count(missing_count, 'rank')}: {names}."]


def _prefix_recording_names(texts_by_recording: dict[str, list[str]], names: dict[str, str]) -> list[str]:
    """Return each distinct text of `texts_by_recording` once, after the `names` of its recordings."""
    names_by_text: dict[str, list[str]] = {}
    for recording, texts in texts_by_recording.items():
        for text in texts:
            names_by_text.setdefault(text, []).append(names[recording])
    return [f"{format_names(recordings)}: {text}" for text, recordings in names_by_text.items()]


def _combine_findings(
    recordings: list[Recording], explanations: list[Explanation]
) -> tuple[list[Finding], list[str]]:
    """Return one finding for each fault, and the ids of the recordings that only received a value.

    `explanations` are those of `recordings`.
    """
    by_id = {recording.id: recording for recording in recordings}
    findings = [finding for explanation in explanations for finding in explanation.findings]
    produced = [finding for finding in findings if finding.harmful and not _may_be_received(finding)]
    received = [
        finding
        for finding in findings
        if _may_be_received(finding)
        and finding.harmful is not False
        and any(source.recording != finding.recording and source.run <= finding.run for source in produced)
    ]
    local = [finding for finding in findings if not any(finding is other for other in received)]
    local.sort(key=lambda finding: (not finding.harmful, finding.harmful is False, finding.run))
    merged: dict[Hashable, Finding] = {}
    for finding in local:
        key = finding.harmful, compute_fault_key(by_id[finding.recording], finding)
        first = merged.setdefault(key, finding)
        if finding.recording not in (first.recording, *first.other_recordings):
            merged[key] = replace(first, other_recordings=[*first.other_recordings, finding.recording])
        elif first is not finding and finding.recording == first.recording:
            merged[key, finding.tensor] = finding
    producers = {finding.recording for finding in produced}
    receivers = [finding.recording for finding in received if finding.recording not in producers]
    return list(merged.values()), list(dict.fromkeys(receivers))


def _may_be_received(finding: Finding) -> bool:
    """Return whether another worker may have sent the value of `finding`.

    It would arrive through a collective op or a parameter server.
    """
    return finding.origin in ("collective", "weight")
