"""Pairs the nodes of two graphs. A shared generated name, such as `transpose_3`, is never evidence."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from tfdbg_broker.analysis.diff.node_features import NodeFeatures, strip_numbering
from tfdbg_broker.common.tensors import Array, get_node_name

# Returns None for a node to which it does not apply.
_KeyFunction = Callable[[NodeFeatures, str], Hashable]


def _group_by_key(
    side: NodeFeatures, names: Iterable[str], get_key: _KeyFunction
) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for name in names:
        if (key := get_key(side, name)) is not None:
            groups[key].append(name)
    return groups


def _get_explicit_name(side: NodeFeatures, name: str) -> Hashable:
    if side.nodes[name].role != "op" and not side.has_generated_name(name):
        return strip_numbering(name)
    return None


def _get_call_site(side: NodeFeatures, name: str) -> Hashable:
    site = side.get_call_site(name)
    return (side.get_scope(name), site) if any(site) else None


def _get_layer_code(side: NodeFeatures, name: str) -> Hashable:
    """Return the scope and library frames of node `name` in `side`, or None if it lacks either.

    This key is independent of the line that calls the layer, such as `model.fit(...)`.
    """
    scope, frames = side.get_scope(name), side.get_call_site(name).library_frames
    return (scope, frames) if scope and frames else None


def _get_user_line(side: NodeFeatures, name: str) -> Hashable:
    """Return the scope and user line of node `name` in `side`, or None if it has no such line.

    This key is unchanged by an upgrade of the library that the line calls.
    """
    line = side.get_call_site(name).user_line
    return (side.get_scope(name), line) if line else None


def _get_stackless_scope(side: NodeFeatures, name: str) -> Hashable:
    """Return the scope of node `name` in `side` if it has no stack, as in a dump, and otherwise None.

    This key pairs loops, which edges alone cannot.
    """
    return None if any(side.get_call_site(name)) else side.get_scope(name)


def _get_neighbourhood(side: NodeFeatures, name: str) -> Hashable:
    inputs = [get_node_name(tensor) for tensor in side.get_inputs(name)]
    consumers = side.recording.graph.get_consumers(f"{name}:0")
    return (
        side.get_call_site(name),
        strip_numbering(name),
        tuple(side.get_kind(source) for source in inputs if source in side.nodes),
        frozenset(map(side.get_kind, consumers)),
        side.get_shape(name),
    )


def match_results(
    sides: tuple[NodeFeatures, NodeFeatures], pairs: dict[str, str], runs: Array
) -> dict[str, str]:
    """Return pairs for the results of the run pairs `runs` that different ops compute, so `pairs` lacks them.

    `sides` are the graphs of the two recordings. Only a run's single result is paired, and only with one of
    the same shape.
    """
    first, second = sides
    kinds = np.stack([side.recording.runs.kind[runs[:, index]] for index, side in enumerate(sides)], axis=1)
    results: dict[str, str] = {}
    paired_others = set(pairs.values())
    for kind, other_kind in dict.fromkeys(map(tuple, kinds.tolist())):
        fetches = first.recording.runs.kinds[kind].fetches
        other_fetches = second.recording.runs.kinds[other_kind].fetches
        if len(fetches) == len(other_fetches) == 1 and fetches[0][-2:] == other_fetches[0][-2:] == ":0":
            name, other = get_node_name(fetches[0]), get_node_name(other_fetches[0])
            is_unpaired = name not in pairs and name not in results and other not in paired_others
            if is_unpaired and first.get_shape(name) == second.get_shape(other):
                results[name] = other
                paired_others.add(other)
    return results


class NodeMatcher:
    """Applies the kinds of evidence from the strongest to the weakest. A node without any stays unpaired."""

    def __init__(self, first: NodeFeatures, second: NodeFeatures) -> None:
        self._first, self._second = first, second
        self._pairs: dict[str, str] = {}
        self._paired_others: set[str] = set()

    def match_nodes(self) -> dict[str, str]:
        """Return the counterpart in the second graph of each node of the first that has one."""
        first, second = self._first, self._second
        if first.nodes.keys() == second.nodes.keys() and all(
            first.get_inputs(name) == second.get_inputs(name) for name in first.nodes
        ):
            return {name: name for name in first.nodes}
        self._match_groups(_get_explicit_name, backward=None)
        self._match_groups(_get_call_site)
        self._match_groups(_get_layer_code)
        self._match_groups(_get_user_line)
        self._propagate_pairs()
        pair_count = len(self._pairs)
        self._match_groups(_get_stackless_scope)
        self._match_unnumbered_names()
        self._match_groups(_get_neighbourhood)
        if len(self._pairs) > pair_count:
            self._propagate_pairs()
        return self._pairs

    def _add_pair(self, name: str, other: str) -> bool:
        """Pair `name` with `other`, unless either is paired or they differentiate unrelated ops."""
        if name in self._pairs or other in self._paired_others:
            return False
        forward, other_forward = self._first.nodes[name].forward, self._second.nodes[other].forward
        is_backward_op = forward in self._first.nodes and self._first.nodes[name].role == "op"
        if is_backward_op and self._pairs.get(forward or "") != other_forward:
            return False
        self._pairs[name] = other
        self._paired_others.add(other)
        return True

    def _match_groups(self, get_key: _KeyFunction, backward: bool | None = False) -> None:
        """Group the nodes by `get_key`, and pair in order those of groups with equal keys and ops.

        If only their views and copies differ, the other ops are paired.
        `backward` selects the forward or the backward ops; None selects both.
        """
        groups, other_groups = (
            _group_by_key(
                side,
                (name for name in side.numbered_order if backward in (None, bool(side.nodes[name].forward))),
                get_key,
            )
            for side in (self._first, self._second)
        )
        for key in groups.keys() & other_groups.keys():
            if not self._pair_in_order(groups[key], other_groups[key]):
                self._pair_in_order(
                    [name for name in groups[key] if not self._first.is_layout_op(name)],
                    [name for name in other_groups[key] if not self._second.is_layout_op(name)],
                )

    def _pair_in_order(self, names: list[str], other_names: list[str]) -> bool:
        """Pair `names` with `other_names` if they consist of the same ops, and return whether they do."""
        kinds = _group_by_key(self._first, names, NodeFeatures.get_kind)
        other_kinds = _group_by_key(self._second, other_names, NodeFeatures.get_kind)
        if kinds.keys() != other_kinds.keys() or any(
            len(kinds[kind]) != len(other_kinds[kind]) for kind in kinds
        ):
            return False
        for kind, members in kinds.items():
            for name, other in zip(members, other_kinds[kind], strict=True):
                self._add_pair(name, other)
        return True

    def _get_forward_counterpart(self, side: NodeFeatures, name: str) -> Hashable:
        node = side.nodes[name]
        forward = self._pairs.get(node.forward or "") if side is self._first else node.forward
        return forward and (forward, node.role)

    def _propagate_pairs(self) -> None:
        """Extend the pairs along the edges until no node is added. Edited lines come last in each round."""
        pair_count = -1
        while pair_count < len(self._pairs) < min(len(self._first.nodes), len(self._second.nodes)):
            pair_count = len(self._pairs)
            for allow_edits in (False, True):
                self._match_groups(self._get_forward_counterpart, backward=True)
                self._match_by_inputs(allow_edits, skip_copies=False)
                self._match_by_inputs(allow_edits, skip_copies=True)
                self._match_by_consumers(allow_edits)

    def _get_input_key(self, side: NodeFeatures, name: str, skip_copies: bool) -> Hashable:
        """Return the op and inputs of node `name` in `side`, in the second graph's names.

        An unpaired leaf counts by its kind. With `skip_copies`, a copy or a cast counts as its source.
        """
        inputs: list[Hashable] = []
        for tensor in side.get_inputs(name, skip_copies):
            source = get_node_name(tensor)
            is_paired = source in (self._pairs if side is self._first else self._paired_others)
            if not is_paired and source in side.nodes and not side.get_inputs(source):
                inputs.append(side.get_kind(source))
            elif side is self._second or source not in side.nodes:
                inputs.append(tensor)
            elif is_paired:
                inputs.append(self._pairs[source] + tensor[len(source) :])
            else:
                return None
        return (side.get_kind(name), *inputs) if inputs else None

    def _match_by_inputs(self, allow_edits: bool, skip_copies: bool) -> None:
        """Pair nodes that apply the same op to paired inputs.

        With `allow_edits`, they may come from different code. `skip_copies` looks through copies and casts.
        """
        candidates = _group_by_key(
            self._second,
            (name for name in self._second.topological_order if name not in self._paired_others),
            lambda side, name: self._get_input_key(side, name, skip_copies),
        )
        for name in self._first.topological_order:
            if name not in self._pairs:
                for other in candidates.get(self._get_input_key(self._first, name, skip_copies), ()):
                    is_unpaired = other not in self._paired_others
                    if (
                        is_unpaired
                        and self._is_compatible(name, other, allow_edits)
                        and self._add_pair(name, other)
                    ):
                        break

    def _match_by_consumers(self, allow_edits: bool) -> None:
        """Pair nodes that are the same operand of paired ops.

        Only leaves may be on edited lines, and only with `allow_edits`.
        """
        first, second = self._first, self._second
        for consumer in reversed(first.topological_order):
            if consumer not in self._pairs:
                continue
            inputs, other_inputs = first.get_inputs(consumer), second.get_inputs(self._pairs[consumer])
            if len(inputs) != len(other_inputs):
                continue
            for name, other in zip(map(get_node_name, inputs), map(get_node_name, other_inputs), strict=True):
                if name in self._pairs or name not in first.nodes or other not in second.nodes:
                    continue
                is_leaf = not (first.get_inputs(name) or second.get_inputs(other))
                if first.get_kind(name) == second.get_kind(other) and self._is_compatible(
                    name, other, allow_edits and is_leaf
                ):
                    self._add_pair(name, other)

    def _is_compatible(self, name: str, other: str, allow_edits: bool) -> bool:
        """Return whether node `name` of the first graph may be paired with `other` of the second.

        They must come from the same code or, with `allow_edits`, have the same shape.
        """
        first, second = self._first, self._second
        site = first.get_call_site(name)
        is_same_code = site == second.get_call_site(other) and (
            site.user_line is not None or first.get_scope(name) == second.get_scope(other)
        )
        # One call site can hold unrelated views, since a composite op's decomposition has no stack.
        if is_same_code and not first.is_layout_op(name):
            return True
        shapes = {first.get_shape(name), second.get_shape(other)} - {None}
        return (is_same_code or allow_edits) and len(shapes) <= 1

    def _match_unnumbered_names(self) -> None:
        """Pair nodes by a name that the user chose, or that an optimizer kept when it replaced the op."""
        first, second = self._first, self._second
        for name in first.nodes.keys() & second.nodes.keys():
            is_unique = first.name_groups.get(name) == second.name_groups.get(name) == [name]
            if is_unique and not (first.has_generated_name(name) and second.has_generated_name(name)):
                self._add_pair(name, name)
