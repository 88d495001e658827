"""Formats values as a grid whose columns are the last axis. Only the visible cells are read."""

import math
import shutil
from collections.abc import Sequence

import numpy as np

from tfdbg_broker.cli.options.selection import TensorSelection
from tfdbg_broker.cli.output.terminal import DIM, RED, Cell, format_table, get_display_width
from tfdbg_broker.common import slicing, strict_json
from tfdbg_broker.common.tensors import Array, Shape
from tfdbg_broker.store import EntryInfo
from tfdbg_broker.store.reader.value_states import VALUE_STATE_TEXTS

ELLIPSIS_CELL = Cell("...", DIM)

_MAX_UNTRUNCATED_ROWS = 40
_EDGE_ROWS = 10
_EDGE_COLUMNS = 32
_MAX_STRING_CHARS = 60


def select_edge_indices(count: int, show_all: bool) -> list[int]:
    """Return the indexes to show of `count` rows: all if they are few or `show_all`, else both ends."""
    if show_all or count <= _MAX_UNTRUNCATED_ROWS:
        return list(range(count))
    return [*range(_EDGE_ROWS), *range(count - _EDGE_ROWS, count)]


def format_cells(values: Array, show_all: bool) -> list[Cell]:
    """Format each of `values` with the fewest digits that identify it. `show_all` keeps long strings."""
    flat = values.reshape(-1)
    if flat.dtype != object:
        finite = np.isfinite(flat).tolist()
        return [
            Cell(str(value), "" if is_finite else RED) for value, is_finite in zip(flat, finite, strict=True)
        ]
    texts = [strict_json.decode_string_element(element) for element in flat]
    return [
        Cell(
            f'"{text}"' if show_all or len(text) <= _MAX_STRING_CHARS else f'"{text[:_MAX_STRING_CHARS]}"...'
        )
        for text in texts
    ]


def format_grid(selection: TensorSelection, shape: Shape, show_all: bool) -> tuple[str, bool]:
    """Format `selection`, whose sliced shape is `shape`. Return the text and whether cells were omitted.

    Rows and columns in the middle of a large grid are omitted unless `show_all` is set.
    """
    has_columns = len(shape) > 1 or selection.is_range
    row_shape = (len(selection.times), *(shape[:-1] if has_columns else shape))
    width = shape[-1] if has_columns else 1
    spans = [range(width)]
    if width > 2 * _EDGE_COLUMNS and not show_all:
        spans = [range(_EDGE_COLUMNS), range(width - _EDGE_COLUMNS, width)]
    positions = select_edge_indices(math.prod(row_shape), show_all)
    labels: list[list[Cell]] = []
    rows: list[list[Cell]] = []
    for position in positions:
        time, *outer_index = map(int, np.unravel_index(position, row_shape))
        entry = selection.timeline.entry(int(selection.times[time]))
        index_text = f"[{', '.join([*map(str, outer_index), *[':'] * has_columns])}]"
        labels.append([Cell(f"run {entry.run}", DIM)] * selection.is_range + [Cell(index_text, DIM)])
        if entry.state != "kept":
            rows.append([Cell(VALUE_STATE_TEXTS[entry.state].label, DIM)] * sum(map(len, spans)))
            continue
        windows: list[list[int | range]] = [
            [*outer_index, span] if has_columns else [*outer_index] for span in spans
        ]
        rows.append(
            [
                cell
                for window in windows
                for cell in format_cells(_read_window(selection, entry, window), show_all)
            ]
        )

    column_labels = [column_label for span in spans for column_label in span]
    columns = range(len(column_labels)) if show_all else _select_fitting_columns(labels, rows, column_labels)
    ellipsis_index = len(columns) if len(columns) == width else (len(columns) + 1) // 2

    def build_line(label: list[Cell], cells: Sequence[Cell]) -> list[Cell]:
        visible = [cells[column] for column in columns]
        return [
            *label,
            *visible[:ellipsis_index],
            *[ELLIPSIS_CELL] * (len(columns) < width),
            *visible[ellipsis_index:],
        ]

    lines = [build_line(label, cells) for label, cells in zip(labels, rows, strict=True)]
    if len(positions) < math.prod(row_shape):
        lines.insert(_EDGE_ROWS, [ELLIPSIS_CELL])
    header = build_line(
        [Cell("")] * len(labels[0]), [Cell(str(column_label)) for column_label in column_labels]
    )
    is_text = rows[0][0].text.startswith('"')
    right = () if is_text else range(len(labels[0]), len(header))
    text = format_table([cell.text for cell in header] if has_columns else [], lines, right)
    return text, len(columns) < width or len(positions) < math.prod(row_shape)


def _read_window(selection: TensorSelection, entry: EntryInfo, window: Sequence[int | range]) -> Array:
    inner = [item if isinstance(item, int) else slice(item.start, item.stop) for item in window]
    return selection.recording.value(entry.row, slicing.compose_indices(entry.shape, selection.index, inner))


def _select_fitting_columns(
    labels: list[list[Cell]], rows: list[list[Cell]], column_labels: list[int]
) -> list[int]:
    """Select columns of `rows` alternately from both ends, at least two, until the terminal is full.

    `labels` are the cells that precede each row, and `column_labels` are the indexes in the header.
    """
    available_width = shutil.get_terminal_size((120, 40)).columns
    available_width -= sum(
        max(get_display_width(cell.text) for cell in column) + 2 for column in zip(*labels, strict=True)
    )
    widths = [
        max(len(str(column_label)), *(get_display_width(row[column].text) for row in rows)) + 2
        for column, column_label in enumerate(column_labels)
    ]
    if sum(widths) <= available_width and len(column_labels) == column_labels[-1] + 1:
        return list(range(len(column_labels)))
    available_width -= len(ELLIPSIS_CELL.text)
    selected: list[int] = []
    for iteration in range(len(column_labels)):
        column = iteration // 2 if iteration % 2 == 0 else len(column_labels) - 1 - iteration // 2
        available_width -= widths[column]
        if available_width < 0 and iteration >= 2:
            break
        selected.append(column)
    return sorted(selected)
