"""Runs the gateway: binds the page's port and serves until it receives a stop signal."""

import asyncio
import errno
import gc
import os
import signal
import socket
from collections.abc import Generator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext

import uvicorn
import uvloop

from tfdbg_broker.common import limits
from tfdbg_broker.common.heartbeat import HeartbeatSender
from tfdbg_broker.common.settings import ReadyCallback, Settings
from tfdbg_broker.errors import UserError
from tfdbg_broker.gateway.app import create_app
from tfdbg_broker.gateway.control_api import ControlBackend, ReplayControl
from tfdbg_broker.store import Store, open_store


def serve(settings: Settings, ready: ReadyCallback) -> None:
    """Run the gateway with `settings`. Call `ready` with the bound port once it accepts connections."""
    if not settings.token.strip():
        raise UserError("the gateway needs a token")
    store = open_store(settings.store)
    with _bind_listener(settings.host, settings.port) as listener:
        uvloop.run(_run_server(settings, store, listener, ready))


async def _run_server(
    settings: Settings, store: Store, listener: socket.socket, ready: ReadyCallback
) -> None:
    HeartbeatSender(settings.heartbeat_fd).send_from_event_loop()
    async with _connect_control(settings) as control:
        config = uvicorn.Config(
            create_app(settings, store, control),
            http="httptools",
            ws="websockets-sansio",
            ws_max_size=limits.REQUEST_BYTES,
            ws_per_message_deflate=False,
            lifespan="off",
            log_level="error",
            access_log=False,  # it would contain the token
            proxy_headers=False,
            server_header=False,
            limit_concurrency=2 * limits.PAGE_CONNECTIONS,  # one WebSocket and one request per viewer
            timeout_keep_alive=60,
            timeout_graceful_shutdown=1,
        )
        # Full collections would traverse every imported object, repeatedly while a large graph loads.
        gc.freeze()
        gc.set_threshold(50_000, 20, 100)
        await _GatewayServer(config, ready).serve([listener])


def _connect_control(settings: Settings) -> AbstractAsyncContextManager[ControlBackend]:
    if settings.control_endpoint is None:
        return nullcontext(ReplayControl())
    from tfdbg_broker.gateway.control_client import ControlServiceClient  # a replay needs no ZeroMQ

    return ControlServiceClient(settings)


class _GatewayServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, ready: ReadyCallback) -> None:
        super().__init__(config)
        self._ready = ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start serving on `sockets`, then report their ports."""
        await super().startup(sockets)
        self._ready(tuple(listener.getsockname()[1] for listener in sockets or ()))

    @contextmanager
    def capture_signals(self) -> Generator[None]:
        """Install handlers that exit normally, unlike uvicorn's. Keep SIGINT ignored under the supervisor."""
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            if signal_number == signal.SIGTERM or signal.getsignal(signal_number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(
                    signal_number, self.handle_exit, signal_number, None
                )
        yield


def _bind_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OverflowError:
        raise UserError(f"{port} is not a port: use a number from 0 to 65535") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"port {port} is already in use: choose another with --port") from None
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise UserError(f"cannot serve the page on {host}:{port}: {cause}") from None
