"""The WebSocket that sends state updates to a viewer and receives its commands.

Nothing is queued: a viewer gets the latest state and the latest hint of each recording whenever it can
receive. A slow or frozen viewer therefore uses no memory and never blocks a client.
"""

import asyncio
from contextlib import suppress

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from tfdbg_broker.common import limits
from tfdbg_broker.gateway.control_api import ControlBackend, encode_state, run_command
from tfdbg_broker.gateway.responses import build_error_response
from tfdbg_broker.proto.control import BrokerState, Committed

COALESCE_SECONDS = 0.05


class ViewerConnection:
    """The WebSocket of one viewer."""

    def __init__(self, socket: WebSocket, control: ControlBackend) -> None:
        self._socket = socket
        self._control = control
        self._sent_state: BrokerState | None = None
        self._hints: dict[str, Committed] = {}
        self._flush_due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._send_lock = asyncio.Lock()

    async def serve(self) -> None:
        """Send updates and execute commands until the viewer disconnects."""
        unsubscribe = self._control.subscribe(self._handle_update)
        self._flush_due.set()
        sender_task = asyncio.create_task(self._send_updates())
        try:
            with suppress(WebSocketDisconnect):
                await self._process_commands()
        finally:
            unsubscribe()
            sender_task.cancel()

    def _handle_update(self, update: BrokerState | Committed) -> None:
        if isinstance(update, Committed):
            self._hints[update.recording] = update
        elif self._sent_state is None or _get_urgent_fields(update) != _get_urgent_fields(self._sent_state):
            self._flush_due.set()
        if self._timer is None and not self._flush_due.is_set():
            self._timer = asyncio.get_running_loop().call_later(COALESCE_SECONDS, self._flush_due.set)

    async def _send_updates(self) -> None:
        with suppress(WebSocketDisconnect):
            while True:
                await self._flush_due.wait()
                await self._flush_updates()

    async def _flush_updates(self) -> None:
        async with self._send_lock:
            self._flush_due.clear()
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            # Hints are sent first, so that a viewer that receives a stop already has the rows before it.
            hints, self._hints = self._hints, {}
            messages = [msgspec.json.encode(hint).decode() for hint in hints.values()]
            if self._sent_state is not self._control.state:
                self._sent_state = self._control.state
                messages.append(encode_state(self._control))
            for message in messages:
                await self._socket.send_text(message)

    async def _process_commands(self) -> None:
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            reply = await run_command(self._control, message.get("text") or message.get("bytes") or "")
            await self._flush_updates()  # the state that shows a command's effect comes before its reply
            reply_message = {"type": "reply", **msgspec.structs.asdict(reply)}
            await self._socket.send_text(msgspec.json.encode(reply_message).decode())


class ViewerRegistry:
    """Counts the connected viewers and enforces their limit."""

    def __init__(self, control: ControlBackend) -> None:
        self._control = control
        self.count = 0

    async def serve(self, socket: WebSocket) -> None:
        """Accept and serve `socket`, or reject it with status 503 at the connection limit."""
        if self.count >= limits.PAGE_CONNECTIONS:
            text = f"{limits.PAGE_CONNECTIONS} viewers are connected, which is the limit: close some"
            await socket.send_denial_response(build_error_response(text, 503))
            return
        self.count += 1
        try:
            await socket.accept()
            await ViewerConnection(socket, self._control).serve()
        finally:
            self.count -= 1


def _get_urgent_fields(state: BrokerState) -> object:
    """Return the fields of `state` whose changes are sent at once. Progress and counters are coalesced."""
    return state.down, state.disk, [(client.status, client.stop) for client in state.clients]
