"""`tfdbg-broker ls`: the recordings of a store, and the tensors of one."""

import math
import sys
import time
from argparse import ArgumentParser, Namespace

from msgspec import Struct

from tfdbg_broker.cli.output.recording_status import describe_exception, format_exception_lines
from tfdbg_broker.cli.output.terminal import (
    BOLD,
    DIM,
    GREEN,
    RED,
    YELLOW,
    Cell,
    apply_style,
    format_size,
    format_table,
    print_json,
)
from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.common.patterns import compile_pattern, find_similar_names
from tfdbg_broker.common.tensors import Shape
from tfdbg_broker.health.formatting import format_nonfinite_counts, format_statistic
from tfdbg_broker.store import Recording, Store, open_store
from tfdbg_broker.store.reader import queries
from tfdbg_broker.store.reader.summaries import RecordingSummary, summarize_recording
from tfdbg_broker.store.reader.value_states import VALUE_STATE_TEXTS

_PREVIEW_TENSORS = 20
_STATUS_STYLES = {"live": GREEN, "gone": YELLOW, "interrupted": YELLOW, "failed": RED}


class TensorSummary(Struct):
    """One line of the tensor list. `dtype`, `shape`, `state` and `health` describe the latest entry."""

    tensor: str
    device: str
    debug_op: str
    entries: int
    dtype: str
    shape: Shape
    state: str
    health: dict[str, float] | None
    first_bad_run: int | None
    first_bad: str
    unmeasured_entries: int  # whose NaN and infinities were not counted


def configure_parser(parser: ArgumentParser) -> None:
    """Add the arguments of `ls` to `parser`."""
    parser.add_argument(
        "store",
        nargs="?",
        default="tfdbg-store",
        metavar="STORE",
        help="a directory or a URL (default: ./tfdbg-store)",
    )
    parser.add_argument("--recording", help="an id, a position or a label (default: the last recording)")
    parser.add_argument("--match", default="", metavar="REGEX", help="only tensors whose name matches")
    parser.add_argument("--bad", action="store_true", help="only tensors that had a NaN or an infinity")
    parser.add_argument("--json", action="store_true", help="print strict JSON")


def run_command(arguments: Namespace) -> int:
    """List the store and recording that `arguments` selects, and return the exit code."""
    pattern = compile_pattern(arguments.match)
    store = open_store(arguments.store)
    recordings = store.recordings
    selected = store.recording(arguments.recording) if recordings or arguments.recording else None
    tensors = [] if selected is None else _summarize_tensors(selected)
    matching = [summary for summary in tensors if pattern.search(summary.tensor)]
    tensors = [summary for summary in matching if summary.first_bad or not arguments.bad]
    gaps = _list_gaps(selected, matching) if selected is not None and arguments.bad else {}
    listed = {
        position: summarize_recording(recording)
        for position, recording in enumerate(recordings)
        if arguments.recording is None or recording == selected
    }
    if arguments.json:
        descriptions = [_describe_recording(position, summary) for position, summary in listed.items()]
        listing: dict[str, object] = {"recording": selected and selected.id, "tensors": tensors}
        if arguments.bad:
            listing["gaps"] = list(gaps)
        print_json(
            {"store": store.location, "recordings": descriptions, "unreadable": store.unreadable} | listing
        )
        return 0
    _print_recordings(store, listed)
    if selected is not None:
        print(f"\n{apply_style(f'Recording {recordings.index(selected)}: {selected.opened.label}', BOLD)}")
        for notice in selected.notices:
            print(
                apply_style(notice.text + (f" ({notice.count:,} times)" if notice.count > 1 else ""), YELLOW)
            )
        for line in format_exception_lines(selected):
            print(line)
        if tensors:
            _print_tensors(tensors, arguments, recordings.index(selected))
        else:
            print(
                apply_style(_describe_empty_listing(selected, matching, arguments, has_gaps=bool(gaps)), "")
            )
        printed_codes = {"exception", *(notice.code for notice in selected.notices)}
        for text, code in gaps.items():
            if code not in printed_codes and selected.rows:
                print(apply_style(text, YELLOW))
    return 0


def _list_gaps(recording: Recording, tensors: list[TensorSummary]) -> dict[str, str]:
    """Return why `recording` may have non-finite values that `tensors` do not show, as codes by text."""
    from tfdbg_broker.analysis.coverage import compute_coverage  # it loads the graph, so only for --bad

    gaps = {gap.text: gap.code for gap in compute_coverage(recording).gaps}
    if count := sum(summary.unmeasured_entries for summary in tensors):
        gaps[f"NaN and infinity were not counted in {format_count(count, 'entry', 'entries')}."] = (
            "unmeasured"
        )
    return gaps


def _describe_recording(position: int, summary: RecordingSummary) -> dict[str, object]:
    return {
        "position": position,
        "id": summary.id,
        "label": summary.label,
        "client": summary.client,
        "started": summary.started,
        "ended": summary.ended,
        "status": summary.status,
        "exception": describe_exception(summary.exception),
        "rank": summary.rank,
        "runs": summary.run_count,
        "watches": summary.watch_count,
        "entries": summary.entry_count,
        "value_bytes": summary.value_bytes,
        "compacted": summary.compacted,
    }


def _print_recordings(store: Store, summaries: dict[int, RecordingSummary]) -> None:
    """Print `summaries`, which are keyed by position, and the unreadable recordings of `store`."""
    rows: list[list[str | Cell]] = [
        [
            str(position),
            summary.id,
            summary.label,
            time.strftime("%Y-%m-%d %H:%M", time.localtime(summary.started)),
            Cell(summary.status, _STATUS_STYLES.get(summary.status, "")),
            f"{summary.run_count:,}",
            f"{summary.watch_count:,}",
            format_size(summary.value_bytes),
            Cell(summary.exception.type if summary.exception else "", RED),
        ]
        for position, summary in summaries.items()
    ]
    if rows:
        header = ["#", "RECORDING", "CLIENT", "STARTED", "STATUS", "RUNS", "TENSORS", "VALUES"]
        print(format_table(header, rows, right={0, 5, 6, 7}))
    elif not store.unreadable:
        print(
            apply_style(
                f"{store.location} has no recordings yet. Each program that connects to `up` adds one.", ""
            )
        )
    for name, cause in store.unreadable.items():
        print(apply_style(f"{name} cannot be read: {cause}", RED))


def _summarize_tensors(recording: Recording) -> list[TensorSummary]:
    counts, last_rows = recording.count_entries_by_watch()
    first_rows = queries.find_first_rows(recording, nonfinite=True)
    nonfinite_entries = {entry.watch.id: entry for entry in recording.entries(first_rows[first_rows >= 0])}
    unmeasured = queries.count_unmeasured(recording)
    summaries = []
    for entry in recording.entries(last_rows[counts > 0]):
        watch, first_nonfinite = entry.watch, nonfinite_entries.get(entry.watch.id)
        summaries.append(
            TensorSummary(
                watch.tensor,
                watch.device,
                watch.debug_op,
                int(counts[watch.id]),
                entry.dtype,
                entry.shape,
                entry.state,
                entry.health._asdict() if entry.health else None,
                first_nonfinite.run if first_nonfinite else None,
                format_nonfinite_counts(first_nonfinite.health) if first_nonfinite else "",
                int(unmeasured[watch.id]),
            )
        )
    return summaries


def _print_tensors(tensors: list[TensorSummary], arguments: Namespace, position: int) -> None:
    is_preview = sys.stdout.isatty() and not (arguments.recording or arguments.match or arguments.bad)
    visible = tensors[:_PREVIEW_TENSORS] if is_preview else tensors
    # Device and debug op get a column only if they distinguish watches.
    extra_columns = [
        name for name in ("device", "debug_op") if len({getattr(summary, name) for summary in tensors}) > 1
    ]
    rows: list[list[str | Cell]] = []
    for summary in visible:
        bounds = [format_statistic((summary.health or {}).get(name, math.nan)) for name in ("min", "max")]
        note = Cell(VALUE_STATE_TEXTS[summary.state].label, DIM)
        if summary.first_bad:
            note = Cell(f"{summary.first_bad} first in run {summary.first_bad_run}", RED)
        elif summary.unmeasured_entries:
            note = Cell(
                f"health not observed in {format_count(summary.unmeasured_entries, 'entry', 'entries')}",
                YELLOW,
            )
        names = [summary.tensor, *(getattr(summary, name) for name in extra_columns)]
        rows.append([*names, summary.dtype, str(list(summary.shape)), f"{summary.entries:,}", *bounds, note])
    header = ["TENSOR", *(name.upper().replace("_", " ") for name in extra_columns), "DTYPE", "SHAPE"]
    header += ["ENTRIES", "LAST MIN", "LAST MAX"]
    print(format_table(header, rows, right=range(len(header) - 3, len(header))))
    if len(visible) < len(tensors):
        print(
            apply_style(
                f"... and {len(tensors) - len(visible):,} more; --recording {position} lists them all.", DIM
            )
        )
    if (nonfinite_count := sum(bool(summary.first_bad) for summary in tensors)) and not arguments.bad:
        advice = "--bad lists them, and `tfdbg-broker explain` finds the origin"
        print(
            apply_style(f"{format_count(nonfinite_count, 'tensor')} had a NaN or an infinity: {advice}.", RED)
        )


def _describe_empty_listing(
    recording: Recording, matching: list[TensorSummary], arguments: Namespace, has_gaps: bool
) -> str:
    """Explain why no tensor of `recording` is listed under the filters in `arguments`.

    `matching` passed `--match`, but not `--bad`. With `has_gaps`, finding no NaN or infinity is inconclusive.
    """
    if not recording.rows:
        if recording.notices or recording.status not in ("live", "finished") or not recording.run_count:
            return "No tensor was recorded, so nothing was checked for NaN or infinity."
        return "Nothing was watched. Select nodes in the page, or start `up` with --record."
    if matching:
        text = f"No NaN or infinity was observed in the {format_count(len(matching), 'recorded tensor')}"
        text += f" matching {arguments.match!r}" if arguments.match else ""
        return f"{text}. That is inconclusive, since not everything was observed." if has_gaps else f"{text}."
    similar_names = find_similar_names(arguments.match, recording.tensors)
    return f"No tensor matches {arguments.match!r}." + (
        f" Near names: {', '.join(similar_names)}" if similar_names else ""
    )
