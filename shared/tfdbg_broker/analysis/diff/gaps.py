"""Lists the reasons why finding no difference does not show that two recordings are the same."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tfdbg_broker.analysis.coverage import compute_coverage
from tfdbg_broker.analysis.diff.results import Difference, Unmatched
from tfdbg_broker.analysis.op_semantics import get_op_semantics
from tfdbg_broker.analysis.phrases import format_names, format_runs
from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.graph.reachability import Reachability
from tfdbg_broker.store import Recording

_LABELS = ("first", "second")
_COMPILER_GAPS = frozenset({"torch-compile", "xla-off"})


@dataclass
class ComparisonTally:
    """How the pairs of entries were compared, up to the first difference."""

    by_values: int = 0
    by_health: int = 0
    evicted: int = 0  # of `by_health`: a value was recorded, and later evicted
    # Tensors of the first recording, with pairs that were not compared, or only in their non-finite counts.
    unmeasured_tensors: set[str] = field(default_factory=set)
    text_tensors: set[str] = field(default_factory=set)  # strings, which have no health


def list_coverage_gaps(recordings: tuple[Recording, Recording]) -> Iterator[str]:
    """Yield what each of `recordings` did not observe. A gap that both have is stated once."""
    gaps = [compute_coverage(recording).gaps for recording in recordings]
    for gap in dict.fromkeys([*gaps[0], *gaps[1]]):
        labels = [label for label, own_gaps in zip(_LABELS, gaps, strict=True) if gap in own_gaps]
        subject = "Both recordings" if len(labels) > 1 else f"{labels[0].capitalize()} recording"
        consequence = " The compiled code was not compared." if gap.code in _COMPILER_GAPS else ""
        yield f"{subject}: {gap.text}{consequence}"


def describe_framework_gap(recordings: tuple[Recording, Recording]) -> str:
    """Return the gap for `recordings` that come from different frameworks."""
    first, second = (
        f"{get_op_semantics(recording).framework} ({format_count(len(recording.tensors), 'tensor')})"
        for recording in recordings
    )
    return (
        f"The first recording is from {first} and the second from {second}. "
        "Ops of different frameworks are not paired, so none of those tensors was compared."
    )


def describe_shifted_difference(difference: Difference) -> str:
    """Return the gap for a `difference` between runs that may not be the same step."""
    return (
        "Runs are missing, so the runs of the two recordings may not be the same steps. Paired in order, "
        f"they first differ at {difference.tensor} in run {difference.run}, which an offset alone can cause. "
        "Record again with the broker connected throughout."
    )


def list_unmatched_gaps(
    index: int, unmatched: Unmatched, runs: list[int], watched_only_here: list[str]
) -> Iterator[str]:
    """Yield what only the recording at `index` has.

    `runs` are its unpaired runs. `watched_only_here` are those of `unmatched.tensors` whose op both ran.
    """
    label, other_label = _LABELS[index], _LABELS[1 - index]
    if runs:
        yield f"Not compared: {format_runs(runs)} of the {label} recording, which the {other_label} lacks."
    if watched_only_here:
        yield (
            f"Not compared: {format_count(len(watched_only_here), 'tensor')} that only the {label} recording "
            f"observed ({format_names(watched_only_here)})."
        )
    excluded = set(watched_only_here)
    if tensors := [tensor for tensor in unmatched.tensors if tensor not in excluded]:
        yield (
            f"Not compared: {format_count(len(tensors), 'tensor')} of the {label} recording with no "
            f"corresponding op in the {other_label} ({format_names(tensors)})."
        )
    if unmatched.entries:
        entries = format_count(unmatched.entries, "entry", "entries")
        yield f"Not compared: {entries} in runs where the {label} recording observed a tensor more often."


def list_tally_gaps(tally: ComparisonTally) -> Iterator[str]:
    """Yield the gap for the paired tensors in `tally` that had too little recorded to compare."""
    if tally.unmeasured_tensors:
        tensors = sorted(tally.unmeasured_tensors)
        yield (
            f"Not compared: {format_count(len(tensors), 'tensor')} with neither values nor statistics in one "
            f"of the recordings ({format_names(tensors)})."
        )


def list_unwatched_gaps(recording: Recording) -> Iterator[str]:
    """Yield the gap for unwatched ops of `recording` on which no watched tensor depends.

    It applies only without results, gradients and updates, since `compute_coverage` checks those.
    """
    nodes = recording.graph.nodes
    if any(kind.fetches for kind in recording.runs.kinds) or any(
        node.role in ("gradient", "update") for node in nodes.values()
    ):
        return
    covered = Reachability(nodes).find_ancestors(map(get_node_name, recording.tensors))
    if names := [name for name, node in nodes.items() if name not in covered and any(node.outputs)]:
        yield (
            f"Not compared: {format_count(len(names), 'unwatched op')} on which no watched tensor depends "
            f"({format_names(names)})."
        )


def list_notes(tally: ComparisonTally, scratch_tensors: list[str]) -> Iterator[str]:
    """Yield the limits of the comparison in `tally` that do not affect its verdict.

    `scratch_tensors` are the outputs that were skipped because they can vary between identical runs.
    """
    if tally.by_health:
        if tally.evicted == tally.by_health:
            cause, advice = "evicted", "A larger disk budget keeps them."
        else:
            cause, advice = "evicted or not kept" if tally.evicted else "not kept", "--record keeps them."
        yield (
            f"{format_count(tally.by_health, 'pair')} compared by health, which misses a change that leaves "
            f"the statistics equal. The values were {cause}. {advice}"
        )
    if tally.text_tensors:
        yield f"Strings whose values were not kept were skipped: {format_names(sorted(tally.text_tensors))}."
    if scratch_tensors:
        names = format_names(scratch_tensors)
        yield f"Scratch outputs, which can vary between identical runs, were skipped: {names}."
