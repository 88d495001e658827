"""Finds a gateway from a URL, or from the connection file of a store."""

import ipaddress
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from tfdbg_broker.common.connection_file import read_connection
from tfdbg_broker.errors import UserError

_HOST_AND_PORT = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):[0-9]+([/?].*)?")


class GatewayAddress:
    """The API root and credentials derived from the page's URL."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self.host = f"{parts.hostname}:{parts.port}" if parts.port else str(parts.hostname)
        except ValueError as error:
            raise UserError(f"invalid broker URL: {error}") from None
        token = parse_qs(parts.query).get("token", [""])[0].strip()
        if not (token and token.isascii() and token.isprintable()):
            raise UserError("the address has no token: pass the store, or the page's full URL as printed")
        self.url = url
        self.api = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}/api"
        self.headers = {"Authorization": f"Bearer {token}"}
        # A proxy from the environment cannot reach the local loopback, and must not see the token.
        self.bypasses_proxy = parts.hostname == "localhost"
        with suppress(ValueError):
            self.bypasses_proxy = ipaddress.ip_address(parts.hostname or "").is_loopback


def parse_address(text: str) -> GatewayAddress | None:
    """Parse `text` as a URL, with or without its scheme. Return None if it names a store directory."""
    if text.lower().startswith(("http://", "https://")):
        return GatewayAddress(text)
    if "://" in text:
        raise UserError(f"{text[:200]} is neither a store directory nor the page's URL")
    return (
        GatewayAddress(f"http://{text}")
        if _HOST_AND_PORT.fullmatch(text) and not Path(text).is_dir()
        else None
    )


def read_store_address(store: str) -> GatewayAddress | None:
    """Read the address from the connection file of `store`. Return None if no broker has written one."""
    try:
        url = read_connection(Path(store).expanduser())
    except OSError as error:
        raise UserError(f"cannot read {store} as a store directory: {error.strerror}") from None
    return None if url is None else GatewayAddress(url)
