"""The page's URL with its token, and the owner-only file in a store through which `connect` finds it."""

import json
import os
import secrets
from pathlib import Path
from urllib.parse import urlencode

from tfdbg_broker.common.private_files import read_secret_file, remove_secret_file, write_secret_file

FILE_NAME = "connection.json"

_LOOPBACK_OF_WILDCARD = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def generate_token() -> str:
    """Return a new random token for the page."""
    return secrets.token_hex(24)


def build_page_url(host: str, port: int, token: str, path_prefix: str = "") -> str:
    """Return the URL with `token` of the page on `host` and `port`, under `path_prefix`."""
    host = _LOOPBACK_OF_WILDCARD.get(host, host)
    name = f"[{host}]" if ":" in host else host
    return f"http://{name}:{port}{normalize_prefix(path_prefix)}/?{urlencode({'token': token})}"


def normalize_prefix(path_prefix: str) -> str:
    """Return `path_prefix` in the form `/a/b`, or an empty string for the root."""
    return f"/{path_prefix.strip().strip('/')}".rstrip("/")


def write_connection(store: str | Path, url: str) -> None:
    """Write `url` and this process's id to the connection file of `store`."""
    write_secret_file(Path(store), FILE_NAME, json.dumps({"url": url, "pid": os.getpid()}))


def read_connection(store: str | Path) -> str | None:
    """Return the URL in the connection file of `store`, or None. A killed broker leaves a stale one."""
    try:
        return str(json.loads(read_secret_file(Path(store), FILE_NAME))["url"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def remove_connection(store: str | Path) -> None:
    """Delete the connection file of `store`, if it exists."""
    remove_secret_file(Path(store), FILE_NAME)
