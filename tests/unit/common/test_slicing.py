import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from tfdbg_broker.common import limits
from tfdbg_broker.common.slicing import (
    compose_indices,
    compute_sliced_shape,
    expand_index,
    format_slice,
    parse_slice,
    parse_time,
)
from tfdbg_broker.errors import UserError

seeded_settings = settings(derandomize=True, deadline=None, max_examples=200)
shapes = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("", ()),
        (" [ ] ", ()),
        ("-1", (-1,)),
        ("[::5, :2]", np.s_[::5, :2]),
        (" 1 : -1 : - 2 ,\t0,\r\n", np.s_[1:-1:-2, 0]),
        ("(..., None, 3)", np.s_[..., None, 3]),
        ("none, np.newaxis, None:3", np.s_[None, None, :3]),
        ("\N{HORIZONTAL ELLIPSIS},\N{NO-BREAK SPACE}\N{MINUS SIGN}2", np.s_[..., -2]),
        ("+1_000", (1000,)),
    ],
)
def test_parse_slice_accepts_informal_syntax(text, index):
    assert parse_slice(text) == index


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.5", "not an integer"),
        ("[0", "not an integer"),
        ("0 1", "not an integer"),
        ("__import__('os')", "not an integer"),
        ("0,,1", "nothing before"),
        ("::0", "cannot be 0"),
        ("1:2:3:4", "start:stop:step"),
        ("..., ...", "only one"),
        ("9" * 30, "too large"),
        ("0," * limits.PATTERN_CHARS, "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_slice_error_names_cause(text, message):
    with pytest.raises(UserError, match=message):
        parse_slice(text)


def test_parse_time_accepts_one_integer_or_range():
    assert [parse_time(text) for text in ("", "-1", "[:]", "...", "-3:")] == [
        -1,
        -1,
        slice(None),
        slice(None),
        slice(-3, None),
    ]
    for text in ("0, 1", "None"):
        with pytest.raises(UserError, match="one integer"):
            parse_time(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [("0, 0, 0", "names 3 axes"), ("..., 3", "axis 1"), ("-3", "out of range"), ("None," * 40, "rank")],
    ids=lambda value: value[:20],
)
def test_slice_incompatible_with_shape_raises(text, message):
    with pytest.raises(UserError, match=message):
        compute_sliced_shape((2, 3), parse_slice(text))


@seeded_settings
@given(st.data(), shapes)
def test_basic_indices_match_numpy(data, shape):
    index = data.draw(basic_indices(shape, allow_newaxis=True))
    index = index if isinstance(index, tuple) else (index,)
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    assert parse_slice(format_slice(index)) == index
    assert compute_sliced_shape(shape, index) == array[index].shape
    assert np.array_equal(array[expand_index(shape, index)], array[index])


@seeded_settings
@given(st.data(), shapes)
def test_composed_index_equals_nested_indexing(data, shape):
    index = data.draw(basic_indices(shape, allow_newaxis=True))
    index = index if isinstance(index, tuple) else (index,)
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    inner = [
        data.draw(st.integers(0, 0) if size == 1 else st.slices(size) | st.integers(0, size - 1))
        if size
        else slice(None)
        for size in array[index].shape[: data.draw(st.integers(0, 6))]
    ]
    assert np.array_equal(array[compose_indices(shape, index, inner)], array[index][tuple(inner)])


@seeded_settings
@given(st.text("0123-:,. []N", max_size=12) | st.text(max_size=12), shapes)
def test_arbitrary_text_parses_or_raises_one_line_error(text, shape):
    try:
        index = parse_slice(text)
        result = compute_sliced_shape(shape, index)
    except UserError as error:
        assert "\n" not in str(error)
    else:
        assert result == np.zeros(shape)[index].shape
