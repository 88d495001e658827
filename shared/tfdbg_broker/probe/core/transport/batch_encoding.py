"""Encodes batches as MessagePack without copying their large tensor values."""

import secrets
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tfdbg_broker.common import limits
from tfdbg_broker.proto import probe as wire
from tfdbg_broker.proto.events import EntryBatch, Event

_ZERO_COPY_BYTES = 4 * limits.MIB
_PLACEHOLDER = secrets.token_bytes(16)
_BIN32_MARKER = b"\xc6"

encode = msgspec.msgpack.Encoder().encode


class EncodedBatch(NamedTuple):
    """A MessagePack message in segments, some of which reference tensor values."""

    segments: list[bytes | memoryview]  # their concatenation is the message
    byte_count: int


def encode_batch(batch: wire.Batch) -> EncodedBatch:
    """Encode `batch`. The result references each value above 4 MiB, which must not change afterwards."""
    values: list[memoryview] = []
    events = [_extract_large_values(event, values) for event in batch.events]
    if not values:
        message = encode(batch)
        return EncodedBatch([message], len(message))
    *prefixes, suffix = encode(replace(batch, events=events)).split(encode(_PLACEHOLDER))
    segments: list[bytes | memoryview] = []
    for prefix, value in zip(prefixes, values, strict=True):
        segments += [prefix + _BIN32_MARKER + value.nbytes.to_bytes(4), value.cast("B")]
    segments.append(suffix)
    return EncodedBatch(segments, sum(map(len, segments)))


def _extract_large_values(event: Event, values: list[memoryview]) -> Event:
    """Return `event` with a placeholder for each large value, and append those values to `values`."""
    if not isinstance(event, EntryBatch):
        return event
    entries = event.entries
    for index, entry in enumerate(event.entries):
        if entry.data is not None and entry.data.nbytes > _ZERO_COPY_BYTES:
            if entries is event.entries:
                entries = list(entries)
            values.append(entry.data)
            entries[index] = replace(entry, data=memoryview(_PLACEHOLDER))
    return event if entries is event.entries else EntryBatch(entries)
