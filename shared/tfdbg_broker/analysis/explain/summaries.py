"""Decides the verdict of an explanation, and formats the sentence that states it."""

from collections.abc import Mapping, Sequence

from tfdbg_broker.analysis.explain.results import ExceptionReport, ExplainVerdict, Finding
from tfdbg_broker.analysis.phrases import format_names
from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.store import Recording


def decide_verdict(findings: Sequence[Finding], gaps: Sequence[str]) -> ExplainVerdict:
    """Return `harm` if one of `findings` is harmful, and `clean` only if there are no `gaps` either."""
    if any(finding.harmful for finding in findings):
        return "harm"
    return "inconclusive" if gaps else "clean"


def summarize_verdict(
    recordings: Sequence[Recording],
    findings: Sequence[Finding],
    gaps: Sequence[str],
    exceptions: Sequence[ExceptionReport],
    names: Mapping[str, str],
) -> str:
    """State the verdict on `recordings`, given their `findings`, coverage `gaps` and `exceptions`.

    `names` has a name for each id if there are several recordings.
    """

    def format_location(run: int | None, recording: str) -> str:
        return ("" if run is None else f" in run {run}") + (f" of {names[recording]}" if names else "")

    first = findings[0] if findings else None
    if first and first.harmful:
        start = f"{first.tensor}{format_location(first.run, first.recording)}"
        return f"A non-finite value caused harm. It originated at {start}."
    failures = []
    # A killed worker raises no exception, but the workers that wait for it do.
    if names and (killed := [names[recording.id] for recording in recordings if recording.status == "gone"]):
        failures.append(f"{format_names(killed)} exited unexpectedly")
    if fatal := next((exception for exception in exceptions if exception.fatal), None):
        subject = names[fatal.recording] if names else "the program"
        run = "" if fatal.run is None else f" in run {fatal.run}"
        failures.append(f"{subject} failed{run} with {fatal.type}")
    if failures:
        return f"Inconclusive: {', and '.join(failures)}. No non-finite value was observed to cause that."
    if first and first.harmful is None:
        start = f"{first.tensor}{format_location(first.run, first.recording)}"
        return (
            f"Inconclusive: a non-finite value originated at {start}. "
            "Whether it caused harm was not observed."
        )
    entry_count = sum(recording.rows for recording in recordings)
    runs = format_count(sum(recording.run_count for recording in recordings), "run")
    runs += f" of {len(recordings):,} recordings" if names else ""
    if not entry_count:
        return "Inconclusive: no tensor was recorded."
    if gaps:
        return f"Inconclusive: no harm was found in {runs}, but the recording has gaps that could hide it."
    if findings:
        return f"No non-finite value caused harm in {runs}."
    return f"No NaN or infinity in {entry_count:,} watched entries of {runs}."
