"""The connection to a gateway: one WebSocket for state and commands, and HTTP for data.

A thread reads the socket continuously, which keeps the state current, and reconnects when it is lost.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode
from websockets.sync.client import ClientConnection
from websockets.sync.client import connect as open_socket

from tfdbg_broker.errors import UserError
from tfdbg_broker.proto.control import BrokerState, Command, Committed, Reply
from tfdbg_broker.remote.address import parse_address, read_store_address

if TYPE_CHECKING:
    import httpx


_RETRY_SECONDS = 0.05


class BrokerGone(UserError, ConnectionError):
    """The broker has stopped, or cannot be reached any more."""


class _ReplyMessage(Reply, tag="reply", frozen=True):
    pass


_MESSAGE_DECODER: msgspec.json.Decoder[BrokerState | Committed | _ReplyMessage] = msgspec.json.Decoder(
    BrokerState | Committed | _ReplyMessage
)


class GatewayConnection:
    """A thread-safe, reconnecting client of one gateway."""

    def __init__(self, target: str, connect_timeout: float) -> None:
        """Connect to the store or URL `target`, waiting `connect_timeout` seconds, also to reconnect."""
        self._target = target
        self._fixed_address = parse_address(target)
        self._connect_timeout = connect_timeout
        self._changed = threading.Condition()
        self._send_lock = threading.Lock()
        self._pending_replies: deque[Future[Reply | None]] = deque()
        self._socket: ClientConnection | None = None
        self._close_reason: str | None = None
        self.is_lost = False  # the connection ended without `close` or a broker shutdown
        self.state = BrokerState()
        self.message_count = 0  # lets a reader wait for the next message
        self._reader = threading.Thread(
            target=self._read_messages, args=[self._open_socket()], name="tfdbg", daemon=True
        )
        self._reader.start()

    def wait_for[T](self, get_result: Callable[[], T | None], timeout: float | None) -> T | None:
        """Return the first non-None value of `get_result`, or None after `timeout` seconds.

        `get_result` is called only while connected, so it never sees stale state.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._changed:
            while self._close_reason is None:
                if self._socket is not None and (result := get_result()) is not None:
                    return result
                remaining = None if deadline is None else deadline - time.monotonic()
                if remaining is not None and remaining <= 0:
                    return None
                self._changed.wait(remaining)
            raise BrokerGone(self._close_reason)

    @property
    def connected(self) -> bool:
        """Whether the WebSocket is open."""
        return self._socket is not None

    def send_command(self, command: Command) -> Reply:
        """Send `command` and return its reply. Retry while a service restarts; commands are idempotent."""
        text = msgspec.json.encode(command).decode()
        deadline = time.monotonic() + self._connect_timeout
        may_have_executed = False
        while True:
            reply = self._send_and_receive(text)
            if reply is not None and reply.refusal != "unavailable":
                return Reply() if may_have_executed and reply.refusal == "stale" else reply
            if time.monotonic() > deadline:
                raise BrokerGone(reply.message if reply else "the broker does not respond")
            may_have_executed = True
            time.sleep(_RETRY_SECONDS)

    def fetch_data[T](self, route: str, response_type: type[T], **query: str | int) -> T:
        """Request the data `route` with `query`, and decode the response as `response_type`."""
        import httpx

        deadline = time.monotonic() + self._connect_timeout
        while True:
            self.wait_for(lambda: True, None)
            try:
                url = f"{self.address.api}/data/{route}"
                response = self._http.get(url, params=query, headers=self.address.headers)
                break
            except httpx.TransportError as error:
                if time.monotonic() > deadline:
                    raise BrokerGone(f"the broker at {self.address.host} does not respond: {error}") from None
                time.sleep(_RETRY_SECONDS)
        if response.status_code != 200:
            raise UserError(_parse_error_message(response.status_code, response.content))
        return msgspec.msgpack.decode(response.content, type=response_type)

    def close(self) -> None:
        """Close the connection. Later calls raise BrokerGone."""
        self._mark_closed("this connection to the broker was closed")
        if (socket := self._socket) is not None:
            socket.close()
        if "_http" in vars(self):
            self._http.close()

    @cached_property
    def _http(self) -> "httpx.Client":
        import httpx  # slow to load, and a script that only steps never needs it

        return httpx.Client(trust_env=not self.address.bypasses_proxy, timeout=httpx.Timeout(10, read=300))

    def _send_and_receive(self, text: str) -> Reply | None:
        """Send the command `text` and wait for its reply. Return None if the connection is lost first."""
        future: Future[Reply | None] = Future()

        def register_future() -> ClientConnection | None:
            self._pending_replies.append(future)
            return self._socket

        with self._send_lock:  # replies arrive in the order of the commands
            socket = self.wait_for(register_future, None)
            assert socket is not None
            with suppress(ConnectionClosed):  # the reader thread sees it too, and resolves the future
                socket.send(text)
        return future.result()

    def _read_messages(self, socket: ClientConnection) -> None:
        try:
            while True:
                try:
                    with socket:
                        while self._close_reason is None:
                            self._handle_message(_MESSAGE_DECODER.decode(socket.recv(decode=False)))
                except ConnectionClosed as closed:
                    # A crashed gateway is restarted. One that sends this close code was shut down.
                    if closed.rcvd is not None and closed.rcvd.code == CloseCode.SERVICE_RESTART:
                        self._mark_closed("the broker was stopped")
                        return
                finally:
                    self._handle_disconnect()
                socket = self._open_socket()
        except (TimeoutError, UserError, msgspec.DecodeError) as error:
            self._mark_closed(f"the connection to the broker was lost: {error}", lost=True)

    def _mark_closed(self, cause: str, *, lost: bool = False) -> None:
        with self._changed:
            if self._close_reason is None:
                self._close_reason, self.is_lost = cause, lost
            self._changed.notify_all()

    def _handle_message(self, message: BrokerState | Committed | _ReplyMessage) -> None:
        if isinstance(message, _ReplyMessage):
            self._pending_replies.popleft().set_result(message)
            return
        with self._changed:
            if isinstance(message, BrokerState):
                self.state = message
            self.message_count += 1
            self._changed.notify_all()

    def _handle_disconnect(self) -> None:
        with self._changed:
            self._socket = None
            while self._pending_replies:
                self._pending_replies.popleft().set_result(None)

    def _open_socket(self) -> ClientConnection:
        deadline = time.monotonic() + self._connect_timeout
        while self._close_reason is None:
            outcome = self._try_open_socket(max(1.0, min(10.0, deadline - time.monotonic())))
            if not isinstance(outcome, str):
                return outcome
            if time.monotonic() >= deadline:
                raise TimeoutError(f"after {self._connect_timeout:g} s, {outcome}")
            time.sleep(_RETRY_SECONDS)
        raise BrokerGone(self._close_reason)

    def _try_open_socket(self, timeout: float) -> ClientConnection | str:
        """Open the socket within `timeout` and read the first state. On failure, return the reason."""
        address = self._fixed_address or read_store_address(self._target)
        if address is None:
            return f"no broker serves {self._target}: start one with `tfdbg-broker up --store {self._target}`"
        try:
            with ExitStack() as close_on_error:
                opening = open_socket(
                    f"ws{address.api.removeprefix('http')}/live",
                    additional_headers=address.headers,
                    proxy=None if address.bypasses_proxy else True,
                    compression=None,
                    max_size=None,
                    open_timeout=timeout,
                    close_timeout=1,
                )
                socket = close_on_error.enter_context(opening)
                first_message = _MESSAGE_DECODER.decode(socket.recv(timeout, decode=False))
                close_on_error.pop_all()
        except InvalidStatus as error:
            text = _parse_error_message(error.response.status_code, bytes(error.response.body))
            # The connection file may be stale, with its port now used by another broker.
            if self._fixed_address and error.response.status_code < 500:
                raise UserError(text) from None
            return text
        except (OSError, WebSocketException) as error:
            return f"no broker responds at {address.host} ({error}): is `tfdbg-broker up` running?"
        with self._changed:
            self.address, self._socket = address, socket
            self._handle_message(first_message)
        return socket


def _parse_error_message(status: int, body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=dict[str, str])["error"]
    except (msgspec.DecodeError, KeyError):
        return f"the server responded with HTTP status {status}: is that the broker's URL?"
