"""Builds the text and HTML reprs of stores, recordings and timelines."""

import html
import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.health import STATISTIC_FIELDS, get_statistics
from tfdbg_broker.health.conditions import NONFINITE
from tfdbg_broker.store.reader import queries
from tfdbg_broker.store.reader.entry_reader import EntryInfo
from tfdbg_broker.store.reader.snapshot import RecordingSnapshot
from tfdbg_broker.store.reader.summaries import RecordingSummary, summarize_recording
from tfdbg_broker.store.reader.value_states import VALUE_STATE_TEXTS

_MAX_TABLE_ROWS = 20
_MAX_MESSAGE_LENGTH = 300


class ReprContent(NamedTuple):
    """The content of a repr, independent of its rendering as text or HTML."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()


def describe_store(
    location: str, recordings: Sequence[RecordingSnapshot], unreadable: Mapping[str, str]
) -> ReprContent:
    """Describe the store at `location` by its newest `recordings` and the errors in `unreadable`."""
    rows = []
    for position in range(len(recordings))[-_MAX_TABLE_ROWS:]:
        summary = summarize_recording(recordings[position])
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(summary.started))
        status, runs = _format_status(summary), format_count(summary.run_count, "run")
        rows.append([str(position), summary.id, summary.label, started, status, runs])
    title = f"Store {location}: {format_count(len(recordings), 'recording')}"
    return ReprContent(title, ["", "id", "client", "started", "status", "runs"], rows, [*unreadable.values()])


def describe_recording(recording: RecordingSnapshot, with_table: bool = False) -> ReprContent:
    """Describe `recording`, and with `with_table` also the latest entries of its first watches."""
    summary = summarize_recording(recording)
    facts = [
        _format_status(summary),
        format_count(summary.run_count, "run"),
        format_count(len(recording.tensors), "tensor"),
        _format_entry_count(summary.entry_count),
    ]
    if (row := queries.find_row(recording, condition=NONFINITE)) is not None:
        entry = recording.entry(row)
        facts.append(f"first non-finite value in {entry.watch.tensor} at run {entry.run}")
    if unmeasured_count := int(queries.count_unmeasured(recording).sum()):
        facts.append(f"health not observed in {_format_entry_count(unmeasured_count)}")
    exception = summary.exception
    if caught_count := len(recording.exceptions) - (exception is not None):
        facts.append(format_count(caught_count, "caught exception"))
    title = f"Recording {summary.id} of {summary.label}: {', '.join(facts)}"
    notes = [notice.text for notice in recording.notices]
    if exception is not None:
        message = " ".join(exception.message.split())
        message = message if len(message) <= _MAX_MESSAGE_LENGTH else f"{message[:_MAX_MESSAGE_LENGTH]}..."
        notes.insert(0, f"{exception.type}: {message}" if message else exception.type)
    if not with_table:
        return ReprContent(title, notes=notes)
    entry_counts, last_rows = recording.count_entries_by_watch()
    rows = [
        [entry.watch.tensor, f"{entry_counts[entry.watch.id]:,}", *_format_cells(entry)]
        for entry in recording.entries(last_rows[last_rows >= 0][:_MAX_TABLE_ROWS])
    ]
    if summary.watch_count > _MAX_TABLE_ROWS:
        notes.insert(0, f"and {summary.watch_count - _MAX_TABLE_ROWS:,} more, which .tensors lists")
    return ReprContent(title, ["tensor", "entries", "latest", *STATISTIC_FIELDS, ""], rows, notes)


def describe_timeline(recording: RecordingSnapshot, rows: Array, with_table: bool = False) -> ReprContent:
    """Describe the timeline that consists of `rows` of `recording`, of which there must be at least one.

    `with_table` adds its first and last entries, and those around its first non-finite value.
    """
    columns, latest = recording.index.select_rows(rows), recording.entry(int(rows[-1]))
    runs, shapes = columns["run"], {recording.forms[form].shape for form in np.unique(columns["form"])}
    form = f"{latest.dtype}{' of changing shape' if len(shapes) > 1 else list(latest.shape)}"
    facts = [f"{_format_entry_count(len(rows))} of {form}", f"runs {runs.min()} to {runs.max()}"]
    if (kept_count := int(recording.index.get_kept_mask(rows).sum())) < len(rows):
        facts.append(f"{format_count(kept_count, 'value')} kept")
    nonfinite = np.flatnonzero(columns["bad"])
    if len(nonfinite):
        facts.append(f"non-finite values in {len(nonfinite):,} from run {runs[nonfinite[0]]}")
    if unmeasured_count := int(queries.find_unmeasured(recording, rows).sum()):
        facts.append(f"health not observed in {unmeasured_count:,}")
    title = f"Timeline {latest.watch.tensor}: {', '.join(facts)}"
    if not with_table:
        return ReprContent(title)
    positions = range(len(rows))
    shown = {*positions[:3], *positions[-3:]}
    for first in nonfinite[:1].tolist():
        shown.update(positions[max(first - 2, 0) : first + 2])
    table: list[list[str]] = []
    for position in sorted(shown):
        entry = recording.entry(int(rows[position]))
        table += [["..."]] if position and position - 1 not in shown else []
        table.append([str(position), str(entry.run), *_format_cells(entry)])
    return ReprContent(title, ["entry", "run", "", *STATISTIC_FIELDS, ""], table)


def render_text(content: ReprContent) -> str:
    """Render `content` for a terminal. Control characters are escaped, because names come from clients."""

    def escape_line(line: str) -> str:
        return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)

    lines = [content.title, *("  " + "  ".join(row) for row in content.rows), *content.notes]
    return "<" + "\n".join(map(escape_line, lines)) + ">"


def render_html(content: ReprContent) -> str:
    """Render `content` as HTML for a notebook."""

    def render_row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    header, body = render_row("th", content.header), "".join(render_row("td", row) for row in content.rows)
    table = f"<table><thead>{header}</thead><tbody>{body}</tbody></table>" if body else ""
    notes = "".join(f"<p>{html.escape(note)}</p>" for note in content.notes)
    title = f"<p><b>{html.escape(content.title)}</b></p>"
    # The two classes keep Jupyter from typesetting the text between dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{title}{table}{notes}</div>'


def _format_status(summary: RecordingSummary) -> str:
    """Return the status in `summary`, with the type and the run of the exception that ended the recording."""
    exception = summary.exception
    if exception is None:
        return summary.status
    return f"failed with {exception.type}{'' if exception.run is None else f' in run {exception.run}'}"


def _format_cells(entry: EntryInfo) -> list[str]:
    """Return the table cells for `entry`: its form, its statistics and a note."""
    statistics = get_statistics(entry.health) if entry.health else [math.nan] * len(STATISTIC_FIELDS)
    notes = [
        "NaN or infinity" if entry.health and NONFINITE.is_met(entry.health) else "",
        VALUE_STATE_TEXTS[entry.state].label,
    ]
    if entry.health is None and entry.state == "not_kept":
        notes = ["not observed"]
    numbers = ["-" if math.isnan(number) else f"{number:.4g}" for number in statistics]
    return [f"{entry.dtype}{list(entry.shape)}", *numbers, ", ".join(filter(None, notes))]


def _format_entry_count(count: int) -> str:
    return format_count(count, "entry", "entries")
