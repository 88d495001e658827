"""Reads TFRecord files, in which each checksummed record contains one debug event."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import google_crc32c
from google.protobuf.message import DecodeError

from tfdbg_broker.importers.base import ImportProgress, get_file_size
from tfdbg_broker.proto.debugger_v2_pb2 import DebugEvent

_HEADER = struct.Struct("<QI")  # the length and its checksum
_FOOTER = struct.Struct("<I")


def compute_checksum(data: bytes) -> int:
    """Return the masked CRC-32C of `data`, as TFRecord stores it."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _read_records(file: BinaryIO, size: int) -> Iterator[bytes | str]:
    """Yield the data of each record in `file` of `size` bytes, or an error message for a corrupt one."""
    while header := file.read(_HEADER.size):
        length, length_checksum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        remaining_bytes = size - file.tell()
        if len(header) == _HEADER.size and compute_checksum(header[:8]) != length_checksum:
            yield f"a record's length is corrupt, so the {remaining_bytes:,} bytes after it cannot be read"
            return
        data = file.read(min(length, max(remaining_bytes, 0)))
        footer = file.read(_FOOTER.size)
        if len(data) < length or len(footer) < _FOOTER.size:
            yield "the last record is truncated"
            return
        yield data if compute_checksum(data) == _FOOTER.unpack(footer)[0] else "a record fails its checksum"


def read_events(path: Path, progress: ImportProgress) -> Iterator[DebugEvent]:
    """Yield the events in the file at `path`, and report reads and skips to `progress`.

    A skipped record yields an empty event, because some events are referenced by their index.
    """
    if not path.is_file():
        progress.record_skip(path, "the file is missing")
        return
    reported_bytes, size = 0, get_file_size(path)
    try:
        with path.open("rb") as file:
            for record in _read_records(file, size):
                progress.advance(file.tell() - reported_bytes)
                reported_bytes = file.tell()
                try:
                    if isinstance(record, bytes):
                        yield DebugEvent.FromString(record)
                        continue
                except DecodeError:
                    record = "a record is not a debug event"
                progress.record_skip(path, record)
                yield DebugEvent()
    except OSError as error:
        progress.record_skip(path, error.strerror)
    progress.advance(max(size - reported_bytes, 0))
