"""The table of view routes."""

from typing import Any

from starlette.routing import Route

from tfdbg_broker.gateway.views import analysis, graph, scope_statistics, search, snapshot
from tfdbg_broker.gateway.views.context import ViewContext
from tfdbg_broker.gateway.views.endpoint import ViewHandler, build_endpoint
from tfdbg_broker.gateway.views.tensor import card, grid

# The annotations of each handler define the request and response types of its route.
VIEW_HANDLERS: dict[str, ViewHandler[Any]] = {
    "recordings": snapshot.list_recordings,
    "frame": snapshot.get_frame,
    "graph": graph.get_graph_columns,
    "policy_flags": graph.get_policy_flags,
    "matches": graph.match_nodes,
    "members": graph.get_run_membership,
    "missing": graph.find_missing_nodes,
    "config": graph.get_session_config,
    "node": graph.get_node_details,
    "source": graph.get_source,
    "statistics": scope_statistics.get_scope_statistics,
    "series": scope_statistics.get_scope_series,
    "card": card.get_card,
    "npy": card.download_npy,
    "previews": grid.get_previews,
    "first_nonfinite": search.find_first_nonfinite,
    "seek": search.find_stop_row,
    "explain": analysis.get_explanation,
    "diff": analysis.compare_recordings,
}


def build_view_routes(context: ViewContext) -> list[Route]:
    """Build a route for each of `VIEW_HANDLERS`. The handlers share `context`."""
    return [
        Route(f"/views/{name}", build_endpoint(context, handler), methods=["GET", "POST"], name=name)
        for name, handler in VIEW_HANDLERS.items()
    ]
