"""A timeline accepts any index that NumPy accepts, and returns the same result."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.unit.store.model import assert_bitwise_equal, write_runs
from tfdbg_broker.store import BadIndex, open_store
from tfdbg_broker.store.format import schema
from tfdbg_broker.store.reader import value_reader
from tfdbg_broker.store.writer import value_writer
from tfdbg_broker.store.writer.store_setup import create_store

SHAPE = (7, 3, 4, 2)
NUMBERS = np.arange(np.prod(SHAPE), dtype=np.int16).reshape(SHAPE)
HISTORIES = {"stacked:0": NUMBERS, "text:0": NUMBERS.astype(bytes).astype(object)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = create_store(tmp_path_factory.mktemp("indexing"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(value_writer, "CHUNK_BYTES", 100)
        patch.setattr(schema, "TABLE_CHUNK_ROWS", 4)
        patch.setattr(value_reader, "_MAX_SPAN_BYTES", 20)
        runs = [{name: history[run] for name, history in HISTORIES.items()} for run in range(SHAPE[0])]
        write_runs(path, [{"flat:0": np.int16(0)}, *(run | {"flat:0": run["stacked:0"]} for run in runs)])
        yield open_store(path)


ITEMS = st.one_of(
    st.integers(-4, 4),
    st.slices(5),
    st.sampled_from([None, ..., [0, 1], [1, -1], [[0], [1]], [], [True, False, True], np.arange(7) % 3 > 0]),
)


@settings(max_examples=300)
@given(
    st.one_of(
        arrays.basic_indices(SHAPE, allow_newaxis=True),
        arrays.integer_array_indices(SHAPE),
        st.lists(ITEMS, max_size=5).map(tuple),
    ),
    st.sampled_from(sorted(HISTORIES)),
)
def test_indexing_matches_numpy(store, key, name):
    timeline = store.recording()[name]
    try:
        expected = HISTORIES[name][key]
    except IndexError:
        with pytest.raises(BadIndex):
            timeline[key]
    else:
        assert type(timeline[key]) is type(expected)
        assert_bitwise_equal(timeline[key], expected)


@given(arrays.basic_indices(SHAPE[1:], allow_newaxis=True))
def test_indexing_across_chunk_boundaries_matches_numpy(store, key):
    key = key if isinstance(key, tuple) else (key,)
    assert_bitwise_equal(store.recording()["flat:0"][1:, *key], NUMBERS[:, *key])


@pytest.mark.parametrize("key", [7, -8, 10**30, "0", 1.5, np.s_[::0], np.s_[0.5:], np.s_[0, 3], (..., ...)])
def test_invalid_index_raises_bad_index(store, key):
    with pytest.raises(BadIndex):
        store.recording()["stacked:0"][key]


def test_timeline_converts_to_array(store):
    timeline = store.recording()["stacked:0"]
    assert (len(timeline), timeline.shape) == (7, SHAPE)
    assert_bitwise_equal(np.asarray(timeline), NUMBERS)
    assert_bitwise_equal(np.asarray(timeline, np.float64), NUMBERS.astype(np.float64))
    assert np.mean(timeline) == NUMBERS.mean()
