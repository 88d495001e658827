"""Creates every ZeroMQ socket, and sends and receives typed messages over them."""

import asyncio
import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from tfdbg_broker.common.settings import CurveKeys
from tfdbg_broker.errors import UserError

HEARTBEAT_SECONDS = 0.25
HEARTBEAT_TIMEOUT_SECONDS = 3.0  # after this long without a heartbeat, a service counts as down
_MIN_KEY_CHARS = 32

log = logging.getLogger(__name__)
_encoder = msgspec.msgpack.Encoder()
encode = _encoder.encode
# Plain integers: pyzmq's flag enums cost more than a small send.
_DONTWAIT, _SNDMORE, _EVENTS, _POLLIN = int(zmq.DONTWAIT), int(zmq.SNDMORE), int(zmq.EVENTS), int(zmq.POLLIN)


class IncomingMessage[T](NamedTuple):
    """A decoded message with its sender and data frames."""

    message: T
    peer: bytes | None  # the sender's routing id, on a listening socket
    frames: list[memoryview]  # the frames after the first, which are not decoded


def derive_curve_keys(bus_key: str) -> CurveKeys:
    """Derive a CURVE key pair from the text `bus_key`.

    ZeroMQ's own key encoding has characters that are special in shells and environment files.
    """
    if len(bus_key.strip()) < _MIN_KEY_CHARS:
        raise UserError(
            f"the bus key needs {_MIN_KEY_CHARS} characters or more: `openssl rand -hex 32` makes one"
        )
    secret = z85.encode(hashlib.sha256(os.fsencode(bus_key.strip())).digest())
    return CurveKeys(zmq.curve_public(secret).decode(), secret.decode())


class _SingleKeyAuthorizer:
    """Accepts only the deployment's public key."""

    def __init__(self, public_key: str) -> None:
        self._public_key = public_key.encode()

    def callback(self, domain: str, key: bytes) -> bool:
        """Return whether the peer's `key` is accepted, in any `domain`. pyzmq fixes this method's name."""
        return key == self._public_key


class Channel[T]:
    """A ROUTER socket that listens on `endpoint`, or a DEALER that connects to it.

    It decodes incoming messages as `message_type`. Sending never blocks. It is not thread-safe.
    """

    def __init__(
        self, endpoint: str | None, curve: CurveKeys | None, message_type: Any, *, listen: bool
    ) -> None:
        if endpoint is None:
            raise UserError("this service needs the endpoints of the services that it talks to")
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(message_type)
        self._is_listening = listen
        self._authenticator: ThreadAuthenticator | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._context = zmq.Context()
        self._socket = socket = self._context.socket(zmq.ROUTER if listen else zmq.DEALER)
        socket.linger = 0
        socket.reconnect_ivl = 20
        socket.sndhwm = socket.rcvhwm = 10_000
        if endpoint.startswith("tcp://"):
            # A broken link raises no error, so without pings a dead connection would remain for minutes.
            socket.heartbeat_ivl, socket.heartbeat_timeout, socket.connect_timeout = 1000, 20_000, 2000
            socket.ipv6 = "[" in endpoint
        try:
            if curve:
                self._configure_curve(curve)
            if listen:
                socket.router_mandatory = True
                socket.bind(endpoint)
            else:
                socket.immediate = True  # queue nothing for a disconnected peer: it would arrive stale
                socket.connect(endpoint)
        except zmq.ZMQError as error:
            self.close()
            verb = "listen on" if listen else "connect to"
            raise UserError(f"cannot {verb} {endpoint}: {zmq.strerror(error.errno or 0)}") from None

    def send(self, message: object, peer: bytes | None = None) -> bool:
        """Encode and send `message`, as `send_frames` does. `peer` is required on a listening socket."""
        return self.send_frames([encode(message)], peer)

    def send_frames(self, frames: Sequence[bytes | memoryview], peer: bytes | None = None) -> bool:
        """Send `frames` to `peer`, and return False if it is disconnected or its queue is full.

        True does not guarantee delivery.
        """
        *leading, last = frames if peer is None else [peer, *frames]
        try:
            for frame in leading:
                self._socket.send(frame, _DONTWAIT | _SNDMORE, copy=False)
            self._socket.send(last, _DONTWAIT, copy=False)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        finally:
            # The socket's descriptor is edge-triggered, and a send can consume an edge.
            if self._loop and self._is_readable():
                self._loop.call_soon(self._dispatch_messages)
        return True

    def receive(self, timeout: float = 0, wakeup_fd: int | None = None) -> Iterator[IncomingMessage[T]]:
        """Yield the queued messages, waiting up to `timeout` seconds for the first.

        The wait also ends when the descriptor `wakeup_fd` is readable.
        """
        if timeout > 0:
            poller = zmq.Poller()
            poller.register(self._socket, _POLLIN)
            if wakeup_fd is not None:
                poller.register(wakeup_fd, _POLLIN)
            poller.poll(max(1, round(timeout * 1000)))
        while self._is_readable():
            frames = [self._socket.recv(copy=False)]
            while frames[-1].more:
                frames.append(self._socket.recv(copy=False))
            peer = frames.pop(0).bytes if self._is_listening else None
            try:
                message = self._decoder.decode(frames[0].buffer)
            except msgspec.DecodeError as error:
                log.warning("ignored a message from another version of tfdbg-broker (%s)", error)
                continue
            yield IncomingMessage(message, peer, [frame.buffer for frame in frames[1:]])

    def set_handler(self, handler: Callable[[IncomingMessage[T]], None]) -> None:
        """Make the running event loop call `handler` with each incoming message."""
        self._handler = handler
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._dispatch_messages)
        self._loop.call_soon(self._dispatch_messages)

    def close(self, linger: float = 0) -> None:
        """Close the socket, waiting up to `linger` seconds for unsent messages."""
        if self._loop:
            self._loop.remove_reader(self._socket.fileno())
        self._socket.close(round(linger * 1000))
        if self._authenticator:
            self._authenticator.stop()
        self._context.term()

    def _dispatch_messages(self) -> None:
        for incoming in self.receive():
            self._handler(incoming)

    def _is_readable(self) -> bool:
        return not self._socket.closed and bool(int(self._socket.getsockopt(_EVENTS)) & _POLLIN)

    def _configure_curve(self, curve: CurveKeys) -> None:
        self._socket.curve_publickey = curve.public.encode()
        self._socket.curve_secretkey = curve.secret.encode()
        if self._is_listening:
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()
            self._authenticator.configure_curve_callback("*", _SingleKeyAuthorizer(curve.public))
            self._socket.curve_server = True
        else:
            self._socket.curve_serverkey = curve.public.encode()
