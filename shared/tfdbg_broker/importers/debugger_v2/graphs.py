"""The graphs and stacks of a Debugger V2 dump, with each function linked to the graph that calls it.

The dump omits call ops, and which function a branch or a loop runs. A function is traced immediately before
its call op is created, so the call is inferred from the order of the records.
"""

import re
from collections.abc import Iterable, Iterator

from google.protobuf.message import DecodeError
from msgspec.structs import replace

from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.graph import is_user_file
from tfdbg_broker.graph.frame_filter import is_framework_file
from tfdbg_broker.proto import debugger_v2_pb2 as v2
from tfdbg_broker.proto.events import Event, Frame, GraphPart, Node, SourceFile, Stacks
from tfdbg_broker.stock.graph.roles import assign_roles, takes_variable

CALL = "PartitionedCall"
_CALLING_OPS = re.compile(r"(Stateless)?(If|While|Case)|(Stateful)?PartitionedCall")
_SERIAL_SUFFIX = re.compile(r"_\d+$")
_INFERRED_INPUTS_NOTE = "The dump does not record which of these inputs it reads."
_MAX_OUTPUTS = 100_000  # per node
_MAX_NESTING_DEPTH = 64


class DumpSources:
    """One process's source files and stack frames."""

    def __init__(self, source_events: Iterable[v2.DebugEvent], frame_events: Iterable[v2.DebugEvent]) -> None:
        self.files: list[SourceFile] = []
        paths = []
        for event in source_events:
            paths.append(event.source.path)
            if event.source.lines and not is_framework_file(event.source.path):
                self.files.append(SourceFile(event.source.path, list(event.source.lines)))
        self._frames: dict[str, Frame] = {}
        for event in frame_events:
            location = event.frame.place
            if 0 <= location.file_index < len(paths) and (path := paths[location.file_index]):
                self._frames[event.frame.id] = Frame(
                    path, location.line, location.function, is_user_file(path)
                )

    def decode_stacks(self, encoded: dict[str, bytes]) -> Stacks:
        """Decode `encoded`, which maps each node name to its serialized stack."""
        indices = {stack: index for index, stack in enumerate(dict.fromkeys(encoded.values()))}
        frames: dict[Frame, int] = {}
        stacks = [
            tuple(frames.setdefault(frame, len(frames)) for frame in self._decode_stack(stack))
            for stack in indices
        ]
        return Stacks(list(frames), stacks, {name: indices[stack] for name, stack in encoded.items()})

    def _decode_stack(self, stack: bytes) -> list[Frame]:
        try:
            return [self._frames[key] for key in v2.Stack.FromString(stack).frame_ids if key in self._frames]
        except DecodeError:
            return []


class DumpGraph:
    """One graph: a function, a branch, a loop's body, or the whole graph of a session."""

    def __init__(self, key: str, name: str, outer: "DumpGraph | None", sources: DumpSources) -> None:
        self.key, self.name, self.outer, self.sources = key, _SERIAL_SUFFIX.sub("", name), outer, sources
        self.depth: int = outer.depth + 1 if outer else 0
        self.prefix: str = outer.allocate_prefix(self.name) if outer else ""
        self.nodes: dict[str, Node] = {}
        self.stacks: dict[str, bytes] = {}
        self.caller: str | None = None  # the node of the outer graph that runs it
        self.callees: dict[str, list[DumpGraph]] = {}
        self.uncalled: list[DumpGraph] = []
        self.has_updates = False
        self._prefixes: set[str] = set()
        self._unconsumed: dict[str, None] = {}  # an ordered set of tensor names

    def allocate_prefix(self, name: str) -> str:
        """Return the node name prefix for the nested function `name`.

        Traces of one top-level function share a prefix, so that their tensors share timelines.
        """
        prefix, count = f"{self.prefix}{name or 'function'}/", 0
        while self.outer and prefix in self._prefixes:
            count += 1
            prefix = f"{self.prefix}{name}_{count}/"
        self._prefixes.add(prefix)
        return prefix

    def add_op(self, op: v2.OpCreation) -> None:
        """Add a node for `op`, and a call node for each of its inputs that the dump omits."""
        for name in map(get_node_name, op.inputs):
            if name not in self.nodes:
                # The arguments of an omitted call are among the tensors without a consumer.
                arguments = tuple(tensor for tensor in self._unconsumed if tensor not in op.inputs)
                self._add_node(Node(name, CALL, inputs=arguments, note=_INFERRED_INPUTS_NOTE))
        outputs = (None,) * min(max(op.output_count, 0), _MAX_OUTPUTS)
        self._add_node(Node(op.name, op.op, op.device, tuple(op.inputs), outputs=outputs))
        self.stacks[self.prefix + op.name] = op.stack

    def _add_node(self, node: Node) -> None:
        self.nodes[node.name] = node
        for tensor in node.inputs:
            self._unconsumed.pop(tensor, None)
            source = self.nodes[get_node_name(tensor)]
            if source.op == CALL and (slot := tensor.rpartition(":")[2]).isdecimal() and len(slot) < 5:
                source.outputs += (None,) * (int(slot) + 1 - len(source.outputs))
        if len(node.outputs) == 1:
            self._unconsumed[f"{node.name}:0"] = None
        if _CALLING_OPS.fullmatch(node.op):
            self.callees[node.name], self.uncalled = self.uncalled, []
            for callee in self.callees[node.name]:
                callee.caller = node.name
        if node.inputs and takes_variable(node.op):
            handle = self.nodes[get_node_name(node.inputs[0])]
            handle.op = "VarHandleOp" if handle.op == "Placeholder" and self.outer else handle.op
            self.has_updates |= not node.outputs

    @property
    def parameters(self) -> list[Node]:
        """The nodes that receive the function's arguments, in order."""
        return [node for node in self.nodes.values() if node.op in ("Placeholder", "VarHandleOp")]

    @property
    def results(self) -> tuple[str, ...]:
        """The function's return values, which are the Identity outputs without a consumer."""
        return tuple(
            self.prefix + tensor
            for tensor in self._unconsumed
            if self.nodes[get_node_name(tensor)].op == "Identity"
        )

    def find_loop_nodes(self) -> set[str]:
        """Return the names of the nodes inside a session graph's loops, which repeat within one run."""
        loop_nodes: set[str] = set()
        for name, node in self.nodes.items():
            if node.op == "Enter" or (
                node.op != "Exit" and not loop_nodes.isdisjoint(map(get_node_name, node.inputs))
            ):
                loop_nodes.add(name)
        return loop_nodes

    def build_events(self) -> Iterator[Event]:
        """Yield this graph's nodes and their stacks."""
        nodes = assign_roles(self.nodes).values()
        yield GraphPart(self.key, [self._link_node(node) for node in nodes])
        yield self.sources.decode_stacks(self.stacks)

    def _link_node(self, node: Node) -> Node:
        """Return `node` with prefixed names, and with edges to its callees or from its caller."""
        prefix = self.prefix
        node = replace(
            node,
            name=prefix + node.name,
            inputs=tuple(prefix + tensor for tensor in node.inputs),
            weight=node.weight and prefix + node.weight,
            forward=node.forward and prefix + node.forward,
        )
        if results := [
            tensor for callee in self.callees.get(node.name[len(prefix) :], ()) for tensor in callee.results
        ]:
            return replace(node, inputs=tuple(results), note=_INFERRED_INPUTS_NOTE)
        if node.op != "Placeholder":
            return node
        if self.outer and self.caller is not None:
            arguments = tuple(self.outer.prefix + tensor for tensor in self.outer.nodes[self.caller].inputs)
            return replace(node, inputs=arguments, note=_INFERRED_INPUTS_NOTE, opaque=not arguments)
        return replace(node, role="feed")


class DumpGraphs:
    """All graphs of a dump, by id."""

    def __init__(self) -> None:
        self.by_key: dict[str, DumpGraph] = {}
        self.devices: dict[int, str] = {}

    def read_graphs(self, events: Iterable[v2.DebugEvent], sources: DumpSources) -> None:
        """Add the devices, graphs and ops in `events`, whose stacks refer to `sources`."""
        for event in events:
            match event.WhichOneof("what"):
                case "device":
                    self.devices[event.device.id] = event.device.name
                case "graph":
                    outer = self.by_key.get(event.graph.outer_id)
                    outer = outer if outer and outer.depth < _MAX_NESTING_DEPTH else None
                    graph = DumpGraph(event.graph.id, event.graph.name, outer, sources)
                    self.by_key[graph.key] = graph
                    if outer:
                        outer.uncalled.append(graph)
                case "op" if event.op.name:
                    self.get_graph(event.op.graph_id, sources).add_op(event.op)

    def get_graph(self, key: str, sources: DumpSources) -> DumpGraph:
        """Return the graph with the id `key`. An unknown id gets an empty graph that uses `sources`."""
        if key not in self.by_key:
            self.by_key[key] = DumpGraph(key, "", None, sources)
        return self.by_key[key]
