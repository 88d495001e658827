"""Builds the ASGI application: its routes, and the conversion of errors to responses."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route, Router, WebSocketRoute
from starlette.types import ASGIApp

from tfdbg_broker.common import limits
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.errors import UserError
from tfdbg_broker.gateway.auth import AuthMiddleware
from tfdbg_broker.gateway.control_api import MONITORED_SERVICES, ControlBackend, encode_state, run_command
from tfdbg_broker.gateway.data_api import build_data_routes
from tfdbg_broker.gateway.responses import ResponseTooLarge, build_error_response, build_json_response
from tfdbg_broker.gateway.static_files import PageFiles
from tfdbg_broker.gateway.views.context import ViewContext
from tfdbg_broker.gateway.views.routes import build_view_routes
from tfdbg_broker.gateway.websocket import ViewerRegistry
from tfdbg_broker.store import Store

_STATUS_BY_REFUSAL = {None: 200, "invalid": 400, "stale": 409, "unavailable": 503}


def create_app(settings: Settings, store: Store, control: ControlBackend) -> ASGIApp:
    """Create the application that serves `store` and `control`, authenticated as `settings` specifies."""
    viewers = ViewerRegistry(control)

    async def get_state(request: Request) -> Response:
        return Response(encode_state(control), media_type="application/json")

    async def post_command(request: Request) -> Response:
        reply = await run_command(control, await request.body())
        return build_json_response(reply, _STATUS_BY_REFUSAL[reply.refusal])

    async def check_health(request: Request) -> Response:
        down, service = control.state.down, request.query_params.get("service")
        if service not in (None, "gateway", *MONITORED_SERVICES):
            names = ", ".join(MONITORED_SERVICES)
            raise UserError(f"service must be gateway or one of {names}, not {str(service)[:40]!r}")
        # Only control receives the other services' heartbeats, so their status is unknown while it is down.
        healthy = service == "gateway" or not (down if service is None else {service, "control"} & set(down))
        return build_json_response(
            {"status": "ok" if healthy else "down", "down": down}, 200 if healthy else 503
        )

    async def get_metrics(request: Request) -> Response:
        # prometheus_client is slow to import, and few brokers are scraped.
        from tfdbg_broker.gateway.metrics import build_metrics_response

        return build_metrics_response(control.state, viewers.count)

    api_routes = [
        Route("/state", get_state),
        Route("/command", post_command, methods=["POST"]),
        WebSocketRoute("/live", viewers.serve),
        *build_data_routes(store, lambda: control.state),
        *build_view_routes(ViewContext(store, lambda: control.state)),
    ]
    app = Starlette(
        routes=[
            Route("/healthz", check_health),
            Route("/metrics", get_metrics),
            # A trailing-slash redirect would be absolute, and so would lose a proxy's prefix.
            Mount("/api", Router(api_routes, redirect_slashes=False)),
            Mount("/", PageFiles()),
        ],
        exception_handlers={
            UserError: _handle_client_error,
            HTTPException: _handle_client_error,
            Exception: _handle_server_error,
        },
        max_body_size=limits.REQUEST_BYTES,
    )
    return AuthMiddleware(app, settings)


async def _handle_client_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return build_error_response(error.detail, error.status_code)
    return build_error_response(str(error), 413 if isinstance(error, ResponseTooLarge) else 400)


async def _handle_server_error(request: Request, error: Exception) -> Response:
    return build_error_response(f"the gateway failed with {type(error).__name__}; see its terminal", 500)
