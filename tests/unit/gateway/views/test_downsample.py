import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tfdbg_broker.gateway.views.downsample import NAN, NEG_INF, OBSERVED, POS_INF, BlockReducer
from tfdbg_broker.gateway.views.schemas import ImageLayout
from tfdbg_broker.gateway.views.tensor import image_layout

PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, max_examples=100)


@PROPERTY_SETTINGS
@given(st.data())
def test_block_reducer_keeps_extremes_and_nonfinite_flags_of_added_chunks(data):
    values = data.draw(arrays.arrays(np.float32, arrays.array_shapes(max_dims=3, max_side=9)))
    steps = [data.draw(st.integers(1, size)) for size in values.shape]
    chunk_ids = data.draw(arrays.arrays(int, len(values), elements=st.integers(0, 2), fill=st.nothing()))
    reducer = BlockReducer(values.shape, steps)
    for chunk_id in (1, 2):  # chunk 0 is never added
        reducer.add_values(np.flatnonzero(chunk_ids == chunk_id), values[chunk_ids == chunk_id])
    for block in np.ndindex(reducer.low.shape):
        spans = tuple(
            slice(index * step, (index + 1) * step) for index, step in zip(block, steps, strict=True)
        )
        elements = values[spans][chunk_ids[spans[0]] > 0]
        finite = elements[np.isfinite(elements)].tolist()
        expected = min(finite, default=np.nan), max(finite, default=np.nan)
        np.testing.assert_array_equal([reducer.low[block], reducer.high[block]], expected)
        flags = (
            NAN * np.isnan(elements).any()
            + NEG_INF * (elements == -np.inf).any()
            + POS_INF * (elements == np.inf).any()
        )
        assert reducer.flags[block] == flags + OBSERVED * (elements.size > 0)


@PROPERTY_SETTINGS
@given(st.lists(st.integers(1, 5000), min_size=2, max_size=6), st.integers(32, 2000), st.integers(32, 2000))
def test_tile_layout_gives_every_block_a_pixel(shape, width, height):
    layout = ImageLayout(*image_layout.infer_image_axes(shape, channels_first=False), None)
    steps = image_layout.arrange_tiles(shape, layout, width, height)
    counts = [math.ceil(size / step) for size, step in zip(shape, steps, strict=True)]
    rows = math.ceil(math.prod(counts) / counts[layout.y] / counts[layout.x] / layout.columns)
    assert layout.columns * counts[layout.x] <= width
    assert rows * counts[layout.y] <= height


def test_image_axes_follow_common_layouts():
    assert image_layout.infer_image_axes((32, 64, 64, 16), channels_first=False) == (1, 2)
    assert image_layout.infer_image_axes((32, 16, 16, 16), channels_first=False) == (1, 2)
    assert image_layout.infer_image_axes((3, 3, 16, 16), channels_first=False) == (0, 1)
    assert image_layout.infer_image_axes((32, 3, 64, 48), channels_first=True) == (2, 3)
    assert image_layout.infer_image_axes((48, 64, 3), channels_first=False) == (0, 1)
    assert image_layout.infer_image_axes((8, 20, 64), channels_first=False) == (1, 2)
