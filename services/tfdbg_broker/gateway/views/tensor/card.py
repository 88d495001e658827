"""The contents of a tensor card, downsampled to the card's size in pixels."""

import io
import math

import numpy as np
from starlette.responses import Response

from tfdbg_broker.common.numpy_export import to_portable_array
from tfdbg_broker.common.slicing import parse_slice, parse_time
from tfdbg_broker.common.tensors import TEXT_DTYPES, Array, get_numpy_dtype
from tfdbg_broker.errors import UserError
from tfdbg_broker.gateway.request_parsing import parse_integer_list
from tfdbg_broker.gateway.responses import check_response_size
from tfdbg_broker.gateway.views.context import ViewContext
from tfdbg_broker.gateway.views.downsample import (
    OBSERVED,
    BlockReducer,
    compute_block_size,
    compute_health_flags,
)
from tfdbg_broker.gateway.views.schemas import (
    AbsentDrawing,
    Blocks,
    CardRequest,
    CardResponse,
    Drawing,
    HealthDrawing,
    HistogramDrawing,
    ImageDrawing,
    ImageLayout,
    LineDrawing,
    NumberDrawing,
    SelectionRequest,
)
from tfdbg_broker.gateway.views.tensor import image_layout
from tfdbg_broker.gateway.views.tensor.grid import build_grid, format_elements
from tfdbg_broker.gateway.views.tensor.selection import (
    CursorSelection,
    DifferenceSelection,
    ValueSelection,
    to_real_array,
)
from tfdbg_broker.store import Recording
from tfdbg_broker.store.reader.value_states import VALUE_STATE_TEXTS

_HISTOGRAM_BINS = 40
_HISTOGRAM_BATCH_ELEMENTS = 1 << 15
_MAX_ELEMENT_TEXTS = 10_000
_MIN_PIXELS, _MAX_PIXELS = 32, 2000  # the limits of a card's width and height
_AXIS_MARGIN_PIXELS = 98  # a number grid has no axes, so it uses this width too


def get_card(context: ViewContext, request: CardRequest) -> CardResponse:
    """Draw the selection of `request`, from its recording in `context`, in the form of `request.view`."""
    recording = context.open_recording(request)
    width, height = (min(max(size, _MIN_PIXELS), _MAX_PIXELS) for size in (request.width, request.height))
    notes: list[str] = []
    if request.view == "health":
        return CardResponse("float64", [], notes, _draw_health(recording, request, width, notes))
    time, index = parse_time(request.time), parse_slice(request.slice)
    if request.subtract_row is None:
        selection = ValueSelection(recording, request.row, time, index)
    else:
        other_recording = context.store.recording(request.subtract_recording)
        subtrahend = ValueSelection(other_recording, request.subtract_row, time, index)
        selection = DifferenceSelection(recording, request.row, subtrahend)
    if not selection.is_range and selection.last_entry.row != request.row:
        notes.append(f"This is entry {selection.times[0]:,}, from run {selection.last_entry.run:,}.")
    drawing = _draw_values(request, selection, width, height, notes)
    return CardResponse(selection.dtype, selection.fixed_indexes, notes, drawing)


def _draw_values(
    request: CardRequest, selection: ValueSelection, width: int, height: int, notes: list[str]
) -> Drawing:
    """Choose a drawing for `selection` by its shape and `request.view`, and append caveats to `notes`.

    `width` and `height` are the available size in pixels.
    """
    shape, recording, state = selection.shape, selection.recording, selection.last_entry.state
    if not selection.kept_mask.any():
        fallback = None if state == "uninitialized" else _draw_health(recording, request, width, notes)
        return AbsentDrawing(VALUE_STATE_TEXTS[state].explanation, fallback)
    if 0 in shape:
        return AbsentDrawing(f"It has no elements: the shape is {list(shape)}.")
    if not shape:
        return NumberDrawing(format_elements(selection.read(0), selection.dtype)[0])
    if not selection.kept_mask.all():
        missing_rows = selection.rows[~selection.kept_mask]
        states = {entry.state for entry in recording.entries(missing_rows[[0, -1]])}
        reason = "were evicted by the disk budget" if "evicted" in states else "were not kept"
        notes.append(f"The values of {len(missing_rows):,} of {len(selection.rows):,} entries {reason}.")
    if len(set(selection.shapes.values())) > 1:
        notes.append("The shape changes over time. Positions outside an entry's shape are blank.")
    if request.view == "grid" or selection.dtype in TEXT_DTYPES:
        return build_grid(request, selection, width + _AXIS_MARGIN_PIXELS, height)
    if "complex" in selection.dtype:
        notes.append("Drawn by magnitude.")
    if request.view == "histogram":
        return _draw_histogram(selection, notes)
    if len(shape) == 1:
        return LineDrawing(_downsample_selection(selection, [compute_block_size(shape[0], width)], notes))
    layout = _choose_image_layout(request, selection)
    steps = image_layout.arrange_tiles(shape, layout, width, height)
    return ImageDrawing(_downsample_selection(selection, steps, notes), layout)


def _choose_image_layout(request: CardRequest, selection: ValueSelection) -> ImageLayout:
    shape, axes = selection.shape, parse_integer_list("axes", request.axes)
    if len(set(axes)) == len(axes) == 2 and all(0 <= axis < len(shape) for axis in axes):
        y, x = axes
    elif selection.is_range and len(shape) == 2:
        y, x = 1, 0  # time is horizontal everywhere on the page
    else:
        channels_first = selection.recording.opened.client == "torch"
        plane = image_layout.infer_image_axes(shape[selection.is_range :], channels_first)
        y, x = (axis + selection.is_range for axis in plane)
    return ImageLayout(y, x, image_layout.find_color_axis(shape, (y, x), request.view, selection.is_range))


def _downsample_selection(selection: ValueSelection, steps: list[int], notes: list[str]) -> Blocks:
    reducer = BlockReducer(selection.shape, steps)
    block_size = math.prod(steps)
    exceeds_float64 = selection.dtype in ("int64", "uint64") or "complex" in selection.dtype
    needs_texts = exceeds_float64 and block_size == 1 and reducer.low.size <= _MAX_ELEMENT_TEXTS
    texts = np.full(selection.shape, "", object) if needs_texts else None
    for positions, chunk in selection.iter_chunks():
        reducer.add_values(positions, to_real_array(chunk))
        if texts is not None:
            index: tuple[Array | slice, ...] = (positions, *map(slice, chunk.shape[1:]))
            texts[index] = np.array(format_elements(chunk, selection.dtype), object).reshape(chunk.shape)
    if block_size > 1:
        notes.append(f"Each point shows the extremes of up to {block_size:,} elements. Slice to see more.")
    flat_texts = None if texts is None else texts.ravel().tolist()
    return Blocks(selection.build_axes(steps), reducer.low, reducer.high, reducer.flags, flat_texts)


def _draw_histogram(selection: ValueSelection, notes: list[str]) -> Drawing:
    extremes = BlockReducer(selection.shape, list(selection.shape))
    for positions, chunk in selection.iter_chunks():
        extremes.add_values(positions, to_real_array(chunk))
    low, high = extremes.low.item(), extremes.high.item()
    if math.isnan(low):
        return AbsentDrawing("It has no finite element.")
    bin_count = _HISTOGRAM_BINS if high / 2 > low / 2 else 1
    is_integer = "int" in selection.dtype or selection.dtype == "bool"
    if is_integer and high - low < _HISTOGRAM_BINS and abs(low) < 2**50:
        bin_count, low, high = int(high - low) + 1, low - 0.5, high + 0.5
    counts, element_count = np.zeros(bin_count + 1, np.int64), 0
    for _, chunk in selection.iter_chunks():
        elements = to_real_array(chunk).reshape(-1)
        element_count += elements.size
        batch_starts = range(_HISTOGRAM_BATCH_ELEMENTS, elements.size, _HISTOGRAM_BATCH_ELEMENTS)
        for batch in np.split(elements, batch_starts):
            is_finite = extremes.flags.item() == OBSERVED or np.isfinite(batch).all()
            # Halving handles a range that is too wide or too narrow for the dtype, unlike `np.histogram`.
            scaled = np.multiply(batch if is_finite else batch[np.isfinite(batch)], 0.5, dtype=np.float64)
            scaled -= low / 2
            scaled /= high / 2 - low / 2 or 1
            scaled *= bin_count
            counts += np.bincount(scaled.astype(np.intp), minlength=bin_count + 1)
    counts[-2] += counts[-1]  # the last bin includes its upper edge
    if excluded_count := element_count - counts[:-1].sum():
        notes.append(
            f"Excluded: {excluded_count:,} of {element_count:,} elements, which are NaN or infinite."
        )
    return HistogramDrawing(np.linspace(low / 2, high / 2, bin_count + 1) * 2, counts[:-1])


def _draw_health(
    recording: Recording, request: CardRequest, width: int, notes: list[str]
) -> HealthDrawing | AbsentDrawing:
    """Draw the health of the entries in `request.time`, or of all entries if that is a single time.

    The entries of `recording` are downsampled to `width` pixels, and a caption is appended to `notes`.
    """
    time = parse_time(request.time)
    selection = CursorSelection(recording, request.row, time if isinstance(time, slice) else slice(None), ())
    step = compute_block_size(len(selection.rows), width)
    starts = np.arange(0, len(selection.rows), step)

    def read_column(name: str) -> Array:
        return selection.timeline.health[name][selection.times]

    entry_flags = compute_health_flags(*map(read_column, ("nan", "neg_inf", "pos_inf")))
    flags = np.bitwise_or.reduceat(entry_flags, starts)
    if not flags.any():
        return AbsentDrawing("Its health was not observed.")
    low, high = np.fmin.reduceat(read_column("min"), starts), np.fmax.reduceat(read_column("max"), starts)
    means = read_column("mean")
    has_mean = ~np.isnan(means)
    block_means = np.add.reduceat(np.where(has_mean, means / step, 0), starts) * (
        step / np.add.reduceat(has_mean * 1, starts)
    )
    notes.append("Minimum, mean and maximum of the tensor's finite elements. Bars mark non-finite values.")
    return HealthDrawing(Blocks([selection.build_time_axis(step)], low, high, flags), block_means)


def download_npy(context: ViewContext, request: SelectionRequest) -> Response:
    """Return the selection of `request`, from its recording in `context`, as a `.npy` file."""
    recording = context.open_recording(request)
    selection = ValueSelection(recording, request.row, parse_time(request.time), parse_slice(request.slice))
    check_response_size(math.prod(selection.shape) * get_numpy_dtype(selection.dtype).itemsize)
    if not selection.kept_mask.any():
        raise UserError(VALUE_STATE_TEXTS[selection.last_entry.state].explanation)
    array = recording.values(selection.rows, selection.index) if selection.is_range else selection.read(0)
    file = io.BytesIO()
    np.save(file, to_portable_array(np.asarray(array)), allow_pickle=False)
    return Response(file.getbuffer(), media_type="application/octet-stream")
