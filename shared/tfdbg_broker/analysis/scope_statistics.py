"""Computes statistics of the weights, activations and gradients in each scope."""

from collections import defaultdict
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

import numpy as np

from tfdbg_broker.analysis.op_semantics import is_float_dtype
from tfdbg_broker.common.tensors import Array, get_node_name
from tfdbg_broker.graph import Graph, get_scope
from tfdbg_broker.graph.reachability import Reachability
from tfdbg_broker.health import combine_health_by_group, table_to_healths
from tfdbg_broker.proto.events import Health, Node
from tfdbg_broker.store import Recording

Statistic = Literal["weight", "activation", "gradient"]
STATISTICS: tuple[Statistic, ...] = get_args(Statistic)


def _classify_nodes(graph: Graph) -> dict[str, Statistic]:
    """Return the statistic to which each node of `graph` contributes. Optimizer and metric state has none."""
    nodes, reachability = graph.nodes, Reachability(graph.nodes)
    roles: defaultdict[str, list[Node]] = defaultdict(list)
    for node in nodes.values():
        roles[node.role].append(node)
    differentiated = reachability.find_ancestors(
        node.forward for node in nodes.values() if node.forward in nodes and node.forward
    )
    trained = {node.weight for node in roles["gradient"]}
    untrained = {node.weight for node in roles["update"]} - trained if differentiated else set()
    state = [
        node.name for node in roles["weight"] if node.weight in untrained and node.name not in differentiated
    ]
    excluded = reachability.find_backward_nodes() | (reachability.find_descendants(state) - differentiated)
    fed = reachability.find_descendants(node.name for node in roles["feed"] if not node.inputs) - excluded
    model = differentiated | reachability.find_ancestors(fed) or nodes.keys() - excluded

    statistics: dict[str, Statistic] = {node.name: "gradient" for node in roles["gradient"]}
    statistics |= {
        node.name: "weight" for node in roles["weight"] if node.name in model or node.weight in trained
    }
    forward = (
        node for node in roles["op"] if node.inputs and node.name in model and node.name not in excluded
    )
    return statistics | {node.name: "activation" for node in forward}


class _ScopeGrouping(NamedTuple):
    """The grouping of a recording's watches. A group is one statistic of one scope, numbered by scope."""

    scopes: list[str]
    groups: Array  # by watch; -1 for one that contributes to no statistic
    tensor_keys: Array  # by watch: equal for the watches of one tensor, or of one weight
    parents: Array  # by group
    levels: list[Array]  # groups by their depth below the top, deepest first


@lru_cache(maxsize=4)
def _build_grouping(recording: Recording, graph: Graph, watch_count: int) -> _ScopeGrouping:
    """Group the watches of `recording`. `graph` and `watch_count` key its snapshots, which compare equal."""
    nodes, statistics, statistic_count = graph.nodes, _classify_nodes(graph), len(STATISTICS)
    scope_indices = {name: index for index, name in enumerate(graph.scopes)}
    groups, tensor_keys = np.full(watch_count, -1), np.zeros(watch_count, int)
    key_ids: dict[tuple[Statistic, str], int] = {}
    for watch in recording.watches:
        if statistic := statistics.get(name := get_node_name(watch.tensor)):
            weight = nodes[name].weight
            scope = get_scope(nodes.get(weight or "", nodes[name]))
            groups[watch.id] = scope_indices[scope] * statistic_count + STATISTICS.index(statistic)
            tensor_keys[watch.id] = key_ids.setdefault((statistic, weight or watch.tensor), len(key_ids))
    parents = np.array([scope_indices[scope.parent or ""] for scope in graph.scopes.values()])
    depths = np.zeros(len(parents), int)
    for index in range(1, len(parents)):
        depths[index] = depths[parents[index]] + 1
    order = np.argsort(-depths.repeat(statistic_count), kind="stable")
    levels = np.split(order, np.cumsum(np.bincount(depths)[:0:-1] * statistic_count))[:-1]
    return _ScopeGrouping(
        list(scope_indices),
        groups,
        tensor_keys,
        (parents[:, None] * statistic_count + np.arange(statistic_count)).ravel(),
        levels,
    )


def compute_scope_statistics(recording: Recording, rows: Array) -> dict[str, dict[Statistic, Health]]:
    """Combine the health of `rows` of `recording` for each scope, including its nested scopes.

    A weight counts once, in the scope of its own node.
    """
    grouping = _build_grouping(recording, recording.graph, recording.watch_count)
    columns = recording.index.select_rows(rows)
    is_float = np.array([is_float_dtype(form.dtype) for form in recording.forms], bool)
    indices = np.flatnonzero(is_float[columns["form"]] & (grouping.groups[columns["watch"]] >= 0))[::-1]
    latest = indices[np.unique(grouping.tensor_keys[columns["watch"][indices]], return_index=True)[1]]
    latest.sort()
    groups, group_count = grouping.groups[columns["watch"][latest]], len(grouping.parents)
    table = combine_health_by_group(recording.index.read_health(rows[latest]), groups, group_count)
    has_entries = np.bincount(groups, minlength=group_count) > 0
    for level in grouping.levels:
        children = level[has_entries[level]]
        parents, parent_indices = np.unique(grouping.parents[children], return_inverse=True)
        members = np.concatenate([parent_indices, np.arange(len(parents))])
        table[parents] = combine_health_by_group(
            table[np.concatenate([children, parents])], members, len(parents)
        )
        has_entries[parents] = True
    result: dict[str, dict[Statistic, Health]] = {}
    for group, health in zip(
        np.flatnonzero(has_entries).tolist(), table_to_healths(table[has_entries]), strict=True
    ):
        scope, statistic = divmod(group, len(STATISTICS))
        result.setdefault(grouping.scopes[scope], {})[STATISTICS[statistic]] = health
    return result
