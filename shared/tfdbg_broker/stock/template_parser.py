"""Parses small tensors from templates, since the messages of one watch differ only in time and content."""

import struct
from contextlib import suppress
from typing import NamedTuple

from tfdbg_broker.common import limits
from tfdbg_broker.errors import UserError
from tfdbg_broker.stock.events import COPY_BYTES, Message, TensorChunk, find_content_fields, parse_event

_TIME = struct.Struct("<xd")
_MAX_TEMPLATES = 50_000
_MAX_ENVELOPE_BYTES = limits.KIB


class _MessageTemplate(NamedTuple):
    head: bytes  # from after the time up to the content
    tail: bytes
    size: int
    key: str
    device: str
    dtype: int
    shape: tuple[int, ...]


def is_small_tensor(message: bytes) -> bool:
    """Return whether `message` is small, and starts with the tags of `wall_time` and `summary`."""
    return len(message) <= COPY_BYTES and message[:10:9] == b"\x09\x2a"


class TemplateParser:
    """Caches the byte layout of each watch's messages, so that later ones need no protobuf parsing."""

    def __init__(self) -> None:
        self._templates: dict[bytes, _MessageTemplate] = {}

    def parse(self, message: bytes) -> Message:
        """Parse `message`, with the same result as `parse_event`."""
        if not is_small_tensor(message):
            return parse_event(message)
        name = message[_TIME.size : message.find(b":Debug", _TIME.size, _MAX_ENVELOPE_BYTES)]
        if template := self._templates.get(name):
            head, tail, size, key, device, dtype, shape = template
            if len(message) == size and message.startswith(head, _TIME.size) and message.endswith(tail):
                content = memoryview(message)[_TIME.size + len(head) : size - len(tail)]
                time = _TIME.unpack_from(message)[0]
                return TensorChunk(key, device, time, 0, 1, dtype, shape, content, ())
        chunk = parse_event(message)
        if isinstance(chunk, TensorChunk) and (chunk.index, chunk.count) == (0, 1) and not chunk.strings:
            with suppress(UserError):
                self._add_template(name, message, chunk)
        return chunk

    def _add_template(self, name: bytes, message: bytes, chunk: TensorChunk) -> None:
        envelope_bytes = max(len(name), len(message) - len(chunk.content))
        if envelope_bytes < _MAX_ENVELOPE_BYTES and (fields := find_content_fields(message)):
            _, start, stop = fields[-1]
            if message[start:stop] == chunk.content.tobytes():
                if len(self._templates) >= _MAX_TEMPLATES:
                    self._templates.clear()
                header = len(message), chunk.key, chunk.device, chunk.dtype, chunk.shape
                self._templates[name] = _MessageTemplate(message[_TIME.size : start], message[stop:], *header)
