"""`tfdbg-broker serve`: runs a single service, for deployments."""

import contextlib
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from msgspec.structs import replace

from tfdbg_broker.bus.channel import derive_curve_keys
from tfdbg_broker.cli.options.broker import add_up_options, build_settings, get_exposure_warning
from tfdbg_broker.cli.options.environment import (
    VARIABLE_PREFIX,
    EnvironmentOptions,
    apply_environment,
    parse_nonempty,
)
from tfdbg_broker.cli.options.gateway import format_page_url
from tfdbg_broker.cli.process.service_runner import ENVIRONMENT, SERVICES, run_service
from tfdbg_broker.common.settings import Settings, format_client_address
from tfdbg_broker.errors import UserError

_HISTORY_ENDPOINT_USERS = ("ingest", "history")


def configure_parser(parser: ArgumentParser) -> None:
    """Add the arguments of `serve` to `parser`."""
    parser.add_argument(
        "service", choices=SERVICES, type=str.lower, metavar="SERVICE", help=", ".join(SERVICES)
    )
    options = EnvironmentOptions(parser)
    parser.epilog = f"{parser.epilog} A service ignores the options of the other services."
    add = options.add_option
    add(
        "--control-endpoint",
        metavar="URL",
        help="control binds it and the others connect, as in tcp://10.0.0.2:6070",
    )
    add("--history-endpoint", metavar="URL", help="history binds it and ingest connects")
    add(
        "--bus-key",
        parse=parse_nonempty,
        metavar="SECRET",
        help="shared by all four services, and required over tcp://; `openssl rand -hex 32` generates one",
    )
    add(
        "--policy-file",
        metavar="FILE",
        help="the file in which control saves watches and breakpoints across its restarts",
    )
    add_up_options(options)


def run_command(arguments: Namespace) -> int:
    """Run `arguments.service` until a stop signal arrives, and return the exit code."""
    if not ENVIRONMENT.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, ENVIRONMENT | dict(os.environ))
    apply_environment(arguments)  # after the exec, since a file that is a pipe can be read only once
    service, settings = arguments.service, _build_service_settings(arguments)

    def print_ready_message(ports: tuple[int, ...]) -> None:
        lines = [f"{service} is ready."]
        if service == "gateway":
            lines.append(f"Page: {format_page_url(settings, ports[0], hide_token=bool(arguments.token))}")
        elif service == "ingest":
            addresses = [format_client_address(settings.debugger_host, port) for port in ports]
            lines.append(f"Debugger: {', '.join(addresses)}")
            lines += [f"Warning: {warning}"] if (warning := get_exposure_warning(settings)) else []
        print(*lines, sep="\n", flush=True)

    signal.signal(signal.SIGINT, lambda number, frame: signal.raise_signal(signal.SIGTERM))
    with contextlib.ExitStack() as stack:
        if service == "history" or (service == "gateway" and "://" not in settings.store):
            from tfdbg_broker.store.writer.store_setup import (
                create_store,
                lock_store,
            )

            if service == "history":
                stack.enter_context(lock_store(create_store(settings.store)))
            elif not Path(settings.store, "zarr.json").exists():
                create_store(settings.store)  # services may start in any order
        run_service(service, settings, print_ready_message)
    return 0


def _build_service_settings(arguments: Namespace) -> Settings:
    """Build the settings for `arguments.service`. Raise UserError for a missing endpoint or bus key."""
    required_endpoints = [
        "control_endpoint",
        *(["history_endpoint"] if arguments.service in _HISTORY_ENDPOINT_USERS else []),
    ]
    for name in required_endpoints:
        endpoint, flag = getattr(arguments, name), f"--{name.replace('_', '-')}"
        if not endpoint:
            raise UserError(
                f"{arguments.service} needs {flag} or {VARIABLE_PREFIX}{name.upper()}, "
                "as in tcp://127.0.0.1:6070"
            )
        if not endpoint.startswith(("tcp://", "ipc://")):
            raise UserError(f"{flag} must start with tcp:// or ipc://, not {endpoint[:80]!r}")
        if endpoint.startswith("tcp://") and not arguments.bus_key:
            raise UserError(
                f"over tcp:// all services need the same {VARIABLE_PREFIX}BUS_KEY: "
                "`openssl rand -hex 32` generates one"
            )
    return replace(
        build_settings(arguments),
        control_endpoint=arguments.control_endpoint,
        history_endpoint=arguments.history_endpoint,
        curve=derive_curve_keys(arguments.bus_key) if arguments.bus_key else None,
        policy_file=arguments.policy_file,
    )
