"""Finds the ancestors and descendants of nodes, within one pass through a graph."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.proto.events import Node


def _compute_closure(starts: Iterable[str], get_neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    visited = set(starts)
    pending = list(visited)
    while pending:
        for name in get_neighbours(pending.pop()):
            if name not in visited:
                visited.add(name)
                pending.append(name)
    return visited


class Reachability:
    """The data edges of `nodes`, except those into a feed or out of an update, which cross passes."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self._sources: defaultdict[str, list[str]] = defaultdict(list)
        self._consumers: defaultdict[str, list[str]] = defaultdict(list)
        for name, node in nodes.items():
            for source in map(get_node_name, node.inputs if node.role != "feed" else ()):
                if source in nodes and nodes[source].role != "update":
                    self._sources[name].append(source)
                    self._consumers[source].append(name)

    def find_ancestors(self, names: Iterable[str]) -> set[str]:
        """Return `names` and every node from which one of them is reachable."""
        return _compute_closure(names, lambda name: self._sources.get(name, ()))

    def find_descendants(self, names: Iterable[str]) -> set[str]:
        """Return `names` and every node that is reachable from one of them."""
        return _compute_closure(names, lambda name: self._consumers.get(name, ()))

    def find_backward_nodes(self) -> set[str]:
        """Return the backward ops and their descendants, such as gradient sums and the optimizer's ops."""
        return self.find_descendants(
            name for name, node in self._nodes.items() if node.forward or node.role == "gradient"
        )
