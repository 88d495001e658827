"""The views of the graph and its nodes. A node is identified by its index in `GraphColumns.names`."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection
from weakref import WeakKeyDictionary

import numpy as np

from tfdbg_broker.common.patterns import compile_pattern, get_natural_sort_key
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.gateway.views.context import ViewContext
from tfdbg_broker.gateway.views.lookups import encode_labels, get_graph_version
from tfdbg_broker.gateway.views.schemas import (
    GraphColumns,
    Int32Array,
    MembershipRequest,
    MissingNodes,
    NodeDetails,
    NodeFilterRequest,
    NodeFlag,
    NodeRequest,
    PolicyFlag,
    PolicyFlagsRequest,
    RecordingRequest,
    SourceRequest,
    SourceText,
    StackFrame,
    Uint8Array,
)
from tfdbg_broker.graph import Graph, get_scope
from tfdbg_broker.graph.frame_filter import get_library_frame, is_framework_file
from tfdbg_broker.policy.resolver import RuleResolver
from tfdbg_broker.proto.control import Policy
from tfdbg_broker.proto.events import Frame, Node
from tfdbg_broker.stock.graph.rewrites import get_optimizer_rewrite
from tfdbg_broker.store import Recording

_ROLE_FLAGS = {
    "op": 0,
    "weight": NodeFlag.WEIGHT,
    "feed": NodeFlag.FEED,
    "gradient": NodeFlag.BACKWARD,
    "update": NodeFlag.BACKWARD,
}
_MAX_MISSING_NAMES = 100

_columns_cache: WeakKeyDictionary[Graph, GraphColumns] = WeakKeyDictionary()


def _list_source_files(recording: Recording) -> list[str]:
    """List the files that created ops in `recording`: user files first, then by descending frame count."""
    frames = {frame for stacks in recording.stacks for frame in stacks.frames}
    counts = Counter(
        (frame.user, frame.file) for frame in frames if frame.user or not is_framework_file(frame.file)
    )
    return [file for _, file in sorted(counts, key=lambda key: (not key[0], -counts[key], key[1]))]


def _compute_node_flags(nodes: Collection[Node], node_indexes: dict[str, int]) -> Array:
    """Compute the `NodeFlag` bits that follow from the fields of `nodes`.

    `node_indexes` maps each node's name to its index in `nodes`.
    """
    flags = bytearray(_ROLE_FLAGS[node.role] for node in nodes)
    for index, node in enumerate(nodes):
        if node.note or node.opaque:
            flags[index] |= NodeFlag.HAS_NOTE
        if node.forward is not None:
            flags[index] |= NodeFlag.BACKWARD
            if node.forward in node_indexes:
                flags[node_indexes[node.forward]] |= NodeFlag.DIFFERENTIATED
        if node.role == "gradient" and node.weight in node_indexes:
            flags[node_indexes[node.weight]] |= NodeFlag.TRAINED
    return np.frombuffer(flags, np.uint8)


def _propagate_backward_flag(flags: Array, input_starts: Array, input_nodes: Array) -> None:
    """Set `NodeFlag.BACKWARD` in `flags` for every node downstream of one that has it.

    The inputs of node i are `input_nodes[input_starts[i]:input_starts[i + 1]]`.

    Propagation follows data and control edges, and passes through updates, so that the whole optimizer is
    flagged. It stops at weights and differentiated ops, which belong to the model.
    """
    targets = np.repeat(np.arange(len(flags)), np.diff(input_starts))
    barrier = int(NodeFlag.BACKWARD | NodeFlag.WEIGHT | NodeFlag.DIFFERENTIATED)
    is_open = (flags[targets] & barrier) == 0
    sources, targets = input_nodes[is_open], targets[is_open]
    order = np.argsort(sources, kind="stable")
    consumers = targets[order].tolist()
    consumer_starts = np.searchsorted(sources[order], np.arange(len(flags) + 1)).tolist()
    pending = np.unique(targets[(flags[sources] & NodeFlag.BACKWARD.value) != 0]).tolist()
    reached = set(pending)
    while pending:
        node = pending.pop()
        for consumer in consumers[consumer_starts[node] : consumer_starts[node + 1]]:
            if consumer not in reached:
                reached.add(consumer)
                pending.append(consumer)
    flags[list(reached)] |= NodeFlag.BACKWARD.value


def _encode_inputs(nodes: Collection[Node], node_indexes: dict[str, int]) -> tuple[Array, Array]:
    """Return `input_starts` and `input_nodes` for `nodes`, omitting inputs that `node_indexes` lacks."""
    names = [
        tensor.rpartition(":")[0]
        for node in nodes
        for tensor in (
            (*node.inputs, *(f"{name}:" for name in node.control_inputs))
            if node.control_inputs
            else node.inputs
        )
    ]
    sources = np.fromiter(map(node_indexes.get, names, itertools.repeat(-1)), np.int32, len(names))
    ends = np.cumsum([0, *(len(node.inputs) + len(node.control_inputs) for node in nodes)])
    return np.cumsum(np.append(0, sources >= 0), dtype=np.int32)[ends], sources[sources >= 0]


def get_graph_columns(context: ViewContext, request: RecordingRequest) -> GraphColumns:
    """Return the merged graph of `request.recording` in `context`, cached until the graph changes."""
    recording = context.open_recording(request)
    graph = recording.graph
    if graph not in _columns_cache:
        nodes = graph.nodes.values()
        node_indexes = dict(zip(graph.nodes, itertools.count()))
        input_starts, input_nodes = _encode_inputs(nodes, node_indexes)
        flags = _compute_node_flags(nodes, node_indexes)
        _propagate_backward_flag(flags, input_starts, input_nodes)
        _columns_cache[graph] = GraphColumns(
            version=get_graph_version(recording),
            names=list(node_indexes),
            ops=encode_labels([node.op for node in nodes]),
            devices=encode_labels([node.device for node in nodes]),
            scopes=encode_labels(list(map(get_scope, nodes))),
            flags=flags,
            input_starts=input_starts,
            input_nodes=input_nodes,
            files=_list_source_files(recording),
        )
    return _columns_cache[graph]


def get_policy_flags(context: ViewContext, request: PolicyFlagsRequest) -> Uint8Array:
    """Return the `PolicyFlag` bits of each node under `request.rules`, or else the rules in `context`."""
    recording = context.open_recording(request)
    policy = context.get_state().policy if request.rules is None else Policy(request.rules)
    resolver = RuleResolver(policy, recording.id)

    def compute_flags(node: Node) -> int:
        if not (resolver.rules and any(node.outputs)):
            return any(node.outputs) * PolicyFlag.WATCHABLE
        flags: int = PolicyFlag.WATCHABLE
        for slot, dtype in enumerate(node.outputs):
            keep, pause = resolver.resolve(f"{node.name}:{slot}", node.op) if dtype else ("nothing", False)
            flags |= (
                pause * PolicyFlag.BREAKPOINT
                | (pause or keep == "values") * PolicyFlag.WATCHED
                | (keep == "health") * PolicyFlag.HEALTH
            )
        return flags

    return np.array([compute_flags(node) for node in recording.graph.nodes.values()], np.uint8)


def _compile_filter(pattern: str) -> Callable[[str], bool]:
    """Compile `pattern` to a predicate that ignores case unless `pattern` has an uppercase letter."""
    text = compile_pattern(pattern).text
    return compile_pattern(f"(?i){text}" if text.islower() else text).search


def match_nodes(context: ViewContext, request: NodeFilterRequest) -> Int32Array:
    """Return the indexes of the nodes whose name or op type matches `request.pattern`.

    The nodes are those of `request.recording` in `context`.
    """
    is_match, nodes = _compile_filter(request.pattern), context.open_recording(request).graph.nodes.values()
    if request.by == "op":
        ops = set(filter(is_match, {node.op for node in nodes}))
        mask = [node.op in ops for node in nodes]
    else:
        by_tensor = ":" in request.pattern
        mask = [is_match(node.name) or (by_tensor and is_match(f"{node.name}:0")) for node in nodes]
    return np.flatnonzero(mask).astype(np.int32)


def get_run_membership(context: ViewContext, request: MembershipRequest) -> Uint8Array:
    """Return for each node of `request.recording` in `context` whether `request.graphs` contain it.

    That shows the branch that a run took.
    """
    graph = context.open_recording(request).graph
    run_nodes = graph.get_run_nodes(request.graphs)
    return np.array([name in run_nodes for name in graph.nodes], np.uint8)


def find_missing_nodes(context: ViewContext, request: NodeFilterRequest) -> MissingNodes:
    """Find the nodes that match `request.pattern` and that the program created, but no run contains.

    The program is that of `request.recording` in `context`.
    """
    graph = context.open_recording(request).graph
    names = list(filter(_compile_filter(request.pattern), graph.missing_nodes))
    return MissingNodes(len(names), sorted(names[:_MAX_MISSING_NAMES], key=get_natural_sort_key))


def get_session_config(context: ViewContext, request: RecordingRequest) -> str:
    """Return the Python source of a ConfigProto that stops TensorFlow's optimizer from removing nodes."""
    from tfdbg_broker.stock.graph.merge import KEEP_NODES_CODE  # loads protobuf, which a replay seldom needs

    return KEEP_NODES_CODE


def _build_stack_frame(recording: Recording, frame: Frame) -> StackFrame:
    lines = recording.sources.get(frame.file, [])
    text = lines[frame.line - 1] if 0 < frame.line <= len(lines) else ""
    return StackFrame(frame.file, frame.line, frame.function, frame.user, text)


def get_node_details(context: ViewContext, request: NodeRequest) -> NodeDetails:
    """Describe the node `request.name` of `request.recording` in `context`.

    If the graph lacks it, the note gives the reason.
    """
    recording, name = context.open_recording(request), request.name
    graph = recording.graph
    is_in_graph = name in graph.nodes
    node = graph.nodes[name] if is_in_graph else Node(name, "")
    run_graph = graph.select_run(request.graphs)
    stack = run_graph.stack(node.forward or name) or run_graph.stack(name)
    note = node.note or ("The ops inside it were not observed." if node.opaque else None)
    is_removed = not is_in_graph and name in graph.missing_nodes
    if is_removed:
        note = "No run has this node: none needed it, or TensorFlow's optimizer removed or fused it."
    elif not is_in_graph:
        note = "The recording's graph does not have this node."
    line, library_frame = run_graph.line(name), get_library_frame(stack)
    consumers = (graph.get_consumers(f"{name}:{slot}") for slot in range(len(node.outputs) or 1))
    return NodeDetails(
        name=name,
        op=node.op if is_in_graph else None,
        device=node.device,
        role=node.role,
        note=note,
        optimized=is_removed or get_optimizer_rewrite(node) == "fused",
        weight=node.weight,
        forward=node.forward,
        backward=[other.name for other in graph.nodes.values() if other.forward == name],
        inputs=node.inputs,
        control_inputs=node.control_inputs,
        consumers=list(itertools.chain.from_iterable(consumers)),
        line=_build_stack_frame(recording, line) if line else None,
        library_frame=_build_stack_frame(recording, library_frame) if library_frame else None,
        stack=[_build_stack_frame(recording, frame) for frame in stack],
    )


def get_source(context: ViewContext, request: SourceRequest) -> SourceText:
    """Return the file `request.path` from its recording in `context`, and the nodes created by each line."""
    recording, path = context.open_recording(request), request.path
    nodes = {line: recording.graph.nodes_at(path, line) for line in recording.graph.count_nodes_by_line(path)}
    return SourceText(path, recording.sources.get(path), nodes)
