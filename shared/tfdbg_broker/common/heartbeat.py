"""The heartbeat that a service's main loop sends to the supervisor of `up`."""

import asyncio
import contextlib
import os
import time

_INTERVAL_SECONDS = 0.25


class HeartbeatSender:
    """Writes to the non-blocking pipe `descriptor`. None means that there is no supervisor."""

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = descriptor
        self._next_time = 0.0

    def send_if_due(self) -> None:
        """Send a heartbeat unless one was sent recently. Call it from the loop that does the work."""
        if self._descriptor is not None and (now := time.monotonic()) >= self._next_time:
            self._next_time = now + _INTERVAL_SECONDS
            # The pipe is full while the supervisor is suspended, and closed after it has died.
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                os.write(self._descriptor, b".")

    def send_from_event_loop(self) -> None:
        """Send heartbeats for as long as the running event loop runs its callbacks."""
        if self._descriptor is not None:
            self.send_if_due()
            asyncio.get_running_loop().call_later(_INTERVAL_SECONDS, self.send_from_event_loop)
