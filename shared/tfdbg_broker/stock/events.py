"""Parses the three message types of a stock client's stream. Chunks are reassembled elsewhere."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Struct

from tfdbg_broker.common import limits
from tfdbg_broker.common.tensors import Shape
from tfdbg_broker.errors import UserError
from tfdbg_broker.proto import tfdbg_pb2
from tfdbg_broker.stock.tensors import read_varint

# Above this size, locating a tensor's content in the message is faster than protobuf's two copies of it.
COPY_BYTES = 64 * limits.KIB
_CONTENT_PATH = (5, 1, 8, 4)  # Event.summary, Summary.value, Value.tensor, Tensor.tensor_content


class RunMetadata(Struct):
    """The metadata that a client sends at the start of each `Session.run`."""

    session_run_index: int = 0
    executor_step_index: int = -1
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    target_nodes: tuple[str, ...] = ()
    grpc_path: str = ""


class GraphChunk(Struct):
    """One chunk of a serialized GraphDef."""

    key: bytes  # the same for all chunks of one graph
    device: str
    index: int
    count: int
    data: bytes


class TensorChunk(Struct, gc=False):
    """One chunk of the output of a debug op."""

    key: str  # "node:slot:DebugOp"
    device: str
    time: float  # the client's clock, in microseconds
    index: int
    count: int
    dtype: int
    shape: Shape
    content: memoryview
    strings: Sequence[bytes]


class MalformedMessage(Struct):
    """A parse error. `kind` and `key`, where known, decide whether the client awaits a reply."""

    problem: str
    kind: type[RunMetadata | GraphChunk | TensorChunk] | None = None
    key: str = ""


class _ChunkLabel(Struct, rename="camel"):
    device: str = ""
    num_chunks: int = 1
    chunk_index: int = 0


Message = RunMetadata | GraphChunk | TensorChunk | MalformedMessage


def parse_event(message: bytes) -> Message:
    """Parse the serialized Event `message`. Invalid input yields a `MalformedMessage`."""
    content = None
    try:
        if len(message) > COPY_BYTES:
            message, content = _extract_content(message)
        event = tfdbg_pb2.Event.FromString(message)
    except (DecodeError, UserError):
        return MalformedMessage("a message is not a TensorFlow event")
    match event.WhichOneof("what"):
        case "summary":
            return _parse_tensor_chunk(event, content)
        case "graph_def":
            return _parse_graph_chunk(event.graph_def)
        case "log_message":
            return parse_metadata(event.log_message.message)
    return MalformedMessage("an event contains no graph, run metadata or tensor", TensorChunk)


def parse_metadata(text: bytes) -> RunMetadata | MalformedMessage:
    """Parse the JSON `text` of a run's metadata. Invalid input yields a `MalformedMessage`."""
    try:
        return msgspec.json.decode(text, type=RunMetadata)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        return MalformedMessage(f"run metadata cannot be decoded ({error})", RunMetadata)


def _parse_graph_chunk(data: bytes) -> GraphChunk | MalformedMessage:
    try:
        key, index, count, payload = data.split(b"|", 3)
        return GraphChunk(key, key.split(b",")[1].decode(), int(index), int(count), payload)
    except (ValueError, IndexError):
        return MalformedMessage("a graph chunk has no valid header", GraphChunk)


def _parse_tensor_chunk(event: tfdbg_pb2.Event, content: memoryview | None) -> TensorChunk | MalformedMessage:
    values = event.summary.value
    if len(values) != 1:
        return MalformedMessage(f"an event contains {len(values)} tensors; expected 1", TensorChunk)
    value = values[0]
    key, tensor = value.node_name, value.tensor
    label = _parse_label(value.metadata.plugin_data.content)
    if label is None or len(key) > limits.NAME_CHARS:
        return MalformedMessage(f"{key[:80]}: the tensor name or chunk label is invalid", TensorChunk, key)
    return TensorChunk(
        key,
        label.device,
        event.wall_time,
        label.chunk_index,
        label.num_chunks,
        tensor.dtype,
        tuple([dim.size for dim in tensor.tensor_shape.dim]),
        memoryview(tensor.tensor_content) if content is None else content,
        tensor.string_val,
    )


def _parse_label(text: bytes) -> _ChunkLabel | None:
    return _parse_short_label(text) if len(text) <= limits.NAME_CHARS else None


@lru_cache(maxsize=1024)
def _parse_short_label(text: bytes) -> _ChunkLabel | None:
    try:
        return msgspec.json.decode(text, type=_ChunkLabel)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


class _FieldSpan(NamedTuple):
    tag: int  # all three are byte offsets in the message
    start: int
    stop: int


def find_content_fields(message: bytes) -> list[_FieldSpan]:
    """Return the nested fields of `message` that enclose a tensor's content, outermost first.

    The list is empty if the message has no content.
    """
    view, fields = memoryview(message), [_FieldSpan(0, 0, len(message))]
    for number in _CONTENT_PATH:
        if (field := _find_field(view[: fields[-1].stop], fields[-1].start, number)) is None:
            return []
        fields.append(field)
    return fields[1:]


def _find_field(message: memoryview, offset: int, number: int) -> _FieldSpan | None:
    """Return the length-delimited field `number` of `message`, searching from `offset`."""
    for _ in range(8):  # exceeds the number of fields before any field of _CONTENT_PATH
        if offset >= len(message):
            break
        start = offset
        tag, offset = read_varint(message, offset)
        if tag % 8 in (1, 5):
            offset += 8 if tag % 8 == 1 else 4
            continue
        length, offset = read_varint(message, offset)
        if tag == number * 8 + 2:
            return _FieldSpan(start, offset, offset + length) if offset + length <= len(message) else None
        offset += length if tag % 8 == 2 else 0
    return None


def _extract_content(message: bytes) -> tuple[bytes, memoryview | None]:
    """Return `message` with its tensor content removed, and a view of that content."""
    if not (fields := find_content_fields(message)):
        return message, None
    rebuilt = b""
    for inner, outer, number in zip(
        fields[::-1], [*fields[-2::-1], _FieldSpan(0, 0, len(message))], _CONTENT_PATH[::-1], strict=True
    ):
        # A varint may be padded, so the new length always takes five bytes.
        length_bytes = bytes(
            len(rebuilt) >> 7 * byte_index & 0x7F | (0x80 if byte_index < 4 else 0) for byte_index in range(5)
        )
        prefix, suffix = message[outer.start : inner.tag], message[inner.stop : outer.stop]
        rebuilt = b"".join([prefix, bytes([number * 8 + 2]), length_bytes, rebuilt, suffix])
    return rebuilt, memoryview(message)[fields[-1].start : fields[-1].stop]
