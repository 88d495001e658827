"""Dtypes by name, and the one encoding of a value that wire and store share.

Numbers are row-major and little-endian, with a whole byte for each element of a narrower type. A text
dtype is one uint64 length for each element, followed by all the elements' bytes.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfdbg_broker.common import limits
from tfdbg_broker.errors import UserError

Array = NDArray[Any]
Shape = tuple[int, ...]

NUMPY_DTYPES = frozenset(
    {"bool", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)
ML_DTYPES = frozenset(
    {"bfloat16", "float4_e2m1fn", "int2", "uint2", "int4", "uint4"}
    | {f"float8_{kind}" for kind in ("e5m2", "e5m2fnuz", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e8m0fnu")}
)
QUANTIZED_DTYPES = frozenset({"qint8", "quint8", "qint16", "quint16", "qint32"})
# A resource or variant is stored as a text description, since no client sends its content.
TEXT_DTYPES = frozenset({"string", "resource", "variant"})
DTYPES = NUMPY_DTYPES | ML_DTYPES | QUANTIZED_DTYPES | TEXT_DTYPES

_LENGTH = np.dtype("<u8")


class InvalidTensor(UserError):
    """A dtype, shape and data that do not describe a tensor."""


@cache
def get_numpy_dtype(dtype: str) -> np.dtype[Any]:
    """Return the NumPy dtype for the name `dtype`: plain integers when quantized, objects for text."""
    if dtype not in DTYPES:
        raise InvalidTensor(f"unknown dtype {dtype[:40]!r}")
    if dtype in ML_DTYPES:
        import ml_dtypes  # slow to load, and most recordings never need it

        return np.dtype(getattr(ml_dtypes, dtype))  # type: ignore[no-any-return]
    return np.dtype(object if dtype in TEXT_DTYPES else dtype.removeprefix("q"))


def count_elements(shape: Shape) -> int:
    """Return the element count of `shape`, or raise `InvalidTensor` if `shape` is invalid."""
    if len(shape) > limits.TENSOR_RANK:
        raise InvalidTensor(f"rank {len(shape)} is above the limit of {limits.TENSOR_RANK}")
    if shape and (min(shape) < 0 or math.prod(size or 1 for size in shape) >= 2**59):
        raise InvalidTensor(f"impossible shape {list(shape)}: a size is negative or too large")
    return math.prod(shape)


def validate_tensor(dtype: str, shape: Shape, data: memoryview | None) -> None:
    """Raise `InvalidTensor` unless `data`, which may be None, can be decoded with `dtype` and `shape`."""
    itemsize, count = get_numpy_dtype(dtype).itemsize, count_elements(shape)
    if data is None:
        return
    expected = count * itemsize
    if dtype in TEXT_DTYPES:
        expected = count * _LENGTH.itemsize
        if expected <= data.nbytes:
            expected += sum(np.frombuffer(data, _LENGTH, count).tolist())
    if data.nbytes != expected:
        raise InvalidTensor(
            f"data length is {data.nbytes} bytes; expected {expected} for dtype={dtype}, shape={list(shape)}"
        )


def encode_text(elements: Sequence[bytes]) -> memoryview:
    """Encode the string `elements` as their lengths followed by their bytes."""
    lengths = np.fromiter(map(len, elements), _LENGTH, len(elements))
    return memoryview(b"".join([lengths.tobytes(), *elements]))


def encode(array: Array) -> memoryview:
    """Return the bytes of `array`. They share its memory if it is numeric and contiguous."""
    if array.dtype == object:
        return encode_text(array.ravel().tolist())
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def decode(dtype: str, shape: Shape, data: memoryview | bytes) -> Array:
    """Return the value of `dtype` and `shape` that `data` encodes, as a view if it is numeric."""
    if dtype not in TEXT_DTYPES:
        return np.frombuffer(data, get_numpy_dtype(dtype)).reshape(shape)
    count = math.prod(shape)
    lengths = np.frombuffer(data, _LENGTH, count)
    ends = np.cumsum(lengths) + np.uint64(lengths.nbytes)
    elements = np.empty(count, object)
    spans = zip((ends - lengths).tolist(), ends.tolist(), strict=True)
    elements[:] = [bytes(data[start:end]) for start, end in spans]
    return elements.reshape(shape)


def get_node_name(tensor: str) -> str:
    """Return the node name of `tensor`, such as `dense/Relu` for `dense/Relu:0`."""
    node, colon, slot = tensor.rpartition(":")
    return node if colon and slot.isdigit() else tensor
