"""The options of every command that serves the page."""

from tfdbg_broker.cli.options.environment import EnvironmentOptions, parse_nonempty
from tfdbg_broker.common.connection_file import build_page_url
from tfdbg_broker.common.settings import Settings


def add_page_options(options: EnvironmentOptions) -> None:
    """Add the options for the page's address and token to `options`."""
    add = options.add_option
    add("--port", parse=int, default=6006, help="the page's port; 0 picks a free one (default: 6006)")
    add(
        "--host",
        parse=parse_nonempty,
        default="127.0.0.1",
        help="the address that the page binds (default: loopback)",
    )
    add(
        "--allow-host",
        dest="allowed_hosts",
        repeatable=True,
        metavar="NAME",
        help="an additional host name of the page, such as a proxy's; repeatable",
    )
    add(
        "--path-prefix",
        "--path_prefix",
        default="",
        metavar="PATH",
        help="the page's path behind a proxy that does not remove it",
    )
    add(
        "--token",
        parse=parse_nonempty,
        metavar="SECRET",
        help="the page's token (default: a random one, printed at startup)",
    )


def format_page_url(settings: Settings, port: int, *, hide_token: bool) -> str:
    """Return the URL to print for the page on `port`, with the host, token and path prefix of `settings`.

    `hide_token` keeps a token that the user chose out of logs.
    """
    return build_page_url(
        settings.host, port, "YOUR_TOKEN" if hide_token else settings.token, settings.path_prefix
    )
