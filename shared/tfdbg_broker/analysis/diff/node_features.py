"""Computes the features that identify a recording's nodes, since generated names are not stable."""

import re
from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tfdbg_broker.analysis.dataflow.source_lines import get_frame_source
from tfdbg_broker.analysis.op_semantics import get_op_semantics
from tfdbg_broker.common.patterns import get_natural_sort_key
from tfdbg_broker.common.tensors import Shape, get_node_name
from tfdbg_broker.graph.graph import get_scope
from tfdbg_broker.proto.events import Frame, Node
from tfdbg_broker.store import Recording
from tfdbg_broker.store.reader.queries import find_first_rows

# Frameworks number repeated names, so one extra op renames all later ones of its type.
_NUMBERING = re.compile(r"_\d+(?=$|/|:|_grad)")
_MAX_COPY_HOPS = 8


def strip_numbering(name: str) -> str:
    """Return `name` without the suffixes that make it unique: `dense/Mul` for `dense_1/Mul_3`."""
    return _NUMBERING.sub("", name)


class CallSite(NamedTuple):
    """The code that created a node. It holds source text, so that an edit elsewhere does not change it."""

    user_line: Hashable = None
    library_frames: tuple[Hashable, ...] = ()  # those that the user's line called


class NodeFeatures:
    """The nodes of one recording, including those that are known only from their entries."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.semantics = get_op_semantics(recording)
        observed = {name: Node(name, "") for name in map(get_node_name, recording.tensors)}
        self.nodes = observed | recording.graph.nodes
        self._call_sites: dict[str, CallSite] = {}

    @cached_property
    def numbered_order(self) -> list[str]:
        """Node names sorted by their numbering, which follows the order of creation."""
        return sorted(self.nodes, key=get_natural_sort_key)

    @cached_property
    def topological_order(self) -> list[str]:
        """Node names, each after its inputs except in a cycle, and otherwise in the order of arrival."""
        order: list[str] = []
        visited: set[str] = set()
        pending = [(name, False) for name in reversed([*self.recording.graph.nodes, *self.nodes])]
        while pending:
            name, is_expanded = pending.pop()
            if is_expanded:
                order.append(name)
            elif name not in visited and name in self.nodes:
                visited.add(name)
                pending.append((name, True))
                pending += [(get_node_name(tensor), False) for tensor in reversed(self.get_inputs(name))]
        return order

    @cached_property
    def name_groups(self) -> dict[str, list[str]]:
        """For each name without its numbering, the nodes that share it."""
        groups = defaultdict(list)
        for name in self.numbered_order:
            groups[strip_numbering(name)].append(name)
        return dict(groups)

    def get_kind(self, name: str) -> Hashable:
        """Return what node `name` and its counterpart must share: op type, role and pass."""
        node = self.nodes[name]
        return self.semantics.get_family(node.op), node.role, node.forward is not None

    def is_layout_op(self, name: str) -> bool:
        """Return whether node `name` is a view or copy, which a framework may add to suit a memory layout."""
        return self.semantics.has_class(self.nodes[name].op, "pass_through", "broadcast")

    def get_scope(self, name: str) -> str:
        """Return the scope of node `name`, without numbering."""
        return strip_numbering(get_scope(self.nodes[name]))

    def get_inputs(self, name: str, skip_copies: bool = False) -> list[str]:
        """Return the tensors that node `name` reads in its run. `skip_copies` looks through casts too."""
        node = self.nodes.get(name)
        if node is None or node.role == "feed":  # a feed's input belongs to an earlier run
            return []
        return list(map(self._find_copied_tensor, node.inputs) if skip_copies else node.inputs)

    def _find_copied_tensor(self, tensor: str) -> str:
        for _ in range(_MAX_COPY_HOPS):
            node = self.nodes.get(get_node_name(tensor))
            if not (node and node.inputs and node.role == "op"):
                break
            if not self.semantics.has_class(node.op, "cast", "copy"):
                break
            tensor = node.inputs[0]
        return tensor

    def get_call_site(self, name: str) -> CallSite:
        """Return the code that created node `name`. It is empty when the client sent no stack."""
        if name not in self._call_sites:
            graph = self.recording.graph
            user_frame, stack = graph.line(name), graph.stack(name)
            start = len(stack) - stack[::-1].index(user_frame) if user_frame and user_frame in stack else 0
            self._call_sites[name] = CallSite(
                user_frame and self._identify_frame(user_frame),
                tuple(map(self._identify_frame, stack[start:])),
            )
        return self._call_sites[name]

    def _identify_frame(self, frame: Frame) -> Hashable:
        return get_frame_source(self.recording, frame) or (frame.function, frame.line)

    def has_generated_name(self, name: str) -> bool:
        """Return whether the framework derived `name` from an op type, so that it identifies nothing."""
        node = self.nodes[name]
        parent, _, leaf = strip_numbering(name).rpartition("/")
        is_op_name = self.semantics.get_family(leaf) == self.semantics.get_family(node.op)
        is_division = all(self.semantics.has_class(op, "division") for op in (leaf, node.op))
        is_operand = node.role == "op" and not node.inputs and parent in self.nodes  # such as `mul/y`
        return is_op_name or is_division or is_operand

    def get_shape(self, name: str) -> Shape | None:
        """Return the shape of the first entry of node `name`, or None if it has no entry."""
        return self._first_shapes.get(f"{name}:0")

    @cached_property
    def _first_shapes(self) -> dict[str, Shape]:
        recording = self.recording
        rows = find_first_rows(recording)
        watches = np.flatnonzero(rows >= 0)
        forms = recording.index.take("form", rows[watches])
        return {
            recording.watches[watch].tensor: recording.forms[form].shape
            for watch, form in zip(watches.tolist(), forms.tolist(), strict=True)
        }
