"""The broker's address and credentials, and the gRPC channel to it."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from tfdbg_broker.common import limits
from tfdbg_broker.common.environment import read_variable
from tfdbg_broker.errors import UserError
from tfdbg_broker.probe.core.transport.socket_owners import normalize_host

DEFAULT_PORT = 6064
DEFAULT_ADDRESS = f"localhost:{DEFAULT_PORT}"
TOKEN_VARIABLE = "TFDBG_BROKER_PROBE_TOKEN"
CA_VARIABLE = "TFDBG_BROKER_PROBE_CA"

# True trusts the system's authorities, a path trusts that certificate, and None reads CA_VARIABLE.
Tls = bool | str | os.PathLike[str] | None

_ADDRESS = re.compile(r"(?:grpc://)?(?:(\[[0-9a-f:.]+\]|[\w.-]+)?:)?([0-9]{1,5})/?")
_LOOPBACK = re.compile(r"localhost|127(\.[0-9]+){3}|\[::1\]")
_grpc_initialized = False


@dataclass(frozen=True)
class Endpoint:
    """A broker's debugger port, with the token and TLS credentials for it."""

    host: str
    port: int
    token: str = field(default="", repr=False)
    credentials: grpc.ChannelCredentials | None = None

    @classmethod
    def parse(cls, address: str | int, token: str | None = None, tls: Tls = None) -> "Endpoint":
        """Parse `address`, a port or HOST:PORT. A `token` or `tls` of None is read from the environment."""
        match = _ADDRESS.fullmatch(str(address).strip().lower())
        if not match or not 0 < int(match[2]) < 2**16:
            raise UserError(
                f"{str(address)[:80]!r} is not a debugger address: "
                f"give the HOST:PORT that `tfdbg-broker up` prints for programs, such as {DEFAULT_ADDRESS!r}"
            )
        if token is None:
            token = read_variable(TOKEN_VARIABLE) or ""
        if tls is None:
            tls = os.environ.get(CA_VARIABLE, "")
        return cls(match[1] or "localhost", int(match[2]), token.strip(), _load_credentials(tls))

    @property
    def address(self) -> str:
        """The address as HOST:PORT."""
        return f"{self.host}:{self.port}"

    @property
    def start_command(self) -> str:
        """The command that starts a broker on this port."""
        return "tfdbg-broker up" + ("" if self.port == DEFAULT_PORT else f" --debugger-port {self.port}")

    def resolves_to_loopback(self) -> bool:
        """Return whether a connection to `host` may reach this machine's loopback interface."""
        if _LOOPBACK.fullmatch(self.host) or self.host.rstrip(".").rpartition(".")[2] == "localhost":
            return True
        try:
            records = socket.getaddrinfo(self.host.strip("[]"), self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):  # a name that only a proxy resolves
            return False
        addresses = (ipaddress.ip_address(normalize_host(str(record[4][0]))) for record in records)
        return any(address.is_loopback or address.is_unspecified for address in addresses)

    def open_channel(self) -> grpc.Channel:
        """Return a new gRPC channel to the endpoint."""
        options = [
            # A shared pool would make each new channel inherit the back-off of the previous one.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
            # A retry would replay the stream on a connection whose listener was not authenticated.
            ("grpc.enable_retries", 0),
            # A broker that froze or lost its network must not block the program indefinitely.
            ("grpc.keepalive_time_ms", 10_000),
            ("grpc.keepalive_timeout_ms", 20_000),
            ("grpc.http2.ping_timeout_ms", 20_000),
            ("grpc.http2.max_pings_without_data", 0),
        ]
        if _LOOPBACK.fullmatch(self.host):
            options.append(("grpc.enable_http_proxy", 0))
        with _suppress_grpc_info_log():
            if self.credentials:
                return grpc.secure_channel(self.address, self.credentials, options)
            return grpc.insecure_channel(self.address, options)


@contextlib.contextmanager
def _suppress_grpc_info_log() -> Iterator[None]:
    """Set GRPC_VERBOSITY while gRPC first initializes, unless the user has set it.

    By default gRPC logs a line at every fork, such as that of a DataLoader worker. It reads the variable
    once, so the program's environment is restored afterwards.
    """
    global _grpc_initialized
    overrides = not _grpc_initialized and "GRPC_VERBOSITY" not in os.environ
    if overrides:
        os.environ["GRPC_VERBOSITY"] = "ERROR"
    try:
        yield
        _grpc_initialized = True
    finally:
        if overrides:
            os.environ.pop("GRPC_VERBOSITY", None)


def _load_credentials(tls: Tls) -> grpc.ChannelCredentials | None:
    if not tls:
        return None
    if tls is True:
        return grpc.ssl_channel_credentials()
    try:
        certificate = Path(tls).expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the TLS certificate {tls}: {error.strerror}") from None
    if b"BEGIN CERTIFICATE" not in certificate:
        raise UserError(f"{tls} holds no certificate in PEM format")
    return grpc.ssl_channel_credentials(certificate)
