"""Defers the parsing of a streamed run's small tensors.

gRPC reads twice as fast when no work is done between its reads, and the client waits for the last read.
"""

import asyncio
from collections.abc import Callable

from tfdbg_broker.common import limits

_MAX_BYTES = 4 * limits.MIB
_MAX_DELAY_SECONDS = 0.1


class DeferredMessages:
    """A buffer that passes its messages to `handle_message` when it is full, or after a short delay."""

    def __init__(self, handle_message: Callable[[bytes], None]) -> None:
        self._handle_message = handle_message
        self._messages: list[bytes] = []
        self._byte_count = 0
        self._timer: asyncio.TimerHandle | None = None

    def defer_message(self, message: bytes) -> None:
        """Append `message` to the buffer."""
        self._messages.append(message)
        self._byte_count += len(message)
        if self._byte_count > _MAX_BYTES:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_MAX_DELAY_SECONDS, self.flush)

    def flush(self) -> None:
        """Handle all buffered messages now."""
        if self._timer:
            self._timer.cancel()
        messages, self._messages, self._byte_count, self._timer = self._messages, [], 0, None
        for message in messages:
            self._handle_message(message)
