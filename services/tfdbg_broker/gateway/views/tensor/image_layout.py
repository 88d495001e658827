"""Lays out an array of rank 2 or more as a heat map, or as tiles of images."""

import math

from tfdbg_broker.common.tensors import Shape
from tfdbg_broker.errors import UserError
from tfdbg_broker.gateway.views.downsample import compute_block_size
from tfdbg_broker.gateway.views.schemas import ImageLayout

_GAP_PIXELS = 3
_MIN_TILE_PIXELS = 16
_MAX_TILES = 1024
_MIN_RGB_SIDE = 8  # smaller planes are not shown in color by default


def infer_image_axes(shape: Shape, channels_first: bool) -> tuple[int, int]:
    """Return the axes of `shape` that are most likely an image's height and width.

    `channels_first` means that the channel axis is expected before them.
    """
    last = len(shape) - 1
    if last < 2:
        return 0, 1
    default_y = last - 1 if channels_first or (last == 2 and shape[-1] > 4) else last - 2
    if (
        last == 3
        and not channels_first
        and shape[0] == shape[1]
        and 1 < shape[0] <= 7
        and shape[1] != shape[2]
    ):
        return 0, 1  # a convolution kernel
    square_ys = [y for y in (default_y, *range(last - 1, -1, -1)) if shape[y] == shape[y + 1] > 1]
    y = square_ys[0] if square_ys and (last == 2 or square_ys[0] > 0) else default_y
    return y, y + 1


def find_color_axis(shape: Shape, plane: tuple[int, int], view: str, has_time_axis: bool) -> int | None:
    """Return the axis of `shape` outside `plane` to draw as RGB under `view`, or None for a heat map.

    With `has_time_axis`, axis 0 is time, and is never chosen.
    """
    candidates = [axis for axis in range(has_time_axis, len(shape)) if shape[axis] == 3 and axis not in plane]
    if view == "rgb" and not candidates:
        raise UserError(
            f"RGB needs an axis of size 3 outside the image plane, but the shape is {list(shape)}"
        )
    # The first of four axes is the batch, even when its size is 3.
    is_likely_rgb = (
        min(shape[axis] for axis in plane) >= _MIN_RGB_SIDE
        and candidates
        and len(shape) - candidates[-1] <= 3
    )
    return candidates[-1] if view == "rgb" or (view == "auto" and is_likely_rgb) else None


def arrange_tiles(shape: Shape, layout: ImageLayout, width: int, height: int) -> list[int]:
    """Set `layout.columns`, and return a block size per axis of `shape` that fits `width` by `height`.

    Every block gets at least one pixel.
    """
    steps = [1] * len(shape)
    y_size, x_size = shape[layout.y], shape[layout.x]
    tile_axes = [axis for axis in range(len(shape)) if axis not in (layout.y, layout.x, layout.color)]
    outer_width, outer_height = width + _GAP_PIXELS, height + _GAP_PIXELS
    max_columns = outer_width // (min(x_size, _MIN_TILE_PIXELS) + _GAP_PIXELS)
    max_rows = outer_height // (min(y_size, _MIN_TILE_PIXELS) + _GAP_PIXELS)
    capacity, tile_count, block_counts = min(max_columns * max_rows, _MAX_TILES), 1, []
    for axis in reversed(tile_axes):
        steps[axis] = compute_block_size(shape[axis], capacity // tile_count)
        block_counts.append(-(-shape[axis] // steps[axis]))
        tile_count *= block_counts[-1]

    def compute_tile_size(columns: int) -> tuple[int, int]:
        rows = math.ceil(tile_count / columns)
        return outer_width // columns - _GAP_PIXELS, outer_height // rows - _GAP_PIXELS

    def score_column_count(columns: int) -> float:
        tile_width, tile_height = compute_tile_size(columns)
        # Rows that align with the last axis, or are all full, are easier to read.
        regularity = (len(block_counts) > 1 and columns % block_counts[0] == 0) + (tile_count % columns == 0)
        return min(tile_width / x_size, tile_height / y_size) * 1.2**regularity

    column_counts = range(math.ceil(tile_count / max_rows), min(tile_count, max_columns) + 1)
    layout.columns = max(column_counts, key=score_column_count)
    tile_width, tile_height = compute_tile_size(layout.columns)
    steps[layout.x] = compute_block_size(x_size, tile_width)
    steps[layout.y] = compute_block_size(y_size, tile_height)
    if len(shape) > 2 and max(x_size, y_size) <= 4 * min(x_size, y_size):  # preserve the aspect ratio
        steps[layout.x] = steps[layout.y] = max(steps[layout.x], steps[layout.y])
    return steps
