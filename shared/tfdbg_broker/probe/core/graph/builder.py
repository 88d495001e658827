"""Collects the nodes of each run, and tracks which of them the broker has received."""

import itertools
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import astuple

from tfdbg_broker.probe.core.graph.call_stacks import CallStack
from tfdbg_broker.probe.core.graph.sources import SourceLog
from tfdbg_broker.proto.events import Event, Frame, GraphPart, Node, Stacks

# A run's nodes are known only at its end. Until then it refers to this graph, of all nodes seen so far.
PARTIAL_GRAPH = "so far"

# A path is split about this often, always at the same ops, so that similar paths share most graphs.
_CHUNK_LENGTH = 64
_MAX_CACHED_OPS = 200_000
_serials = itertools.count(1)


class OutputSlot(Struct, frozen=True, gc=False):
    """One output of a node, whose values can be observed."""

    tensor: str
    dtype: str
    node: Node


class Subgraph:
    """`nodes` that always run together, such as those of a traced function, with `call_stacks` by name."""

    __slots__ = ("call_stacks", "nodes", "serial")

    def __init__(self, nodes: Sequence[Node], call_stacks: Mapping[str, CallStack]) -> None:
        self.nodes = nodes
        self.call_stacks = call_stacks
        self.serial = next(_serials)


class GraphOp(Subgraph):
    """A subgraph of one node. `tensors` names its outputs, and `slots` has None for unwatchable ones."""

    __slots__ = ("node", "slots", "tensors")

    def __init__(self, node: Node, call_stack: CallStack | None) -> None:
        super().__init__((node,), {node.name: call_stack} if call_stack else {})
        self.node = node
        self.slots = build_output_slots(node)
        self.tensors = tuple(f"{node.name}:{index}" for index in range(len(node.outputs)))


def build_output_slots(node: Node) -> tuple[OutputSlot | None, ...]:
    """Return a slot for each output of `node`, or None where the output cannot be watched."""
    return tuple(
        OutputSlot(f"{node.name}:{index}", dtype, node) if dtype else None
        for index, dtype in enumerate(node.outputs)
    )


class GraphBuilder:
    """Builds the `GraphPart`, `Stacks` and `SourceFile` events of one recording."""

    def __init__(self) -> None:
        self.path: list[Subgraph] = []  # of the current run, in execution order
        self.sources = SourceLog()
        self._ops: dict[tuple[object, ...], GraphOp] = {}
        self._partial_length = 0  # of the prefix of `path` that is in PARTIAL_GRAPH
        self._partial_serials: set[int] = set()
        self._partial_serial_by_name: dict[str, int] = {}  # the subgraph that last described each node there
        self._graph_ids: dict[tuple[int, ...], str] = {}
        self._last_run: tuple[list[Subgraph], tuple[str, ...]] = ([], ())  # its path and graph ids
        self._sent_stacks: dict[str, CallStack] = {}
        # None for a node that has had several. Its stack is then sent with each graph that contains it.
        self._only_stacks: dict[str, CallStack | None] = {}

    def add_op(self, node: Node, call_stack: CallStack | None) -> GraphOp:
        """Append `node` to the path. An equal `node` with the same `call_stack` returns the same object."""
        key = (call_stack, *astuple(node))
        op = self._ops.get(key)
        if op is None:
            op = self._ops[key] = GraphOp(node, call_stack)
        self.path.append(op)
        return op

    def describe_partial_run(self, events: list[Event]) -> tuple[str, ...]:
        """Return the graph ids of the run in progress, and append their unsent parts to `events`."""
        # An adapter may append to the path while the flush timer reads it.
        start, added = self._partial_length, self.path[self._partial_length :]
        self._partial_length = start + len(added)
        unsent = []
        for subgraph in added:
            if subgraph.serial not in self._partial_serials:
                for node in subgraph.nodes:  # a subgraph whose node is replaced must be described again
                    self._partial_serials.discard(self._partial_serial_by_name.get(node.name, 0))
                    self._partial_serial_by_name[node.name] = subgraph.serial
                self._partial_serials.add(subgraph.serial)
                unsent.append(subgraph)
        if unsent:
            self._describe_graph(PARTIAL_GRAPH, unsent, events)
        return (PARTIAL_GRAPH,)

    def describe_complete_run(self, events: list[Event]) -> tuple[str, ...]:
        """Return the graph ids of the run that has ended, and append their unsent parts to `events`."""
        if self.path != self._last_run[0]:
            graph_ids, chunk = [], []
            for subgraph in self.path:
                chunk.append(subgraph)
                if subgraph.serial % _CHUNK_LENGTH == 0 or len(subgraph.nodes) > _CHUNK_LENGTH:
                    graph_ids.append(self._describe_chunk(chunk, events))
                    chunk = []
            if chunk:
                graph_ids.append(self._describe_chunk(chunk, events))
            self._last_run = (self.path, tuple(dict.fromkeys(graph_ids)))
        return self._last_run[1]

    def end_run(self) -> None:
        """Start an empty path, and clear the cache of ops if it is full."""
        self.path, self._partial_length = [], 0
        if len(self._ops) > _MAX_CACHED_OPS:
            self._ops.clear()
            self.reset_sent_state()

    def reset_sent_state(self) -> None:
        """Mark all graphs, stacks and source files as unsent, so that the next batch resends them."""
        self._partial_length, self._last_run = 0, ([], ())
        for sent in (self._partial_serials, self._partial_serial_by_name, self._graph_ids, self._sent_stacks):
            sent.clear()
        self.sources.mark_unsent()

    def _describe_chunk(self, chunk: list[Subgraph], events: list[Event]) -> str:
        """Return the graph id of `chunk`, and append its description to `events` if it is new."""
        key = tuple(subgraph.serial for subgraph in chunk)
        if key not in self._graph_ids:
            if len(self._graph_ids) * _CHUNK_LENGTH > 10 * _MAX_CACHED_OPS:
                self._graph_ids.clear()
            self._graph_ids[key] = f"{key[0]}-{hash(key) % 2**64:x}"
            self._describe_graph(self._graph_ids[key], chunk, events)
        return self._graph_ids[key]

    def _describe_graph(self, graph_id: str, subgraphs: list[Subgraph], events: list[Event]) -> None:
        nodes = {node.name: node for subgraph in subgraphs for node in subgraph.nodes}
        events.append(GraphPart(graph_id, list(nodes.values())))
        call_stacks = {}
        for subgraph in subgraphs:
            for name, call_stack in subgraph.call_stacks.items():
                if self._only_stacks.setdefault(name, call_stack) is not call_stack:
                    self._only_stacks[name], call_stacks[name] = None, call_stack
                elif self._sent_stacks.get(name) is not call_stack:
                    call_stacks[name] = call_stack
        if call_stacks:
            self._sent_stacks.update(call_stacks)
            stacks = _build_stacks_event(graph_id, call_stacks)
            events.append(stacks)
            events += self.sources.take_unsent(stacks.frames)


def _build_stacks_event(graph_id: str, call_stacks: Mapping[str, CallStack]) -> Stacks:
    stack_indices = {stack: index for index, stack in enumerate(dict.fromkeys(call_stacks.values()))}
    frames: dict[Frame, int] = {}
    stacks = [
        tuple(frames.setdefault(frame, len(frames)) for frame in stack.frames) for stack in stack_indices
    ]
    nodes = {name: stack_indices[stack] for name, stack in call_stacks.items()}
    return Stacks(list(frames), stacks, nodes, graph_id)
