"""`tfdbg-broker replay`: runs only the gateway, on an existing store."""

from argparse import ArgumentParser, Namespace

from tfdbg_broker.cli.options.environment import VARIABLE_PREFIX, EnvironmentOptions, apply_environment
from tfdbg_broker.cli.options.gateway import add_page_options, format_page_url
from tfdbg_broker.common.connection_file import generate_token
from tfdbg_broker.common.environment import read_variable
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.gateway.service import serve


def configure_parser(parser: ArgumentParser) -> None:
    """Add the arguments of `replay` to `parser`."""
    parser.add_argument(
        "store", nargs="?", metavar="STORE", help="a directory or a URL (default: ./tfdbg-store)"
    )
    add_page_options(EnvironmentOptions(parser))


def run_command(arguments: Namespace) -> int:
    """Serve the store in `arguments` until a stop signal arrives, and return the exit code."""
    apply_environment(arguments)
    settings = Settings(
        store=arguments.store or read_variable(f"{VARIABLE_PREFIX}STORE") or "tfdbg-store",
        host=arguments.host,
        port=arguments.port,
        token=arguments.token or generate_token(),
        allowed_hosts=tuple(arguments.allowed_hosts),
        path_prefix=arguments.path_prefix,
    )

    def print_url(ports: tuple[int, ...]) -> None:
        url = format_page_url(settings, ports[0], hide_token=bool(arguments.token))
        print(f"Replaying {settings.store}, read-only. Ctrl+C stops it.\n\n  Page: {url}\n", flush=True)

    serve(settings, print_url)
    return 0
