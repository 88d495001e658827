"""Formats elements as text: the number grid, and the previews in the tensor table."""

import math

import numpy as np

from tfdbg_broker.common import strict_json
from tfdbg_broker.common.numpy_export import to_portable_array
from tfdbg_broker.common.tensors import TEXT_DTYPES, Array
from tfdbg_broker.errors import UserError
from tfdbg_broker.gateway.request_parsing import parse_integer_list
from tfdbg_broker.gateway.views.context import ViewContext
from tfdbg_broker.gateway.views.schemas import CardRequest, GridDrawing, Preview, PreviewsRequest
from tfdbg_broker.gateway.views.tensor.selection import ValueSelection
from tfdbg_broker.store import EntryInfo, Recording
from tfdbg_broker.store.reader.value_states import VALUE_STATE_TEXTS

_NONFINITE_SPELLINGS = {"nan": "NaN", "inf": "+inf"}
_MAX_STRING_BYTES = 2000
_PREVIEW_ELEMENTS = 4
_MAX_PREVIEW_CHARS = 200
_MAX_PREVIEWS = 500
_CELL_WIDTH, _CELL_HEIGHT = 90, 17  # pixels
_LABEL_WIDTH = 20  # pixels per vertical axis


def format_elements(values: Array, dtype: str) -> list[str]:
    """Format each element of `values`. A number gets the fewest digits that identify it in `dtype`."""
    elements = np.asarray(values).reshape(-1)
    if dtype not in TEXT_DTYPES:
        return [_NONFINITE_SPELLINGS.get(text, text) for text in map(str, elements)]
    quote = '"' if dtype == "string" else ""
    return [
        quote
        + strict_json.decode_string_element(element[:_MAX_STRING_BYTES])
        + ("…" if len(element) > _MAX_STRING_BYTES else quote)
        for element in elements
    ]


def _format_preview(recording: Recording, entry: EntryInfo) -> str:
    if not entry.shape:
        return format_elements(recording.value(entry.row), entry.dtype)[0][:_MAX_PREVIEW_CHARS]
    if 0 in entry.shape:
        return "empty"
    index: list[slice] = []
    length = _PREVIEW_ELEMENTS
    for size in reversed(entry.shape):
        index.insert(0, slice(length))
        length = -(-length // size)
    elements = recording.value(entry.row, tuple(index)).reshape(-1)[:_PREVIEW_ELEMENTS]
    texts = format_elements(elements, entry.dtype)
    if "float" in entry.dtype:
        rounded = map("{:.3g}".format, to_portable_array(elements).tolist())
        texts = [_NONFINITE_SPELLINGS.get(text, text) for text in rounded]
    return f"[{', '.join(texts)[:_MAX_PREVIEW_CHARS]}{', …' * (math.prod(entry.shape) > len(texts))}]"


def get_previews(context: ViewContext, request: PreviewsRequest) -> list[Preview]:
    """Return the first elements of the entries at `request.rows`, skipping rows that are out of range.

    The rows are in `request.recording`, which `context` opens.
    """
    recording = context.open_recording(request)
    rows = [row for row in request.rows[:_MAX_PREVIEWS] if 0 <= row < recording.rows]
    previews = []
    for entry in recording.entries(np.array(rows, np.int64)):
        try:
            text = VALUE_STATE_TEXTS[entry.state].label or _format_preview(recording, entry)
        except UserError as error:  # one corrupt value must not hide the others
            text = f"unreadable: {error}"
        previews.append(Preview(entry.watch.id, entry.row, text))
    return previews


def _compute_window_start(requested: int | None, marked: int | None, size: int, window_size: int) -> int:
    """Return the start of a window of `window_size` elements, clamped to an axis of length `size`.

    It is `requested`, or else the start that centers `marked`.
    """
    start = requested if requested is not None else (marked or 0) - window_size // 2
    return max(min(start, size - window_size), 0)


def _format_row(selection: ValueSelection, row_index: list[int], columns: range | None) -> list[str]:
    """Format `columns` of the grid row at `row_index` in `selection`.

    The cells of an entry without a value give the reason. Cells outside an entry's shape are blank.
    """
    position, outer_index = (row_index[0], row_index[1:]) if selection.is_range else (0, row_index)
    shape, cell_count = selection.get_entry_shape(position), len(columns) if columns else 1
    if shape is None:
        state = selection.recording.entry(int(selection.rows[position])).state
        return [VALUE_STATE_TEXTS[state].label] * cell_count
    if any(index >= size for index, size in zip(outer_index, shape, strict=False)):
        return [""] * cell_count
    column_index = () if columns is None else (slice(columns.start, columns.stop),)
    texts = format_elements(selection.read(position, (*outer_index, *column_index)), selection.dtype)
    return texts + [""] * (cell_count - len(texts))


def _format_row_label(selection: ValueSelection, row_index: list[int]) -> str:
    run = [f"run {selection.runs[row_index[0]]}"] if selection.is_range else []
    axes = zip(selection.axis_labels, row_index[selection.is_range :], strict=False)
    return ",".join([*run, *(str(labels[index]) for (_, labels), index in axes)])


def build_grid(request: CardRequest, selection: ValueSelection, width: int, height: int) -> GridDrawing:
    """Format the window of `selection` at the position in `request` that fits `width` by `height`."""
    shape = selection.shape
    has_columns = len(shape) > 1
    row_shape = shape[:-1] if has_columns else shape
    row_count, column_count = math.prod(row_shape), shape[-1] if has_columns else 1
    element, marked = parse_integer_list("at", request.at), None
    if len(element) == len(shape) and all(0 <= i < size for i, size in zip(element, shape, strict=True)):
        marked_row = int(np.ravel_multi_index(element[: len(row_shape)], row_shape))
        marked = marked_row, element[-1] if has_columns else 0
    cell_width = _CELL_WIDTH // (2 if selection.dtype in ("bool", "int8", "uint8") else 1)
    visible_rows = min(height // _CELL_HEIGHT - 1, row_count)
    visible_columns = min(max((width - _LABEL_WIDTH * len(row_shape)) // cell_width, 1), column_count)
    top = _compute_window_start(request.top, marked[0] if marked else None, row_count, visible_rows)
    left = _compute_window_start(request.left, marked[1] if marked else None, column_count, visible_columns)
    row_indexes = [list(map(int, np.unravel_index(row, row_shape))) for row in range(top, top + visible_rows)]
    columns = range(left, left + visible_columns) if has_columns else None
    return GridDrawing(
        top=top,
        left=left,
        height=row_count,
        width=column_count,
        row_labels=[_format_row_label(selection, row_index) for row_index in row_indexes],
        column_labels=[str(selection.axis_labels[-1][1][i]) for i in columns] if columns else ["value"],
        cells=[_format_row(selection, row_index, columns) for row_index in row_indexes],
        marked=marked,
    )
