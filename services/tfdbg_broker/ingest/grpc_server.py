"""Binds the gRPC servers of the debugger ports."""

import errno
import os
import socket
from pathlib import Path
from typing import NamedTuple

import grpc

from tfdbg_broker.common import limits
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.errors import UserError
from tfdbg_broker.ingest.handler_context import HandlerContext
from tfdbg_broker.ingest.probe_protocol.handler import build_probe_handler
from tfdbg_broker.ingest.session_resolver import SessionResolver
from tfdbg_broker.ingest.stock_protocol.handler import build_stock_handler

SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # otherwise a second broker would share the port without an error
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
    # A stock client that is paused may not answer pings. Probes send their own.
    ("grpc.keepalive_time_ms", 2**31 - 1),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
)


class BoundPort(NamedTuple):
    """A port number and its server, which is not started yet."""

    number: int
    server: grpc.aio.Server


def bind_ports(
    settings: Settings, handler_context: HandlerContext, resolver: SessionResolver
) -> list[BoundPort]:
    """Bind the plaintext ports of `settings` in order, and then its TLS ports.

    All ports share `handler_context` and `resolver`.
    """
    plaintext_ports = [
        _bind_port(settings, handler_context, resolver, port, None) for port in settings.debugger_ports
    ]
    return plaintext_ports + [
        _bind_port(settings, handler_context, resolver, port, _load_tls_credentials(settings))
        for port in settings.tls_ports
    ]


def _bind_port(
    settings: Settings,
    handler_context: HandlerContext,
    resolver: SessionResolver,
    port: int,
    tls: grpc.ServerCredentials | None,
) -> BoundPort:
    server = grpc.aio.server(options=SERVER_OPTIONS, maximum_concurrent_rpcs=limits.CLIENT_CONNECTIONS)
    # `localhost` may resolve to either address on a client.
    hosts = (
        ["127.0.0.1", "::1"]
        if settings.debugger_host in ("localhost", "127.0.0.1")
        else [settings.debugger_host]
    )
    for host in hosts:
        if _can_bind_address(host, port, optional=host != hosts[0]):
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            try:
                port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
            except RuntimeError:
                hint = ": check the TLS certificate and its key" if tls else ""
                raise UserError(f"cannot listen for clients on {address}{hint}") from None
    handlers = [build_probe_handler(handler_context, resolver.probes, port, settings.probe_token.strip())]
    server.add_generic_rpc_handlers(
        handlers if tls else [*handlers, build_stock_handler(handler_context, resolver.stock_clients, port)]
    )
    return BoundPort(port, server)


def _can_bind_address(host: str, port: int, *, optional: bool) -> bool:
    """Test `host` and `port` with a plain socket, because gRPC does not report why a bind failed.

    On failure, return False if the address is `optional` and not in use. Otherwise raise a UserError.
    """
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"port {port} is already in use: choose another with --debugger-port") from None
        if optional:
            return False
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise UserError(f"cannot listen for clients on {host}:{port}: {cause}") from None
    return True


def _load_tls_credentials(settings: Settings) -> grpc.ServerCredentials:
    if not (settings.tls_certificate and settings.tls_key):
        raise UserError("--tls-port needs --tls-certificate and --tls-key")
    try:
        key_pair = Path(settings.tls_key).read_bytes(), Path(settings.tls_certificate).read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    return grpc.ssl_server_credentials([key_pair])
