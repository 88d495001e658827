"""`tfdbg-broker show`: a tensor's values and health."""

import math
from argparse import ArgumentParser, Namespace

import numpy as np

from tfdbg_broker.cli.options.selection import TensorSelection, add_selection_options
from tfdbg_broker.cli.output import value_grid
from tfdbg_broker.cli.output.recording_status import describe_exception, format_exception_lines
from tfdbg_broker.cli.output.terminal import (
    BOLD,
    DIM,
    RED,
    YELLOW,
    Cell,
    apply_style,
    format_table,
    print_json,
)
from tfdbg_broker.common import limits
from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.common.slicing import compute_sliced_shape, format_slice
from tfdbg_broker.errors import UserError
from tfdbg_broker.health.conditions import NONFINITE
from tfdbg_broker.health.formatting import (
    STATISTICS,
    format_counts,
    format_nonfinite_counts,
    format_statistic,
)
from tfdbg_broker.proto.events import Health
from tfdbg_broker.store import EntryInfo, ShapesDiffer, ValueNotKept
from tfdbg_broker.store.reader.queries import find_unmeasured
from tfdbg_broker.store.reader.value_states import VALUE_STATE_TEXTS

_MAX_SEARCHED_ELEMENTS = 16 * limits.MIB
_MAX_PRINTED_ELEMENTS = 64 * limits.MIB


def configure_parser(parser: ArgumentParser) -> None:
    """Add the arguments of `show` to `parser`."""
    parser.add_argument("store", metavar="STORE", help="a directory or a URL")
    parser.add_argument("tensor", metavar="TENSOR", help="a tensor name from `ls`, such as dense/Relu:0")
    add_selection_options(parser)
    parser.add_argument("--all", action="store_true", help="print every entry and element")


def run_command(arguments: Namespace) -> int:
    """Print the tensor that `arguments` selects, and return the exit code."""
    selection = TensorSelection(arguments)
    shapes = selection.get_sliced_shapes()
    count = len(selection.times) * max(map(math.prod, shapes))
    if (arguments.json or arguments.all) and count > _MAX_PRINTED_ELEMENTS:
        raise UserError(
            f"{count:,} elements exceed the limit of {_MAX_PRINTED_ELEMENTS:,} for printing: "
            "select a smaller slice, or use `tfdbg-broker export`"
        )
    if arguments.json:
        print_json(_build_json_result(selection))
        return 0
    first = selection.timeline.entry(int(selection.times[0]))
    shape = next(iter(shapes))
    if lines := format_exception_lines(selection.recording):
        print(*lines, "", sep="\n")
    print(_format_title(selection, first))
    print(
        _format_history(selection, arguments.all) if selection.is_range else _format_health(selection, first)
    )
    if not selection.timeline.kept[selection.times].any():
        print(f"\n{_describe_missing_value(first)}")
    elif len(shapes) > 1:
        print("\nThe shapes differ and cannot be stacked. Select one entry, or a slice that fits all.")
    elif 0 in shape:
        print("\nThere are no elements.")
    elif shape:
        text, is_partial = value_grid.format_grid(selection, shape, arguments.all)
        print(f"\n{text}")
        if is_partial:
            advice = "The middle is omitted. Select part of it with --slice, or print it with --all."
            print(f"\n{apply_style(advice, DIM)}")
    elif not selection.is_range:
        print(f"\n{apply_style(*_format_scalar(selection, first, show_all=True))}")
    return 0


def _describe_missing_value(entry: EntryInfo) -> str:
    explanation = VALUE_STATE_TEXTS[entry.state].explanation
    if entry.state != "not_kept":
        return explanation
    if entry.health is None:
        return "Neither its value nor its health was kept."
    return f"{explanation} Record values with `up --record`, or by watching it."


def _build_json_result(selection: TensorSelection) -> dict[str, object]:
    health = {field: selection.timeline.health[field][selection.times] for field in Health._fields}
    if not selection.is_range:
        health = {field: column[0] for field, column in health.items()}
    try:
        values, missing_reason = selection.read(), None
    except (ValueNotKept, ShapesDiffer) as error:
        values, missing_reason = None, str(error)
    recording = selection.recording
    outcome = {"status": recording.status, "exception": describe_exception(recording.exception)}
    return (
        selection.describe_selection()
        | outcome
        | {"health": health, "values": values, "absent": missing_reason}
    )


def _format_title(selection: TensorSelection, first: EntryInfo) -> str:
    timeline = selection.timeline
    has_several_forms = len(selection.forms) > 1
    form = f"{first.dtype} {'of changing shape' if has_several_forms else list(first.shape)}"
    if selection.index:
        form += f", sliced {format_slice(selection.index)}"
    if selection.is_range:
        entries = format_count(len(timeline), "entry", "entries")
        selected_count = "" if len(selection.times) == len(timeline) else f"{len(selection.times):,} of "
        time_text = f"{selected_count}{entries}, runs {selection.runs[0]} to {selection.runs[-1]}"
    else:
        time_text = f"run {first.run}{' (inferred)' * first.inferred}, entry {selection.times[0]} of "
        time_text += f"0 to {len(timeline) - 1}"
    details = "  ".join(filter(None, [time_text, timeline.device]))
    return f"{apply_style(timeline.tensor, BOLD)}  {apply_style(form, '')}\n{apply_style(details, DIM)}\n"


def _format_health(selection: TensorSelection, entry: EntryInfo) -> str:
    health, label = entry.health, "Whole tensor" if selection.index else "Health"
    if health is None:
        return format_table([], [[Cell(label, DIM), "not observed"]])
    rows = [[Cell(label, DIM), Cell(format_counts(health), RED if NONFINITE.is_met(health) else "")]]
    if health.min == health.min:
        statistics = "  ".join(f"{name} {format_statistic(getattr(health, name))}" for name in STATISTICS)
        rows.append([Cell("Magnitude" if "complex" in entry.dtype else "Finite", DIM), Cell(statistics)])
    if (
        NONFINITE.is_met(health)
        and entry.state == "kept"
        and entry.shape
        and math.prod(entry.shape) <= _MAX_SEARCHED_ELEMENTS
    ):
        finite = np.isfinite(selection.recording.value(entry.row))
        index = [int(position) for position in np.unravel_index(finite.argmin(), entry.shape)]
        rows.append([Cell("First non-finite", DIM), Cell(f"at {index}")])
    return format_table([], rows)


def _format_history(selection: TensorSelection, show_all: bool) -> str:
    """Tabulate the entries of `selection`: both ends and the first non-finite one, unless `show_all`."""
    timeline, times = selection.timeline, selection.times
    visible = set(value_grid.select_edge_indices(len(times), show_all))
    is_nonfinite = selection.recording.index.take("bad", timeline.rows[times])
    if is_nonfinite.any():
        visible |= set(
            range(len(times))[max(0, int(is_nonfinite.argmax()) - 2) : int(is_nonfinite.argmax()) + 2]
        )
    entries = selection.recording.entries(timeline.rows[times[sorted(visible)]])
    has_value_column = all(compute_sliced_shape(entry.shape, selection.index) == () for entry in entries)
    are_kept_scalars = has_value_column and all(
        entry.shape == () and entry.state == "kept" for entry in entries
    )
    has_shape_column = len({entry.shape for entry in entries}) > 1
    statistics = () if are_kept_scalars else STATISTICS
    header = [
        "ENTRY",
        "RUN",
        *["SHAPE"] * has_shape_column,
        *["VALUE"] * has_value_column,
        *map(str.upper, statistics),
    ]
    rows: list[list[str | Cell]] = []
    for position, entry in zip(sorted(visible), entries, strict=True):
        if position and position - 1 not in visible:
            rows.append([value_grid.ELLIPSIS_CELL])
        row: list[str | Cell] = [str(times[position]), f"{'~' * entry.inferred}{entry.run}"]
        row += [str(list(entry.shape))] * has_shape_column
        row += [_format_scalar(selection, entry, show_all)] if has_value_column else []
        row += [format_statistic(getattr(entry.health, name, math.nan)) for name in statistics]
        rows.append([*row, Cell("" if are_kept_scalars else format_nonfinite_counts(entry.health), RED)])
    text = format_table(header, rows, right=range(len(header)))
    if statistics and selection.index:
        text += "\n" + apply_style("The statistics are those of the whole tensor.", DIM)
    if is_nonfinite.any():
        summary = f"Non-finite values in {format_count(int(is_nonfinite.sum()), 'entry', 'entries')}"
        text += "\n" + apply_style(f"{summary}, first in run {selection.runs[is_nonfinite.argmax()]}.", RED)
    if count := int(find_unmeasured(selection.recording, timeline.rows[times]).sum()):
        text += "\n" + apply_style(
            f"Health was not observed in {format_count(count, 'entry', 'entries')}.", YELLOW
        )
    return text


def _format_scalar(selection: TensorSelection, entry: EntryInfo, show_all: bool) -> Cell:
    if entry.state != "kept":
        return Cell(VALUE_STATE_TEXTS[entry.state].label, DIM)
    return value_grid.format_cells(selection.recording.value(entry.row, selection.index), show_all)[0]
