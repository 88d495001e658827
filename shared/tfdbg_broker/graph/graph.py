"""The merged view of a recording's graph parts and stacks. Everything is computed on first use."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import dropwhile, zip_longest
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.graph.frame_filter import is_framework_file
from tfdbg_broker.proto.events import Frame, GraphPart, Node, Stacks

# TensorFlow's optimizer puts this into the name of a node that replaces another.
_REWRITE_MARKER = re.compile(r"(ArithmeticOptimizer/[A-Za-z0-9]+_|ConstantFolding/)")
# Model code below one of these files is a custom backward function.
_AUTODIFF_FILE = re.compile(
    r"torch.autograd.(function|graph)\.py$"
    r"|python.(eager.(backprop|imperative_grad)|ops.(gradients_util|custom_gradient))\.py$"
)
_GRADIENT_SCOPE = re.compile(r"(^|/)gradient(s(_\d+)?|_tape)/")
_MAX_FORWARD_HOPS = 4  # a higher-order gradient needs several; the limit ends a cycle
_MAX_CACHED_VIEWS = 16

type _StackKey = tuple[int, int]  # the indices of a Stacks event and of one of its stacks


class Edge(NamedTuple):
    """A data or control dependency between two nodes."""

    source: str  # node names
    target: str
    tensor: str | None  # None for a control edge


class Scope(Struct, gc=False):
    """A named group of nodes, with its nested scopes."""

    name: str  # "a/b"; the root is ""
    parent: str | None
    scopes: list[str] = []  # directly inside
    nodes: list[str] = []
    size: int = 0  # nodes at any depth


def get_scope(node: Node) -> str:
    """Return the path of the scope that contains `node`."""
    return node.name.rpartition("/")[0] if node.scope is None else node.scope


def is_gradient_op(node: Node) -> bool:
    """Return whether `node` computes part of a gradient, even if its forward op is not known."""
    return node.forward is not None or bool(_GRADIENT_SCOPE.search(node.name))


def iter_watchable_tensors(nodes: Iterable[Node]) -> Iterator[tuple[str, Node, str]]:
    """Yield the tensor name, node and dtype of each output of `nodes` that can be watched."""
    for node in nodes:
        for slot, dtype in enumerate(node.outputs):
            if dtype:
                yield f"{node.name}:{slot}", node, dtype


def _merge_nodes(node: Node, other: Node) -> Node:
    """Merge `node` and `other`, one node from two graphs. If one graph feeds it, the other has its op."""
    if node == other:
        return node
    if node.role == "feed" and other.role != "feed":
        node, other = other, node
    outputs = tuple(first or second for first, second in zip_longest(node.outputs, other.outputs))
    return replace(node, outputs=outputs)


class Graph:
    """The union of a recording's graphs."""

    def __init__(self, parts: Iterable[GraphPart] = (), stacks: Iterable[Stacks] = ()) -> None:
        """Store `parts` and `stacks`, each in order of arrival."""
        self._parts = list(parts)
        self._stacks = list(stacks)
        self._innermost_frames: dict[_StackKey, Frame | None] = {}
        self._run_views: dict[tuple[str, ...], Graph] = {}
        self._below_autodiff: dict[_StackKey, bool] = {}

    def __repr__(self) -> str:
        return f"<Graph: {len(self.nodes):,} nodes in {len(self.scopes) - 1:,} scopes>"

    @cached_property
    def _graphs(self) -> dict[str, dict[str, Node]]:
        graphs: defaultdict[str, dict[str, Node]] = defaultdict(dict)
        for part in self._parts:
            graphs[part.graph].update({node.name: node for node in part.nodes})
        return dict(graphs)

    @cached_property
    def nodes(self) -> dict[str, Node]:
        """The nodes by name, in order of arrival. Where graphs disagree, the largest takes precedence."""
        largest, *others = sorted(self._graphs.values(), key=len, reverse=True) or [{}]
        merged = dict(largest)
        for graph in others:
            for name, node in graph.items():
                merged[name] = _merge_nodes(merged[name], node) if name in merged else node
        return {name: merged[name] for graph in self._graphs.values() for name in graph} if others else merged

    def get_run_nodes(self, graphs: Iterable[str]) -> dict[str, Node]:
        """Return the nodes of a run of `graphs`, by name, or all nodes if none of `graphs` is known."""
        run_graphs = [self._graphs[name] for name in graphs if name in self._graphs]
        if len(run_graphs) <= 1:
            return run_graphs[0] if run_graphs else self.nodes
        return {name: node for graph in run_graphs for name, node in graph.items()}

    def get_watchable_tensors(self) -> dict[str, Node]:
        """Return the name of each tensor that can be watched, with the node that produces it."""
        return {tensor: node for tensor, node, _ in iter_watchable_tensors(self.nodes.values())}

    @cached_property
    def edges(self) -> list[Edge]:
        """Data and control edges whose ends are both known, each once."""
        nodes, edges = self.nodes, []
        for name, node in nodes.items():
            for tensor in dict.fromkeys(node.inputs):
                if (source := get_node_name(tensor)) in nodes:
                    edges.append(Edge(source, name, tensor))
            for source in node.control_inputs:
                if source in nodes:
                    edges.append(Edge(source, name, None))
        return edges

    @cached_property
    def scopes(self) -> dict[str, Scope]:
        """The scopes by path, each after its parent."""
        scopes = {"": Scope("", None)}
        for name, node in self.nodes.items():
            path = node_scope = get_scope(node)
            new_scopes = []
            while path not in scopes:
                parent = path.rpartition("/")[0]
                new_scopes.append(Scope(path, parent))
                path = parent
            for scope in reversed(new_scopes):
                scopes[scope.name] = scope
                scopes[scope.parent or ""].scopes.append(scope.name)
            scopes[node_scope].nodes.append(name)
        for scope in reversed(scopes.values()):
            scope.size += len(scope.nodes)
            if scope.parent is not None:
                scopes[scope.parent].size += scope.size
        return scopes

    @cached_property
    def _consumers(self) -> dict[str, list[str]]:
        consumers: defaultdict[str, list[str]] = defaultdict(list)
        for name, node in self.nodes.items():
            for tensor in dict.fromkeys(node.inputs):
                consumers[tensor].append(name)
        return consumers

    def get_consumers(self, tensor: str) -> list[str]:
        """Return the names of the nodes that read `tensor`."""
        return list(self._consumers.get(tensor, ()))

    @cached_property
    def _stack_keys(self) -> dict[str, _StackKey]:
        """The latest stack of each node."""
        return {
            name: (event, index)
            for event, stacks in enumerate(self._stacks)
            for name, index in stacks.nodes.items()
        }

    @cached_property
    def _first_stack_keys(self) -> dict[str, _StackKey]:
        """The first stack of each node that has a later one, from the events that name their graph."""
        first_keys = {
            name: (event, index)
            for event, stacks in reversed(list(enumerate(self._stacks)))
            if stacks.graph
            for name, index in stacks.nodes.items()
        }
        return {name: key for name, key in first_keys.items() if key != self._stack_keys[name]}

    def select_run(self, graphs: Iterable[str]) -> "Graph":
        """Return a view in which each node has the stack that it had in a run of `graphs`.

        A layer's ops keep their names when another line calls the model, and this graph has their latest
        stacks. A probe sends a node's stack with every graph after the node has had a second one.
        """
        graphs = tuple(graphs)
        if not (graphs and self._first_stack_keys):
            return self
        if (view := self._run_views.get(graphs)) is None:
            keys, graph_ids = self._stack_keys | self._first_stack_keys, set(graphs)
            for event, stacks in enumerate(self._stacks):
                if stacks.graph in graph_ids:
                    keys.update((name, (event, index)) for name, index in stacks.nodes.items())
            view = copy.copy(self)
            view.nodes, view._stack_keys, view._first_stack_keys = self.nodes, keys, self._first_stack_keys
            view._run_views = {}
            vars(view).pop("_nodes_by_line", None)
            if len(self._run_views) >= _MAX_CACHED_VIEWS:
                self._run_views.clear()
            self._run_views[graphs] = view
        return view

    def _get_frames(self, key: _StackKey | None) -> list[Frame]:
        if key is None:
            return []
        stacks = self._stacks[key[0]]
        try:
            return [stacks.frames[index] for index in stacks.stacks[key[1]]]
        except IndexError:  # the client sent indices that are out of range
            return []

    def _find_stack_key(self, name: str) -> _StackKey | None:
        # The runtime names what it inlines or adds below the op that the user created: `loop/body/_1/mul`.
        stack_keys = self._stack_keys
        if name not in stack_keys:
            name = _REWRITE_MARKER.sub("", name.removeprefix("Func/"))
        while name and name not in stack_keys:
            name = name.rpartition("/")[0]
        return stack_keys.get(name)

    def stack(self, node: str | Node) -> list[Frame]:
        """Return the call stack that created `node`, outermost first. It is empty if the client sent none."""
        return self._get_frames(self._find_stack_key(node if isinstance(node, str) else node.name))

    def is_custom_backward(self, node: Node) -> bool:
        """Return whether `node` was made by a backward function that the model's code defines."""
        key = self._stack_keys.get(node.name)
        if key is None or not is_gradient_op(node):
            return False
        if key not in self._below_autodiff:
            frames = dropwhile(lambda frame: not _AUTODIFF_FILE.search(frame.file), self._get_frames(key))
            self._below_autodiff[key] = any(
                frame.user or not is_framework_file(frame.file) for frame in frames
            )
        # PyTorch's own backward ops have the stack of their forward op, which may have been recomputed.
        return self._below_autodiff[key] and self._get_frames(key) != self.stack(node.forward or "")

    def _get_forward_chain(self, node: str | Node) -> list[str]:
        """Return the names of `node`, the op that it differentiates, and so on."""
        names = [node if isinstance(node, str) else node.name]
        current = self.nodes.get(node) if isinstance(node, str) else node
        while current and current.forward is not None and len(names) < _MAX_FORWARD_HOPS:
            if self.is_custom_backward(current):
                break
            names.append(current.forward)
            current = self.nodes.get(current.forward)
        return names

    def uses_caller_line(self, node: str | Node) -> bool:
        """Return whether `node` has no stack, so that `line` gives the call of its enclosing function."""
        name = self._get_forward_chain(node)[-1]
        return (
            name not in self._stack_keys
            and not _REWRITE_MARKER.search(name)
            and self._find_stack_key(name) is not None
        )

    def _find_line_key(self, node: str | Node) -> _StackKey | None:
        keys = filter(None, map(self._find_stack_key, reversed(self._get_forward_chain(node))))
        return next((key for key in keys if self._get_innermost_frame(key)), None)

    def _get_innermost_frame(self, key: _StackKey) -> Frame | None:
        if key not in self._innermost_frames:
            frames = self._get_frames(key)[::-1]
            # A model that is itself installed as a package has no user frame at all.
            installed = next((frame for frame in frames if not is_framework_file(frame.file)), None)
            self._innermost_frames[key] = next((frame for frame in frames if frame.user), installed)
        return self._innermost_frames[key]

    def line(self, node: str | Node) -> Frame | None:
        """Return the innermost user frame of `node`. A built-in backward op has that of its forward op."""
        key = self._find_line_key(node)
        return self._get_innermost_frame(key) if key else None

    def get_line_stack(self, node: str | Node) -> list[Frame]:
        """Return the stack from which `line` takes the frame of `node`, outermost first."""
        return self._get_frames(self._find_line_key(node))

    @cached_property
    def _nodes_by_line(self) -> dict[str, dict[int, list[str]]]:
        by_stack: defaultdict[_StackKey, list[str]] = defaultdict(list)
        for name in self.nodes:
            if key := self._find_line_key(name):
                by_stack[key].append(name)
        by_line: defaultdict[str, dict[int, list[str]]] = defaultdict(dict)
        for key, names in by_stack.items():
            frames = [
                frame for frame in self._get_frames(key) if not is_framework_file(frame.file) or frame.user
            ]
            for file, line in {(frame.file, frame.line) for frame in frames}:
                by_line[file].setdefault(line, []).extend(names)
        return by_line

    def nodes_at(self, file: str, line: int) -> list[str]:
        """Return the nodes created by `line` of `file` or by its callees, with their backward ops."""
        return list(self._nodes_by_line.get(file, {}).get(line, ()))

    def count_nodes_by_line(self, file: str) -> dict[int, int]:
        """Return the length of `nodes_at` for each line of `file` that has any node."""
        return {line: len(names) for line, names in sorted(self._nodes_by_line.get(file, {}).items())}

    @cached_property
    def missing_nodes(self) -> list[str]:
        """The nodes that the user created but no run has: never needed, or removed by the optimizer."""
        return [name for name in self._stack_keys if name not in self.nodes]
