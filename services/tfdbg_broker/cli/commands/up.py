"""`tfdbg-broker up`: all four services on this machine."""

import contextlib
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from msgspec.structs import replace

from tfdbg_broker.cli.options.broker import (
    add_supervisor_options,
    add_up_options,
    build_settings,
    get_exposure_warning,
)
from tfdbg_broker.cli.options.environment import EnvironmentOptions, apply_environment
from tfdbg_broker.cli.options.gateway import format_page_url
from tfdbg_broker.cli.output.terminal import escape_text
from tfdbg_broker.cli.process.supervisor import ServiceFailed, run_supervisor
from tfdbg_broker.common.connection_file import build_page_url, remove_connection, write_connection
from tfdbg_broker.common.settings import Settings, format_client_address
from tfdbg_broker.store.writer.store_setup import create_store, lock_store

ClientStarter = Callable[[str], "subprocess.Popen[bytes]"]


def configure_parser(parser: ArgumentParser) -> None:
    """Add the arguments of `up` to `parser`."""
    options = EnvironmentOptions(parser)
    add_up_options(options)
    add_supervisor_options(options)


def run_command(arguments: Namespace) -> int:
    """Run the broker with `arguments` and the environment, and return the exit code."""
    apply_environment(arguments)
    return run_broker(arguments)


def run_broker(arguments: Namespace, start_client: ClientStarter | None = None) -> int:
    """Run all services with `arguments` until a stop signal arrives, and return the exit code.

    `start_client` is called with the debugger address. The process that it starts is killed on exit.
    """
    settings = build_settings(arguments)
    store = str(create_store(settings.store).absolute())
    settings = replace(settings, store=store)
    try:
        with (
            lock_store(store),
            run_supervisor(settings, arguments.heartbeat_timeout) as supervisor,
            contextlib.ExitStack() as stack,
        ):
            if supervisor.stop_requested:
                return 0
            settings = supervisor.settings
            url = build_page_url(settings.host, settings.port, settings.token, settings.path_prefix)
            write_connection(store, url)
            stack.callback(remove_connection, store)
            ports = (*settings.debugger_ports, *settings.tls_ports)
            addresses = [format_client_address(settings.debugger_host, port) for port in ports]
            printed_url = format_page_url(settings, settings.port, hide_token=bool(arguments.token))
            print(
                _format_startup_message(settings, printed_url, addresses, with_snippets=start_client is None),
                flush=True,
            )
            if start_client:
                client = start_client(addresses[0])
                stack.callback(client.wait)
                stack.callback(client.kill)
            while not supervisor.stop_requested:
                supervisor.poll_workers()
    except ServiceFailed as failure:
        print(f"tfdbg-broker: {escape_text(str(failure))}", file=sys.stderr)
        return 1
    return 0


def _format_startup_message(
    settings: Settings, url: str, addresses: list[str], *, with_snippets: bool
) -> str:
    address = f'"{addresses[0]}"' + ("" if settings.debugger_ports else ", tls=True")
    lines = [
        "tfdbg-broker is up. Ctrl+C stops it.",
        "",
        f"  Page:      {url}",
        f"  Debugger:  {', '.join(addresses)}",
    ]
    lines += [f"  Store:     {escape_text(settings.store)}", ""]
    if with_snippets:
        lines += [
            "Add one of these to your program:",
            "",
            "  from tfdbg_broker.probe.keras import DebugCallback",
            f"  model.fit(x, y, callbacks=[DebugCallback({address})])",
            "",
            "  from tfdbg_broker.probe.torch import attach  # or probe.tensorflow, without model=",
            f"  with attach({address}, model=model): ...",
            "",
        ]
    if with_snippets and settings.debugger_ports:
        lines += [
            "  from tensorflow.python.debug.wrappers.grpc_wrapper import TensorBoardDebugWrapperSession",
            f"  sess = TensorBoardDebugWrapperSession(sess, {address})",
            "",
        ]
    if warning := get_exposure_warning(settings):
        lines += [f"Warning: {warning}", ""]
    return "\n".join(lines)
