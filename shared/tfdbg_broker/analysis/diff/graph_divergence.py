"""Finds the source lines at which two recordings ran different ops."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import PureWindowsPath

import numpy as np

from tfdbg_broker.analysis.dataflow.source_lines import get_frame_source
from tfdbg_broker.analysis.diff.node_features import NodeFeatures
from tfdbg_broker.analysis.diff.results import Difference, DivergentLine, GraphDivergence
from tfdbg_broker.analysis.phrases import format_names
from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.common.tensors import Array, get_node_name
from tfdbg_broker.graph.frame_filter import is_framework_file
from tfdbg_broker.graph.graph import get_scope
from tfdbg_broker.proto.events import Frame, Node

_SUMMARY_LINE_COUNT = 2


def find_divergence(
    sides: tuple[NodeFeatures, NodeFeatures],
    node_pairs: dict[str, str],
    run_pairs: Array,
    difference: Difference | None,
) -> GraphDivergence | None:
    """Return the ops of `run_pairs` that are not in `node_pairs`, by line, or None if there are none.

    `sides` are the graphs of the two recordings. `difference` is the first difference in values, which may
    depend on those ops.
    """
    first, second = sides
    if not (first.recording.graph.nodes and second.recording.graph.nodes):
        return None
    # The ops that an incomplete run did not reach are no divergence, so each side needs the other complete.
    is_complete = [side.recording.runs.complete[run_pairs[:, index]] for index, side in enumerate(sides)]
    unpaired = (
        _find_unpaired_nodes(first, node_pairs.keys(), run_pairs[is_complete[1], 0]),
        _find_unpaired_nodes(second, set(node_pairs.values()), run_pairs[is_complete[0], 1]),
    )
    if not any(unpaired):
        return None
    nodes, other_nodes = _drop_side_effects(sides, unpaired)
    lines, other_lines = _group_by_line(first, nodes), _group_by_line(second, other_nodes)
    descriptions = [
        f"only the {label} runs {_describe_lines(side_lines)}"
        for label, side_lines in (("first", lines), ("second", other_lines))
        if side_lines
    ]
    precedes_difference = difference is not None and (
        _is_downstream(first, difference.tensor, nodes, difference.run > run_pairs[0, 0])
        or _is_downstream(
            second, difference.other_tensor, other_nodes, difference.other_run > run_pairs[0, 1]
        )
    )
    return GraphDivergence(
        summary=f"The graphs diverge: {'; '.join(descriptions)}.",
        lines=lines,
        other_lines=other_lines,
        precedes_difference=precedes_difference,
    )


def describe_ops(line: DivergentLine) -> str:
    """Return the op types of `line` and their scope: `bernoulli_, div_ and mul in dropout`."""
    op_types = list(dict.fromkeys(line.ops))
    return format_names(op_types) + (f" in {format_names(line.scopes, 2)}" if line.scopes else "")


def _find_unpaired_nodes(side: NodeFeatures, paired: Collection[str], runs: Array) -> list[Node]:
    """Return the nodes of `runs` in `side` that produce a tensor and are not `paired`, in execution order."""
    if len(paired) == len(side.nodes):
        return []
    recording = side.recording
    executed: set[str] = set()
    for kind in np.unique(recording.runs.kind[runs]).tolist():
        executed.update(recording.graph.get_run_nodes(recording.runs.kinds[kind].graphs))
    nodes = (side.nodes[name] for name in side.topological_order if name in executed and name not in paired)
    return [node for node in nodes if any(node.outputs) or side.get_shape(node.name) is not None]


def _drop_side_effects(
    sides: tuple[NodeFeatures, NodeFeatures], unpaired: tuple[list[Node], list[Node]]
) -> tuple[list[Node], list[Node]]:
    """Return `unpaired` without the ops that only follow from the others, unless that leaves none.

    Those are backward ops, and the views and copies with which an unchanged line adapts to a memory layout.
    `unpaired` has a list of nodes for each of `sides`.
    """
    causes = []
    for side, other_side, nodes in zip(sides, reversed(sides), unpaired, strict=True):
        other_lines = {other_side.get_call_site(name).user_line for name in other_side.nodes}
        causes.append(
            [
                node
                for node in nodes
                if node.forward is None
                and node.role != "gradient"
                and not (
                    side.is_layout_op(node.name) and side.get_call_site(node.name).user_line in other_lines
                )
            ]
        )
    return (causes[0], causes[1]) if any(causes) else unpaired


def _find_library_frame(side: NodeFeatures, name: str, user_frame: Frame | None) -> Frame | None:
    """Return the innermost frame of model code that created node `name` of `side`.

    Return None if that is `user_frame`, or any other frame of the user's code.
    """
    stack = reversed(side.recording.graph.stack(name))
    frame = next((frame for frame in stack if frame.user or not is_framework_file(frame.file)), None)
    return frame if frame and not frame.user and frame != user_frame else None


def _group_by_line(side: NodeFeatures, nodes: Iterable[Node]) -> list[DivergentLine]:
    groups: defaultdict[tuple[Frame | None, Frame | None], list[Node]] = defaultdict(list)
    for node in nodes:
        frame = side.recording.graph.line(node.name)
        groups[frame, _find_library_frame(side, node.name, frame)].append(node)
    return [_build_line(side, members, *frames) for frames, members in groups.items()]


def _build_line(
    side: NodeFeatures, nodes: list[Node], frame: Frame | None, library_frame: Frame | None
) -> DivergentLine:
    scopes = list(dict.fromkeys(get_scope(node) for node in nodes if node.inputs and get_scope(node)))
    # A description lists only the first op types, so those that compute something come first.
    nodes = sorted(
        nodes, key=lambda node: side.is_layout_op(node.name) or side.semantics.has_class(node.op, "fill")
    )
    return DivergentLine(
        nodes=[node.name for node in nodes],
        ops=[node.op for node in nodes],
        scopes=scopes,
        file=frame.file if frame else None,
        line=frame.line if frame else None,
        source=get_frame_source(side.recording, frame) if frame else None,
        library_file=library_frame.file if library_frame else None,
        library_line=library_frame.line if library_frame else None,
        library_source=get_frame_source(side.recording, library_frame) if library_frame else None,
    )


def _describe_lines(lines: list[DivergentLine]) -> str:
    descriptions = []
    for line in lines[:_SUMMARY_LINE_COUNT]:
        file, number = (line.library_file, line.library_line) if line.library_file else (line.file, line.line)
        # PureWindowsPath splits at both separators, and the client may have run on either system.
        descriptions.append(
            describe_ops(line) + (f" at {PureWindowsPath(file).name}:{number}" if file else "")
        )
    if (hidden_count := len(lines) - _SUMMARY_LINE_COUNT) > 0:
        descriptions.append(f"ops at {format_count(hidden_count, 'more line')}")
    return ", then ".join(descriptions)


def _is_downstream(side: NodeFeatures, tensor: str, nodes: list[Node], follows_updates: bool) -> bool:
    """Return whether `tensor` is computed from any of `nodes` in `side`.

    `follows_updates` includes earlier runs.
    """
    updates = defaultdict(list)
    for node in side.nodes.values() if follows_updates else ():
        if node.role == "update":
            updates[node.weight].append(node.name)
    targets = {node.name for node in nodes}
    visited, pending = set(), [get_node_name(tensor)]
    while pending:
        name = pending.pop()
        if name in targets:
            return True
        if name not in visited and name in side.nodes:
            visited.add(name)
            pending += map(
                get_node_name, side.nodes[name].inputs if follows_updates else side.get_inputs(name)
            )
            pending += updates.get(name, ())
    return False
