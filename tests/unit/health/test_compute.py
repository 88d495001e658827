import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tfdbg_broker import health
from tfdbg_broker.common import tensors
from tfdbg_broker.errors import UserError
from tfdbg_broker.health import compute, numpy_kernel
from tfdbg_broker.proto.events import Health

NUMERIC_DTYPES = sorted(tensors.DTYPES - tensors.TEXT_DTYPES)
RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module", params=["numba", "numpy"])
def kernel(request):
    """Run every test with the compiled kernel and with its fallback."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "numpy":
            patch.setattr(compute, "_load_kernel", lambda dtype: numpy_kernel.measure_segments)
        else:
            assert compute._load_kernel(np.dtype(np.float32)) is not numpy_kernel.measure_segments
        yield


def compute_reference(array):
    values = array.astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    kinds = [np.isnan(values), values == -np.inf, finite < 0, finite == 0, finite > 0, values == np.inf]
    statistics = [finite.min(), finite.max(), finite.mean(), finite.std()] if finite.size else [np.nan] * 4
    return Health(*[int(kind.sum()) for kind in kinds], *statistics)


def assert_health_equal(actual, expected):
    np.testing.assert_array_equal(actual[:8], expected[:8])
    np.testing.assert_allclose(actual[8], expected[8], rtol=1e-12, atol=np.nan_to_num(expected[9]) * 1e-12)
    np.testing.assert_allclose(
        actual[9], expected[9], rtol=1e-9, atol=np.nan_to_num(abs(expected[8])) * 1e-15
    )


@pytest.mark.parametrize(
    "name", [name for name in NUMERIC_DTYPES if name not in ("float64", "complex64", "complex128")]
)
def test_random_bits_of_every_dtype_match_numpy(name):
    dtype = tensors.get_numpy_dtype(name)
    values = RANDOM.integers(0, 2 if name == "bool" else 256, 9001 * dtype.itemsize, np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        expected = compute_reference(values)
    assert_health_equal(health.compute_health(values), expected)
    assert_health_equal(
        health.compute_encoded_health([name], [tensors.encode(values[:50])])[0],
        health.compute_health(values[:50]),
    )


@pytest.mark.parametrize(
    "values",
    [
        (1e6 + RANDOM.standard_normal(100_000) * 0.1).astype(np.float32),
        1e12 + RANDOM.standard_normal(100_000) * 1e2,
        np.array([3.4e38, 3.3e38, -3.4e38] * 3000, np.float32),
        np.array([1e-45, 3e-45, 0], np.float32),
        np.array([2**63 - 1, -(2**63), 5]),
        10**12 + RANDOM.integers(0, 1000, 600_000),
        np.where(RANDOM.random(600_000) < 0.5, -np.inf, RANDOM.random(600_000)).astype(ml_dtypes.bfloat16),
        np.arange(24, dtype=">f4").reshape(2, 3, 4).T[::2],
        np.full(5000, np.nan, np.float32),
        np.zeros((0, 3)),
        np.array(-0.0),
    ],
)
def test_ill_conditioned_values_match_numpy(values):
    assert_health_equal(health.compute_health(values), compute_reference(values))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=12))
def test_float64_statistics_match_exact_arithmetic(values):
    actual, unit = health.compute_health(np.array(values)), max(map(abs, values)) or 1.0
    exact = [Fraction(value) / Fraction(unit) for value in values]
    mean = sum(exact) / len(exact)
    std = math.sqrt(sum((value - mean) ** 2 for value in exact) / len(exact))
    assert actual.mean == pytest.approx(float(mean) * unit, abs=unit * 1e-14 + 1e-323)
    assert actual.std == pytest.approx(std * unit, rel=1e-9, abs=1e-323)


def test_complex_counts_either_part_and_measures_magnitudes():
    values = np.array([3 + 4j, 0, complex(np.inf, np.nan), complex(1, -np.inf)], np.complex64)
    assert health.compute_health(values) == Health(1, 0, 0, 1, 1, 1, 0.0, 5.0, 2.5, 2.5)
    assert health.compute_health(np.array([1.7e308 + 1.7e308j])).pos_inf == 0


def test_text_has_no_health():
    text = np.array([b"a"], object)
    assert health.compute_health(text) is None
    np.testing.assert_array_equal(health.compute_health_table([text]), [health.UNOBSERVED])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(arrays.arrays(st.sampled_from("fe?i"), arrays.array_shapes(min_dims=0, min_side=0))))
def test_batched_and_combined_health_match_single_arrays(batch):
    batch = [*batch, np.arange(9000.0)]
    table = health.compute_health_table(batch)
    for array, actual in zip(batch, health.table_to_healths(table), strict=True):
        assert_health_equal(actual, health.compute_health(array))
    with np.errstate(invalid="ignore"):
        assert_health_equal(health.combine_health(table), compute_reference(np.concatenate(batch, axis=None)))


@pytest.mark.parametrize("shape", [(3, 0), (5, 7), (3, 200_000), (2, 300_000)])
def test_row_health_matches_numpy(shape):
    rows = RANDOM.integers(-5, 5, shape, np.int16)
    for row, actual in zip(rows, health.compute_row_health(rows), strict=True):
        assert_health_equal(actual, compute_reference(row))


def test_combined_health_preserves_sentinels():
    uncounted = health.UNOBSERVED._replace(nan=-2, neg_inf=-2, pos_inf=-2)
    np.testing.assert_array_equal(health.combine_health([]), health.UNOBSERVED)
    np.testing.assert_array_equal(health.combine_health([health.UNOBSERVED] * 2), health.UNOBSERVED)
    assert health.combine_health([uncounted, health.compute_health(np.ones(2))]).nan == health.UNCOUNTED
    assert health.combine_health([uncounted, health.compute_health(np.array(np.nan))]).nan == 1


def test_numeric_summary_is_parsed_or_rejected():
    summary = np.array([1, 6, 1, 0, 2, 0, 3, 0, -1, 4, 1, 9, 1, 2, 2, 3], np.float64)
    assert health.parse_numeric_summary(summary) == (Health(1, 0, 2, 0, 3, 0, -1, 4, 1, 3), 1, (2, 3), True)
    all_nan_summary = np.array([1, 1, 1, 0, 0, 0, 0, 0, np.inf, -np.inf, np.nan, np.nan, 1, 0])
    assert math.isnan(health.parse_numeric_summary(all_nan_summary)[0].min)
    for invalid_summary in (summary[:5], summary[:-1], summary * np.nan, -summary):
        with pytest.raises(UserError):
            health.parse_numeric_summary(invalid_summary)
