"""Assembles the `Explanation` of one recording from its findings, gaps and exceptions."""

from tfdbg_broker.analysis.coverage import compute_coverage
from tfdbg_broker.analysis.explain.exception_reports import report_last_exception
from tfdbg_broker.analysis.explain.results import CoveredRecording, Explanation, Finding
from tfdbg_broker.analysis.explain.search import MAX_FINDINGS, CauseSearch
from tfdbg_broker.analysis.explain.steps import StepCounter
from tfdbg_broker.analysis.explain.summaries import decide_verdict, summarize_verdict
from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.graph import iter_watchable_tensors
from tfdbg_broker.store import Recording

_FINDING_NOTICES = ("no-stacks",)  # they limit what a finding can state


def explain(recording: Recording) -> Explanation:
    """Explain the non-finite values and the exception of `recording`. For a job, see `jobs.explain_job`."""
    steps = StepCounter(recording)
    search = CauseSearch(recording, steps)
    findings = search.collect_findings()
    gaps = [gap.text for gap in compute_coverage(recording).gaps]
    if not gaps and findings and findings[0].harmful is None:
        gaps.append(f"The outcome of the non-finite value at {findings[0].tensor} was not observed.")
    exceptions = list(filter(None, [report_last_exception(recording, steps)]))
    verdict = decide_verdict(findings, gaps)
    covered = CoveredRecording(
        recording.id, recording.opened.label, recording.rank, recording.status, recording.run_count, verdict
    )
    return Explanation(
        recording=recording.id,
        verdict=verdict,
        summary=summarize_verdict([recording], findings, gaps, exceptions, {}),
        findings=findings,
        gaps=gaps,
        exceptions=exceptions,
        recordings=[covered],
        notes=_list_notes(recording, findings, search.is_truncated),
    )


def _list_notes(recording: Recording, findings: list[Finding], is_truncated: bool) -> list[str]:
    """List the limits of `recording` and of its `findings` that do not affect the verdict.

    `is_truncated` means that the search stopped adding findings at `MAX_FINDINGS`.
    """
    notes = []
    watched, nodes = set(recording.tensors), recording.graph.nodes.values()
    float_tensors = [tensor for tensor, _, dtype in iter_watchable_tensors(nodes) if "float" in dtype]
    if recording.rows and (unwatched_count := sum(tensor not in watched for tensor in float_tensors)):
        notes.append(
            f"{unwatched_count:,} of {len(float_tensors):,} floating-point tensors have no entry: "
            "they were not watched, or never ran."
        )
    has_harm = any(finding.harmful for finding in findings)
    if not has_harm and (opaque_count := sum(node.opaque for node in nodes)):
        notes.append(f"The inside of {opaque_count:,} of the nodes was not observed.")
    if suspect := next((finding for finding in findings if finding.harmful is not False), None):
        node = recording.graph.nodes.get(get_node_name(suspect.tensor))
        may_be_rewritten = suspect.origin == "constant" or bool(node and node.opaque)
        codes = (*_FINDING_NOTICES, "optimized") if may_be_rewritten else _FINDING_NOTICES
        notes += [notice.text for notice in recording.notices if notice.code in codes]
    files = [
        location.file for finding in findings for location in (finding, finding.library_frame) if location
    ]
    for file in sorted(recording.modified_sources.intersection(files)):
        notes.append(f"{file} was modified after its import, so a line shown may not be the one that ran.")
    if is_truncated:
        notes.append(f"Only the first {MAX_FINDINGS} harmful findings and {MAX_FINDINGS} others are listed.")
    return notes
