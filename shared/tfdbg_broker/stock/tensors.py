"""Converts TensorFlow's serialized tensors, from gRPC or from a `file://` dump, to entries."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from google.protobuf.message import DecodeError

from tfdbg_broker import health
from tfdbg_broker.common import tensors
from tfdbg_broker.common.tensors import InvalidTensor, Shape
from tfdbg_broker.proto import tfdbg_pb2
from tfdbg_broker.proto.events import Entry, Health

_DTYPES_IN_ENUM_ORDER = """
    float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32 bfloat16 qint16
    quint16 uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2 float8_e4m3fn
    float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2 float4_e2m1fn
"""
_REFERENCE_OFFSET = 100
DTYPE_NAMES = {
    number + offset: name
    for number, name in enumerate(_DTYPES_IN_ENUM_ORDER.split(), start=1)
    for offset in (0, _REFERENCE_OFFSET)
}


_count_elements = lru_cache(maxsize=4096)(tensors.count_elements)


class Payload(NamedTuple):
    """A complete tensor, with `data` in the encoding of `Entry`."""

    dtype: str
    shape: Shape
    data: memoryview | None  # None when the tensor is uninitialized


def get_dtype_name(number: int) -> str:
    """Return the name of TensorFlow's DataType `number`, or raise InvalidTensor."""
    if number not in DTYPE_NAMES:
        raise InvalidTensor(f"unknown dtype number {number}")
    return DTYPE_NAMES[number]


def read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` in `data`, and the offset that follows it."""
    number = 0
    for count, byte in enumerate(data[offset : offset + 10]):
        number |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return number, offset + count + 1
    raise InvalidTensor(f"the length field at offset {offset} is truncated")


def build_payload(dtype: str, shape: Shape, content: memoryview, strings: Sequence[bytes] = ()) -> Payload:
    """Build a payload from a complete tensor's `content` (`tensor_content`) and `strings` (`string_val`).

    Raises InvalidTensor if they do not match `dtype` and `shape`.
    """
    count = _count_elements(shape)
    if count and not content and not strings:
        return Payload(dtype, shape, None)
    if dtype in tensors.TEXT_DTYPES:
        elements = strings if dtype == "string" else _describe_records(dtype, count, content)
        if len(elements) != count:
            raise InvalidTensor(
                f"received {len(elements)} elements; expected {count} for {dtype}{list(shape)}"
            )
        return Payload(dtype, shape, tensors.encode_text(elements))
    if content.nbytes != count * tensors.get_numpy_dtype(dtype).itemsize:
        tensors.validate_tensor(dtype, shape, content)
    return Payload(dtype, shape, content)


def build_entry(tensor: str, device: str, run: int, debug_op: str, payload: Payload) -> Entry:
    """Build the entry of `tensor` on `device` in `run` from `payload`, the output of `debug_op`.

    Its health always describes the watched tensor, not the debug op's output.
    """
    dtype, shape, data = payload
    if debug_op == "DebugNumericSummary":
        if data is None or dtype != "float64" or len(shape) != 1:
            raise InvalidTensor(f"DebugNumericSummary is {dtype}{list(shape)}; expected a float64 vector")
        summary, number, shape, initialized = health.parse_numeric_summary(tensors.decode(dtype, shape, data))
        tensors.count_elements(shape)
        summary_health = summary if initialized else None
        return Entry(
            tensor, device, run, get_dtype_name(number), shape, None, summary_health, debug_op, initialized
        )
    if debug_op == "DebugNanCount":
        if data is None or (dtype, shape) != ("int64", (1,)):
            raise InvalidTensor(f"DebugNanCount is {dtype}{list(shape)}; expected int64[1]")
        nans = int(tensors.decode(dtype, shape, data)[0])
        count_health = Health(nans, -1, -1, -1, -1, -1, math.nan, math.nan, math.nan, math.nan)
        return Entry(tensor, device, run, dtype, shape, data, count_health, debug_op)
    return Entry(tensor, device, run, dtype, shape, data, None, debug_op, data is not None)


def _describe_records(dtype: str, count: int, content: memoryview) -> list[bytes]:
    """Return a description of each of the `count` resources or variants (`dtype`) in `content`.

    TensorFlow encodes all their lengths first, and then one serialized record for each.
    """
    lengths, offset = [], 0
    for _ in range(count):
        length, offset = read_varint(content, offset)
        lengths.append(length)
    if offset + sum(lengths) != content.nbytes:
        raise InvalidTensor(
            f"the record lengths of a {dtype} tensor do not sum to its {content.nbytes} bytes"
        )
    descriptions = []
    for length in lengths:
        record = bytes(content[offset : offset + length])
        offset += length
        try:
            if dtype == "resource":
                handle = tfdbg_pb2.ResourceHandle.FromString(record)
                descriptions.append(f"{handle.name} on {handle.device}".encode())
            else:
                descriptions.append(tfdbg_pb2.VariantRecord.FromString(record).type_name.encode())
        except DecodeError:
            raise InvalidTensor(f"a {dtype} record cannot be decoded") from None
    return descriptions
