"""Metadata that the hooks collect while a function is traced. The traced graph itself is not modified."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

OutputKey = tuple[str, int]  # an op's name, and a slot


class OpProvenance(NamedTuple):
    """The scope and the pass in which a traced op was created."""

    scope: str  # within its function
    backward: bool
    forward: str | None = None  # the op of the same graph that it differentiates


class GradientTarget(NamedTuple):
    """The variable that a traced tensor is the gradient of."""

    handle: int | str  # the id of a captured variable's handle, or the op name of a variable argument
    sparse: bool


@dataclass
class TraceMetadata:
    """The metadata of one traced graph."""

    ops: dict[str, OpProvenance] = field(default_factory=dict)
    gradients: dict[OutputKey, list[GradientTarget]] = field(default_factory=dict)
    results: set[OutputKey] = field(default_factory=set)
    reports: dict[OutputKey, list[tuple[str, str]]] = field(default_factory=dict)  # scope and name
    applies_optimizer: bool = False  # an optimizer was applied
    # By the id of the op's attribute tuple, the only identifier that a tape passes to a gradient function.
    taped: dict[int, tuple[object, str]] = field(default_factory=dict)


_metadata_by_graph: "WeakKeyDictionary[Any, TraceMetadata]" = WeakKeyDictionary()


def create_metadata(graph: Any) -> TraceMetadata:
    """Return the metadata of `graph`, creating it if necessary."""
    return _metadata_by_graph.get(graph) or _metadata_by_graph.setdefault(graph, TraceMetadata())


def get_metadata(graph: Any) -> TraceMetadata | None:
    """Return the metadata of `graph`, or None if it was traced while no probe was attached."""
    return _metadata_by_graph.get(graph)


def get_output_key(tensor: Any) -> OutputKey:
    """Return the op name and output slot of the symbolic `tensor`."""
    return tensor.op.name, tensor.value_index
