import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays
from hypothesis.strategies import lists, sampled_from

from tfdbg_broker.health import COUNT_COLUMNS, STATISTIC_COLUMNS, compute_health
from tfdbg_broker.probe.torch.capture import device_health

DTYPES = sampled_from(["float16", "float32", "float64", "complex64", "int64", "uint8", "bool"])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=6))
DEVICE = torch.accelerator.current_accelerator(check_available=True) or "cpu"


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(lists(ARRAYS, min_size=1, max_size=6))
def test_device_health_matches_host_health(inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_health, "CHUNK_ELEMENTS", 16)
        patch.setattr(device_health, "ROW_ELEMENTS", 4)
        rows = device_health.fetch_health(
            [device_health.measure_on_device(torch.from_numpy(array).to(DEVICE)) for array in inputs]
        )
    for array, row in zip(inputs, rows, strict=True):
        expected = np.array(compute_health(array))
        largest = np.nan_to_num(np.abs(expected[STATISTIC_COLUMNS][:2])).max()
        np.testing.assert_array_equal(row[COUNT_COLUMNS], expected[COUNT_COLUMNS])
        np.testing.assert_allclose(
            row[STATISTIC_COLUMNS], expected[STATISTIC_COLUMNS], rtol=1e-9, atol=largest * 1e-13 + 1e-320
        )


def test_std_is_accurate_for_a_large_mean():
    values = 1e9 + torch.linspace(0, 1e-3, 1000, dtype=torch.float64)
    (row,) = device_health.fetch_health([device_health.measure_on_device(values)])
    assert row[-1] == pytest.approx(values.numpy().std(), rel=1e-6)


def test_measure_on_device_never_synchronizes():
    """A meta tensor has no values, so any op that would wait for a value raises."""
    large = device_health.measure_on_device(torch.empty(3000, 3000, device="meta").t())
    small = [device_health.measure_on_device(torch.empty(1000, 1000, device="meta")) for _ in range(5)]
    assert [buffer.measured for measurement in (large, *small) for buffer, _ in measurement.rows] == [
        True
    ] * 7 + [False]
