import io
import json

import ml_dtypes
import numpy as np
import pytest

from tfdbg_broker.common import strict_json, tensors
from tfdbg_broker.common.numpy_export import to_portable_array
from tfdbg_broker.errors import UserError
from tfdbg_broker.proto.events import Report


def round_trip_json(value):
    return json.loads(strict_json.encode(value), parse_constant=pytest.fail)


def test_json_encodes_nested_non_finite_floats_as_strings():
    report = Report(0, "NaN", {"loss": float("nan"), "low": -float("inf")})
    assert round_trip_json([report, None, (1.5, float("inf"))]) == [
        {"type": "Report", "run": 0, "scope": "NaN", "values": {"loss": "NaN", "low": "-Infinity"}},
        None,
        [1.5, "Infinity"],
    ]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array([[1, np.nan]], np.float32), [[1.0, "NaN"]]),
        (np.array([1.5, np.inf], ml_dtypes.bfloat16), [1.5, "Infinity"]),
        (np.array([-3], ml_dtypes.int4), [-3]),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.float64("nan"), "NaN"),
        (np.array(True), True),
        (np.array([1.5 - 2j], np.complex64), ["1.5-2j"]),
        (np.array(["é".encode(), b"\xff"], object), ["é", "\\xff"]),
    ],
)
def test_json_encodes_every_array_dtype(value, expected):
    assert round_trip_json(value) == expected


@pytest.mark.parametrize("dtype", sorted(tensors.ML_DTYPES))
def test_narrow_dtypes_widen_without_loss(dtype):
    narrow = np.arange(-8, 9).astype(tensors.get_numpy_dtype(dtype))
    file = io.BytesIO()
    np.save(file, to_portable_array(narrow), allow_pickle=False)
    file.seek(0)
    assert np.array_equal(np.load(file), narrow.astype(np.float64), equal_nan=True)


def test_string_export_preserves_bytes_or_raises():
    assert to_portable_array(np.array([[b"a\0b", b""]], object)).tolist() == [[b"a\0b", b""]]
    with pytest.raises(UserError, match="zero byte"):
        to_portable_array(np.array([b"a\0"], object))
