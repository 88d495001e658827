"""Lists the gaps of a recording: its exceptions, notices, incomplete runs and unobserved tensors."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from tfdbg_broker.analysis.coverage.sinks import find_unobserved_sinks
from tfdbg_broker.analysis.op_semantics import get_op_semantics
from tfdbg_broker.analysis.phrases import format_exception, format_names, format_runs
from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.proto.events import Node, Notice
from tfdbg_broker.store import Recording

# Each means that part of the program ran unobserved, or differently than it runs without a probe.
_GAP_NOTICES = frozenset(
    {
        "circular-buffer",
        "connected-callable",
        "cuda-graph",
        "fit-aborted",
        "mode-NO_TENSOR",
        "mode-SHAPE",
        "no-graph",
        "other-thread",
        "overlapping-runs",
        "partial-run",
        "probe-failed",
        "runs-missed",
        "skipped",
        "tensor-not-observed",
        "torch-compile",
        "xla-off",
    }
)
_GAP_NOTICE_PREFIX = "sealed-"
# These explain an empty recording, regardless of the broker's watches.
_UNOBSERVED_EXECUTION = frozenset(
    {"connected-callable", "cuda-graph", "no-graph", "other-thread", "partial-run", "probe-failed"}
)
_STATUS_TEXTS = {
    "gone": "The program ended without closing its recording, so its last ops may be missing.",
    "interrupted": "The broker stopped before the program did, so the rest of the program was not recorded.",
}


class Gap(Struct, frozen=True):
    """One reason why the absence of a finding proves nothing."""

    code: str
    text: str


class Coverage(Struct, frozen=True):
    """The gaps of one recording.

    A tensor or an opaque op is a gap only where it could hide harm. If the results, gradients and updates of
    a run were observed, an unwatched tensor before them cannot.
    """

    gaps: list[Gap]

    @property
    def is_complete(self) -> bool:
        """Whether there is no gap."""
        return not self.gaps


def compute_coverage(recording: Recording) -> Coverage:
    """List what `recording` did not observe, with the most specific reasons first."""
    gaps = [
        *_find_exception_gaps(recording),
        *(_convert_notice(notice) for notice in recording.notices if _is_gap(notice)),
        *_find_run_gaps(recording),
    ]
    if recording.rows:
        gaps += [*_find_tensor_gaps(recording), *_find_opaque_gaps(recording)]
    else:
        gaps.append(_describe_empty_recording(recording, gaps))
    return Coverage(gaps)


def has_missed_runs(recording: Recording) -> bool:
    """Return whether `recording` lacks runs of the program, so that steps cannot be counted."""
    return any(notice.code in ("runs-missed", "circular-buffer") for notice in recording.notices)


def _is_gap(notice: Notice) -> bool:
    return notice.code in _GAP_NOTICES or notice.code.startswith(_GAP_NOTICE_PREFIX)


def _convert_notice(notice: Notice) -> Gap:
    text = notice.text.replace("the probe", "The probe", 1) if notice.code == "probe-failed" else notice.text
    return Gap(notice.code, text)


def _find_exception_gaps(recording: Recording) -> Iterator[Gap]:
    fatal = recording.exception
    if fatal:
        location = "" if fatal.run is None else f" in run {fatal.run}"
        yield Gap("exception", f"The program failed{location} with {format_exception(fatal)}")
    caught = recording.exceptions[:-1] if fatal else recording.exceptions
    if caught:
        runs = [exception.run for exception in caught if exception.run is not None]
        location = f" in {format_runs(runs)}" if runs else ""
        count = format_count(len(caught), "exception")
        yield Gap(
            "exception",
            f"The program continued after {count}{location}. The last was {format_exception(caught[-1])}",
        )


def _find_run_gaps(recording: Recording) -> Iterator[Gap]:
    runs = recording.runs
    failed_runs = {exception.run for exception in recording.exceptions}
    incomplete_runs = [run for run in np.flatnonzero(~runs.complete).tolist() if run not in failed_runs]
    is_live = recording.status == "live"
    if open_runs := [run for run in incomplete_runs if is_live and np.isnan(runs.ended[run])]:
        yield Gap("run-open", f"The program is still inside {format_runs(open_runs)}.")
    if truncated_runs := sorted(set(incomplete_runs).difference(open_runs)):
        yield Gap("run-incomplete", f"The recording lacks the end of {format_runs(truncated_runs)}.")
    if recording.status in _STATUS_TEXTS:
        yield Gap(recording.status, _STATUS_TEXTS[recording.status])


def _describe_empty_recording(recording: Recording, gaps: list[Gap]) -> Gap:
    if not recording.run_count:
        return Gap("nothing-recorded", "No run was recorded.")
    text = f"No tensor was recorded in {format_count(recording.run_count, 'run')}."
    has_cause = any(gap.code in _UNOBSERVED_EXECUTION or gap.code == "exception" for gap in gaps)
    if not has_cause and recording.runs.complete.any() and recording.graph.get_watchable_tensors():
        text += " No watch matched a tensor: a broker with --health or --record and no pattern watches all."
    return Gap("nothing-recorded", text)


def _find_tensor_gaps(recording: Recording) -> Iterator[Gap]:
    subject = "Results, gradients or updates"
    texts = {
        "unwatched": f"{subject} were not watched",
        "unreadable": f"{subject} could not be read",
        "no-health": f"{subject} were recorded without health",
    }
    for sinks in find_unobserved_sinks(recording):
        text = f"{texts[sinks.cause]} in {format_runs(sinks.runs)}: {format_names(sinks.tensors)}."
        yield Gap(sinks.cause, text)


def _find_opaque_gaps(recording: Recording) -> Iterator[Gap]:
    nodes, semantics = recording.graph.nodes, get_op_semantics(recording)

    def can_write_variable(node: Node) -> bool:
        sources = (nodes.get(get_node_name(tensor)) for tensor in node.inputs)
        return not any(node.outputs) or any(
            source and (semantics.has_class(source.op, "variable_handle") or "resource" in source.outputs)
            for source in sources
        )

    if names := [name for name, node in nodes.items() if node.opaque and can_write_variable(node)]:
        text = f"The ops inside {format_names(names)} were not observed, and may have updated variables."
        yield Gap("opaque", text)
