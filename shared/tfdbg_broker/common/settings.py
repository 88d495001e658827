"""The configuration of a service, whether `up` or `serve` starts it."""

import socket
from collections.abc import Callable

from msgspec import Struct

from tfdbg_broker.proto.control import Policy


class CurveKeys(Struct, frozen=True):
    """One ZeroMQ CURVE key pair, shared by a deployment's services. It also authenticates peers."""

    public: str
    secret: str


class Settings(Struct, frozen=True):
    """The settings of all services. Each reads the fields that apply to it."""

    store: str = "tfdbg-store"  # the gateway also takes a URL
    control_endpoint: str | None = None  # control binds it, the others connect; None in replay
    history_endpoint: str | None = None  # history binds it, ingest connects
    curve: CurveKeys | None = None

    host: str = "127.0.0.1"
    port: int = 6006  # 0 selects a free port
    token: str = ""
    allowed_hosts: tuple[str, ...] = ()  # additional host names of the page, as behind a proxy
    path_prefix: str = ""  # for a proxy that forwards its prefix

    debugger_host: str = "127.0.0.1"
    debugger_ports: tuple[int, ...] = (6064,)  # 0 selects a free port
    probe_token: str = ""  # when set, probes must prove that they have it
    tls_ports: tuple[int, ...] = ()  # debugger ports with TLS, for probes
    tls_certificate: str | None = None
    tls_key: str | None = None

    policy: Policy = Policy()  # control's initial policy
    policy_file: str | None = None  # where control keeps its policy across its own restarts
    disk_budget: int | None = None
    arena_fd: int | None = None  # memory that ingest and history share on one machine
    heartbeat_fd: int | None = None  # the pipe to the supervisor; see `HeartbeatSender`


# Each service's `service.py` has `serve(settings, ready)`. It calls `ready` once, with the ports that it
# bound, returns after an orderly stop on SIGTERM, and raises UserError when it cannot start.
ReadyCallback = Callable[[tuple[int, ...]], None]


def format_client_address(debugger_host: str, port: int) -> str:
    """Return the address that a program passes to its wrapper or probe for `debugger_host` and `port`."""
    if debugger_host in ("0.0.0.0", "::"):
        return f"{socket.gethostname()}:{port}"
    name = "localhost" if debugger_host == "127.0.0.1" else debugger_host
    return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"
