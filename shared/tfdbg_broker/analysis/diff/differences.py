"""Builds the `Difference` of one pair of entries."""

import math

import numpy as np

from tfdbg_broker.analysis.dataflow.source_lines import get_source_line
from tfdbg_broker.analysis.diff.comparison import BY_HEALTH, BY_VALUE, EntryPairs
from tfdbg_broker.analysis.diff.results import Difference
from tfdbg_broker.analysis.phrases import format_number
from tfdbg_broker.common.tensors import Array, get_node_name
from tfdbg_broker.health import FIELDS, NON_FINITE_COLUMNS
from tfdbg_broker.health.formatting import format_nonfinite_counts

MAX_FOLLOWING_DIFFERENCES = 5
_MAX_TEXT_BYTES = 200
_MIN_DIGITS, _MAX_DIGITS = 4, 17  # 17 significant digits identify any float64


def build_run_differences(pairs: EntryPairs, indices: Array) -> list[Difference]:
    """Describe the first of the differing `pairs` at `indices`, and the next few tensors of its run."""
    runs = pairs.left.index.take("run", pairs.rows[indices])
    indices = indices[runs == runs[:1]] if indices.size else indices
    first_by_watch = np.sort(np.unique(pairs.watches[indices], return_index=True)[1])
    selected = indices[first_by_watch[: 1 + MAX_FOLLOWING_DIFFERENCES]]
    return [_build_difference(pairs, index) for index in selected.tolist()]


def _build_difference(pairs: EntryPairs, index: int) -> Difference:
    left, right = pairs.left.entry(int(pairs.rows[index])), pairs.right.entry(int(pairs.other_rows[index]))
    tensor, other_tensor = left.watch.tensor, right.watch.tensor
    line = get_source_line(pairs.left, left.run, get_node_name(tensor))
    other_line = get_source_line(pairs.right, right.run, get_node_name(other_tensor))
    node = pairs.left.graph.nodes.get(get_node_name(tensor))
    difference = Difference(
        tensor=tensor,
        run=left.run,
        row=left.row,
        other_tensor=other_tensor,
        other_run=right.run,
        other_row=right.row,
        op=node.op if node else "",
        file=line.file,
        line=line.line,
        source=line.source,
        other_file=other_line.file,
        other_line=other_line.line,
        other_source=other_line.source,
        compared="shapes",
        summary=f"The shapes differ: {list(left.shape)} versus {list(right.shape)}.",
        health=left.health,
        other_health=right.health,
    )
    if pairs.methods[index] == BY_VALUE:
        difference.size = math.prod(left.shape)
        _add_value_details(difference, pairs, index)
    elif pairs.methods[index] == BY_HEALTH:
        difference.size = math.prod(left.shape)
        _add_health_details(difference, pairs, index)
    if difference.error is not None and (magnitude := float(pairs.compute_magnitudes(np.array([index]))[0])):
        difference.relative_error = difference.error / magnitude
    return difference


def _add_value_details(difference: Difference, pairs: EntryPairs, index: int) -> None:
    difference.compared = "values"
    difference.count, difference.error, difference.index = pairs.compare_values(index)
    element = pairs.left.value(difference.row, difference.index)
    other_element = pairs.right.value(difference.other_row, difference.index)
    difference.value, difference.other_value = _convert_element(element), _convert_element(other_element)
    values = _format_distinct_values(difference.value, difference.other_value)
    if np.asarray(element).dtype.kind in "OS":
        difference.error = None
    if difference.size == 1:
        difference.summary = f"The values differ: {values}."
    else:
        location = "for example at" if difference.error is None else "with the largest error at"
        difference.summary = (
            f"{difference.count:,} of {difference.size:,} elements differ, "
            f"{location} {list(difference.index)}: {values}."
        )


def _add_health_details(difference: Difference, pairs: EntryPairs, index: int) -> None:
    errors, is_mismatch = (table[0] for table in pairs.compare_health(np.array([index])))
    column = int(np.argmax(np.where(is_mismatch, errors, -1)))
    healths = difference.health, difference.other_health
    difference.compared, difference.error = "health", float(errors[column])
    difference.value, difference.other_value = (health and health[column] for health in healths)
    if column in NON_FINITE_COLUMNS:
        counts, other_counts = (format_nonfinite_counts(health) or "none" for health in healths)
        difference.summary = f"The non-finite values differ: {counts} versus {other_counts}."
    else:
        values = _format_distinct_values(difference.value, difference.other_value)
        difference.summary = f"The {FIELDS[column]} differs: {values}."


def _convert_element(element: Array) -> float | str:
    """Convert `element` to a value that JSON can hold."""
    value = np.asarray(element).item()
    if isinstance(value, bytes):
        return value[:_MAX_TEXT_BYTES].decode(errors="backslashreplace")
    return value if isinstance(value, int) else str(value) if isinstance(value, complex) else float(value)


def _format_distinct_values(left: float | str | None, right: float | str | None) -> str:
    """Format `left` and `right` with enough digits to show that they differ."""
    if not (isinstance(left, float) and isinstance(right, float)):
        return f"{left!r} versus {right!r}"
    digits = _MIN_DIGITS
    while digits < _MAX_DIGITS and format_number(left, digits) == format_number(right, digits):
        digits += 1
    return f"{format_number(left, digits + 1)} versus {format_number(right, digits + 1)}"
