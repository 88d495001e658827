"""The options that `up`, `demo` and `serve` share, and their conversion to `Settings`."""

import math
import re
from argparse import ArgumentTypeError, Namespace

from tfdbg_broker.cli.options.environment import EnvironmentOptions, parse_nonempty
from tfdbg_broker.cli.options.gateway import add_page_options
from tfdbg_broker.common import limits
from tfdbg_broker.common.connection_file import generate_token
from tfdbg_broker.common.patterns import compile_pattern
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.errors import UserError
from tfdbg_broker.health.conditions import parse_condition
from tfdbg_broker.proto.control import Keep, Policy, Rule, Selector

DEBUGGER_PORT = 6064
_SIZE_PATTERN = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_MIN_DISK_BUDGET = limits.MIB // 2


def add_up_options(options: EnvironmentOptions) -> None:
    """Add the store, policy, page and debugger port options to `options`."""
    add = options.add_option
    add(
        "--store",
        "--logdir",
        default="tfdbg-store",
        metavar="DIR",
        help="the store directory (default: ./tfdbg-store)",
    )
    add(
        "--record",
        nargs="?",
        const="",
        repeatable=True,
        metavar="REGEX",
        help="keep the values of matching tensors (all without REGEX)",
    )
    add(
        "--health",
        nargs="?",
        const="",
        repeatable=True,
        metavar="REGEX",
        help="keep only the health of matching tensors (all without REGEX)",
    )
    add(
        "--break-on",
        "--break_on",
        repeatable=True,
        metavar="CONDITION",
        help="pause on bad, nan, inf, harm, or a test such as 'max>1e3 in ^dense'; repeatable",
    )
    add(
        "--disk-budget",
        parse=parse_size,
        metavar="SIZE",
        help="a size limit per recording, such as 20GB; old values are evicted, and health is kept",
    )
    add_page_options(options)
    add(
        "--debugger-port",
        "--debugger_port",
        dest="debugger_ports",
        parse=parse_port,
        repeatable=True,
        metavar="PORT",
        help=f"the port that programs connect to; repeatable; 0 picks a free one (default: {DEBUGGER_PORT})",
    )
    add(
        "--debugger-host",
        "--debugger_host",
        parse=parse_nonempty,
        default="127.0.0.1",
        metavar="HOST",
        help="the address that the debugger ports bind (default: loopback)",
    )
    add(
        "--tls-port",
        dest="tls_ports",
        parse=parse_port,
        repeatable=True,
        metavar="PORT",
        help="a debugger port with TLS, for probes; repeatable",
    )
    add("--tls-certificate", metavar="FILE", help="the certificate chain of --tls-port, as PEM")
    add("--tls-key", metavar="FILE", help="the private key of --tls-certificate, as PEM")
    add(
        "--probe-token",
        parse=parse_nonempty,
        default="",
        metavar="SECRET",
        help="the token that probes must present",
    )


def add_supervisor_options(options: EnvironmentOptions) -> None:
    """Add the options of `up` and `demo` that `serve` lacks to `options`."""
    options.add_option(
        "--heartbeat-timeout",
        parse=parse_timeout,
        default=20.0,
        metavar="SECONDS",
        help="restart a service that is stopped this long, or blocked or spinning three times as long "
        "(default: 20)",
    )


def build_settings(arguments: Namespace) -> Settings:
    """Convert `arguments` to `Settings`. Raise UserError if a port is used twice."""
    tls_ports = tuple(arguments.tls_ports or ())
    ports = tuple(arguments.debugger_ports or (() if tls_ports else (DEBUGGER_PORT,)))
    fixed_ports = [port for port in (*ports, *tls_ports, arguments.port) if port]
    if repeated := next((port for port in fixed_ports if fixed_ports.count(port) > 1), None):
        raise UserError(f"port {repeated} is given twice: the page and each debugger port need their own")
    return Settings(
        store=arguments.store,
        host=arguments.host,
        port=arguments.port,
        token=arguments.token or generate_token(),
        allowed_hosts=tuple(arguments.allowed_hosts),
        path_prefix=arguments.path_prefix,
        debugger_host=arguments.debugger_host.strip("[]").lower(),
        debugger_ports=ports,
        probe_token=arguments.probe_token,
        tls_ports=tls_ports,
        tls_certificate=arguments.tls_certificate,
        tls_key=arguments.tls_key,
        policy=_build_policy(arguments),
        disk_budget=arguments.disk_budget,
    )


def get_exposure_warning(settings: Settings) -> str | None:
    """Return a warning if `settings` lets other machines add recordings without authentication."""
    if settings.debugger_host in ("localhost", "::1") or settings.debugger_host.startswith("127."):
        return None
    if settings.debugger_ports:
        return (
            f"The debugger port is open on {settings.debugger_host}. Stock clients cannot authenticate or "
            "encrypt, so anyone who reaches it can add recordings, and tensors cross the network in the "
            "clear. An SSH tunnel avoids both; probes can also use a token and --tls-port."
        )
    return (
        None
        if settings.probe_token
        else "Anyone who reaches the TLS port can add recordings: set TFDBG_BROKER_PROBE_TOKEN."
    )


def parse_port(text: str) -> int:
    """Parse `text` as a port number from 0 to 65535."""
    if not (text.strip().isdecimal() and len(text) < 20 and int(text) <= 65535):
        raise ArgumentTypeError(f"{text[:40]!r} is not a port: use a number from 0 to 65535")
    return int(text)


def parse_timeout(text: str) -> float:
    """Return `text` as a number of seconds, which must exceed the interval between heartbeats."""
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 1:
        raise ArgumentTypeError(f"{text[:40]!r} is not a timeout: use a number of seconds, 1 or more")
    return seconds


def parse_size(text: str) -> int:
    """Parse `text`, such as `500MB` or `2GiB`, as a disk budget in bytes."""
    size = _SIZE_PATTERN.fullmatch(text.strip()) if len(text) < 40 else None
    if not size:
        raise ArgumentTypeError(f"{text[:40]!r} is not a size: write it as 500MB, 1.5GB or 2GiB")
    number, prefix, binary = size.groups()
    byte_count = round(float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))
    if byte_count < _MIN_DISK_BUDGET:
        raise ArgumentTypeError(
            f"{byte_count:,} bytes is too small to hold a recording: give a unit, as in 500MB"
        )
    return int(byte_count)


def _build_policy(arguments: Namespace) -> Policy:
    requested: list[tuple[Keep, str]] = [("health", text) for text in arguments.health or ()]
    requested += [("values", text) for text in arguments.record or ()]
    # The later rule takes precedence, so flags without a pattern go first: `--record --health big`
    # keeps all values except those that match `big`.
    requested.sort(key=lambda pair: bool(pair[1].strip()))
    rules = tuple(Rule(Selector("pattern", (compile_pattern(text).text,)), keep) for keep, text in requested)
    conditions = tuple(dict.fromkeys(parse_condition(text).text for text in arguments.break_on or ()))
    keep_ungated = not rules and "harm" not in conditions  # `harm` needs only health
    return Policy(rules, conditions, pause_at_start=not (rules or conditions), keep_unasked=keep_ungated)
