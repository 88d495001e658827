"""Resolves reads of tensor lists, arrays, stacks and optionals, which hide edges in loops and branches."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

from tfdbg_broker.analysis.op_semantics import OpSemantics
from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.proto.events import Node

_MAX_HANDLE_HOPS = 64

_HandleKey = tuple[str, int]  # the tensor that created the handle, and the order of its gradient


class ContainerIndex:
    """Maps each container read among some nodes to the tensors that were stored in the container."""

    def __init__(self, nodes: Mapping[str, Node], semantics: OpSemantics) -> None:
        self._nodes = nodes
        self._semantics = semantics
        self._contents: dict[str, tuple[str, ...]] = {}

    def is_read(self, node: Node) -> bool:
        """Return whether `node` reads from a container."""
        return bool(node.inputs) and self._semantics.has_class(node.op, "list_read", "handle_read")

    def get_contents(self, read: Node) -> tuple[str, ...]:
        """Return the tensors stored in the container of `read`, or the container itself if none is known."""
        if read.name not in self._contents:
            if self._semantics.has_class(read.op, "list_read"):
                tensors = tuple(dict.fromkeys(self._iter_list_items(read.inputs[0])))
            else:
                tensors = tuple(self._writes_by_handle.get(self._resolve_handle(read.inputs[0]), ()))
            self._contents[read.name] = tensors or read.inputs[:1]
        return self._contents[read.name]

    def _iter_list_items(self, tensor: str) -> Iterator[str]:
        """Yield the tensors that were written to the list `tensor`, or to a list that it derives from."""
        semantics, pending, visited = self._semantics, [tensor], {tensor}
        while pending:
            tensor = pending.pop()
            node = self._nodes.get(get_node_name(tensor), Node("", ""))
            source_lists: tuple[str, ...] = ()
            if (index := semantics.get_list_write_input(node.op)) is not None:
                yield from node.inputs[index : index + 1]
                source_lists = node.inputs[: min(index, 1)]
            elif semantics.has_class(node.op, "list_from_inputs"):
                yield from node.inputs
            elif semantics.has_class(node.op, "list_join"):
                source_lists = node.inputs
            elif semantics.has_class(node.op, "pass_through", "list_resize"):
                source_lists = node.inputs[:1]
            elif not semantics.has_class(node.op, "empty_list"):
                yield tensor
            pending += [source for source in source_lists if source not in visited]
            visited.update(source_lists)

    def _resolve_handle(self, tensor: str) -> _HandleKey:
        gradient_order = 0
        for _ in range(_MAX_HANDLE_HOPS):
            node = self._nodes.get(get_node_name(tensor))
            if not (
                node and node.inputs and self._semantics.has_class(node.op, "handle_gradient", "pass_through")
            ):
                break
            tensor = node.inputs[0]
            gradient_order += self._semantics.has_class(node.op, "handle_gradient")
        return tensor, gradient_order

    @cached_property
    def _writes_by_handle(self) -> dict[_HandleKey, list[str]]:
        writes = defaultdict(list)
        for node in self._nodes.values():
            index = self._semantics.get_handle_write_input(node.op)
            if index is not None and index < len(node.inputs):
                writes[self._resolve_handle(node.inputs[0])].append(node.inputs[index])
        return writes
