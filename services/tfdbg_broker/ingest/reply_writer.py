"""Writes a call's replies from a separate task, so that reading continues while a write is blocked."""

import asyncio
from collections import deque

import grpc

CallContext = grpc.aio.ServicerContext[bytes, bytes]


class ReplyWriter:
    """The reply queue of the gRPC call `context`."""

    def __init__(self, context: CallContext) -> None:
        self._context = context
        self._queue: deque[bytes] = deque()
        self._write_task: asyncio.Task[None] | None = None
        self._is_disconnected = False

    def send(self, reply: bytes) -> None:
        """Queue `reply`, unless the client has disconnected."""
        if not self._is_disconnected:
            self._queue.append(reply)
            self._write_task = self._write_task or asyncio.create_task(self._write_queued_replies())

    async def flush(self) -> bool:
        """Wait until the queue is written, and return False if the client has disconnected."""
        if self._write_task:
            await self._write_task
        return not self._is_disconnected

    def close(self) -> None:
        """Discard the queue and any later reply."""
        self._is_disconnected = True
        if self._write_task:
            self._write_task.cancel()

    async def _write_queued_replies(self) -> None:
        try:
            while self._queue:
                await self._context.write(self._queue.popleft())
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            self._is_disconnected = True
        finally:
            self._write_task = None
