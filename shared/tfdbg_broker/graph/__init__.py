"""A recording's graph: nodes, edges and scopes, and the source lines that made them."""

from tfdbg_broker.graph.frame_filter import is_user_file
from tfdbg_broker.graph.graph import Edge, Graph, Scope, get_scope, iter_watchable_tensors

__all__ = ["Edge", "Graph", "Scope", "get_scope", "is_user_file", "iter_watchable_tensors"]
