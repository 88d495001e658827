"""Serves the built page."""

import os
from importlib import resources

from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from tfdbg_broker.gateway.responses import build_error_response


class PageFiles(StaticFiles):
    """The static files of the page, with cache headers."""

    def __init__(self) -> None:
        self._static_directory = str(resources.files("tfdbg_broker.ui") / "static")
        super().__init__(directory=self._static_directory, html=True, check_dir=False)

    async def check_config(self) -> None:
        """Skip the directory check: the API must work in a checkout whose page is not built."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        """Return the file at `path` for the request `scope`, or status 503 if the page is not built."""
        if path == "." and not os.path.isdir(self._static_directory):
            return build_error_response("the page is not built: run `make page` in the checkout", 503)
        response = await super().get_response(path, scope)
        # Asset names contain a content hash.
        is_immutable = path.startswith("assets/")
        response.headers["cache-control"] = (
            "private, max-age=31536000, immutable" if is_immutable else "no-store"
        )
        return response
