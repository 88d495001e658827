"""The outgoing messages of one connection.

Each message wakes threads here and in the broker, which costs a short step more than its content does.
Small batches are therefore delayed briefly and coalesced.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator

import msgspec

from tfdbg_broker.common import limits
from tfdbg_broker.probe.core.transport.batch_encoding import EncodedBatch, encode
from tfdbg_broker.proto import probe as wire

_FRAGMENT_BYTES = 4 * limits.MIB
_GROUP_BYTES = 512 * limits.KIB
_COALESCE_SECONDS = 0.05
_IDLE_COALESCE_SECONDS = 0.4


class SendQueue:
    """Coalesces small batches and fragments large ones. Its first message is `challenge`."""

    def __init__(self, challenge: wire.Challenge) -> None:
        self._challenge = challenge
        self._changed = threading.Condition()
        self._batches: list[EncodedBatch] = []
        self._byte_count = 0
        self._deadline = math.inf
        self._closed = False

    def put_handshake(self, handshake: wire.Handshake) -> None:
        """Send `handshake` without delay. No batch may be put before the broker has answered it."""
        message = encode(handshake)
        self.put(EncodedBatch([message], len(message)))
        self.flush()

    def put(self, batch: EncodedBatch, idle: bool = False) -> None:
        """Queue `batch`. An `idle` batch, which has no entries, may be delayed longer."""
        with self._changed:
            self._batches.append(batch)
            self._byte_count += batch.byte_count
            delay_seconds = _IDLE_COALESCE_SECONDS if idle else _COALESCE_SECONDS
            self._schedule_send(delay_seconds if self._byte_count <= _GROUP_BYTES else 0)

    def flush(self) -> None:
        """Send the queued batches without further delay."""
        with self._changed:
            self._schedule_send(0)

    def close(self) -> None:
        """End `iter_messages`, and discard the queued batches."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def iter_messages(self) -> Iterator[bytes]:
        """Yield the encoded messages for the gRPC stream, until the queue is closed."""
        yield encode(self._challenge)
        while batches := deque(self._take_batches()):
            # Each batch is removed as it is sent, so that no large value stays referenced while idle.
            while batches:
                if batches[0].byte_count > _FRAGMENT_BYTES:
                    yield from _split_into_fragments(batches.popleft())
                else:
                    yield _pop_group(batches)

    def _schedule_send(self, delay_seconds: float) -> None:
        if self._batches and (deadline := time.monotonic() + delay_seconds) < self._deadline:
            self._deadline = deadline
            self._changed.notify()

    def _take_batches(self) -> list[EncodedBatch]:
        """Wait for the deadline, then remove and return the queued batches; none once it is closed."""
        with self._changed:
            while not self._closed and (remaining_seconds := self._deadline - time.monotonic()) > 0:
                self._changed.wait(remaining_seconds if self._batches else None)
            batches, self._batches, self._byte_count, self._deadline = self._batches, [], 0, math.inf
            return [] if self._closed else batches


def _pop_group(batches: deque[EncodedBatch]) -> bytes:
    """Remove the first of `batches` and those that fit in one message with it, and return that message."""
    messages = [b"".join(batches.popleft().segments)]
    byte_count = len(messages[0])
    while batches and (byte_count := byte_count + batches[0].byte_count) <= 2 * _GROUP_BYTES:
        messages.append(b"".join(batches.popleft().segments))
    if len(messages) == 1:
        return messages[0]
    return encode(wire.BatchGroup(list(map(msgspec.Raw, messages))))  # type: ignore[arg-type]


def _split_into_fragments(batch: EncodedBatch) -> Iterator[bytes]:
    remaining_bytes = batch.byte_count
    for segment in (memoryview(buffer) for buffer in batch.segments):
        for start in range(0, len(segment), _FRAGMENT_BYTES):
            fragment = segment[start : start + _FRAGMENT_BYTES]
            remaining_bytes -= len(fragment)
            yield encode(wire.BatchFragment(fragment, last=not remaining_bytes))
