"""Checks the token, the Host header and the Origin header of every request."""

import ipaddress
import secrets
import socket
from urllib.parse import urlencode, urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from tfdbg_broker.common.connection_file import normalize_prefix
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.gateway.responses import build_error_response

CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' data: blob:; worker-src 'self' blob:; font-src 'self' data:; "
    "style-src 'self' 'unsafe-inline'; object-src 'none'; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'self'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", CONTENT_SECURITY_POLICY.encode()),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]

_TOKEN_ADVICE = (
    "Open the full URL that tfdbg-broker printed when it started, which ends in ?token=... "
    "While `up` runs, that URL is also in connection.json in the store directory."
)
_SIGN_IN_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark"><title>tfdbg-broker</title><link rel="icon" href="data:,">
<body style="font: 15px/1.55 system-ui, sans-serif; max-width: 34em; margin: 18vh auto; padding: 0 1em">
<h1 style="font-size: 1.3em">{title}</h1>
<p>Open the full URL that <code>tfdbg-broker</code> printed in its terminal when it started. It ends in
<code>?token=&hellip;</code>, and the token is new at each start. While <code>tfdbg-broker up</code> runs, the
URL is also in <code>connection.json</code> in the store directory.</p>
<form style="display: flex; gap: .5em"><input name="token" type="password" aria-label="Token"
placeholder="Or paste the token here" required autofocus style="flex: 1; font: inherit; padding: .3em .5em">
<button style="font: inherit; padding: .3em 1em">Open</button></form></html>
"""


class AuthMiddleware:
    """Passes a request to `app` only if it has the token, an allowed host and the page's own origin."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._token = settings.token.encode()
        self._prefix = normalize_prefix(settings.path_prefix)
        self._proxy_hosts = {
            _parse_host_name(name.strip().rpartition("//")[2]) for name in settings.allowed_hosts
        }
        self._allowed_hosts = {"localhost", settings.host.lower(), *self._proxy_hosts}
        self._is_exposed = not _is_loopback(settings.host)
        if self._is_exposed:
            self._allowed_hosts.add(socket.gethostname().lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = [*message["headers"], *_SECURITY_HEADERS]
                if not any(name == b"cache-control" for name, _ in headers):
                    headers.append((b"cache-control", b"no-store"))
                message = {**message, "headers": headers}
            await send(message)

        path = scope["path"]
        if self._prefix and path.startswith(f"{self._prefix}/"):  # the proxy may have removed it already
            scope = {**scope, "path": path.removeprefix(self._prefix)}
        response = self._intercept_request(HTTPConnection(scope))
        if response is None:
            await self._app(scope, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await WebSocket(scope, receive, send).send_denial_response(response)
        else:
            await response(scope, receive, send_with_headers)

    def _intercept_request(self, request: HTTPConnection) -> Response | None:
        """Return a rejection or a redirect for `request`, or None if it may proceed."""
        path = request.scope["path"]
        if path == "/healthz":  # discloses nothing private, and orchestrators use any host name
            return None
        host = request.headers.get("host", "")
        if not self._is_allowed_host(_parse_host_name(host)):
            advice = "if it is a name of this server or its proxy, add it with --allow-host"
            return build_error_response(f"the Host header {host[:100]!r} is not allowed: {advice}", 403)
        origin = request.headers.get("origin")
        if origin is not None and not self._is_same_origin(origin, request):
            advice = "behind a proxy, pass the Host header on, or add the proxy's name with --allow-host"
            return build_error_response(f"requests from {origin[:100]!r} are not allowed: {advice}", 403)
        if path == self._prefix:
            return RedirectResponse(f"{path}/?{request.scope['query_string'].decode('latin-1')}".rstrip("?"))
        return self._check_token(request, is_page=path == "/" and request.scope["type"] == "http")

    def _check_token(self, request: HTTPConnection, is_page: bool) -> Response | None:
        """Reject `request` if it lacks the token. If `is_page`, move a token in the URL to a cookie."""
        # Browsers share cookies across a host's ports, so the cookie name includes the port.
        port = request.headers["host"].rpartition(":")[2]
        cookie_name = f"tfdbg-token-{port}" if port.isascii() and port.isdigit() else "tfdbg-token"
        url_token = request.query_params.get("token")
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        candidates = [
            url_token,
            request.cookies.get(cookie_name),
            bearer if scheme.lower() == "bearer" else None,
        ]
        if not any(
            token and secrets.compare_digest(token.strip().encode(), self._token) for token in candidates
        ):
            title = "That token is not this broker's" if any(candidates) else "This debugger needs its token"
            if is_page:
                return HTMLResponse(_SIGN_IN_PAGE.format(title=title), 401)
            return build_error_response(f"{title}. {_TOKEN_ADVICE}", 401)
        if not (is_page and url_token is not None):
            return None
        # The redirect removes the token from the address bar and the history. A relative URL and a cookie
        # without a path both work under any proxy prefix.
        other_query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
        response = RedirectResponse(f"./?{other_query}" if other_query else "./", 303)
        secure = request.headers.get("x-forwarded-proto") == "https"
        response.set_cookie(cookie_name, self._token.decode(), path=None, httponly=True, secure=secure)
        return response

    def _is_allowed_host(self, name: str) -> bool:
        if not name:
            return False
        # DNS rebinding requires a host name, so any IP address is safe once the port is exposed.
        return (
            name in self._allowed_hosts
            or _is_loopback(name)
            or (self._is_exposed and _parse_ip_address(name) is not None)
        )

    def _is_same_origin(self, origin: str, request: HTTPConnection) -> bool:
        origin_host = origin.lower().partition("://")[2]
        # A page of another origin cannot make a browser send X-Forwarded-Host.
        hosts = (request.headers["host"], request.headers.get("x-forwarded-host", ""))
        return bool(origin_host) and (
            origin_host in map(str.lower, hosts) or _parse_host_name(origin_host) in self._proxy_hosts
        )


def _parse_host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _parse_ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _parse_ip_address(name)
    return name == "localhost" if address is None else address.is_loopback
