"""Converts the tensor or summary that each Debugger V2 mode dumps into an entry."""

import math
from itertools import accumulate, pairwise

import numpy as np

from tfdbg_broker.common import tensors
from tfdbg_broker.common.tensors import InvalidTensor
from tfdbg_broker.health import UNCOUNTED, UNOBSERVED
from tfdbg_broker.proto.debugger_v2_pb2 import Tensor
from tfdbg_broker.proto.events import Entry, Notice
from tfdbg_broker.stock.tensors import Payload, build_payload, get_dtype_name, read_varint

MODES = {
    1: "NO_TENSOR",
    2: "CURT_HEALTH",
    3: "CONCISE_HEALTH",
    4: "FULL_HEALTH",
    5: "SHAPE",
    7: "FULL_TENSOR",
}
_SUMMARY_LENGTHS = {"CURT_HEALTH": 2, "CONCISE_HEALTH": 5, "FULL_HEALTH": 11, "SHAPE": 10}
_SUMMARY_CAVEAT = (
    "The dtype, shape and value of an entry are those of TensorFlow's summary, not of the tensor."
)
_NO_HEALTH_CAVEAT = "so it cannot show non-finite values. Dump with FULL_HEALTH or FULL_TENSOR for that."
_MODE_LIMITATIONS = {
    "NO_TENSOR": f"records only which ops ran, {_NO_HEALTH_CAVEAT} {_SUMMARY_CAVEAT}",
    "CURT_HEALTH": f"records only whether a tensor has a non-finite value. {_SUMMARY_CAVEAT}",
    "CONCISE_HEALTH": f"counts only NaN and infinity. {_SUMMARY_CAVEAT}",
    "FULL_HEALTH": "counts elements, without statistics. It has no shapes, so each tensor is shown as flat.",
    "SHAPE": f"records only dtypes and shapes, {_NO_HEALTH_CAVEAT}",
}
_MAX_SHAPE_RANK = 6  # the number of dimensions in a SHAPE summary


def build_mode_notices(mode: str) -> list[Notice]:
    """Return the notices that state the limitations of a dump in `mode`."""
    return (
        [Notice(f"mode-{mode}", f"A {mode} dump {_MODE_LIMITATIONS[mode]}")]
        if mode in _MODE_LIMITATIONS
        else []
    )


def _pack_repeated_field(tensor: Tensor, dtype: str) -> bytes:
    """Return the bytes of a small eager `tensor`, whose elements are in the repeated field for `dtype`."""
    if tensor.half_bits:
        return np.array(tensor.half_bits).astype("<u2").tobytes()
    if tensor.complex_floats or tensor.complex_doubles:
        parts = np.array(tensor.complex_floats, "<f4"), np.array(tensor.complex_doubles, "<f8")
        return b"".join(part.tobytes() for part in parts)
    fields = (tensor.floats, tensor.doubles, tensor.ints, tensor.longs, tensor.bools, tensor.unsigned_ints)
    for field in (*fields, tensor.unsigned_longs):
        if field:
            with np.errstate(all="ignore"):
                return np.array(field).astype(tensors.get_numpy_dtype(dtype)).tobytes()
    return tensor.float8_bits


def _unpack_strings(content: memoryview, count: int) -> list[bytes]:
    """Decode `count` strings from `content`, which has all their lengths, followed by all their bytes."""
    lengths, offset = [], 0
    for _ in range(count):
        length, offset = read_varint(content, offset)
        lengths.append(length)
    if offset + sum(lengths) != content.nbytes:
        raise InvalidTensor(f"a string tensor has {content.nbytes} bytes; expected {offset + sum(lengths)}")
    return [bytes(content[start:stop]) for start, stop in pairwise(accumulate(lengths, initial=offset))]


def _decode_payload(tensor: Tensor) -> Payload:
    dtype, shape = get_dtype_name(tensor.dtype), tuple(dim.size for dim in tensor.shape.dim)
    content = memoryview(tensor.content)
    if dtype == "string" and content:
        return build_payload(dtype, shape, content, _unpack_strings(content, tensors.count_elements(shape)))
    if dtype not in tensors.TEXT_DTYPES and not content:
        content = memoryview(_pack_repeated_field(tensor, dtype))
    return build_payload(dtype, shape, content, tensor.strings)


def build_entry(name: str, device: str, mode_number: int, tensor: Tensor) -> Entry | None:
    """Build the entry in run 0 for `tensor`, called `name` on `device` and dumped in mode `mode_number`.

    Return None if the mode skips tensors of this dtype.
    """
    mode = MODES.get(mode_number)
    if mode is None:
        raise InvalidTensor(f"unknown tensor debug mode {mode_number}")
    if mode == "NO_TENSOR":
        return Entry(name, device, 0, "float32", (0,), memoryview(b""), UNOBSERVED, mode)
    if not tensor.dtype:
        return None
    dtype, shape, data = _decode_payload(tensor)
    if mode == "FULL_TENSOR":
        return Entry(name, device, 0, dtype, shape, data, initialized=data is not None)
    if data is None or dtype not in ("float32", "float64") or shape != (_SUMMARY_LENGTHS[mode],):
        raise InvalidTensor(f"a {mode} summary cannot be {dtype}{list(shape)}")
    numbers = tensors.decode(dtype, shape, data).tolist()[2 if mode == "FULL_HEALTH" else 1 :]
    if not all(math.isfinite(number) and 0 <= number < 2**59 for number in numbers):
        raise InvalidTensor(f"a {mode} summary has negative, non-finite or oversized counts")
    return _apply_summary(Entry(name, device, 0, dtype, shape, data, None, mode), list(map(int, numbers)))


def _apply_summary(entry: Entry, numbers: list[int]) -> Entry:
    """Set the health, dtype and shape of `entry` from the summary `numbers`, and return it."""
    if entry.debug_op == "CURT_HEALTH":
        count = UNCOUNTED if numbers[0] else 0
        entry.health = UNOBSERVED._replace(nan=count, neg_inf=count, pos_inf=count)
    elif entry.debug_op == "CONCISE_HEALTH":
        entry.health = UNOBSERVED._replace(neg_inf=numbers[1], pos_inf=numbers[2], nan=numbers[3])
    else:
        dtype, rank, size, *rest = numbers
        entry.dtype, entry.shape, entry.data = get_dtype_name(dtype), (size,) if rank else (), None
        if entry.debug_op == "FULL_HEALTH":
            fields = ("neg_inf", "pos_inf", "nan", "negative", "zero", "positive")
            entry.health = UNOBSERVED._replace(**dict(zip(fields, rest, strict=True)))
        elif rank <= _MAX_SHAPE_RANK:
            entry.shape = tuple(rest[:rank])
        tensors.count_elements(entry.shape)
    return entry
