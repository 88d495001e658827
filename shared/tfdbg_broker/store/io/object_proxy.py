"""Reads an object store for a forked process, such as a DataLoader worker, through a fresh interpreter.

obstore's runtime threads do not exist after a fork, and it cannot start new ones. Each request has a socket
pair of its own, whose other end is passed to the proxy process, so requests run concurrently. The proxy exits
when the control socket closes.
"""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.errors import UserError
from tfdbg_broker.store.io.obstore_client import ObstoreClient

_TIMEDELTA_CODE = 1


class _ProxyRequest(msgspec.Struct):
    url: str
    options: bytes
    key: str
    byte_range: tuple[int, int] | None  # None lists the directories under `key`


class _ProxyResponse(msgspec.Struct):
    data: bytes | None = None
    names: list[str] = []
    error: str | None = None


class _ProxyProcess:
    """The proxy of this process, started at the first request."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._environment: dict[str, str] = {}

    def reset_after_fork(self) -> None:
        """Drop the parent's proxy and lock, so that this process starts its own."""
        self._lock = threading.Lock()
        if self._control is not None:
            self._control.close()
        self._control = None

    def send_connection(self, connection: socket.socket) -> None:
        """Pass `connection` to the proxy, which is restarted if it died or its environment is outdated."""
        with self._lock:
            has_exited = self._process is None or self._process.poll() is not None
            if self._control is None or has_exited or self._environment != os.environ:
                self._control = self._start_process()
            socket.send_fds(self._control, [b"\0"], [connection.fileno()])

    def _start_process(self) -> socket.socket:
        if self._control is not None:
            self._control.close()
        self._environment = dict(os.environ)
        control, remote = socket.socketpair()
        with remote:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=remote.fileno(),
                stdout=subprocess.DEVNULL,
                env=self._environment | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl+C is for the program to handle
            )
        return control


_proxy = _ProxyProcess()
os.register_at_fork(after_in_child=_proxy.reset_after_fork)


def read_range(url: str, options: dict[str, Any] | None, key: str, start: int, stop: int) -> Array | None:
    """Return bytes `start` to `stop` of `key` in the store at `url`, as `StorageBackend.read` does.

    `options` configure the store's backend.
    """
    data = _send_request(_ProxyRequest(url, _encode_options(url, options), key, (start, stop))).data
    return None if data is None else np.frombuffer(data, np.uint8)


def list_directories(url: str, options: dict[str, Any] | None, key: str) -> list[str]:
    """Return the names of the directories under `key` in the store at `url`, opened with `options`."""
    return _send_request(_ProxyRequest(url, _encode_options(url, options), key, None)).names


def _send_request(request: _ProxyRequest) -> _ProxyResponse:
    try:
        connection, remote = socket.socketpair()
        with connection:
            with remote:
                _proxy.send_connection(remote)
            _send_message(connection, request)
            response = msgspec.msgpack.decode(_receive_message(connection), type=_ProxyResponse)
    except (OSError, msgspec.DecodeError) as error:
        raise UserError(
            f"cannot read {request.url}: the proxy process of this forked process failed ({error})"
        ) from None
    if response.error is not None:
        raise UserError(response.error)
    return response


def _send_message(connection: socket.socket, message: msgspec.Struct) -> None:
    connection.sendall(msgspec.msgpack.encode(message))
    connection.shutdown(socket.SHUT_WR)


def _receive_message(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.read()


def _encode_options(url: str, options: dict[str, Any] | None) -> bytes:
    def convert_value(value: object) -> object:
        if isinstance(value, dict):
            return {name: convert_value(item) for name, item in value.items()}
        if isinstance(value, timedelta):
            return Ext(_TIMEDELTA_CODE, str(value.total_seconds()).encode())
        if value is None or isinstance(value, str | bytes | int | float):
            return value
        raise UserError(
            f"cannot read {url} in a forked process with a {type(value).__name__} in storage_options: pass "
            'credentials as strings or through the environment, or use the "spawn" start method'
        )

    return msgspec.msgpack.encode(convert_value(options))


@lru_cache(maxsize=16)
def _open_client(url: str, options: bytes) -> ObstoreClient:
    def decode_timedelta(code: int, data: memoryview) -> timedelta:
        return timedelta(seconds=float(bytes(data)))

    return ObstoreClient(url, msgspec.msgpack.decode(options, ext_hook=decode_timedelta))


def _handle_request(descriptor: int) -> None:
    # The requester may have been killed at any point.
    with socket.socket(fileno=descriptor) as connection, suppress(OSError, msgspec.DecodeError):
        request = msgspec.msgpack.decode(_receive_message(connection), type=_ProxyRequest)
        try:
            client = _open_client(request.url, request.options)
            if request.byte_range is None:
                response = _ProxyResponse(names=client.list_directories(request.key))
            else:
                data = client.read_range(request.key, *request.byte_range)
                response = _ProxyResponse(data=None if data is None else data.tobytes())
        except UserError as error:
            response = _ProxyResponse(error=str(error))
        _send_message(connection, response)


def _serve_requests() -> None:
    with socket.socket(fileno=sys.stdin.fileno()) as control:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            threading.Thread(target=_handle_request, args=descriptors).start()


if __name__ == "__main__":
    _serve_requests()
