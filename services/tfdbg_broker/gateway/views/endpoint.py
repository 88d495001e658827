"""Adapts a view handler to HTTP. Responses are MessagePack, which represents NaN and typed arrays."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, get_type_hints

import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from tfdbg_broker.gateway.request_parsing import parse_request
from tfdbg_broker.gateway.responses import build_msgpack_response
from tfdbg_broker.gateway.views.context import ViewContext
from tfdbg_broker.gateway.views.schemas import RecordingRequest

type ViewHandler[Parsed: RecordingRequest] = Callable[[ViewContext, Parsed], object]


def get_handler_types(handler: ViewHandler[Any]) -> tuple[type[RecordingRequest], Any]:
    """Return the request type and the response type from the annotations of `handler`."""
    hints = get_type_hints(handler, include_extras=True)
    return hints["request"], hints["return"]


def build_endpoint(
    context: ViewContext, handler: ViewHandler[Any]
) -> Callable[[Request], Awaitable[Response]]:
    """Build an endpoint that calls `handler` with `context` and the parsed request, in a worker thread."""
    request_type, _ = get_handler_types(handler)

    def call_handler(query: Mapping[str, str], body: bytes) -> Response:
        with np.errstate(all="ignore"):  # non-finite values are ordinary input here
            result = handler(context, parse_request(request_type, query, body))
        return result if isinstance(result, Response) else build_msgpack_response(result)

    async def handle_request(request: Request) -> Response:
        return await run_in_threadpool(call_handler, request.query_params, await request.body())

    return handle_request
